"""The errors of a user's model, and whether they suggest that it was connected wrongly."""

import numpy as np

from demur.arrays import Floats
from demur.text.numbers import number


def mean_errors(predicted: Floats, truth: Floats) -> Floats:
    """Each target's mean absolute error, from [rows, any sites, targets]. NaN is unknown."""
    errors = np.ma.masked_invalid(np.abs(truth - predicted)).reshape(-1, truth.shape[-1])
    return np.asarray(errors.mean(axis=0).filled(0))


def worse_than_a_constant(predicted: Floats, truth: Floats) -> str:
    """A line for the summary, or nothing."""
    spreads = mean_errors(np.ma.masked_invalid(truth).mean(axis=0).filled(0), truth)
    ratio = float(np.median(mean_errors(predicted, truth) / spreads.clip(1e-30)))
    if ratio <= 1.5:
        return ""
    return (
        f"\nYour model's errors are {number(ratio)} times those of a constant. "
        "Check that it gets its usual inputs, in their order, and answers in the targets' units."
    )
