"""Answers that keep another model's prediction.

The graph says where the truth lies, which may be off to one side of that prediction. The gap
counts as uncertainty, since it is the given prediction that a caller acts on.
"""

from typing import TYPE_CHECKING

import numpy as np

from demur.arrays import Floats

if TYPE_CHECKING:
    from demur.outputs.postprocess import Estimate


def keep_given(estimate: "Estimate", given: Floats, level: float) -> None:
    """Makes an estimate of the truth into one around `given`, in place."""
    distribution = estimate.distribution
    bias = (estimate.prediction if estimate.mean is None else estimate.mean) - given
    estimate.prediction, distribution.given = given.copy(), given
    distribution.hold_given(estimate.lower, estimate.upper, level)
    part = "aleatoric" if estimate.epistemic is None else "epistemic"
    setattr(estimate, part, np.hypot(getattr(estimate, part), bias))
    if (covariance := getattr(estimate, f"{part}_covariance")) is not None:
        covariance += bias[:, :, None] * bias[:, None, :]
    estimate.uncertainty = np.hypot(estimate.uncertainty, bias)
    centres = np.stack([distribution.rough_centre(), given])
    standard_bias = np.subtract(*distribution.units.standardise(centres))
    estimate.standard_uncertainty = np.hypot(estimate.standard_uncertainty, standard_bias)
