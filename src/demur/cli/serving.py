"""The commands that run a server, put load on one, or work on its review database."""

import contextlib
import json
import time
from typing import Any

import click

from demur.cli import options
from demur.errors import DemurError
from demur.options import BenchOptions
from demur.service.settings import Settings

database = click.argument("database", envvar="DEMUR_REVIEWS")
model = click.option("--model", metavar="NAME", help="Needed if the database has several.")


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


@click.group()
def reviews() -> None:
    """Export or cancel the cases in a review database."""


@reviews.command()
@database
@click.option("--out", required=True, metavar="FILE", help="A table, or .json for joints.")
@model
@click.option("--audits", is_flag=True, help="Write the audits, for `calibrate` and `evaluate`.")
def export(database: str, out: str, model: str | None, audits: bool) -> None:
    """Write the corrected cases, for `train --corrections`."""
    from demur.service.reviews.export import export as write
    from demur.service.reviews.store import Store

    with contextlib.closing(Store(database, create=False)) as store:
        counts = write(store, out, model, audits)
    click.echo(f"Wrote {counts.rows:,} {'audits' if audits else 'corrected cases'} to {out}.")
    if counts.unreadable:
        click.echo(f"Left out {counts.unreadable:,} whose inputs the model cannot read.", err=True)
    if counts.audits:
        why = "to keep those for calibrating"
        click.echo(f"Left out {counts.audits:,} that are audits too, {why}.", err=True)
    if counts.unanswered:
        biased = "If those are the hard ones, these flatter the model."
        click.echo(f"{counts.unanswered:,} more audits have no real value. {biased}", err=True)


@reviews.command()
@database
@model
@click.option("--version", help="Only this model version's cases.")
@click.option("--older-than-days", type=click.FloatRange(0), help="Only cases this old.")
@click.option("--all", "everything", is_flag=True, help="Every open case of the model.")
def cancel(
    database: str,
    model: str | None,
    version: str | None,
    older_than_days: float | None,
    everything: bool,
) -> None:
    """Close open cases without a decision. Pipelines see them as cancelled."""
    from demur.service.reviews.export import only_model
    from demur.service.reviews.store import Outcome, Store

    if everything == (version is not None or older_than_days is not None):
        raise DemurError("choose the cases with --version or --older-than-days, or else say --all")
    before = time.time() - 86_400 * (older_than_days or 0)
    with contextlib.closing(Store(database, create=False)) as store:
        model = only_model(store, model)
        count = store.cancel(Outcome("cancelled", "operator"), model, version, before)
    click.echo(f"Cancelled {count:,} cases.")


COMMANDS = (serve, bench, demo, reviews)
