"""The commands that run a server or put load on one."""

import json
from typing import Any

import click

from demur.cli import options
from demur.errors import DemurError
from demur.options import BenchOptions


class Positive(click.ParamType[Any]):
    name = "number"

    def __init__(self, most: float, zero: bool = False) -> None:
        self._most, self._zero = most, zero

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = click.FLOAT.convert(value, param, ctx)
        if not (0 < number <= self._most or (self._zero and number == 0)):
            least = "at least" if self._zero else "above"
            self.fail(
                f"{value} is not {least} 0 and at most {self._most:,.0f}.",
                param,
                ctx,
            )
        return number


def setting(name: str, kind: Any, meaning: str) -> options.Decorator:
    variable = "DEMUR_" + name.removeprefix("--").replace("-", "_").upper()
    flag: Any = {"is_flag": True} if kind is bool else {"type": kind}
    return click.option(name, **flag, envvar=variable, show_envvar=True, help=meaning)


@click.command()
@click.argument("models", nargs=-1, required=True, envvar="DEMUR_MODELS", type=click.Path())
@setting("--host", str, "The address to listen on; 127.0.0.1 unless set.")
@setting("--port", click.IntRange(0, 65_535), "8000 unless set; 0 takes a free one.")
@options.device
@setting("--api-keys", str, "Keys that may predict, with commas between them.")
@setting("--review-keys", str, "Keys that may review.")
@setting("--no-auth", bool, "Listen beyond loopback without keys.")
@setting("--reviews", str, "Queue deferred cases in this SQLite file or database URL.")
@setting("--audit-share", Positive(1, zero=True), "Share of all cases to audit; 0.01 unless set.")
@setting("--audit-due-days", Positive(3_650), "Before an open audit is overdue; 7 unless set.")
@setting("--lease-seconds", Positive(604_800), "A reviewer holds a case this long; 600 unless set.")
@setting("--retention-days", Positive(36_500), "Closed cases are kept this long; 90 unless set.")
@setting("--access-log", bool, "Log every request, and not only those that fail.")
@setting("--no-fast-path", bool, "Send every request through FastAPI, which is slower.")
@setting("--drain-seconds", Positive(600, zero=True), "Go on serving after SIGTERM; 0 unless set.")
@setting("--request-seconds", Positive(86_400), "For one request to arrive; 60 unless set.")
@setting("--max-body-mb", Positive(1_024), "Largest request; 16 unless set.")
@setting("--max-queue-mb", Positive(65_536), "Requests waiting for one model; 32 unless set.")
@setting("--idle-seconds", Positive(86_400), "Before a silent connection closes; 75 unless set.")
def serve(models: tuple[str, ...], **chosen: Any) -> None:
    """Serve model files, or a folder of them, over HTTP. A file that changes is swapped in."""
    from demur.service.server import serve as run
    from demur.service.settings import Settings

    run(models, Settings(**options.given(chosen)))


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
