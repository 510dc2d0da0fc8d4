"""The package as a user gets it: in a new environment, outside the checkout."""

import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from demur.local_server import local_server
from tests.environments import link_dependencies
from tests.helpers import ORDINARY, ROOT, assert_one_line_failure, call

SOURCES = ("src", "models", "service", "training")


@pytest.mark.slow
def test_the_wheel_serves_without_torch_and_trains_with_its_extra(folder, tmp_path):
    def run(*command, cwd=tmp_path, check=True):
        done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stderr
        return done

    def install(*arguments):
        pins = ROOT / "requirements-dev.txt"
        run(python, "-m", "pip", "install", "--no-compile", "-c", pins, *arguments)

    def accepts(model):
        with local_server([model], command=[str(demur)]) as server:
            files = re.findall(r'"(static/.*?)"', call(server, "/docs").body.decode())
            assert [call(server, f"/{file}").status for file in files] == [200] * 3
            return not call(server, "/predict", {"instances": [ORDINARY]}).json()["predictions"][0][
                "defer"
            ]

    clone, python, demur = (
        tmp_path / "clone",
        tmp_path / "env/bin/python",
        tmp_path / "env/bin/demur",
    )
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for name in SOURCES:
        shutil.copytree(ROOT / name, clone / name, symlinks=True, ignore=leftovers)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=clone)
    sources = [p for name in SOURCES for p in (clone / name).rglob("*") if p.is_file()]

    run(sys.executable, "-m", "build", clone, "--outdir", "dist")
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert sum(name.startswith("demur/") for name in archive.namelist()) == len(sources)
    run(sys.executable, "-m", "venv", "env")
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    install(wheel, "--no-deps")
    link_dependencies("demur", "", site)
    install(wheel)
    train = demur, "train", folder / "braking.csv", "--out", "new.onnx", "--epochs", 20
    assert_one_line_failure(run(*train, check=False), "torch", '".[train]"')
    assert accepts(folder / "braking.onnx")
    assert (
        ",defer," in run(demur, "predict", folder / "braking.onnx", folder / "braking.csv").stdout
    )

    link_dependencies("demur", "train", site)
    install(f"{wheel}[train]")
    run(*train)
    assert accepts(tmp_path / "new.onnx")

    run(python, "-m", "pip", "uninstall", "-y", "demur")
    # The pip that comes with Python 3.11 takes this form only with a host.
    install(f"demur[train] @ git+file://localhost{clone}")
    run(demur, "evaluate", "new.onnx", folder / "braking.csv", "--report", "report.html")
    assert "Choose a policy" in (tmp_path / "report.html").read_text()

    (metadata,) = site.glob("onnxruntime*.dist-info")
    other = "onnxruntime" if "gpu" in metadata.name else "onnxruntime_gpu"
    shutil.copytree(metadata, metadata.with_name(f"{other}-1.0.dist-info"))
    assert_one_line_failure(run(demur, "inspect", "new.onnx", check=False), "pip uninstall")
    shutil.rmtree(tmp_path / "env")
