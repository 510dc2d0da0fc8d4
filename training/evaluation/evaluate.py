"""Measures a model file on labelled rows that it was not fitted to."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from demur.arrays import Flags, Floats, Indices
from demur.errors import DemurError, quoted
from demur.io.files import check_destination, natural_order
from demur.io.tables.cells import date_text, fold, number_readings
from demur.io.tables.options import ReadOptions
from demur.keywords import takes
from demur.model import Model, load
from demur.text.progress import notice
from demur.text.summary import ranks_by_share
from demur.training.calibration.calibrate import held_out_rows, outputs_and_truth
from demur.training.data import splitting
from demur.training.data.fingerprints import Fingerprint
from demur.training.evaluation import metrics
from demur.training.evaluation.chooser import chooser
from demur.training.evaluation.per_row import Standard, compare, cross_fit
from demur.training.options import EvaluateOptions
from demur.training.tasks import layout_metrics
from demur.training.tasks.base import Task
from demur.training.tasks.detect import open_for_model

MOST_GROUPS, MISSING = 200, "(missing)"


@takes(EvaluateOptions)
@np.errstate(all="ignore")
def evaluate(options: EvaluateOptions) -> dict[str, Any]:
    """Measures a model on labelled rows that it was not fitted to.

    `model` is a Model or a model file, and `data` is as for `train`. The result has the figures
    of `demur evaluate --json`. With several targets, each of those is a dict by target.
    """
    model, data, report, quiet = options.model, options.data, options.report, options.quiet
    by, ood, reading = options.by, options.ood, options.only(ReadOptions)
    if report is not None:
        check_destination(report, data, model, ood)
    loaded = model if isinstance(model, Model) else load(model, options.device)
    table = open_for_model(data, loaded.manifest, reading, lambda text: notice(text, quiet))
    groups, answered = table.grouped_by(by, "--by") if by else None, None
    if (held_out := compare_held_out(loaded, table)) is not None:
        compared, basis = held_out
    else:
        _check_rows_are_new(loaded, table, quiet)
        answered = outputs_and_truth(loaded.graph, table, np.arange(len(table)))
        compared = compare(loaded.manifest, loaded.calibration, loaded.policy, *answered)
        basis = "new"
    level = loaded.calibration.level
    figures: dict[str, Any] = {"model": loaded.name, "version": loaded.version, "level": level}
    figures |= {"basis": basis, "targets": loaded.targets}
    figures["relative_targets"] = _relative_targets(loaded, compared)
    figures |= _figures(compared, level)
    curves = {name: metrics.cut_off(lines) for name, lines in metrics.by_target(compared).items()}
    figures["cut_off"] = unless_single(curves)
    figures |= layout_metrics.figures(loaded.manifest.layout, compared)
    if groups is not None:
        named = named_groups(groups, compared["row"].to_numpy())
        figures["by"] = {n: _figures(compared.filter(lines), level) for n, lines in named.items()}
    spreads = None
    if ood is not None:
        unusual = _unusual_rows(loaded, ood, reading)
        ordinary = _by_row(compared)
        spreads = {n: (ordinary[n].to_numpy(), unusual[n].to_numpy()) for n in ordinary.columns}
        figures["ood"] = _ood_figures(spreads, unusual["defer"].to_numpy())
    if report is not None:
        from demur.training.evaluation.report import write_report

        policies = chooser(options, loaded, table, answered, figures["deferred"])
        write_report(report, loaded, table, compared, figures, spreads, policies)
    return figures


def _relative_targets(model: Model, compared: pl.DataFrame) -> list[str]:
    """Those whose errors the policy weighs as a share: of the value, or of a person's box."""
    in_box = model.policy.kind == "budget" and "box" in compared.columns
    return [n for at, n in enumerate(model.targets) if in_box or ranks_by_share(model.manifest, at)]


def _check_rows_are_new(model: Model, table: Task, quiet: bool) -> None:
    fingerprint, training = Fingerprint(table.row_hashes), model.manifest.training
    fingerprint.refuse_fitted_rows(training, table.label, copies=True)
    if share := fingerprint.fitted_share(training, training.repeat_share):
        copies = f"About {share:.0%} of these rows are copies of fitted ones"
        notice(f"{copies}, so cases that are new will do worse than this.", quiet)


def compare_held_out(
    model: Model, table: Task, standard: Standard | None = None
) -> tuple[pl.DataFrame, str] | None:
    """If the model was made from this table: its held-out rows' lines, and what they are."""
    manifest, fingerprint = model.manifest, Fingerprint(table.row_hashes)
    splits = model.calibration.split, manifest.training.split
    for split in splits:
        if split is not None and (partition := fingerprint.partition(split)) is not None:
            held, rows = held_out_rows(model.graph, table, partition, split)
            if split is splits[0]:
                compared = cross_fit(manifest, held, standard)
            else:
                fitted = model.calibration, model.policy
                compared = compare(manifest, *fitted, held.outputs, held.truth, standard)
            return _in_table(compared, rows), "backtest" if split.backtest else "held_out"
    return None


