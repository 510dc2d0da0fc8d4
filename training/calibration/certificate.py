"""Learn-then-Test (Angelopoulos et al.): a threshold under which few answers miss."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special, stats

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


class Candidates:
    """Thresholds from strict to loose, and the trials that each one accepts and misses.

    The sequence is fixed by the tune rows' scores and by the model's own chances of missing
    on them, before any trial is looked at. A row that is deferred anyway scores infinity.
    """

    def __init__(
        self, tune_scores: Floats, tune_chances: Floats, scores: Floats, missed: Flags
    ) -> None:
        usable, self._thresholds = np.isfinite(tune_scores), np.zeros(0)
        if not usable.any():
            return
        shares = np.linspace(0, 1, CANDIDATES + 1)[1:]
        # The margin keeps a threshold off a tied score, and the last one admits nearly every row.
        thresholds = np.quantile(tune_scores[usable], shares) * TIE_MARGIN
        self._thresholds = thresholds = np.append(thresholds, 2 * thresholds[-1])

        order = np.argsort(tune_scores)
        inside = tune_scores[order].searchsorted(thresholds, side="right")
        self._expected = inside / len(tune_scores) * len(scores)
        self._chances = tune_chances[order].cumsum()[inside - 1] / inside
        self._accepted = np.sort(scores).searchsorted(thresholds, side="right")
        self._missed = np.sort(scores[missed]).searchsorted(thresholds, side="right")

    def certify(self, risk: float) -> Attempt:
        """Tests the thresholds in order, and stops at the first failure."""
        if not len(self._thresholds):
            return Attempt(False, 0.0, 0, 0)
        expected, chances, accepted = self._expected, self._chances, self._accepted
        # Start where a pass is most likely: the misses to spare, in standard deviations. The model
        # may be too hopeful, so even a chance of zero is given some spread.
        deviation = np.sqrt(expected * risk * (1 - risk))
        allowed = expected * risk + special.ndtri(SIGNIFICANCE) * deviation
        margin = (allowed - expected * chances) / np.sqrt(expected * (chances + risk / 4) + 1e-9)
        # Counting the trials under a threshold uses no label, so hopeless ones can be passed over.
        enough = accepted >= rows_for_risk(risk)
        start = int(np.argmax(np.where(enough, margin, -np.inf))) if enough.any() else CANDIDATES

        p_values = special.bdtr(self._missed[start:], accepted[start:], risk)
        passes = int(np.cumprod(p_values <= SIGNIFICANCE).sum())
        at = start + max(passes - 1, 0)
        return Attempt(
            passes > 0, float(self._thresholds[at]), int(accepted[at]), int(self._missed[at])
        )
