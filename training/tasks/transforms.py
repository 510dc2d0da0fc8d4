"""Describes each target, and chooses a transform for skewed ones such as prices and counts."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from demur.arrays import Floats, Indices
from demur.errors import DemurError, quoted
from demur.inputs.columns import NumberColumn
from demur.manifest import Target, Transform
from demur.methods import method_named
from demur.outputs.units import Units
from demur.training.data.column_stats import trimmed
from demur.training.data.labelled import Labelled
from demur.training.options import FitOptions
from demur.training.tasks.encoded import EncodedTask
from demur.training.tasks.pilot import PilotTask

POWERS = {"none": 1.0, "sqrt": 0.5, "log": 0.0}
SKEWED = 0.5
# In nats a row. Around a given prediction, errors stay in the target's units for a smaller gain.
WORTH_A_TRANSFORM = 0.1
PILED_SHARE, BOUND_SHARE = 0.1, 0.01
LEAST_UNEXPLAINED, LONGER_TAIL, LONGER_FAR_TAIL = 0.02, 0.2, 0.35


def candidates(column: NumberColumn, values: Floats, transform: str) -> list[Target]:
    """The target under each transform worth trying. The first is the one to fall back on."""
    name, values = column.name, values[~np.isnan(values)]
    if len(values) < 2 or values.min() == values.max():
        raise DemurError(f"the target {quoted(name)} has one value or none, so nothing to learn")
    core, low, high = trimmed(values), float(values.min()), float(values.max())
    powers = [POWERS.get(transform, 1.0)]
    if powers != [1] and low < 0:
        raise DemurError(f"--transform {transform}: the target {quoted(name)} has negative values")
    # Where the offset dwarfs the spread, a transform would be all but a straight line.
    if transform == "auto" and 0 <= low < 3 * core.std() and stats.skew(core / high) > SKEWED:
        powers = list(POWERS.values())
    at_low, at_high = np.mean(values == low), np.mean(values == high)
    bound_share = max(BOUND_SHARE, 10 / len(values))
    shared = {
        "name": name,
        "missing": column.missing,
        "percent": column.percent,
        "unit": column.unit,
        "seen": (low, high),
        "floor": low if at_low >= bound_share else 0.0 if low >= 0 else None,
        "cap": high if at_high >= bound_share else None,
        "piled": max(at_low, at_high, np.mean(values == np.median(values)) / 5) >= PILED_SHARE,
    }
    found = []
    for power in powers:
        curve = None
        if power != 1:
            shift = 0.0 if low else float(np.quantile(values[values > 0], 0.02))
            curve = Transform(power=power, shift=shift, low=low, high=high)
        plain = Target(**shared, transform=curve, center=0, scale=1)
        curved = Units([plain]).standardise(core[:, None])
        spread = {"center": float(curved.mean()), "scale": float(curved.std())}
        found.append(plain.model_copy(update=spread))
    return found


def around_given(choices: Sequence[Target], values: Floats, given: Floats) -> list[Target]:
    """The same, standardised by the errors of a given prediction, which the graph then learns."""
    known, found = ~np.isnan(values), []
    for target in choices:
        units = Units([target.model_copy(update={"center": 0, "scale": 1})])
        errors = trimmed(units.standardise(values[known, None]) - units.anchor(given[known, None]))
        if not errors.std():
            raise DemurError(
                f"the predictions of {quoted(target.name)} follow it exactly; "
                "give rows that the model was not trained on"
            )
        spread = {"center": float(errors.mean()), "scale": float(errors.std())}
        found.append(target.model_copy(update=spread))
    return found


def choose(
    candidates: Sequence[Sequence[Target]],
    task: EncodedTask,
    table: Labelled,
    rows: Indices,
    groups: Indices,
    options: FitOptions,
) -> list[Target]:
    """One short fit predicts every candidate at once; the likelihood of left-out rows decides.

    Where even the winner's errors are lopsided, the targets get a ladder of quantiles.
    """
    truth, given = table.targets, table.predictions
    may_be_lopsided = method_named(options.method).quantile_head and not options.multivariate
    targets, lopsided = [choices[0] for choices in candidates], False
    if may_be_lopsided or any(len(choices) > 1 for choices in candidates):
        every = [target for choices in candidates for target in choices]
        owner = np.repeat(np.arange(len(candidates)), [len(choices) for choices in candidates])
        units, values = Units(every), truth[:, owner]
        anchor = 0 if given is None else units.anchor(given[:, owner])
        pilot = PilotTask(task.inputs, task.waved, units.standardise(values) - anchor)
        residuals, widths, left_out = pilot.errors(rows, groups, options.seed)
        # Each candidate gets its best overall width, and a few wild rows do not decide.
        distances = np.minimum(np.square(residuals / widths), 25)[left_out]
        misfit = np.ma.masked_invalid(distances).mean(axis=0).filled(1)
        volume = np.log(widths[left_out] * units.slope(values[left_out]))
        nll = (distances / misfit + np.log(misfit)) / 2 + volume
        least_gain = 0 if given is None else WORTH_A_TRANSFORM
        for at, choices in enumerate(candidates):
            if _is_piled(choices[0], truth[rows, at]):
                # A likelihood rewards whichever transform squeezes the pile most.
                targets[at], lopsided = choices[min(given is None, len(choices) - 1)], True
            else:
                targets[at] = _clear_winner(choices, nll[:, owner == at], least_gain)
                best = every.index(targets[at])
                lopsided |= _is_skewed(residuals[rows, best], widths[rows, best])
    lopsided = bool(lopsided and may_be_lopsided)
    whole = [lopsided and not np.nan_to_num(values % 1).any() for values in truth.T]
    return [
        target.model_copy(update={"has_mean": True, "lopsided": lopsided, "whole": is_whole})
        for target, is_whole in zip(targets, whole, strict=True)
    ]


def _is_piled(target: Target, values: Floats) -> bool:
    known = values[~np.isnan(values)]
    return any(np.mean(known == bound) >= PILED_SHARE for bound in (target.floor, target.cap))


def _is_skewed(residuals: Floats, widths: Floats) -> bool:
    """Whether one tail is much longer. Small errors are the pilot's own, and are not judged."""
    known = ~np.isnan(residuals)
    if np.square(residuals[known]).mean() < LEAST_UNEXPLAINED:
        return False
    scores, rows = (residuals / widths)[known], known.sum()
    for tail, least in ((0.05, LONGER_TAIL), (max(0.01, min(0.05, 8 / rows)), LONGER_FAR_TAIL)):
        low, middle, high = np.quantile(scores, [tail, 0.5, 1 - tail])
        if abs(low + high - 2 * middle) > (least + 0.55 / np.sqrt(tail * rows)) * (high - low):
            return True
    return False


def _clear_winner(choices: Sequence[Target], nll: Floats, least_gain: float) -> Target:
    gains = (nll[:, :1] - nll)[~np.isnan(nll[:, 0])]
    if len(gains) < 2:
        return choices[0]
    assured = gains.mean(axis=0) - stats.sem(gains, axis=0)
    assured[1:] -= least_gain
    return choices[int(np.argmax(np.nan_to_num(assured)))]