def compare_new(
    model: Model, table: Task, rows: Indices, standard: Standard | None = None
) -> pl.DataFrame:
    outputs, truth = outputs_and_truth(model.graph, table, rows)
    compared = compare(model.manifest, model.calibration, model.policy, outputs, truth, standard)
    return _in_table(compared, rows)


def _in_table(compared: pl.DataFrame, rows: Indices) -> pl.DataFrame:
    """The same lines, whose `row` is now a position in the table."""
    return compared.with_columns(row=pl.Series(rows[compared["row"].to_numpy()]))


def _figures(compared: pl.DataFrame, level: float) -> dict[str, Any]:
    targets = {
        n: metrics.target_scores(part, level) for n, part in metrics.by_target(compared).items()
    }
    return metrics.overall(compared) | {
        figure: unless_single({name: values[figure] for name, values in targets.items()})
        for figure in next(iter(targets.values()))
    }


def unless_single(by_target: dict[str, Any]) -> Any:
    return by_target if len(by_target) > 1 else next(iter(by_target.values()))


def named_groups(groups: splitting.Groups, rows: Indices) -> dict[str, Flags]:
    """Which of these rows each group has."""
    keys = pl.Series(groups.keys[rows], nan_to_null=True)
    if keys.n_unique() > MOST_GROUPS:
        raise DemurError(
            f"--by: {quoted(groups.name)} has {keys.n_unique():,} values, "
            f"and the limit is {MOST_GROUPS}"
        )

    def name(key: Any) -> str:
        if key is None:
            return MISSING
        return date_text(key) if groups.levels is None else groups.levels[int(key)]

    named = {name(key): keys.eq_missing(key).to_numpy() for key in keys.unique().sort()}
    return {name: named[name] for name in _in_order(list(named))}


def _in_order(names: list[str]) -> list[str]:
    """Numbers by their value, then text with "site 2" before "site 10", then the missing."""
    readings = {name: number_readings(fold(name)) for name in names}
    mark = max(".,", key=lambda mark: sum(mark in found for found in readings.values()))

    def place(name: str) -> tuple[Any, ...]:
        return name == MISSING, readings[name].get(mark, math.inf), natural_order(Path(fold(name)))

    return sorted(names, key=place)


def _unusual_rows(model: Model, data: Any, options: ReadOptions) -> pl.DataFrame:
    """What `_by_row` gives for labelled rows, and whether each is deferred."""
    parts, manifest = [], model.manifest
    with manifest.input.open(data, options, manifest.bytes_per_instance) as (table, read, _):
        for batch in table.batches:
            result = model.answer(rows := read(batch))
            if not len(result):
                continue
            if result.details:
                row = min(result.details)
                raise DemurError(f"{table.place(batch, row)}: {result.details[row]}")
            columns = {"novelty": result.novelty, "defer": result.defer}
            for name in metrics.SPREADS:
                if (spread := getattr(result, name)) is not None:
                    spread = spread.reshape(len(result), -1, len(model.targets))
                    if (windows := manifest.layout.windows(rows.windows)) is not None:
                        spread = spread / manifest.layout.magnitude(spread, windows)
                    columns[name] = metrics.entropy(manifest.layout.subsample(spread)).mean((1, 2))
            parts.append(pl.DataFrame(columns))
    if not parts:
        raise DemurError(f"{table.label} has no rows")
    return pl.concat(parts)


def _by_row(compared: pl.DataFrame) -> pl.DataFrame:
    """Each row's novelty, and the mean entropy of each of its spreads."""
    spreads = [name for name in metrics.SPREADS if name in compared.columns]
    entropies = {
        n: metrics.entropy(compared[n].to_numpy() / metrics.box(compared)) for n in spreads
    }
    by_row = compared.with_columns(**entropies).group_by("row", maintain_order=True)
    return by_row.agg(pl.col("novelty").first(), pl.col(spreads).mean()).drop("row")


def _ood_figures(spreads: dict[str, tuple[Floats, Floats]], defer: np.ndarray) -> dict[str, Any]:
    return {
        "rows": len(defer),
        "deferred": float(defer.mean()),
        "auroc": {name: metrics.auroc(*pair) for name, pair in spreads.items()},
        "entropy": {
            name: {"ordinary": float(np.median(inside)), "ood": float(np.median(outside))}
            for name, (inside, outside) in spreads.items()
            if name != "novelty"
        },
    }
