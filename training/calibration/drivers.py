"""Learns which columns raise a policy's score, so that a deferral can name them."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse.linalg import lsqr

from demur.arrays import Floats, Indices
from demur.manifest import Drivers

RIDGE = 0.01
# Scores this far below the median, as logarithms, are all alike: none of them is deferred.
LEAST = 1.5


def fit_drivers(
    inputs: Floats, scores: Floats, owners: Indices, names: Sequence[str], date: str | None
) -> Drivers:
    """`owners` is the column behind each input. Each term is zero on average."""
    logs = np.log(np.nan_to_num(scores).clip(1e-30, 1e30))
    logs = logs.clip(np.quantile(logs, 0.5) - LEAST, np.quantile(logs, 0.995))
    features = np.hstack([inputs, np.square(inputs)])
    centre, spread = features.mean(axis=0), features.std(axis=0) + 0.05
    standard, ridge = (features - centre) / spread, RIDGE * len(inputs)
    weights = lsqr(standard, logs - logs.mean(), damp=ridge**0.5)[0] / spread
    linear, square = weights.reshape(2, -1).round(5).tolist()
    order = np.argsort(owners, kind="stable")
    columns, starts = np.unique(owners[order], return_index=True)
    return Drivers(
        linear=linear,
        square=square,
        constant=(-weights * centre).reshape(2, -1).sum(axis=0).round(5).tolist(),
        starts=starts.tolist(),
        order=order.tolist(),
        names=[names[at] for at in columns],
        date=date,
    )
