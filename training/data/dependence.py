"""Tests for rows that depend on each other. Arrays in, no model needed.

`errors` are a rough model's residuals as normal scores, one for each row, in the file's order.
Each test asks for an effect that is both significant and large enough to matter.
"""

import math

import numpy as np
from scipy import spatial, stats

from demur.arrays import Floats, Indices, Singles

# In standard errors. A table has many columns to test, and a false alarm costs a certificate.
SIGNIFICANT = 4.0
# The least shares of the errors' variance that count.
SHARED_BY_LABEL, SHARED_BY_NUMBER, SHARED_BY_PERIOD, SHARED_BY_NEIGHBOURS = 0.05, 0.15, 0.02, 0.22
FEWEST_LEVELS, FEWEST_RUNS, PERIODS = 30, 60, 40
SHORTEST_RUN, RUN_PER_LAG, FAR, MOST_SEARCHED = 8, 5, 30, 2_000


def normal_scores(values: Floats) -> Floats:
    """By rank along the first axis. NaN stays NaN."""
    ranks = stats.rankdata(values, axis=0, nan_policy="omit")
    return np.asarray(stats.norm.ppf(ranks / (np.isfinite(ranks).sum(axis=0) + 1)))


def numbered(values: np.ndarray) -> Indices:
    """The same number for equal values, or for equal rows. NaN equals NaN."""
    rows = np.ascontiguousarray(np.nan_to_num(values, nan=np.inf) + 0.0).reshape(len(values), -1)
    return np.unique(rows.view(f"V{rows[0].nbytes}")[:, 0], return_inverse=True)[1]


def copies(inputs: Floats, targets: Floats, rng: np.random.Generator) -> tuple[Indices, bool]:
    """A number for each row that its copies share, and whether some repeats are real draws.

    Where inputs and targets take few values, rows are equal by chance. They then have about as
    many twins as they would with the targets shuffled, and each stays a row of its own.
    """
    by_inputs, by_target = numbered(inputs), numbered(targets)
    rows, shuffled = (by_inputs * len(inputs) + t for t in (by_target, rng.permutation(by_target)))
    possible, twins, by_chance = (int(np.sum(_counts(k) > 1)) for k in (by_inputs, rows, shuffled))
    if twins > 2 * by_chance or possible - twins < (possible - by_chance) / 4:
        discrete = _counts(by_target[np.unique(rows, return_index=True)[1]]).mean() / len(rows)
        return np.unique(rows, return_inverse=True)[1], bool(discrete > 0.02)
    return np.arange(len(inputs)), True


def shared_by_levels(errors: Floats, keys: Floats, ordered: bool) -> float:
    """The share of the errors' variance that rows of one level share, or 0 if it is too small.

    A quantity's `ordered` values share their errors with the next value too. An id's do not.
    """
    known = ~np.isnan(keys)
    errors, level = errors[known], np.unique(keys[known], return_inverse=True)[1]
    counts = np.bincount(level)
    if len(counts) < FEWEST_LEVELS or np.sum(counts[level] > 1) < len(known) / 3:
        return 0.0
    share, error = intraclass(errors, level)
    share -= max(0.0, adjacent(errors, level)) * ordered
    least = SHARED_BY_NUMBER if ordered else SHARED_BY_LABEL
    return share if share > max(least, SIGNIFICANT * error) else 0.0


