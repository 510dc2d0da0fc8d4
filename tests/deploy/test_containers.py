"""Without a container engine: the Compose file's own check, and a Dockerfile's steps by hand."""

import json
import os
import shlex
import shutil
import string
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.helpers import ORDINARY, ROOT, background, call, program
from tests.postgres import free_port
from tests.service.raw import wait_until

KEY = "k" * 24


def test_the_compose_file_is_valid_and_wants_its_secrets(tmp_path):
    command = [
        program("docker-compose"),
        "-f",
        ROOT / "deploy/compose.yaml",
        "config",
        "--format=json",
    ]
    secrets = dict.fromkeys(
        ("DEMUR_API_KEYS", "DEMUR_REVIEW_KEYS", "POSTGRES_PASSWORD", "GRAFANA_PASSWORD"), KEY
    )
    assert (
        subprocess.run(command, env={"MODELS": str(tmp_path)}, capture_output=True).returncode != 0
    )
    services = json.loads(
        subprocess.check_output(command, env=secrets | {"MODELS": str(tmp_path)})
    )["services"]
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert all(Path(v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")


def build(target, root):
    """Runs the steps of `base` and `target`, with `root` for /opt/demur. Returns the rest."""
    path = f"{Path(sys.base_prefix) / 'bin'}:/usr/bin:/bin"
    image, stage = SimpleNamespace(env={"PATH": path}), None
    installer = {
        n: v
        for n, v in os.environ.items()
        if n.startswith(("PIP_", "SSL_")) or "proxy" in n.lower()
    }
    for line in (
        (ROOT / "deploy/Dockerfile").read_text().replace("/opt/demur", str(root)).splitlines()
    ):
        step, _, rest = line.partition(" ")
        stage = rest.split()[-1] if step == "FROM" else stage
        if stage not in ("base", target):
            continue
        if step == "COPY":
            (source := Path(rest.split()[1])).mkdir(parents=True)
            sent = [
                n[1:] for n in (ROOT / ".dockerignore").read_text().split() if n.startswith("!")
            ]
            subprocess.run(["cp", "-a", *sent, source], cwd=ROOT, check=True)
        elif step == "ENV":
            image.env |= dict(
                pair.split("=", 1)
                for pair in shlex.split(string.Template(rest).substitute(image.env))
            )
        elif step == "RUN":
            subprocess.run(["sh", "-c", rest], cwd=root, env=installer | image.env, check=True)
        elif step in ("USER", "ENTRYPOINT", "CMD", "HEALTHCHECK"):
            setattr(
                image, step.lower(), json.loads(rest[rest.index("[") :]) if "[" in rest else rest
            )
    return image


@pytest.mark.parametrize("target", os.environ.get("IMAGE_TARGETS", "cpu").split())
@pytest.mark.slow
def test_an_images_steps_install_and_start_it(folder, postgres, tmp_path, target):
    image = build(target, root := tmp_path / "image")
    assert image.user == "10001:10001"
    start, has_torch = [*image.entrypoint, *image.cmd], bool(list(root.glob("env/lib/*/*/torch")))
    assert has_torch == (target == "train")
    first = subprocess.run(start, env=image.env, capture_output=True, text=True)
    assert "train" in first.stdout if has_torch else "DEMUR_API_KEYS" in first.stderr
    if not has_torch:
        (root / "models").mkdir()
        shutil.copy(folder / "braking.onnx", root / "models")
        port = free_port()
        settings = {
            "HOST": "127.0.0.1",
            "PORT": str(port),
            "API_KEYS": KEY,
            "REVIEW_KEYS": "r" * 24,
            "REVIEWS": postgres.new_database(),
        }
        env = image.env | {f"DEMUR_{name}": value for name, value in settings.items()}
        with background(start, log := tmp_path / "log", env=env) as process:
            wait_until(lambda: process.poll() or "Listening" in log.read_text())
            if target == "cuda" and process.poll():
                assert "CUDA was asked for" in log.read_text()
            else:
                subprocess.run(image.healthcheck, env=env, check=True)
                server, body = (
                    SimpleNamespace(url=f"http://127.0.0.1:{port}"),
                    {"instances": [ORDINARY | {"surface": "ash"}]},
                )
                assert call(server, "/predict", body, {"X-API-Key": KEY}).json()["predictions"][0][
                    "review_id"
                ]
                assert b"Sign in" in call(server, "/review").body
    shutil.rmtree(root)
