"""Each row's whole predictive distribution: its quantiles, and the chance of exceeding a value.

A residual's score is its size in total deviations or, where the graph gives a ladder of
quantiles, the logit of its level on that ladder. The calibration's curve holds the score at
each level, as the held-out rows showed it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np

from demur.arrays import Floats, Indices, Singles
from demur.manifest import Calibration, interval_levels
from demur.outputs.units import Units

_LOWER_HALF = 0.001, 0.005, 0.015, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45
LADDER_LEVELS = (*_LOWER_HALF, 0.5, *(1 - level for level in reversed(_LOWER_HALF)))
"""Model files depend on these."""


def logit(levels: Sequence[float] | Floats) -> Floats:
    return np.asarray(np.log(np.divide(levels, np.subtract(1, levels))))


def expit(logits: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-logits)))


_RUNGS = logit(LADDER_LEVELS)
_MASSES = np.diff(np.r_[0, np.convolve(LADDER_LEVELS, [0.5, 0.5], "valid"), 1])
_NORMAL = np.array(list(map(NormalDist().inv_cdf, LADDER_LEVELS)))


def widened(ladder: Singles, epistemic: Floats) -> Floats:
    """A ladder of offsets from the median, with a Gaussian uncertainty about that median added."""
    return np.asarray(np.copysign(np.hypot(ladder, epistemic[..., None] * _NORMAL), _NORMAL))


def scores_of(residuals: Floats, spread: Floats, ladder: Floats | None) -> Floats:
    if ladder is None:
        return residuals / spread
    rung = np.sum(ladder[..., 1:-1] < residuals[..., None], axis=-1)
    low, high = (np.take_along_axis(ladder, (rung + at)[..., None], -1)[..., 0] for at in (0, 1))
    return np.asarray(_RUNGS[rung] + np.diff(_RUNGS)[rung] * (residuals - low) / (high - low))


def ladder_weights(scores: Floats) -> Floats:
    """[targets, rungs, points]: a ladder times these gives the residuals that have `scores`."""
    rung = _RUNGS[1:-1].searchsorted(scores)
    share = (scores - _RUNGS[rung]) / np.diff(_RUNGS)[rung]
    rungs = np.eye(len(_RUNGS))
    return np.moveaxis(
        rungs[rung] * (1 - share[..., None]) + rungs[rung + 1] * share[..., None], 0, 2
    )


def moments(values: Floats, masses: Floats) -> tuple[Floats, Floats]:
    """The mean and the standard deviation over the first axis. It overwrites `values`."""
    points = values.reshape(len(masses), values[0].size)
    mean = masses @ points
    points -= mean
    points *= points
    return mean.reshape(values.shape[1:]), np.sqrt(masses @ points).reshape(values.shape[1:])


class Curve:
    """Between levels and scores. Beyond its ends it is flat."""

    def __init__(self, calibration: Calibration) -> None:
        self._logits, self._scores = logit(calibration.curve_levels), np.array(calibration.curve)

    def scores(self, levels: Sequence[float] | Floats) -> Floats:
        """[levels, targets]"""
        return np.column_stack([np.interp(logit(levels), self._logits, s) for s in self._scores])

    def levels(self, scores: Floats) -> Floats:
        by_target = zip(np.moveaxis(scores, -1, 0), self._scores, strict=True)
        return expit(np.stack([np.interp(s, curve, self._logits) for s, curve in by_target], -1))


@dataclass(slots=True)
class Distribution:
    """In standard units. Arrays are [rows, any sites, targets], and `ladder` has one more axis."""

    units: Units
    curve: Curve
    location: Singles
    spread: Floats
    ladder: Floats | None
    windows: Floats | None
    given: Floats | None = None
    """Another model's predictions, in the targets' units."""

    BY_ROW: ClassVar[tuple[str, ...]] = "location", "spread", "ladder", "windows", "given"

    def take(self, rows: Indices) -> Self:
        arrays: Any = {n: a[rows] for n in self.BY_ROW if (a := getattr(self, n)) is not None}
        return replace(self, **arrays)

    def offsets(self, scores: Floats, weights: Floats | None = None) -> Floats:
        """[points, rows, any sites, targets]: the residuals with `scores`, [points, targets]."""
        if self.ladder is None:
            return (
                scores[:, None] if self.spread.ndim == 2 else scores[:, None, None]
            ) * self.spread
        weights = ladder_weights(scores) if weights is None else weights
        return (self.ladder.swapaxes(0, 1) @ weights).T

    def at(self, scores: Floats, weights: Floats | None = None) -> Floats:
        """The same as values, in the targets' units."""
        standard = self.location.astype(float) + self.offsets(scores, weights)
        return self.units.restore(standard, self.windows)

    def quantiles(self, levels: Sequence[float] | Floats) -> Floats:
        return self.at(self.curve.scores(levels))

    def interval(self, level: float) -> Floats:
        lower, upper = ends = self.quantiles(interval_levels(level))
        self.hold_given(lower, upper, level)
        return ends

    def hold_given(self, lower: Floats, upper: Floats, level: float) -> None:
        """Slides an interval that leaves out a given prediction up to it, at the same coverage."""
        if self.given is None:
            return
        given = np.minimum(np.maximum(self.given, self.units.floor), self.units.cap)
        (rows,) = ((given < lower) | (given > upper)).any(axis=1).nonzero()
        if len(rows):
            outside, given = self.take(rows), given[rows]
            below, above = given < lower[rows], given > upper[rows]
            share = 1 - outside.probability_above(given)
            far_end = outside._row_quantiles(
                np.where(below, share + level, share - level).clip(0, 1)
            )
            far_end = np.fmin(np.fmax(far_end, lower[rows]), upper[rows])
            lower[rows] = np.select([below, above], [given, far_end], lower[rows])
            upper[rows] = np.select([below, above], [far_end, given], upper[rows])

    def _row_quantiles(self, levels: Floats) -> Floats:
        """At a level for each row and target."""
        scores = np.column_stack([self.curve.scores(of)[:, at] for at, of in enumerate(levels.T)])
        if self.ladder is None:
            return self.units.restore(self.location + scores * self.spread)
        offsets = np.einsum("rtk,tkr->rt", self.ladder, ladder_weights(scores))
        return self.units.restore(self.location + offsets)

    def rough_centre(self) -> Floats:
        """In the targets' units, and without the curve."""
        if self.ladder is None:
            return self.units.restore(self.location.astype(float, copy=False), self.windows)
        return moments(self._rungs(), _MASSES)[0]

    def rough_deviation(self, centre: Floats) -> Floats:
        """In the targets' units. The curve plays no part, so no held-out label does."""
        if self.ladder is None:
            return self.spread * self.units.slope(centre, self.windows)
        return moments(self._rungs(), _MASSES)[1]

    def relative_deviation(self) -> Floats:
        """Of a ladder, in standard units. A pile counts as the one value that it is."""
        return moments(self.units.standardise(self._rungs()), _MASSES)[1]

    def _rungs(self) -> Floats:
        rungs = self.location + np.moveaxis(np.asarray(self.ladder), -1, 0)
        return self.units.restore(rungs, rounded=False)

    def scores(self, standard: Floats) -> Floats:
        return scores_of(standard - self.location, self.spread, self.ladder)

    def probability_above(self, values: Floats) -> Floats:
        """`values` has one for each target."""
        units, values = self.units, np.broadcast_to(values, self.spread.shape)
        highest = units.dequantise(np.where(units.whole, np.floor(values), values), 1, self.windows)
        chances = 1 - self.curve.levels(self.scores(highest))
        return np.where(values < units.floor, 1.0, np.where(values >= units.cap, 0.0, chances))
