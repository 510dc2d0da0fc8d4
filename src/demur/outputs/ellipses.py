"""A joint's spread as an ellipse in the picture."""

import numpy as np

from demur.arrays import Floats


def axes_of(deviation: Floats | None, covariance: Floats | None) -> Floats:
    """[..., 3]: the standard deviations along the ellipse's two axes, and its angle in degrees."""
    if covariance is None:
        deviation = np.asarray(deviation)
        return np.concatenate([deviation[..., :2], np.zeros_like(deviation[..., :1])], axis=-1)
    variances, directions = np.linalg.eigh(covariance[..., :2, :2])
    angle = np.degrees(np.arctan2(directions[..., 1, :1], directions[..., 0, :1]))
    return np.concatenate([np.sqrt(variances.clip(0)), angle], axis=-1)
