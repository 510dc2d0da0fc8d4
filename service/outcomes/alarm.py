"""Tells when misses have become more frequent than promised. It may be asked after every outcome.

It is an e-detector (Shin, Ramdas and Rinaldo): the sum, over every moment at which the change
might have begun, of the likelihood ratio of all outcomes since.
"""

import math

import numpy as np

from demur.arrays import Floats

THRESHOLD = 1_000_000
"""A model that keeps its promise has at least this many outcomes, on average, to a false alarm."""
ODDS_RATIOS = np.array([1.6, 2.8, 6, 16])
"""The changes that it looks for."""


def is_refuted(misses: Floats, rate: float) -> bool:
    """`misses` is [outcomes, targets], in order. Each is 0 to 1, or NaN if it is not known."""
    if not len(misses):
        return False
    odds = ODDS_RATIOS * rate / (1 - rate)
    stakes = (odds / (1 + odds) - rate) / (rate * (1 - rate))
    # For a miss of 0 or 1 this is the likelihood ratio, and it is also valid in between.
    steps = np.log1p(np.nan_to_num(misses - rate).reshape(len(misses), -1, 1) * stakes)
    totals = steps.cumsum(axis=0)
    sums = totals + np.logaddexp.accumulate(steps - totals, axis=0)
    combined = np.logaddexp.reduce(sums.reshape(len(sums), -1), axis=1)
    return bool(combined.max() > math.log(THRESHOLD * sums[0].size))
