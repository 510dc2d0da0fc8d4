"""The graph's outputs to calibrated estimates, in float64 and in the targets' units."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from demur.arrays import Codes, Flags, Floats, Indices, Singles, compact
from demur.inputs.columns import Problem
from demur.manifest import Calibration, Target, interval_levels
from demur.outputs.distribution import (
    Curve,
    Distribution,
    expit,
    ladder_weights,
    logit,
    moments,
    widened,
)
from demur.outputs.given import keep_given
from demur.outputs.layouts import Layout, Numbers
from demur.outputs.units import Units

_BY_SITE = ("location", "aleatoric", "epistemic", "ladder")
_CONTEXT = ("unseen_cells", "widening", "new_group", "horizon", "given")
_BY_ROW = ("novelty", "input_novelty", "novel_cells", "windows", "group", *_CONTEXT)
# Moments are sums over quantiles this far apart, as logits, and no further out than this.
# A smooth distribution needs few. One with steps and piles needs many.
SMOOTH_STEP, ROUGH_STEP, FURTHEST = 2.0, 0.125, 7.0
VALUES_AT_ONCE = 2_000_000
_NUMBERS = Numbers()


@dataclass(slots=True)
class Outputs:
    """What the graph says, before calibration.

    `location` is [rows, targets], or [rows, sites, targets]. The variances are too, with one
    more axis for a multivariate model, and None for a part that the method does not estimate.
    """

    CALIBRATED: ClassVar[tuple[str, ...]] = (*_BY_SITE, "novelty")
    """The graph's outputs that calibration needs."""

    location: np.ndarray
    novelty: Singles
    aleatoric: Singles | None = None
    epistemic: Singles | None = None
    ladder: Singles | None = None
    """[rows, targets, rungs]: a lopsided target's quantiles, less its median."""
    input_novelty: Singles | None = None
    novel_cells: Flags | None = None
    problems: dict[int, Problem] = field(default_factory=dict)
    layout: Layout = _NUMBERS
    windows: Floats | None = None
    """Where the targets are places in an image: the part of it that each row's -1 to 1 spans."""
    unseen_cells: Flags | None = None
    """[rows, columns]: categories that are rare or new. `widening` is what they cost each row."""
    widening: Floats | None = None
    new_group: Flags | None = None
    horizon: Floats | None = None
    """Seconds past the last training date."""
    given: Floats | None = None
    """Another model's predictions, which the answers keep. See `anchored`."""
    inputs: Mapping[str, np.ndarray] | None = None
    """Of the graph, to explain a deferral by."""
    group: Codes | None = None
    """For calibration: each held-out row's group, if there are only a few."""

    def __len__(self) -> int:
        return len(self.location)

    def anchored(self, units: Units) -> Self:
        """The graph gives its location from any given prediction. This adds that, in float64."""
        if self.given is not None:
            self.location = self.location + units.anchor(self.given)
        return self

    def take(self, rows: Indices) -> Self:
        problems = {new: self.problems[old] for new, old in enumerate(rows) if old in self.problems}
        return replace(
            self._each(_BY_SITE + _BY_ROW, lambda a: a[rows]), problems=problems, inputs=None
        )

    def subsampled(self) -> Self:
        sampled = self._each(_BY_SITE, lambda a: self.layout.subsample(a).copy())
        return replace(sampled, inputs=None)

    def arrays(self) -> dict[str, Any]:
        return {n: a for n in _BY_SITE + _BY_ROW if (a := getattr(self, n)) is not None}

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Of rows that had no problems."""
        if ruled := [part.novel_cells for part in parts if part.novel_cells is not None]:
            for part in parts:
                if part.novel_cells is None:
                    part.novel_cells = np.zeros((len(part), ruled[0].shape[1]), bool)
        names = set.intersection(*(set(part.arrays()) for part in parts))
        arrays: Any = {n: np.concatenate([getattr(part, n) for part in parts]) for n in names}
        return cls(**arrays, layout=parts[0].layout)

    @property
    def novel_by_rule(self) -> Flags:
        if self.novel_cells is None:
            return np.zeros(len(self), bool)
        return np.asarray(self.novel_cells.any(axis=1))

    def stretch(self, calibration: Calibration) -> Floats | None:
        """How much wider each row's answer is for an unseen category, or for its date."""
        stretch = None if self.widening is None else self.widening[:, None]
        if stretch is not None and self.new_group is not None and calibration.new_group_scale:
            stretch = stretch * np.where(self.new_group[:, None], calibration.new_group_scale, 1)
        if self.horizon is not None and calibration.drift_scale:
            drift = np.sqrt(1 + calibration.drift_rate * self.horizon)[:, None]
            stretch = drift * calibration.drift_scale * (1 if stretch is None else stretch)
        return stretch

    def deviation(self, variance: Singles | None, scale: Floats) -> Floats | None:
        if variance is None:
            return None
        joint = variance.ndim > self.location.ndim
        root: Floats = np.sqrt(variance.diagonal(0, -2, -1) if joint else variance).astype(float)
        return root * scale

    def covariance(
        self, variance: Singles | None, scale: Floats, gain: Floats | float = 1
    ) -> Floats | None:
        if variance is None or variance.ndim == self.location.ndim:
            return None
        scale = scale * gain
        return np.asarray(variance * (scale[..., :, None] * scale[..., None, :]))

    def _each(self, names: Sequence[str], change: Callable[[np.ndarray], np.ndarray]) -> Self:
        arrays: Any = {n: change(a) for n in names if (a := getattr(self, n)) is not None}
        return replace(self, **arrays)


