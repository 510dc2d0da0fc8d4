"""Measures a model file on labelled rows that it was not fitted to."""

from typing import Any

import numpy as np
import polars as pl

from demur.arrays import Floats
from demur.cells import date_text
from demur.columns import Rows
from demur.errors import DemurError, quoted
from demur.files import PathLike, check_destination
from demur.keywords import sort_options
from demur.model import Model, load
from demur.predictions import Predictions
from demur.progress import notice
from demur.tables.frames import FrameReader
from demur.tables.options import ReadOptions
from demur.tables.source import open_table
from demur.training import scores, splitting
from demur.training.calibrate import held_out_rows
from demur.training.judging import cross_fit, judge
from demur.training.labelled import Labelled, read_for_model
from demur.training.provenance import Fingerprint

MOST_GROUPS = 200


@np.errstate(all="ignore")
def evaluate(
    model: Model | PathLike,
    data: Any,
    *,
    by: str | None = None,
    ood: Any = None,
    report: PathLike | None = None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """The figures of `demur evaluate --json`. With several targets, each is a dict by target."""
    (reading,) = sort_options(options, ReadOptions)
    if report is not None:
        check_destination(report, data, model, ood)
    loaded = model if isinstance(model, Model) else load(model)
    table, groups_by = read_for_model(data, loaded.manifest, reading, lambda t: notice(t, quiet))
    table.groups = groups_by(by, "--by")
    judged, basis = _judge_table(loaded, table)
    level = loaded.calibration.level
    figures = {"model": loaded.name, "version": loaded.version, "level": level, "basis": basis}
    figures["targets"] = loaded.targets
    figures |= _figures(judged, level)
    curves = {name: scores.cut_off(lines) for name, lines in scores.by_target(judged).items()}
    figures["cut_off"] = _unless_single(curves)
    if table.groups is not None:
        groups = _by_group(judged, table.groups)
        figures["by"] = {name: _figures(lines, level) for name, lines in groups.items()}
    spreads = None
    if ood is not None:
        unusual = _answer_table(loaded, ood, reading)
        spreads = _spreads(judged, unusual)
        figures["ood"] = _ood_figures(spreads, unusual)
    if report is not None:
        from demur.training.report import write_report

        write_report(report, loaded, table, judged, figures, spreads)
    return figures


def _judge_table(model: Model, table: Labelled) -> tuple[pl.DataFrame, str]:
    """Lines whose `row` is a position in the table, and which of its rows they are."""
    manifest, fingerprint = model.manifest, Fingerprint.of(table, model.graph)
    if (partition := fingerprint.partition(model.calibration.split)) is not None:
        held, rows = held_out_rows(model.graph, table, partition)
        judged, basis = cross_fit(manifest, held), "held_out"
    else:
        if (partition := fingerprint.partition(manifest.training.split)) is not None:
            rows, basis = np.flatnonzero(partition.roles != splitting.FIT), "held_out"
        else:
            fingerprint.refuse_fitted_rows(manifest.training, table.label)
            rows, basis = np.arange(len(table.values)), "new"
        outputs = model.graph.outputs(Rows(table.values[rows]))
        judged = judge(manifest, model.calibration, model.policy, outputs, table.targets[rows])
    return judged.with_columns(row=pl.Series(rows[judged["row"].to_numpy()])), basis


def _figures(judged: pl.DataFrame, level: float) -> dict[str, Any]:
    targets = {n: scores.target_scores(part, level) for n, part in scores.by_target(judged).items()}
    return scores.overall(judged) | {
        figure: _unless_single({name: values[figure] for name, values in targets.items()})
        for figure in next(iter(targets.values()))
    }


def _unless_single(by_target: dict[str, Any]) -> Any:
    return by_target if len(by_target) > 1 else next(iter(by_target.values()))


def _by_group(judged: pl.DataFrame, groups: splitting.Groups) -> dict[str, pl.DataFrame]:
    keys = pl.Series(groups.keys[judged["row"].to_numpy()], nan_to_null=True)
    if keys.n_unique() > MOST_GROUPS:
        raise DemurError(
            f"--by: {quoted(groups.name)} has {keys.n_unique():,} values, "
            f"and the limit is {MOST_GROUPS}"
        )

    def name(key: Any) -> str:
        if key is None:
            return "(missing)"
        return date_text(key) if groups.levels is None else groups.levels[int(key)]

    parts = judged.with_columns(group=keys).sort("group", maintain_order=True)
    return {name(key): part for (key,), part in parts.partition_by("group", as_dict=True).items()}


def _answer_table(model: Model, data: Any, options: ReadOptions) -> Predictions:
    with open_table(data, options) as table:
        batch = table.whole()
    result = model.answer(FrameReader(table, model.manifest.columns, options).read(batch))
    if not len(result):
        raise DemurError(f"{table.label} has no rows")
    if result.details:
        row = min(result.details)
        raise DemurError(f"{table.place(batch, row)}: {result.details[row]}")
    return result


def _spreads(judged: pl.DataFrame, unusual: Predictions) -> dict[str, tuple[Floats, Floats]]:
    """For ordinary and for unusual rows: novelty, and each spread's entropy over the targets."""
    ordinary = judged.partition_by("target")
    spreads = {"novelty": (ordinary[0]["novelty"].to_numpy(), unusual.novelty)}
    for name in scores.SPREADS:
        if name in judged.columns:
            inside = np.column_stack([part[name].to_numpy() for part in ordinary])
            outside = getattr(unusual, name).reshape(len(unusual), -1)
            spreads[name] = scores.entropy(inside).mean(1), scores.entropy(outside).mean(1)
    return spreads


def _ood_figures(spreads: dict[str, tuple[Floats, Floats]], unusual: Predictions) -> dict[str, Any]:
    return {
        "rows": len(unusual),
        "deferred": float(unusual.defer.mean()),
        "auroc": {name: scores.auroc(*pair) for name, pair in spreads.items()},
        "entropy": {
            name: {"ordinary": float(np.median(inside)), "ood": float(np.median(outside))}
            for name, (inside, outside) in spreads.items()
            if name != "novelty"
        },
    }
