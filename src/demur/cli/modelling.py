"""The commands that make, measure and apply a model file."""

import json
from pathlib import Path
from typing import Any

import click

import demur
from demur.cli import options
from demur.options import ScoreOptions
from demur.training.options import CalibrateOptions, EvaluateOptions, TrainOptions

out = click.option("--out", required=True, metavar="MODEL.onnx", help="The model file to write.")


@click.command(cls=options.GroupedCommand)
@click.argument("data")
@out
@options.declared(TrainOptions, first=("target", "ignore", "review_budget", "tolerance", "method"))
def train(**chosen: Any) -> None:
    """Fit a model, calibrate it, and write one ONNX file.

    DATA is a table, which may list images, a COCO keypoints file, or 3D poses in an .npz file.
    After an interrupt, the same command resumes.
    """
    model = options.call(demur.train, TrainOptions(**chosen))
    from demur.training.fit import distributed

    if distributed.rank() == 0:
        _print_saved(model, chosen["out"])


@click.command(cls=options.GroupedCommand)
@click.argument("model")
@click.argument("data")
@out
@options.declared(CalibrateOptions, first=("review_budget", "tolerance"))
def calibrate(**chosen: Any) -> None:
    """Give a model new labels or a new policy, without training again.

    An option that is not given stays as the model has it.
    """
    _print_saved(options.call(demur.calibrate, CalibrateOptions(**chosen)), chosen["out"])


@click.command(cls=options.GroupedCommand)
@click.argument("model")
@click.argument("data")
@options.as_json
@options.declared(EvaluateOptions)
def evaluate(as_json: bool, **chosen: Any) -> None:
    """Measure a model on labelled rows that it was not fitted to."""
    figures = options.call(demur.evaluate, EvaluateOptions(**chosen))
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
        *manifest.input.summary_lines(),
        summary.policy_line(manifest),
        *summary.held_out_lines(manifest),
    ]
    described = graph.describe(name)
    click.echo(json.dumps(described, indent=2) if as_json else "\n".join(lines))


@click.command(cls=options.GroupedCommand)
@click.argument("model", metavar="MODEL.onnx|URL")
@click.argument("data")
@click.option(
    "--out", default="-", metavar="FILE", help="CSV, Parquet or JSON Lines.  [default: -]"
)
@options.declared(ScoreOptions)
def predict(**chosen: Any) -> None:
    """Score a table: its rows, in order, with the answers appended."""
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


COMMANDS = (train, calibrate, evaluate, inspect, predict)
