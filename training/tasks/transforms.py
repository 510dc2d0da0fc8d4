"""Describes each target, and chooses a transform for skewed ones such as prices and counts."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from demur.arrays import Floats, Indices
from demur.errors import DemurError, quoted
from demur.inputs.columns import NumberColumn
from demur.manifest import Target, Transform
from demur.outputs.units import Units
from demur.training.data.column_stats import trimmed
from demur.training.tasks.encoded import EncodedTask
from demur.training.tasks.pilot import PilotTask

POWERS = {"none": 1.0, "sqrt": 0.5, "log": 0.0}
SKEWED = 0.5
PILED_SHARE, BOUND_SHARE = 0.1, 0.01
PILOT_ROWS = 20_000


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


def choose(
    options: Sequence[Sequence[Target]],
    task: EncodedTask,
    truth: Floats,
    rows: Indices,
    groups: Indices,
    seed: int,
) -> list[Target]:
    """One short fit predicts every candidate at once; the likelihood of left-out rows decides."""
    if all(len(choices) == 1 for choices in options):
        return [choices[0] for choices in options]
    rows = np.random.default_rng(seed).permutation(rows)[:PILOT_ROWS]
    owner = np.repeat(np.arange(len(options)), [len(choices) for choices in options])
    units, truth = Units([t for choices in options for t in choices]), truth[rows][:, owner]
    pilot = PilotTask(task.inputs[rows], task.waved, units.standardise(truth))
    left_out, residuals, widths = pilot.left_out(groups[rows], seed)
    # Each candidate gets its best overall width, and a few wild rows do not decide.
    distances = np.minimum(np.square(residuals / widths), 25)
    misfit = np.ma.masked_invalid(distances).mean(axis=0).filled(1)
    nll = (distances / misfit + np.log(misfit)) / 2 + np.log(widths * units.slope(truth[left_out]))
    return [_clear_winner(choices, nll[:, owner == at]) for at, choices in enumerate(options)]


def _clear_winner(choices: Sequence[Target], nll: Floats) -> Target:
    gains = (nll[:, :1] - nll)[~np.isnan(nll[:, 0])]
    if len(gains) < 2:
        return choices[0]
    assured = gains.mean(axis=0) - stats.sem(gains, axis=0)
    return choices[int(np.argmax(np.nan_to_num(assured)))]
