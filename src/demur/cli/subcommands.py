"""The subcommands. Each imports what it needs only when it runs."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

import click

import demur
from demur.cli import options
from demur.errors import DemurError
from demur.options import BenchOptions, ScoreOptions
from demur.service.settings import Settings
from demur.training.options import (
    CalibrateOptions,
    CompareOptions,
    EvaluateOptions,
    TrainOptions,
    WrapOptions,
)

data = click.argument(
    "data",
    nargs=-1,
    required=True,
    callback=lambda _, __, paths: paths[0] if len(paths) == 1 else paths,
)
out = click.option("--out", required=True, metavar="MODEL.onnx", help="The model file to write.")
database = click.argument("database", envvar="DEMUR_REVIEWS")
model_name = click.option(
    "--model", metavar="NAME", help="The model whose cases to use, if the database has several."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(demur.__version__, message="demur %(version)s")
def commands() -> None:
    """Regression that knows when to ask a person."""


@commands.command(cls=options.GroupedCommand)
@data
@out
@options.declared(TrainOptions, first=("target", "ignore", "review_budget", "tolerance", "method"))
def train(**chosen: Any) -> None:
    """Fit a model, calibrate it, and write one ONNX file.

    DATA is a table, which may list images, a COCO keypoints file, or 3D poses in an .npz file.
    Several files, a folder or a glob are one table. After an interrupt, the same command resumes.
    """
    _print_trained(options.call(demur.train, TrainOptions(**chosen)), chosen["out"])


@commands.command(cls=options.GroupedCommand)
@click.argument("module", metavar="THEIRS.onnx")
@data
@out
@options.declared(WrapOptions, first=("target", "ignore", "review_budget", "tolerance", "new_rows"))
def wrap(**chosen: Any) -> None:
    """Add uncertainty to your own ONNX model, and write one file that holds both.

    DATA is a table of its inputs and the true values, which it was not trained on. If the model
    has outputs that are not predictions, --prediction names those that are.
    """
    _print_trained(options.call(demur.wrap, WrapOptions(**chosen)), chosen["out"])


def _print_trained(model: "demur.Model", path: str) -> None:
    from demur.training.fit import distributed

    if distributed.rank() == 0:
        _print_saved(model, path)


@commands.command(cls=options.GroupedCommand)
@click.argument("model")
@data
@out
@options.declared(CalibrateOptions, first=("review_budget", "tolerance"))
def calibrate(**chosen: Any) -> None:
    """Give a model new labels or a new policy, without training again.

    DATA is new labelled data, or the training data, of which only the held-out rows are used.
    An option that is not given stays as the model has it.
    """
    _print_saved(options.call(demur.calibrate, CalibrateOptions(**chosen)), chosen["out"])


@commands.command(cls=options.GroupedCommand)
@click.argument("model")
@data
@options.as_json
@options.declared(EvaluateOptions)
def evaluate(as_json: bool, **chosen: Any) -> None:
    """Measure a model on labelled rows that it was not fitted to.

    DATA is new labelled data, or the training data, of which only the held-out rows are used.
    """
    figures = options.call(demur.evaluate, EvaluateOptions(**chosen))
    from demur.training.evaluation.text import figures_text

    click.echo(json.dumps(figures, indent=2) if as_json else figures_text(figures))


@commands.command(cls=options.GroupedCommand)
@click.argument("old")
@click.argument("new")
@data
@options.as_json
@options.declared(CompareOptions)
def compare(as_json: bool, **chosen: Any) -> None:
    """Say whether a new model may replace an old one, from labelled rows that neither fitted.

    OLD and NEW are model files. The command exits with 1 if NEW is worse beyond noise, or drops
    one of OLD's promises.
    """
    result = options.call(demur.compare, CompareOptions(**chosen))
    from demur.training.evaluation.comparison_text import comparison_text

    click.echo(json.dumps(result, indent=2) if as_json else comparison_text(result))
    if not result["passed"]:
        raise SystemExit(1)


@commands.command()
@click.argument("model")
@options.as_json
def inspect(model: str, as_json: bool) -> None:
    """Show a model's columns, policy and held-out scores."""
    from demur.model import open_graph
    from demur.text import summary

    graph = open_graph(model, "cpu")
    name, manifest = Path(model).stem, graph.manifest
    lines = [
        f"{name}, version {graph.version}, fitted to {manifest.training.fit_rows:,} rows",
        summary.method_line(manifest),
        *manifest.input.summary_lines(),
        *summary.split_lines(manifest),
        summary.policy_line(manifest),
        *summary.held_out_lines(manifest),
        *map(str, manifest.history),
    ]
    described = graph.describe(name)
    click.echo(json.dumps(described, indent=2) if as_json else "\n".join(lines))


