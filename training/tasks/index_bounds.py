"""Finds by trial which values of an input a module's embeddings can take.

A module may cast, slice or shift its input before it looks anything up, so its layers' sizes do
not say which element may have which value. Torch does say when an index is out of range.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence

import numpy as np

from demur.arrays import Floats, Indices
from demur.inputs.tensors import Bounds

FAR, MOST_HALVINGS = 10**9, 64
_ABOUT_AN_INDEX = re.compile("index|indices|class values", re.IGNORECASE)


def index_bounds(
    call: Callable[[list[np.ndarray]], object], samples: Sequence[np.ndarray], at: int
) -> Bounds:
    """Of the input `at`. `call` takes one row of each input, and `samples` has rows of each."""
    if (sample := samples[at]).dtype == bool:
        return ()

    def run(beside: list[np.ndarray], row: np.ndarray) -> None:
        call([*beside[:at], row, *beside[at + 1 :]])

    found = np.full((2, sample[0].size), np.nan)
    # In the first row, a mask or a length may keep some elements from being looked up.
    choices = [[each[0] for each in samples]]
    if len(samples) > 1:
        choices += ([pick(each, axis=0) for each in samples] for pick in (np.max, np.min))
    for beside, (ends, sign) in itertools.product(choices, zip(found, (-1, 1), strict=True)):
        if len(free := np.flatnonzero(np.isnan(ends))):
            search = _Search(functools.partial(run, beside), sample[0], sign)
            ends[free] = sign * search.limits(free)[free]
    whole = ~(sample.reshape(len(sample), -1) % 1).any(axis=0)
    pairs = np.where(whole, np.trunc(found) + 0, found).T.tolist()
    bounds = tuple((None if a != a else a, None if b != b else b) for a, b in pairs)
    return bounds if len(set(bounds)) > 1 else bounds[: bounds[0] != (None, None)]


class _Search:
    """Values are multiplied by `sign`, so that the search is always upwards."""

    def __init__(self, run: Callable[[np.ndarray], object], row: np.ndarray, sign: int) -> None:
        self._run, self._row, self._sign = run, row, sign
        self._start = sign * row.ravel().astype(np.float64)
        self._far: float = FAR if row.dtype != np.uint8 else 255 * (sign > 0)

    def limits(self, free: Indices) -> Floats:
        """Each of these elements' largest value, or NaN. Those with one limit are found at once."""
        found = np.full(self._row.size, np.nan)
        # If the row fails as it is, it says nothing about them.
        while len(free) and self._fails(free, self._far) and not self._fails(free, -np.inf):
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
        if len(raised):
            row[raised] = self._sign * value
        try:
            self._run(row.reshape(self._row.shape))
        except IndexError:
            return True
        except (RuntimeError, ValueError, AssertionError) as error:
            return bool(_ABOUT_AN_INDEX.search(str(error)))
        return False
