"""Learns which columns raise a policy's score, so that a deferral can name them."""

from collections.abc import Sequence

import numpy as np

from demur.arrays import Floats, Indices
from demur.manifest import Drivers

RIDGE = 0.01


def fit_drivers(
    inputs: Floats, scores: Floats, owners: Indices, names: Sequence[str], date: str | None
) -> Drivers:
    """`owners` is the column behind each input. Each term is zero on average."""
    logs = np.log(np.clip(scores, *np.quantile(scores, [0.01, 0.995])).clip(1e-30, 1e30))
    features = np.hstack([inputs, np.square(inputs)])
    centre, spread = features.mean(axis=0), features.std(axis=0) + 0.05
    standard, ridge = (features - centre) / spread, RIDGE * len(inputs)
    # Through the singular values, so that a wide table costs no more than its rows do.
    left, values, right = np.linalg.svd(standard, full_matrices=False)
    weights = right.T @ (values / (values**2 + ridge) * (left.T @ (logs - logs.mean()))) / spread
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
