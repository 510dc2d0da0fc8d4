"""Learn-then-Test (Angelopoulos et al.): a threshold under which few answers miss."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

from demur.arrays import Flags, Floats
from demur.training.calibration.conformal import TIE_MARGIN

SIGNIFICANCE = 0.05
"""The chance that a certificate is false."""
CANDIDATES = 100


class Attempt(NamedTuple):
    certified: bool
    threshold: float
    """The loosest that passed or, with none, the one that was tried."""
    accepted: int
    missed: int


def rows_for_risk(risk: float) -> int:
    """Accepted rows that it takes, even with no miss."""
    return math.ceil(math.log(SIGNIFICANCE) / math.log1p(-risk))


def risk_bound(missed: int, accepted: int) -> float:
    """The Clopper-Pearson upper bound."""
    if missed == accepted:
        return 1.0
    return float(stats.beta.ppf(1 - SIGNIFICANCE, missed + 1, accepted - missed))


def certify(
    tune_scores: Floats, tune_chances: Floats, scores: Floats, missed: Flags, risk: float
) -> Attempt:
    """Tests thresholds from strict to loose, and stops at the first failure.

    The sequence is fixed by the tune rows' scores and by the model's own chances of missing
    on them, before any trial is looked at. A row that is deferred anyway scores infinity.
    """
    usable = np.isfinite(tune_scores)
    if not usable.any():
        return Attempt(False, 0.0, 0, 0)
    shares = np.linspace(0, 1, CANDIDATES + 1)[1:]
    # The margin keeps a threshold off a tied score, and the last one admits nearly every row.
    thresholds = np.quantile(tune_scores[usable], shares) * TIE_MARGIN
    thresholds = np.append(thresholds, 2 * thresholds[-1])

    inside = tune_scores <= thresholds[:, None]
    expected = inside.mean(axis=1) * len(scores)
    chances = inside @ np.where(usable, tune_chances, 0) / inside.sum(axis=1)
    # Start where a pass is most likely: the misses to spare, in standard deviations. The model
    # may be too hopeful, so even a chance of zero is given some spread.
    allowed = expected * risk + stats.norm.ppf(SIGNIFICANCE) * np.sqrt(expected * risk * (1 - risk))
    margin = (allowed - expected * chances) / np.sqrt(expected * (chances + risk / 4) + 1e-9)
    # Counting the trials under a threshold uses no label, so hopeless ones can be passed over.
    enough = np.searchsorted(np.sort(scores), thresholds, side="right") >= rows_for_risk(risk)
    start = int(np.argmax(np.where(enough, margin, -np.inf))) if enough.any() else CANDIDATES

    attempt = None
    for threshold in thresholds[start:]:
        accepted = scores <= threshold
        count, misses = int(accepted.sum()), int((missed & accepted).sum())
        passed = count > 0 and stats.binom.cdf(misses, count, risk) <= SIGNIFICANCE
        if attempt is None or passed:
            attempt = Attempt(bool(passed), float(threshold), count, misses)
        if not passed:
            break
    return attempt or Attempt(False, 0.0, 0, 0)
