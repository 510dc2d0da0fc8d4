"""The manual's examples run, after the demo that they build on."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from demur import Client
from demur.local_server import local_server
from demur.simulated import braking
from tests.helpers import ROOT, plane, run_demur, with_reviews

PAGES = [ROOT / "README.md", ROOT / "deploy/README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    pytest.param(label.strip(), code, id=f"{page.relative_to(ROOT)}: {code[:30]}")
    for page in PAGES
    for label, code in re.findall(r"(?ms)^ *```([^\n]*)\n(.*?)^ *```", page.read_text())
]
# These install things or need a cluster, so only their syntax is checked here.
NEEDS_A_HOST = re.compile(r"\b(make|docker|kubectl|systemctl) ")
# By test_torch_manual.py, test_existing_models.py and test_tutorial.py.
RUN_ELSEWHERE = "docs/torch.md", "docs/existing-models.md", "docs/notebooks.md", "docs/tutorial.md"
EXAMPLES = [
    block
    for block in BLOCKS
    if block.values[0] == "python"
    or (block.values[0] == "sh" and not NEEDS_A_HOST.search(block.values[1]))
    if not block.id.startswith(RUN_ELSEWHERE)
]
START_AND_STOP = """import sys
from demur.local_server import local_server
with local_server(sys.argv[1:]): pass"""
# A server stops once it listens, fits are short, and an image model is tiny.
STAND_INS = {
    "curl ": "curl --fail-with-body ",
    "demur serve": f"python -c {shlex.quote(START_AND_STOP)}",
    r"demur train (houses|braking)\.csv": r"\g<0> --epochs 5",
    r"demur train train\.\w+": r"\g<0> --backbone test_resnet --no-pretrained --epochs 1",
    r"--nproc-per-node \d+": "--nproc-per-node 2 --standalone --local-addr 127.0.0.1",
}
POSTGRES_URL = re.compile(r"postgresql://\S+")


@pytest.fixture(scope="module")
def demo(tmp_path_factory, pictures):
    """A folder with every file that the manual names, the demo's output, and a server."""
    place = tmp_path_factory.mktemp("demo")
    done = run_demur("demo", "--port", 0, cwd=place, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    (place / "models").mkdir()
    shutil.copy(place / "demo/braking.onnx", place / "models")
    shutil.copy(pictures / "pose.onnx", place)
    shutil.copy(pictures / "new-people/1.png", place / "person.png")
    shutil.copy(pictures / "people.json", place / "train.json")
    shutil.copy(pictures / "new-people.json", place / "val.json")
    shutil.copy(pictures / "rooms.csv", place / "train.csv")
    for images in ("people", "new-people", "rooms"):
        (place / images).symlink_to(pictures / images)
    plane(400).rename({"y": "price"}).write_csv(place / "houses.csv")
    plane(20, seed=1).drop("y").write_csv(place / "new.csv")
    braking(400).drop("noise_m").write_csv(place / "braking.csv")
    with (
        with_reviews(place / "models", place / "reviews.db", audits=0.5) as server,
        Client(server.url) as client,
    ):
        client.predict(live := braking(800, seed=1), keys=range(800))
        client.label(dict(enumerate(live["distance_m"])))
    database = tmp_path_factory.mktemp("served") / "reviews.db"
    with local_server([place / "demo", place / "pose.onnx", "--reviews", database]) as server:
        yield place, done.stdout, server.url


@pytest.mark.parametrize(("label", "code"), BLOCKS)
def test_a_block_says_what_it_holds(label, code):
    assert label in ("sh", "python", "json", "promql", "text"), "label it, so that it can be run"
    if label == "sh":
        subprocess.run(["bash", "-nc", code], check=True)
    elif label == "json":
        json.loads(code)


@pytest.mark.slow
def test_the_demo_shows_accepted_and_deferred_answers_and_exits(demo):
    _, printed, _ = demo
    verdicts = [line.split()[1] for line in printed.splitlines() if '"defer"' in line]
    assert verdicts == ["accepted"] * 2 + ["deferred"] * 4
    assert "curl http://127.0.0.1:" in printed


@pytest.mark.slow
@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_an_example_runs(demo, language, code, tmp_path, request):
    place, _, url = demo
    shutil.copytree(place, tmp_path, symlinks=True, dirs_exist_ok=True)
    for written, stand_in in (STAND_INS | {"http://127.0.0.1:8000": url}).items():
        code = re.sub(written, stand_in, code)
    if POSTGRES_URL.search(code):
        database = request.getfixturevalue("postgres").new_database()
        code = POSTGRES_URL.sub(shlex.quote(database), code)
    command = [sys.executable, "-c"] if language == "python" else ["bash", "-ec"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([*command, code], cwd=tmp_path, env=env, capture_output=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
