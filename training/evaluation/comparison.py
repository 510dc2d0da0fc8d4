"""Decides whether a new model may replace an old one."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from demur.arrays import Flags, Indices
from demur.errors import DemurError, listed
from demur.io.tables.options import ReadOptions
from demur.keywords import takes
from demur.model import Model, load
from demur.text.progress import notice
from demur.text.summary import percent
from demur.training.evaluation import metrics, promises
from demur.training.evaluation.comparison_text import LABELS, SHARES, change_words
from demur.training.evaluation.evaluate import named_groups, unless_single
from demur.training.evaluation.paired import Sums, mean_of
from demur.training.evaluation.pairing import clusterings, pair
from demur.training.evaluation.per_row import Standard
from demur.training.options import CompareOptions

ALPHA, FEW_CLUSTERS = 0.05, 10
ERRORS = "mae", "rmse", "interval_score"

Figure = dict[str, Any]
Key = tuple[str, str | None]
"""A figure's name, and its target unless it belongs to whole instances."""


@takes(CompareOptions)
@np.errstate(all="ignore")
def compare(options: CompareOptions) -> dict[str, Any]:
    """Compares two models on labelled rows that neither was fitted to.

    Each is a Model or a model file, and `data` is as for `train`. The result has the figures of
    `demur compare --json`, and its `passed` says whether `new` may replace `old`.
    """
    old, new = (
        m if isinstance(m, Model) else load(m, options.device) for m in (options.old, options.new)
    )
    _check_comparable(old, new)
    said: set[str] = set()

    def say(text: str) -> None:
        """The data is read once for each model."""
        notice(text, options.quiet or text in said)
        said.add(text)

    promising = old if old.policy.tolerance or not new.policy.tolerance else new
    standard = Standard(old.calibration.level, promising.policy, promising.targets)
    pairs = pair((old, new), options.data, options.only(ReadOptions), standard, say)
    count, groups = len(pairs.rows), {}
    if options.by:
        groups = named_groups(pairs.new.table.grouped_by(options.by, "--by"), pairs.rows)
    clusters = clusterings((old, new), pairs, options)
    sums = [_sums(each.lines, count, standard.level) for each in (pairs.old, pairs.new)]
    gate = _Gate(old, new, standard, options.margin)
    alpha = ALPHA / len(old.targets)

    def figures(rows: Flags, alpha: float, group: str | None) -> dict[str, Any]:
        within = [each[rows] for each in clusters]
        found = {
            key: _figure(key[0], sums[0][key].of(rows), sums[1][key].of(rows), within, alpha)
            for key in sums[0]
        }
        gate.judge(found, float(rows.mean()), group)
        return {"rows": int(rows.sum())} | _nested(found)

    result: dict[str, Any] = {
        name: {"model": model.name, "version": model.version, "basis": answered.basis}
        for name, model, answered in (("old", old, pairs.old), ("new", new, pairs.new))
    }
    independent = min(len(np.unique(each)) for each in clusters)
    result |= {"targets": old.targets, "level": standard.level, "confidence": 1 - ALPHA}
    result |= {"clusters": independent} | figures(np.ones(count, bool), alpha, None)
    if groups:
        result["by"] = {n: figures(rows, alpha / len(groups), n) for n, rows in groups.items()}
    notes = [*gate.notes, *_cautions(old, new, independent)]
    return result | {"passed": not gate.failures, "failures": gate.failures, "notes": notes}


