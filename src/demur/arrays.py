"""Names for the array types that cross module boundaries."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Singles = NDArray[np.float32]
Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]
Codes = NDArray[np.uint8]


def compact(values: ArrayLike) -> Floats:
    """One value for each target or, if there is one target, an array with no axes.

    On a few rows, NumPy takes three times as long when it must broadcast an axis or cast a type.
    """
    return np.array(values, float).squeeze()