@dataclass(slots=True)
class Estimate:
    """Arrays have the shape of the graph's location, but for `novelty` and the covariances."""

    prediction: Floats
    mean: Floats | None
    lower: Floats
    upper: Floats
    aleatoric: Floats | None
    epistemic: Floats | None
    uncertainty: Floats
    """Total standard deviation."""
    standard_uncertainty: Floats
    """The network's own, before any stretch, in standardised and transformed units."""
    novelty: Floats
    aleatoric_covariance: Floats | None
    epistemic_covariance: Floats | None
    layout: Layout
    distribution: Distribution
    new_group: Flags | None
    scores: Floats | None = None
    """What a tolerance policy's threshold was applied to, once it has decided."""


class Postprocessor:
    def __init__(self, targets: Sequence[Target], calibration: Calibration) -> None:
        self.units, self._curve, self._calibration = Units(targets), Curve(calibration), calibration
        self._scales = compact(calibration.aleatoric_scale), compact(calibration.epistemic_scale)
        self._ranks = np.array(calibration.novelty_ranks, np.float32)
        self._shares = np.arange(len(self._ranks) + 1) / len(self._ranks)
        self._has_mean, lopsided = targets[0].has_mean, targets[0].lopsided
        levels, self._masses = [0.5, *interval_levels(calibration.level)], None
        if self._has_mean and any(t.transform or t.piled or t.lopsided for t in targets):
            step = ROUGH_STEP if lopsided or any(t.piled for t in targets) else SMOOTH_STEP
            nodes = expit(step * np.arange(-(FURTHEST // step), FURTHEST // step + 1))
            levels, self._masses = [*levels, *nodes], nodes * (1 - nodes) / (nodes @ (1 - nodes))
        self._scores = self._curve.scores(levels)
        if not lopsided:
            self._scores[0] = 0
        elif not calibration.refutes_ladder:
            # A few held-out rows say little about the far tails, on which a mean depends.
            self._scores[3:] = logit(levels[3:])[:, None]
        self._weights = ladder_weights(self._scores) if lopsided else None
        self.most_rows = VALUES_AT_ONCE // self._scores.size

    def estimate(self, outputs: Outputs) -> Estimate:
        scales, windows = self._scales, outputs.windows
        aleatoric = outputs.deviation(outputs.aleatoric, scales[0])
        epistemic = outputs.deviation(outputs.epistemic, scales[1])
        parts = [part for part in (aleatoric, epistemic) if part is not None]
        spread = total = np.hypot(*parts) if len(parts) == 2 else parts[0]
        ladder = None if outputs.ladder is None else widened(outputs.ladder, parts[-1])
        if (stretch := outputs.stretch(self._calibration)) is not None:
            spread, ladder = (
                total * stretch,
                None if ladder is None else ladder * stretch[..., None],
            )
        distribution = Distribution(
            self.units, self._curve, outputs.location, spread, ladder, windows
        )
        values = distribution.at(self._scores, self._weights)
        mean, slope = self._moments(values, spread, windows)
        if ladder is not None:
            total = distribution.relative_deviation() * total / spread
        gains = [slope, slope]
        if stretch is not None:
            gains = [slope * gain for gain in _shares(parts, spread, stretch)]
        novelty = self._shares.take(self._ranks.searchsorted(outputs.novelty))
        if outputs.novel_cells is not None:
            novelty[outputs.novel_by_rule] = 1
        estimate = Estimate(
            values[0],
            mean,
            values[1],
            values[2],
            None if aleatoric is None else aleatoric * gains[0],
            None if epistemic is None else epistemic * gains[1],
            spread * slope,
            total,
            novelty,
            outputs.covariance(outputs.aleatoric, scales[0], gains[0]),
            outputs.covariance(outputs.epistemic, scales[1], gains[1]),
            outputs.layout,
            distribution,
            outputs.new_group,
        )
        if outputs.given is not None:
            keep_given(estimate, outputs.given, self._calibration.level)
        return estimate

    def _moments(
        self, values: Floats, spread: Floats, windows: Floats | None
    ) -> tuple[Floats | None, Floats]:
        """The mean, and the standard deviation over `spread`."""
        if self._masses is None:
            median = values[0]
            return median if self._has_mean else None, self.units.slope(median, windows)
        mean, deviation = moments(values[3:], self._masses)
        return mean, deviation / spread


def _shares(parts: Sequence[Floats], spread: Floats, stretch: Floats) -> tuple[Floats, Floats]:
    """A gain for each part. What a stretch adds is ignorance, not noise, so it is epistemic."""
    if len(parts) == 1:
        return stretch, stretch
    gain = np.minimum(stretch, 1)
    return gain, np.sqrt(np.abs(spread**2 - (gain * parts[0]) ** 2)) / np.maximum(parts[1], 1e-30)
