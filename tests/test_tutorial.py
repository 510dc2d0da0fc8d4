"""docs/tutorial.md runs from start to end, and prints what it shows."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

import demur
from demur.local_server import local_server
from tests.helpers import ROOT, call, claim, decide

INSTALL, *BLOCKS = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text())
RUNNERS = {"python": [sys.executable, "-c"], "sh": ["bash", "-ec"]}
SERVE = "demur serve "


def without_numbers(text):
    """Hashes and figures vary with the processor, and spaces with the figures."""
    return re.sub(r"\s", "", re.sub(r"\b[0-9a-f]{8,}\b|-?\d+([.,]\d+)*", "#", text))


def wait_until_served(server, file):
    version, deadline = demur.load(file).version, time.monotonic() + 60
    while call(server, f"/v1/models/{file.stem}").json()["version"] != version:
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path):
    assert INSTALL[1].startswith("pip install")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    server, printed = None, ""
    with contextlib.chdir(tmp_path), contextlib.ExitStack() as stack:
        for label, code in BLOCKS:
            if label not in RUNNERS:
                for line in code.splitlines():
                    assert without_numbers(line) in without_numbers(printed), printed
            elif code.startswith(SERVE):
                server = stack.enter_context(local_server(shlex.split(code.removeprefix(SERVE))))
            else:
                if server is not None:
                    code = code.replace("http://127.0.0.1:8000", server.url)
                    wait_until_served(server, Path("models/pcs.onnx"))
                if "client.decisions" in code:
                    # What the reader does on the review page.
                    decide(server, claim(server)["review_id"], "correct", value=2690)
                done = subprocess.run(
                    [*RUNNERS[label], code],
                    env=os.environ | {"PATH": path},
                    capture_output=True,
                    text=True,
                    timeout=280,
                )
                printed = done.stdout + done.stderr
                assert done.returncode == 0, printed
        assert demur.load("new.onnx").version in printed
