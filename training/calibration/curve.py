"""Fits the curve from each level to the score that so many held-out residuals stay under."""

import math

import numpy as np
from scipy import stats

from demur.arrays import Floats
from demur.manifest import interval_levels
from demur.outputs.distribution import expit, logit

# Close together where held-out rows can tell levels apart, and then out to one in a million.
LOGITS = np.r_[-14, -11, -9, np.arange(-28, 29) / 4, 9, 11, 14]
# A symmetric sample passes this with a chance of about 1%.
ASYMMETRIC = 2.8
FEWEST_FOR_EACH_TAIL = 40


def conformal_quantile(scores: Floats, level: float, instances: float | None = None) -> float:
    """Scores that depend on each other count as `instances` for the margin."""
    margin = len(scores) / (instances or len(scores) or 1)
    rank = min(math.ceil((len(scores) + margin) * level - 1e-9), len(scores))
    return float(np.partition(scores, rank - 1)[rank - 1]) if rank else 0.0


def curve_levels(level: float) -> Floats:
    """With the ends of the model's own interval, so that those need no interpolation."""
    ends = interval_levels(level)
    apart = np.abs(LOGITS[:, None] - logit(ends)).min(axis=1) > 1e-3
    return np.sort(np.concatenate([expit(LOGITS[apart]), ends]))


def student_curve(levels: Floats, dof: float) -> Floats:
    """Of a t with a variance of 1."""
    return np.asarray(stats.t.ppf(levels, dof) * math.sqrt((dof - 2) / dof))


def is_asymmetric(scores: Floats, instances: float) -> bool:
    signs = np.sign(scores[np.argsort(-np.abs(scores))])
    return bool(np.abs(signs.cumsum()).max() * math.sqrt(instances) > ASYMMETRIC * len(scores))


def fit_curve(
    scores: Floats, levels: Floats, instances: float, signed: bool, assumed: Floats
) -> Floats:
    """A `signed` curve fits each tail by itself. Otherwise the two share their rows.

    At a level too extreme for so few rows, it is no narrower than the `assumed` curve.
    """
    signed = signed and instances >= FEWEST_FOR_EACH_TAIL
    curve = np.zeros(len(levels))
    for at, level in enumerate(levels):
        side = math.copysign(1, level - 0.5)
        sample, share = (
            (side * scores, max(level, 1 - level))
            if signed
            else (np.abs(scores), abs(2 * level - 1))
        )
        score = conformal_quantile(sample, share, instances)
        if share > len(scores) / (len(scores) + 1) + 1e-9:
            score = max(score, abs(assumed[at]))
        curve[at] = side * score
    # Strictly rising, so that it can be read in both directions.
    return np.asarray(np.sort(curve) + 1e-9 * logit(levels))
