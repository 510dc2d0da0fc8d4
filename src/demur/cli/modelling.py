"""The commands that make, measure and apply a model file."""

import json
from pathlib import Path
from typing import Any

import click

import demur
from demur.cli import options
from demur.methods import METHODS

out = click.option("--out", required=True, metavar="MODEL.onnx", help="The model file to write.")


def columns(name: str, meaning: str) -> options.Decorator:
    return click.option(name, multiple=True, metavar="COL[,COL]", help=meaning)


@click.command()
@click.argument("data")
@out
@columns("--target", "What to predict.  [default: the last column]")
@click.option(
    "--corrections",
    multiple=True,
    metavar="FILE",
    help="From `reviews export`: fit, never hold out.",
)
@columns("--ignore", "Columns to leave out.")
@columns("--categorical", "Columns whose values are labels, even if they look like numbers.")
@columns("--numeric", "Columns to use as numbers, even if they look like row ids.")
@click.option("--method", type=click.Choice(list(METHODS)), default="der", show_default=True)
@click.option("--multivariate", is_flag=True, help="Give several targets a full covariance.")
@options.policy
@click.option("--transform", type=click.Choice(["auto", "none", "sqrt", "log"]), help="Of targets.")
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--epochs", type=int, help="Passes over the data.  [default: by its size]")
@click.option("--minutes", type=float, help="A budget for the fit.")
@click.option("--members", type=int, help="Networks in the ensemble.")
@click.option("--width", type=int, help="Units in each hidden layer.  [default: by size]")
@click.option("--samples", type=int, help="MC-dropout masks.  [default: 32]")
@click.option("--dropout", type=float, help="MC-dropout rate.  [default: 0.1]")
@click.option("--lambda", "lambda_", type=float, help="Weight of the evidence regulariser.")
@click.option("--evidence", type=click.Choice(["amini", "meinert"]), help="Total evidence's form.")
@click.option("--power", type=int, help="Of der-meinert's residual: 1 or 2.  [default: 2]")
@click.option("--batch-size", type=int, help="Rows in one step, over all processes.")
@click.option("--backbone", help="For images: a timm model, or a folder with one.")
@click.option("--pretrained/--no-pretrained", default=True, help="Download its weights.")
@click.option("--learning-rate", type=float, help="Of the backbone.  [default: 0.0006]")
@click.option("--image-size", type=int, help="The longer side.  [default: the data's, to 256]")
@click.option("--dropout-at", type=click.Choice(["stages", "head"]), help="[default: stages]")
@options.reading
@options.quiet
def train(data: str, out: str, **chosen: Any) -> None:
    """Fit a model, calibrate it, and write one ONNX file.

    DATA is a table, which may list images, a COCO keypoints file, or 3D poses in an .npz file.
    After an interrupt, the same command resumes.
    """
    model = demur.train(data, out, **options.given(chosen))
    from demur.training.fit import distributed

    if distributed.rank() == 0:
        _print_saved(model, out)


@click.command()
@click.argument("model")
@click.argument("data")
@out
@options.policy
@options.reading
@options.quiet
def calibrate(model: str, data: str, out: str, **chosen: Any) -> None:
    """Give a model new labels or a new policy, without training again."""
    _print_saved(demur.calibrate(model, data, out, **options.given(chosen)), out)


@click.command()
@click.argument("model")
@click.argument("data")
@click.option("--by", metavar="COL", help="Also give the figures for each value of this column.")
@click.option("--ood", metavar="DATA", help="Unusual rows, to test how well they are told apart.")
@click.option("--report", metavar="REPORT.html", help="Write a page for choosing a threshold.")
@options.as_json
@options.reading
@options.quiet
def evaluate(model: str, data: str, as_json: bool, **chosen: Any) -> None:
    """Measure a model on labelled rows that it was not fitted to."""
    figures = demur.evaluate(model, data, **options.given(chosen))
    from demur.training.evaluation.text import figures_text

    click.echo(json.dumps(figures, indent=2) if as_json else figures_text(figures))


@click.command()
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
        *summary.input_lines(manifest),
        summary.policy_line(manifest),
        *summary.held_out_lines(manifest),
    ]
    described = graph.describe(name)
    click.echo(json.dumps(described, indent=2) if as_json else "\n".join(lines))


@click.command()
@click.argument("model", metavar="MODEL.onnx|URL")
@click.argument("data")
@click.option(
    "--out", default="-", metavar="FILE", help="CSV, Parquet or JSON Lines.  [default: -]"
)
@click.option("--deferred", metavar="FILE", help="Write deferred rows here, and not to --out.")
@click.option("--prefix", default="", help="Put this before the names of the new columns.")
@click.option(
    "--format",
    type=click.Choice(["csv", "tsv", "parquet", "jsonl"]),
    help="Of the output.  [default: by its extension, or csv]",
)
@click.option("--key", metavar="COL", help="With a URL: names rows in the review queue.")
@click.option("--idempotency-key", help="With a URL: a rerun under it queues no case twice.")
@click.option(
    "--on-unreachable",
    type=click.Choice(["error", "defer"]),
    help="With a URL: fail, or defer the rows that get no answer.  [default: error]",
)
@options.limits
@options.device
@options.reading
@options.quiet
def predict(model: str, data: str, out: str, **chosen: Any) -> None:
    """Score a table: its rows, in order, with the answers appended."""
    from demur.text.progress import notice

    scored = demur.score(model, data, out, **options.given(chosen))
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


COMMANDS = (train, calibrate, evaluate, inspect, predict)
