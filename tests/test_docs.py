"""The manual's examples run, after the demo that they build on."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from demur.local_server import local_server
from tests.helpers import ROOT, run_demur

PAGES = [ROOT / "README.md", ROOT / "deploy/README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(language, code, id=f"{page.name}: {code[:30]}")
    for page in PAGES
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL)
    if language == "python" or code.startswith(("demur ", "curl "))
]


@pytest.fixture(scope="module")
def demo(tmp_path_factory, pictures):
    place = tmp_path_factory.mktemp("demo")
    done = run_demur("demo", "--port", 0, cwd=place, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    shutil.copy(pictures / "pose.onnx", place)
    shutil.copy(pictures / "new-people/1.png", place / "person.png")
    with local_server(
        [place / "demo", place / "pose.onnx", "--reviews", place / "demo/reviews.db"]
    ) as server:
        yield place, done.stdout, server.url


def test_the_demo_shows_accepted_and_deferred_answers_and_exits(demo):
    _, printed, _ = demo
    verdicts = [line.split()[1] for line in printed.splitlines() if '"defer"' in line]
    assert verdicts == ["accepted"] * 2 + ["deferred"] * 4
    assert "curl http://127.0.0.1:" in printed


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_an_example_runs(demo, language, code):
    place, _, url = demo
    code = code.replace("http://127.0.0.1:8000", url).replace("curl ", "curl --fail-with-body ")
    command = [sys.executable, "-c"] if language == "python" else ["bash", "-ec"]
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([*command, code], cwd=place, env=os.environ | path, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