def shared_in_time(errors: Floats, dates: Floats, rng: np.random.Generator) -> float:
    """The same for rows of one period, or of about the same moment."""
    order = rng.permutation(np.flatnonzero(~np.isnan(dates)))
    order = order[np.argsort(dates[order], kind="stable")]
    if len(order) < FEWEST_LEVELS:
        return 0.0
    errors, near = errors[order], _autocorrelation(errors[order], 1)
    found = [
        intraclass(errors, periods(dates[order], min(count, len(order) // 5)))
        for count in (PERIODS // 10, PERIODS)
    ]
    shares = [share for share, error in found if share > max(SHARED_BY_PERIOD, SIGNIFICANT * error)]
    nearby = near > max(2 * SHARED_BY_PERIOD, SIGNIFICANT / math.sqrt(len(order)))
    return max([*shares, near * nearby])


def shared_by_neighbours(errors: Floats, inputs: Singles, targets: Floats) -> tuple[float, int]:
    """The same for neighbours in the file, and a length of run that outlasts the dependence.

    A sorted file is no dependence. Sorted by the target, its steps nearly all go one way.
    Sorted by inputs, neighbours agree no more than similar rows from elsewhere in the file.
    """
    rows, near = len(errors), _autocorrelation(errors, 1)
    least = max(SHARED_BY_NEIGHBOURS + 2 / math.sqrt(rows), SIGNIFICANT / math.sqrt(rows))
    if near < least or rows < 2 * FAR + SHORTEST_RUN or _is_sorted(targets):
        return 0.0, 1
    asked = np.arange(0, rows, 1 + rows // MOST_SEARCHED)
    found = np.asarray(spatial.KDTree(inputs).query(inputs[asked], 2 * FAR + 2, eps=1)[1])
    elsewhere = found[np.arange(len(asked)), np.argmax(np.abs(found - asked[:, None]) > FAR, 1)]
    if near - np.mean(errors[asked] * errors[elsewhere]) < SHARED_BY_NEIGHBOURS:
        return 0.0, 1
    longest = max(SHORTEST_RUN, rows // FEWEST_RUNS)
    lags = np.unique(np.geomspace(2, longest, 30).astype(int)).tolist()
    lasts = next((lag for lag in lags if _autocorrelation(errors, lag) < near / 4), longest)
    return near, min(longest, RUN_PER_LAG * lasts)


def periods(dates: Floats, count: int) -> Indices:
    """Up to `count` blocks of time with about as many rows each. A date is never divided."""
    edges = np.nanquantile(dates, np.arange(1, count) / count, method="lower")
    return np.asarray(np.unique(edges.searchsorted(dates), return_inverse=True)[1])


def intraclass(values: Floats, level: Indices) -> tuple[float, float]:
    """The correlation of two rows of one level, and its standard error if there is none."""
    values = (values - values.mean()) / (values.std() or 1)
    counts, sums = np.bincount(level)[level], np.bincount(level, values)[level]
    if not (paired := counts > 1).any():
        return 0.0, math.inf
    others = (sums - values)[paired] / (counts[paired] - 1)
    error = math.sqrt(np.sum(2 / (counts[paired] - 1))) / paired.sum()
    return float(np.mean(values[paired] * others)), error


def adjacent(values: Floats, level: Indices) -> float:
    """The correlation of a row with the rows of the next level."""
    counts = np.bincount(level)
    means = np.bincount(level, (values - values.mean()) / (values.std() or 1)) / counts
    return float(np.average(means[1:] * means[:-1], weights=np.minimum(counts[1:], counts[:-1])))


def one_sided(corrections: Floats, errors: Floats) -> bool:
    """Whether most corrections' errors lie far out on one side, or nearly all lie on one side.

    Reviewers correct large errors, so size alone shows nothing.
    """

    def are_beyond(level: float, share: float) -> bool:
        low, high = np.quantile(errors, [level, 1 - level])
        count = max(np.sum(corrections < low), np.sum(corrections > high))
        unlikely = stats.binom.sf(count - 1, len(corrections), 0.5) < 1e-3
        return bool(unlikely and count > share * len(corrections))

    # The second finds a shift of one deviation, which takes 90% coverage down to 74%.
    return are_beyond(0.16, 0.7) or are_beyond(0.5, 0.85)


def _counts(keys: Indices) -> Indices:
    """For each row, how many have its key."""
    _, place, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.asarray(counts[place])


def _autocorrelation(errors: Floats, lag: int) -> float:
    centred = errors - errors.mean()
    return float(np.mean(centred[lag:] * centred[:-lag]) / (centred.var() or 1))


def _is_sorted(targets: Floats) -> bool:
    steps = np.sign(np.diff(targets))
    moves, if_shuffled = (
        np.count_nonzero(steps),
        1 - _counts(numbered(targets)).mean() / len(targets),
    )
    return bool(abs(steps.sum()) > 0.6 * moves or moves < 0.4 * if_shuffled * len(steps))