@commands.command(cls=options.GroupedCommand)
@click.argument("model", metavar="MODEL.onnx|URL")
@data
@click.option(
    "--out",
    default="-",
    metavar="FILE",
    help="The table to write: CSV, TSV, Parquet or JSON Lines. For an image model, it may be a "
    "picture or a folder to draw the answers in, or a .json file of COCO results.  "
    "[default: standard output]",
)
@options.declared(ScoreOptions)
def predict(**chosen: Any) -> None:
    """Score a table: write its rows, in order, with the answers appended.

    The model is a file, or the URL of a served one, whose key is read from DEMUR_API_KEY.
    For an image model, DATA may also be an image, a folder of them or a COCO file.
    """
    from demur.text.progress import notice

    scored = options.call(demur.score, ScoreOptions(**chosen))
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in scored.deferred.items())
    deferred = f"deferred {scored.deferred.total():,}" + (f" ({reasons})" if reasons else "")
    notice(f"Scored {scored.rows:,} rows, and {deferred}.", chosen["quiet"])
    if scored.first_problem:
        notice(f"The first invalid row is {scored.first_problem}", chosen["quiet"])


def _print_saved(model: "demur.Model", path: str) -> None:
    from demur.text import summary

    manifest = model.manifest
    lines = [summary.method_line(manifest), summary.policy_line(manifest)]
    click.echo("\n".join([*lines, *summary.held_out_lines(manifest), f"Wrote {path}."]))


@commands.command()
@click.argument("models", nargs=-1, required=True, envvar="DEMUR_MODELS", type=click.Path())
@options.declared(Settings, env="DEMUR_")
def serve(models: tuple[str, ...], **chosen: Any) -> None:
    """Serve model files, or a folder of them, over HTTP. A file that changes is swapped in.

    MODELS may also be given as DEMUR_MODELS, with its paths separated as in PATH.
    """
    from demur.service.server import serve as run

    run(models, Settings(**chosen))


@commands.command(cls=options.GroupedCommand)
@click.argument("targets", nargs=-1, required=True, metavar="MODEL.onnx...|URL")
@options.as_json
@options.declared(BenchOptions)
def bench(targets: tuple[str, ...], as_json: bool, **chosen: Any) -> None:
    """Load-test model files on a server of its own, or a running server at a URL.

    A model's URL tests that model alone. A server's key is read from DEMUR_API_KEY.
    """
    from demur.io.files import check_destination
    from demur.loadtest import page, results, sweep

    asked = BenchOptions(**chosen)
    if asked.html:
        check_destination(asked.html, *targets, asked.data)
    measured = sweep.run(targets, asked)
    figures = results.as_json(measured)
    click.echo(json.dumps(figures, indent=2) if as_json else results.text(measured, asked))
    if asked.html:
        page.write_page(asked.html, measured, asked)
    if failure := next((m.failure for m in measured if m.failure), None):
        raise DemurError(failure)


@commands.command()
@click.option(
    "--folder", default="demo", show_default=True, help="Where to write the table and the models."
)
@click.option(
    "--port",
    type=click.IntRange(0, 65_535),
    help="The port to serve on.  [default: 8000, or a free one]",
)
def demo(folder: str, port: int | None) -> None:
    """Train two models on a simulated table, serve them, and ask them."""
    from demur.cli.demo import run

    run(folder, port)


@commands.group()
def reviews() -> None:
    """Export or cancel the cases in a review database.

    DATABASE is the SQLite file or PostgreSQL URL that `demur serve --reviews` was given. It may
    also be given as DEMUR_REVIEWS.
    """


@reviews.command()
@database
@click.option(
    "--out", required=True, metavar="FILE", help="The table to write, or a .json file for joints."
)
@model_name
@click.option(
    "--audits", is_flag=True, help="Write the audits instead, for `calibrate` and `evaluate`."
)
@click.option(
    "--outcomes", is_flag=True, help="Write every real value instead, with its key and its answer."
)
@click.option(
    "--since", metavar="DATE", help="Write only what was predicted at this time or later, in UTC."
)
@click.option("--until", metavar="DATE", help="Write only what was predicted before this time.")
def export(
    database: str,
    out: str,
    model: str | None,
    audits: bool,
    outcomes: bool,
    since: str | None,
    until: str | None,
) -> None:
    """Write the corrected cases, for `train --corrections`."""
    from demur.service.reviews import export as exports
    from demur.service.reviews.store import Store

    if audits and outcomes:
        raise DemurError("choose either --audits or --outcomes")
    between = exports.period(since, until)
    with contextlib.closing(Store(database, create=False)) as store:
        if outcomes:
            written = exports.export_outcomes(store, out, model, between)
            click.echo(f"Wrote {written:,} outcomes to {out}.")
            return
        counts = exports.export(store, out, model, audits, between)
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
@model_name
@click.option("--version", help="Cancel only the cases of this version of the model.")
@click.option(
    "--older-than-days",
    type=click.FloatRange(0),
    help="Cancel only the cases that are at least this old.",
)
@click.option("--all", "everything", is_flag=True, help="Cancel every open case of the model.")
def cancel(
    database: str,
    model: str | None,
    version: str | None,
    older_than_days: float | None,
    everything: bool,
) -> None:
    """Close open cases without a decision. Pipelines see them as cancelled."""
    from demur.service.reviews.export import only_model
    from demur.service.reviews.store import Store

    if everything == (version is not None or older_than_days is not None):
        raise DemurError("choose the cases with --version or --older-than-days, or else say --all")
    before = time.time() - 86_400 * (older_than_days or 0)
    with contextlib.closing(Store(database, create=False)) as store:
        model = only_model(store, model)
        count = store.cancel(model, version, before)
    click.echo(f"Cancelled {count:,} case{'s' * (count != 1)}.")