class _Gate:
    def __init__(self, old: Model, new: Model, standard: Standard, margin: float | None) -> None:
        self._old, self._new, self._standard, self._margin = old, new, standard, margin
        self.failures, self.notes = list(promises.dropped(old, new)), list[str]()

    def judge(self, figures: dict[Key, Figure], share: float, group: str | None) -> None:
        """The promises are for all the rows together, so a group is judged by its errors alone."""
        for (name, target), figure in figures.items():
            if figure["low"] is None or (group is not None and name not in ERRORS):
                continue
            place = f" of {target}" * (target is not None and len(self._old.targets) > 1)
            label = LABELS[name] + place + f" for {group}" * (group is not None)
            if name in ERRORS:
                usual = promises.error_margin(self._old, self._new, share)
                figure["margin"] = figure["old"] * (usual if self._margin is None else self._margin)
                figure["worse"] = figure["low"] > figure["margin"]
            elif name == "coverage":
                self._coverage(figure, label)
            elif name == "risk":
                self._risk(figure, label)
            elif name == "deferred":
                self._deferred(figure, figures.get(("risk", None)))
            if figure["worse"]:
                self.failures.append(f"{label} is worse: {change_words(name, figure)}.")

    def _coverage(self, figure: Figure, label: str) -> None:
        level = self._standard.level
        figure["margin"] = margin = promises.share_margin(self._old, self._new, level)
        if figure["new_high"] < level - margin / math.sqrt(2):
            figure["worse"] = figure["high"] < -margin
            if not figure["worse"]:
                self.notes.append(f"{label} is below the promised {percent(level)} on these rows.")

    def _risk(self, figure: Figure, label: str) -> None:
        promised = self._standard.policy.risk or 0
        if figure["new_low"] > promised:
            old_too = bool(self._old.policy.tolerance) and figure["old"] > promised
            figure["margin"] = promises.share_margin(self._old, self._new, promised) * old_too
            figure["worse"] = not old_too or figure["low"] > figure["margin"]
            self.notes.append(f"{label} is above the promised {percent(promised)} on these rows.")

    def _deferred(self, figure: Figure, risk: Figure | None) -> None:
        """More deferrals are the price of a stricter promise, or of keeping a broken one."""
        figure["margin"] = promises.deferred_margin(self._old, self._new, figure["old"])
        mends = risk is not None and (risk["old_low"] or 0) > (self._standard.policy.risk or 0)
        excused = mends or promises.promises_more(self._old, self._new)
        if figure["low"] > figure["margin"]:
            # A model that accepts nothing keeps any promise.
            figure["worse"] = not excused or (figure["new"] == 1 and not mends)
            if not figure["worse"]:
                change = change_words("deferred", figure)
                self.notes.append(f"It defers more, {change}, as the price of its promise.")


def _check_comparable(old: Model, new: Model) -> None:
    if sorted(old.targets) != sorted(new.targets):
        raise DemurError(
            f"{old.name} predicts {listed(old.targets)} and {new.name} predicts "
            f"{listed(new.targets)}, so they cannot be compared"
        )
    if old.manifest.layout.interface() != new.manifest.layout.interface():
        raise DemurError(f"{old.name} and {new.name} have their targets at other joints or sites")


def _cautions(old: Model, new: Model, clusters: int) -> Iterator[str]:
    if clusters < FEW_CLUSTERS:
        count = f"{clusters} group{'s' * (clusters > 1)} or period{'s' * (clusters > 1)}"
        yield f"These rows come from only {count}, so they say little about others."
    before, after = ((model.manifest.input.interface(), model.targets) for model in (old, new))
    if before != after:
        yield "Its inputs or the order of its targets differ, so a server takes it only at a start."


def _sums(lines: pl.DataFrame, count: int, level: float) -> dict[Key, Sums]:
    def summed(part: pl.DataFrame, values: np.ndarray, counted: Flags | None = None) -> Sums:
        kept = np.isfinite(values) if counted is None else np.isfinite(values) & counted
        row = part["row"].to_numpy()[kept]
        return Sums(*(np.bincount(row, each, count).astype(float) for each in (values[kept], None)))

    found: dict[Key, Sums] = {}
    for target, part in metrics.by_target(lines).items():
        errors, outside, scores = metrics.losses(part, level)
        found["mae", target], found["rmse", target] = summed(part, errors), summed(part, errors**2)
        found["mae_accepted", target] = summed(part, errors, part["code"].to_numpy() == 0)
        found["interval_score", target] = summed(part, scores)
        found["coverage", target] = summed(part, outside == 0)
    rows = lines.unique("row", keep="first")
    accepted = rows["code"].to_numpy() == 0
    found["deferred", None] = summed(rows, ~accepted)
    if "missed" in rows.columns:
        found["risk", None] = summed(rows, rows["missed"].to_numpy(), accepted)
    return found


def _figure(name: str, old: Sums, new: Sums, clusters: Sequence[Indices], alpha: float) -> Figure:
    means = {"old": mean_of(old, name in SHARES), "new": mean_of(new, name in SHARES)}
    if name == "rmse":
        means = {side: None if mean is None else mean.root() for side, mean in means.items()}
    before, after = means.values()
    means["difference"] = None if before is None or after is None else after - before
    figure: Figure = {}
    for side, mean in means.items():
        low, high = (math.nan, math.nan) if mean is None else mean.bounds(clusters, alpha)
        prefix = "" if side == "difference" else f"{side}_"
        values = {side: math.nan if mean is None else mean.value}
        values |= {f"{prefix}low": low, f"{prefix}high": high}
        figure |= {key: float(v) if math.isfinite(v) else None for key, v in values.items()}
    return figure | {"margin": None, "worse": False}


def _nested(figures: dict[Key, Figure]) -> dict[str, Any]:
    """With several targets, a figure of each is a dict by target, as in `evaluate`."""
    by_name: dict[str, dict[Any, Figure]] = {}
    for (name, target), figure in figures.items():
        by_name.setdefault(name, {})[target] = figure
    return {name: unless_single(by_target) for name, by_target in by_name.items()}
