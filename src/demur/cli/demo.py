"""A first run, from a simulated table to answers over HTTP."""

import contextlib
import json
import shlex
import socket
import sys
from pathlib import Path
from typing import Any

import click

import demur
from demur.errors import DemurError
from demur.local_server import local_server
from demur.simulated import braking
from demur.text import summary

USUAL_PORT = 8000
CASES = {
    "A dry road at 50 km/h": (50, 0, "dry", 6),
    "Snow, downhill, at 120 km/h": (120, -4, "snow", 3),
    "A speed far beyond the data": (320, 0, "dry", 6),
}


def run(folder: str, port: int | None) -> None:
    # Fails now, before anything is written, if the train extra is missing.
    train = demur.train
    data = _write_table(Path(folder))
    click.echo(f"Simulated stopping distances from a physical formula with known noise: {data}")
    paths = [data.with_name("braking.onnx"), data.with_name("braking-map.onnx")]
    for method, path in zip(("der", "map"), paths, strict=True):
        click.echo(f"\n$ demur train {data} --target distance_m --method {method} --out {path}")
        model = train(data, path, target="distance_m", method=method)
        click.echo("\n".join(summary.held_out_lines(model.manifest)))

    reviews = ["--reviews", str(data.with_name("reviews.db"))]
    click.echo(f"\n$ demur serve {folder} {' '.join(reviews)}")
    port = _usual_or_free_port() if port is None else port
    with local_server([*paths, *reviews], port) as server:
        instances = [dict(zip(model.columns, case, strict=True)) for case in CASES.values()]
        for title, instance in zip(CASES, instances, strict=True):
            click.echo(f"\n{title}")
            for path in paths:
                answer = _ask(server.url, path.stem, instance)
                verdict = "deferred" if answer["defer"] else "accepted"
                click.echo(f"  {path.stem:12} {verdict}  {json.dumps(answer)}")
        body = shlex.quote(json.dumps({"instances": instances[:1]}))
        click.echo(f"\nTry it:\n  curl {server.url}/v1/models/braking:predict -d {body}")
        if sys.stdin.isatty() and sys.stdout.isatty():
            click.echo(
                f"Review the deferred cases at {server.url}/review. Ctrl-C stops the server."
            )
            with contextlib.suppress(KeyboardInterrupt):
                server.process.wait()
        else:
            program, used = str(Path(sys.executable).with_name("demur")), server.url.split(":")[2]
            command = shlex.join([program, "serve", folder, *reviews, "--port", used])
            click.echo(f"after starting the server again:\n  {command}")


def _write_table(folder: Path) -> Path:
    path, content = folder / "braking.csv", braking().drop("noise_m").write_csv().encode()
    if path.exists() and path.read_bytes() != content:
        raise DemurError(f"{path} is not the demo's table; choose another --folder")
    folder.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def _ask(url: str, model: str, instance: dict[str, Any]) -> dict[str, Any]:
    with demur.Client(url, model) as client:
        (answer,) = client.predict(instance).to_dicts()
    return {
        key: round(value, 2) if type(value) is float else value for key, value in answer.items()
    }


def _usual_or_free_port() -> int:
    try:
        with socket.create_server(("127.0.0.1", USUAL_PORT)):
            return USUAL_PORT
    except OSError:
        return 0
