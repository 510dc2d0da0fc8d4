"""A margin for intervals that only a handful of held-out groups have set.

Thousands of rows of five actors say little about a sixth, so the groups are the sample.
"""

import numpy as np
from scipy import stats

from demur.arrays import Codes, Floats
from demur.training.data.splitting import CERTIFY, CROSS_FIT_FOLDS, TRIAL

CONFIDENCE, CANDIDATES = 0.9, 4_000


def few_groups(roles: Codes, folds: Codes) -> Codes | None:
    """Each held-out row's group, if they are so few that each has a fold of its own.

    The tune rows count as one more.
    """
    certify, groups = roles >= CERTIFY, np.count_nonzero(roles == TRIAL)
    if len(np.unique(folds[certify])) == groups < min(CROSS_FIT_FOLDS, certify.sum()):
        return np.where(certify, folds, CROSS_FIT_FOLDS).astype(np.uint8)
    return None


def group_quantile(scores: Floats, groups: Codes | None, level: float) -> float:
    """The least limit at which the groups' mean coverage reaches the level, with CONFIDENCE.

    Each group counts once, whatever its size. NaN is no score. Without two groups, this is 0.
    """
    samples = [] if groups is None else [scores[groups == group] for group in np.unique(groups)]
    samples = [np.sort(known) for each in samples if (known := each[~np.isnan(each)]).size]
    if (count := len(samples)) < 2:
        return 0.0
    shares = np.linspace(level, 1, CANDIDATES // count)
    limits = np.unique([np.quantile(sample, shares, method="higher") for sample in samples])
    covered = np.array([sample.searchsorted(limits, "right") / len(sample) for sample in samples])
    margin = stats.t.ppf(CONFIDENCE, count - 1) * stats.sem(covered)
    return float(limits[np.argmax(covered.mean(axis=0) - margin >= level)])
