"""The difference between two models' means over the same rows, with bounds.

Rows of one cluster may depend on each other, so the variance is that of the clusters' sums.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from demur.arrays import Flags, Floats, Indices


class Sums(NamedTuple):
    """For each row, the sum of a loss and its number of terms, which may be 0."""

    totals: Floats
    counts: Floats

    def of(self, rows: Flags) -> "Sums":
        return Sums(self.totals[rows], self.counts[rows])


class Mean(NamedTuple):
    value: float
    influence: Floats
    """What each row adds to its error."""
    step: float
    """For a share, how far one more event would move it. Seeing no event proves little."""

    def __sub__(self, other: "Mean") -> "Mean":
        step = max(self.step, other.step)
        return Mean(self.value - other.value, self.influence - other.influence, step)

    def root(self) -> "Mean":
        root = math.sqrt(self.value)
        return Mean(root, self.influence / (2 * root or 1), 0)

    def bounds(self, clusterings: Sequence[Indices], alpha: float) -> tuple[float, float]:
        """The widest that any clustering gives. They miss the truth with a chance of `alpha`."""
        halves = []
        for clusters in clusterings:
            sums = np.bincount(clusters, self.influence)
            sizes = np.bincount(clusters).astype(float)
            if (count := np.count_nonzero(sizes)) > 1:
                # Unequal clusters tell less than as many equal ones.
                dof = max(1.0, sizes.sum() ** 2 / np.square(sizes).sum() - 1)
                variance = np.square(sums).sum() * count / (count - 1) + self.step**2
                halves.append(float(stats.t.isf(alpha / 2, dof)) * math.sqrt(variance))
        half = max(halves, default=math.inf)
        return self.value - half, self.value + half


def mean_of(sums: Sums, is_share: bool) -> Mean | None:
    if not (count := float(sums.counts.sum())):
        return None
    value = float(sums.totals.sum()) / count
    influence = (sums.totals - value * sums.counts) / count
    return Mean(value, influence, is_share / np.count_nonzero(sums.counts))
