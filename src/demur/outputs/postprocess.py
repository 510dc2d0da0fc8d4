"""The graph's outputs to calibrated estimates, in float64 and in the targets' units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from demur.arrays import Flags, Floats, Indices, Singles
from demur.inputs.columns import Problem
from demur.manifest import Calibration, Target
from demur.outputs.layouts import Layout, Numbers
from demur.outputs.units import Units

_BY_SITE = ("location", "aleatoric", "epistemic")
_BY_ROW = ("novelty", "input_novelty", "novel_cells", "windows")
_NUMBERS = Numbers()


@dataclass(slots=True)
class Outputs:
    """What the graph says, before calibration.

    `location` is [rows, targets], or [rows, sites, targets]. The variances are too, with one
    more axis for a multivariate model, and None for a part that the method does not estimate.
    """

    location: Singles
    novelty: Singles
    aleatoric: Singles | None = None
    epistemic: Singles | None = None
    input_novelty: Singles | None = None
    novel_cells: Flags | None = None
    problems: dict[int, Problem] = field(default_factory=dict)
    layout: Layout = _NUMBERS
    windows: Floats | None = None
    """Where the targets are places in an image: the part of it that each row's -1 to 1 spans."""

    def __len__(self) -> int:
        return len(self.location)

    def take(self, rows: Indices) -> Self:
        problems = {new: self.problems[old] for new, old in enumerate(rows) if old in self.problems}
        return replace(self._each(_BY_SITE + _BY_ROW, lambda a: a[rows]), problems=problems)

    def subsampled(self) -> Self:
        return self._each(_BY_SITE, lambda a: self.layout.subsample(a).copy())

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Of rows that had no problems."""
        if ruled := [part.novel_cells for part in parts if part.novel_cells is not None]:
            for part in parts:
                if part.novel_cells is None:
                    part.novel_cells = np.zeros((len(part), ruled[0].shape[1]), bool)
        names = [name for name in _BY_SITE + _BY_ROW if getattr(parts[0], name) is not None]
        arrays: Any = {n: np.concatenate([getattr(part, n) for part in parts]) for n in names}
        return replace(parts[0], **arrays)

    @property
    def novel_by_rule(self) -> Flags:
        if self.novel_cells is None:
            return np.zeros(len(self), bool)
        return np.asarray(self.novel_cells.any(axis=1))

    def deviation(self, variance: Singles | None, scale: Floats) -> Floats | None:
        if variance is None:
            return None
        joint = variance.ndim > self.location.ndim
        return np.sqrt(variance.diagonal(0, -2, -1) if joint else variance) * scale

    def covariance(self, variance: Singles | None, scale: Floats) -> Floats | None:
        if variance is None or variance.ndim == self.location.ndim:
            return None
        return np.asarray(variance * (scale[..., :, None] * scale[..., None, :]))

    def _each(self, names: Sequence[str], change: Callable[[np.ndarray], np.ndarray]) -> Self:
        arrays: Any = {n: change(a) for n in names if (a := getattr(self, n)) is not None}
        return replace(self, **arrays)


@dataclass(slots=True)
class Estimate:
    """Arrays have the shape of the graph's location, but for `novelty` and the covariances."""

    prediction: Floats
    lower: Floats
    upper: Floats
    aleatoric: Floats | None
    epistemic: Floats | None
    uncertainty: Floats
    """Total standard deviation."""
    standard_uncertainty: Floats
    """The same in standardised, transformed units."""
    novelty: Floats
    aleatoric_covariance: Floats | None
    epistemic_covariance: Floats | None
    layout: Layout
    windows: Floats | None


class Postprocessor:
    def __init__(self, targets: Sequence[Target], calibration: Calibration) -> None:
        self.units = Units(targets)
        self._aleatoric_scale = np.array(calibration.aleatoric_scale)
        self._epistemic_scale = np.array(calibration.epistemic_scale)
        self._offsets = np.array([0, -1, 1])[:, None, None] * np.array(calibration.quantile)
        self._ranks = np.array(calibration.novelty_ranks, np.float32)

    def estimate(self, outputs: Outputs) -> Estimate:
        aleatoric = outputs.deviation(outputs.aleatoric, self._aleatoric_scale)
        epistemic = outputs.deviation(outputs.epistemic, self._epistemic_scale)
        parts = [part for part in (aleatoric, epistemic) if part is not None]
        total = np.hypot(*parts) if len(parts) == 2 else parts[0]
        offsets = outputs.layout.per_site(self._offsets)
        bounds = self.units.restore(outputs.location + offsets * total, outputs.windows)
        slope = self.units.slope(bounds[0], outputs.windows)
        novelty = self._ranks.searchsorted(outputs.novelty) / len(self._ranks)
        if outputs.novel_cells is not None:
            novelty[outputs.novel_by_rule] = 1
        return Estimate(
            bounds[0],
            bounds[1],
            bounds[2],
            None if aleatoric is None else aleatoric * slope,
            None if epistemic is None else epistemic * slope,
            total * slope,
            total,
            novelty,
            outputs.covariance(outputs.aleatoric, self._aleatoric_scale * slope),
            outputs.covariance(outputs.epistemic, self._epistemic_scale * slope),
            outputs.layout,
            outputs.windows,
        )
