"""The commands that run a server or put load on one."""

import json
from typing import Any

import click

from demur.cli import options
from demur.errors import DemurError
from demur.options import BenchOptions
from demur.service.settings import Settings


@click.command()
@click.argument("models", nargs=-1, required=True, envvar="DEMUR_MODELS", type=click.Path())
@options.declared(Settings, env="DEMUR_")
def serve(models: tuple[str, ...], **chosen: Any) -> None:
    """Serve model files, or a folder of them, over HTTP. A file that changes is swapped in."""
    from demur.service.server import serve as run

    run(models, Settings(**chosen))


@click.command(cls=options.GroupedCommand)
@click.argument("targets", nargs=-1, required=True, metavar="MODEL.onnx...|URL")
@options.as_json
@options.declared(BenchOptions)
def bench(targets: tuple[str, ...], as_json: bool, **chosen: Any) -> None:
    """Load-test model files on a server of its own, or a running server at a URL."""
    from demur.io.files import check_destination
    from demur.loadtest import results, sweep

    asked = BenchOptions(**chosen)
    if asked.html:
        check_destination(asked.html, *targets, asked.data)
    measured = sweep.run(targets, asked)
    click.echo(
        json.dumps(results.as_json(measured), indent=2) if as_json else results.text(measured)
    )
    if asked.html:
        results.write_page(asked.html, measured)
    if failure := results.failure(measured, asked.max_p99):
        raise DemurError(failure)


@click.command()
@click.option("--folder", default="demo", show_default=True, help="For the table and the models.")
@click.option("--port", type=click.IntRange(0, 65_535), help="[default: 8000, or a free one]")
def demo(folder: str, port: int | None) -> None:
    """Train two models on a simulated table, serve them, and ask them."""
    from demur.cli.demo import run

    run(folder, port)


COMMANDS = (serve, bench, demo)
