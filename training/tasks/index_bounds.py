"""Finds by trial which values of an input a module's embeddings can take.

A module may cast, slice or shift its input before it looks anything up, so its layers' sizes do
not say which element may have which value. Torch does say when an index is out of range.
"""

import re
from collections.abc import Callable

import numpy as np

from demur.arrays import Floats, Indices
from demur.inputs.tensors import Bounds

FAR, MOST_HALVINGS = 10**9, 64
_ABOUT_AN_INDEX = re.compile("index|indices|class values", re.IGNORECASE)


def index_bounds(run: Callable[[np.ndarray], object], sample: np.ndarray) -> Bounds:
    """`run` calls the module with one row of this input, and `sample[0]` is one that it takes."""
    if sample.dtype == bool:
        return ()
    low, high = (sign * _Search(run, sample[0], sign).limits() for sign in (-1, 1))
    whole = ~(sample.reshape(len(sample), -1) % 1).any(axis=0)
    ends = (np.where(whole, np.trunc(end) + 0, end).tolist() for end in (low, high))
    bounds = tuple(
        (None if a != a else a, None if b != b else b) for a, b in zip(*ends, strict=True)
    )
    return bounds if len(set(bounds)) > 1 else bounds[: bounds[0] != (None, None)]


class _Search:
    """Values are multiplied by `sign`, so that the search is always upwards."""

    def __init__(self, run: Callable[[np.ndarray], object], row: np.ndarray, sign: int) -> None:
        self._run, self._row, self._sign = run, row, sign
        self._start = sign * row.ravel().astype(np.float64)
        self._far: float = FAR if row.dtype != np.uint8 else 255 * (sign > 0)

    def limits(self) -> Floats:
        """The largest value of each element, or NaN. Elements with one limit are found at once."""
        found, free = np.full(self._row.size, np.nan), np.arange(self._row.size)
        while len(free) and self._fails(free, self._far):
            good, bad = self._start[free].min(), self._far
            for _ in range(MOST_HALVINGS):
                middle = float(np.asarray(self._sign * (good + bad) / 2).astype(self._row.dtype))
                if (middle := self._sign * middle) in (good, bad):
                    break
                good, bad = (good, middle) if self._fails(free, middle) else (middle, bad)
            # Where only their sum is an index, no element fails alone.
            limited = self._culprits(free, bad) or free.tolist()
            found[limited], free = (
                np.maximum(good, self._start[limited]),
                np.setdiff1d(free, limited),
            )
        return found

    def _culprits(self, elements: Indices, value: float) -> list[int]:
        if not self._fails(elements, value):
            return []
        if len(elements) == 1:
            return [int(elements[0])]
        return [at for half in np.array_split(elements, 2) for at in self._culprits(half, value)]

    def _fails(self, elements: Indices, value: float) -> bool:
        row = self._row.flatten()
        raised = elements[self._start[elements] < value]
        row[raised] = self._sign * value
        try:
            self._run(row.reshape(self._row.shape))
        except IndexError:
            return True
        except (RuntimeError, ValueError, AssertionError) as error:
            return bool(_ABOUT_AN_INDEX.search(str(error)))
        return False
