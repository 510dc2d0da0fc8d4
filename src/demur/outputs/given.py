"""Answers that keep another model's prediction.

The graph says where the truth lies, which may be off to one side of that prediction. The gap
counts as uncertainty, since it is the given prediction that a caller acts on.
"""

from typing import TYPE_CHECKING

import numpy as np

from demur.arrays import Floats
from demur.outputs.distribution import Distribution

if TYPE_CHECKING:
    from demur.outputs.postprocess import Estimate


def keep_given(estimate: "Estimate", given: Floats, level: float) -> None:
    """Makes an estimate of the truth into one around `given`, in place."""
    distribution = estimate.distribution
    bias = (estimate.prediction if estimate.mean is None else estimate.mean) - given
    estimate.prediction, distribution.given = given.copy(), given
    hold_given(distribution, estimate.lower, estimate.upper, level)
    part = "aleatoric" if estimate.epistemic is None else "epistemic"
    setattr(estimate, part, np.hypot(getattr(estimate, part), bias))
    if (covariance := getattr(estimate, f"{part}_covariance")) is not None:
        covariance += bias[:, :, None] * bias[:, None, :]
    estimate.uncertainty = np.hypot(estimate.uncertainty, bias)
    centres = np.stack([distribution.rough_centre(), given])
    standard_bias = np.subtract(*distribution.units.standardise(centres))
    estimate.standard_uncertainty = np.hypot(estimate.standard_uncertainty, standard_bias)


def hold_given(distribution: Distribution, lower: Floats, upper: Floats, level: float) -> None:
    """Slides an interval that leaves out the given prediction up to it, at the same coverage."""
    if distribution.given is None:
        return
    given = np.minimum(
        np.maximum(distribution.given, distribution.units.floor), distribution.units.cap
    )
    (rows,) = ((given < lower) | (given > upper)).any(axis=1).nonzero()
    if len(rows):
        distribution, given = distribution.take(rows), given[rows]
        below, above = given < lower[rows], given > upper[rows]
        share = 1 - distribution.probability_above(given)
        far_end = distribution.row_quantiles(np.where(below, share + level, share - level))
        far_end = np.clip(far_end, lower[rows], upper[rows])
        lower[rows] = np.select([below, above], [given, far_end], lower[rows])
        upper[rows] = np.select([below, above], [far_end, given], upper[rows])
