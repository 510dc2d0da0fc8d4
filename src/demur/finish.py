"""The graph's outputs to calibrated estimates, in float64 and in the targets' units."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from demur.arrays import Flags, Floats, Indices, Singles
from demur.columns import Problem
from demur.manifest import Calibration, Target
from demur.targets import Units


@dataclass(slots=True)
class Outputs:
    """What the graph says, before calibration.

    `location` is [rows, targets]. The variances are too, or [rows, targets, targets] for a
    multivariate model, and None for a part that the method does not estimate.
    """

    location: Singles
    novelty: Singles
    aleatoric: Singles | None = None
    epistemic: Singles | None = None
    input_novelty: Singles | None = None
    novel_cells: Flags | None = None
    problems: dict[int, Problem] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.location)

    def take(self, rows: Indices) -> Self:
        names = ("location", "novelty", "aleatoric", "epistemic", "input_novelty", "novel_cells")
        arrays = {name: getattr(self, name) for name in names}
        problems = {new: self.problems[old] for new, old in enumerate(rows) if old in self.problems}
        return replace(
            self, problems=problems, **{n: a[rows] for n, a in arrays.items() if a is not None}
        )

    @property
    def novel_by_rule(self) -> Flags:
        if self.novel_cells is None:
            return np.zeros(len(self), bool)
        return np.asarray(self.novel_cells.any(axis=1))


@dataclass(slots=True)
class Estimate:
    """Arrays are [rows, targets], but for `novelty` and the covariances."""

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
    aleatoric_covariance: Floats | None = None
    epistemic_covariance: Floats | None = None


class Finisher:
    def __init__(self, targets: Sequence[Target], calibration: Calibration) -> None:
        self.units = Units(targets)
        self._aleatoric_scale = np.array(calibration.aleatoric_scale)
        self._epistemic_scale = np.array(calibration.epistemic_scale)
        self._offsets = np.array([0, -1, 1])[:, None, None] * np.array(calibration.quantile)
        self._ranks = np.array(calibration.novelty_ranks, np.float32)

    def estimate(self, outputs: Outputs) -> Estimate:
        aleatoric = deviation(outputs.aleatoric, self._aleatoric_scale)
        epistemic = deviation(outputs.epistemic, self._epistemic_scale)
        parts = [part for part in (aleatoric, epistemic) if part is not None]
        total = np.hypot(*parts) if len(parts) == 2 else parts[0]
        bounds = self.units.restore(outputs.location + self._offsets * total)
        slope = self.units.slope(bounds[0])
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
            covariance(outputs.aleatoric, self._aleatoric_scale, slope),
            covariance(outputs.epistemic, self._epistemic_scale, slope),
        )


def deviation(variance: Singles | None, scale: Floats) -> Floats | None:
    if variance is None:
        return None
    return np.sqrt(variance if variance.ndim == 2 else variance.diagonal(0, 1, 2)) * scale


def covariance(variance: Singles | None, scale: Floats, slope: Floats) -> Floats | None:
    if variance is None or variance.ndim == 2:
        return None
    scale = scale * slope
    return np.asarray(variance * (scale[..., :, None] * scale[..., None, :]))
