"""Moves a model's intervals and tightens its threshold. Predictions stay as they are."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import msgspec
import numpy as np

from demur.arrays import Floats, Indices
from demur.manifest import Manifest, interval_levels
from demur.outputs.distribution import Distribution, expit, logit
from demur.outputs.units import Units
from demur.policy import ACCEPTED, DRIFT
from demur.predictions import Predictions

# In standard units: what stands in for the half-width of an interval that is a single value.
LEAST_UNIT = 0.1
# A search for a level starts between these logits, about one in a million from either end.
FURTHEST, HALVINGS = 13.8, 24


class Adjustment(msgspec.Struct, frozen=True):
    id: str
    lower: list[float]
    upper: list[float]
    """By target: how far that end moves up, in half-widths of the model's own interval."""
    median: list[float]
    """How far the outcomes' median is above the prediction, in the same units."""
    threshold: float | None
    """A case whose score is above this is deferred as `drift`."""
    aims: list[float]
    """The rates of misses that it was set for: below and above by target, and then the risk."""


def half_widths(units: Units, lower: Floats, upper: Floats) -> Floats:
    return np.where(upper > lower, (upper - lower) / 2, LEAST_UNIT * units.slope(lower))


class Adjuster:
    def __init__(self, manifest: Manifest, level: float) -> None:
        self._units, self._end = Units(manifest.targets), float(logit([(1 + level) / 2])[0])
        self._shape = -1, *manifest.layout.axes, len(manifest.targets)

    @np.errstate(all="ignore")
    def apply(self, result: Predictions, adjustment: Adjustment) -> Predictions:
        units, shape = self._units, result.lower.shape
        lower, upper = result.lower.reshape(self._shape), result.upper.reshape(self._shape)
        unit = half_widths(units, lower, upper)
        down, up = (_rounded(units, unit * end) for end in (adjustment.lower, adjustment.upper))
        # A floor or a cap stops the interval, and does not squeeze it.
        down = np.maximum(down, units.floor - lower)
        up = np.minimum(np.maximum(up, down), units.cap - upper)
        down = np.minimum(down, up)
        codes, distribution = result.codes, result.distribution
        if adjustment.threshold is not None and result.scores is not None:
            codes = codes.copy()
            codes[(codes == ACCEPTED) & (result.scores.max(axis=1) > adjustment.threshold)] = DRIFT
        if distribution is not None:
            median = result.prediction.reshape(self._shape) + unit * adjustment.median
            shift = np.clip(median - distribution.quantiles([0.5])[0], down, up)
            distribution = Adjusted(
                **{field.name: getattr(distribution, field.name) for field in fields(distribution)},
                shift=shift,
                tilts=np.stack([shift - down, up - shift], axis=-1) / self._end,
            )
        return replace(
            result,
            lower=(lower + down).reshape(shape),
            upper=(upper + up).reshape(shape),
            codes=codes,
            distribution=distribution,
            adjustment=adjustment.id,
        )


@dataclass(kw_only=True)
class Adjusted(Distribution):
    """Each quantile moves by `shift`, plus a tilt times its level's logit."""

    shift: Floats
    tilts: Floats
    """Its last axis has the one below the median, and the one above."""

    def take(self, rows: Indices) -> Self:
        return replace(super().take(rows), shift=self.shift[rows], tilts=self.tilts[rows])

    def quantiles(self, levels: Sequence[float] | Floats) -> Floats:
        return self._moved(super().quantiles(levels), levels)

    def interval(self, level: float) -> Floats:
        plain = Distribution(**{f.name: getattr(self, f.name) for f in fields(Distribution)})
        return self._moved(plain.interval(level), interval_levels(level))

    def _moved(self, quantiles: Floats, levels: Sequence[float] | Floats) -> Floats:
        moves = self._moves(logit(levels).reshape(-1, *(1 for _ in self.shift.shape)))
        return np.clip(quantiles + moves, self.units.floor, self.units.cap)

    def _moves(self, logits: Floats) -> Floats:
        tilt = np.where(logits < 0, self.tilts[..., 0], self.tilts[..., 1])
        return _rounded(self.units, self.shift + logits * tilt)

    def probability_above(self, values: Floats) -> Floats:
        logits, step = np.zeros_like(self.shift), FURTHEST
        for _ in range(HALVINGS):
            higher = super().probability_above(values - self._moves(logits)) < expit(-logits)
            logits += np.where(higher, step := step / 2, -step)
        chances = np.where(np.isnan(values), np.nan, expit(-logits))
        return np.where(
            values < self.units.floor, 1, np.where(values >= self.units.cap, 0, chances)
        )


def _rounded(units: Units, moves: Floats) -> Floats:
    return np.where(units.whole, np.rint(moves), moves)
