"""Names the columns that make a row too uncertain. Only deferred rows pay for it."""

import itertools
from collections.abc import Iterable

import numpy as np

from demur.arrays import Indices, Singles
from demur.manifest import Drivers

# A column is named if it adds this much of what the row's leading column adds.
STANDS_OUT = 0.5


class Explainer:
    def __init__(self, drivers: Drivers) -> None:
        self._linear, self._square, self._constant = (
            np.array(terms, np.float32)
            for terms in (drivers.linear, drivers.square, drivers.constant)
        )
        self._order, self._starts = np.array(drivers.order), np.array(drivers.starts)
        self._names = drivers.names

    def names(self, inputs: Singles, rows: Indices) -> Iterable[tuple[int, list[str]]]:
        if not len(rows):
            return ()
        inputs = inputs.take(rows, axis=0)
        terms = (inputs * self._square + self._linear) * inputs + self._constant
        added = np.add.reduceat(terms.take(self._order, axis=1), self._starts, axis=1)
        most = np.maximum.reduce(added, axis=1, keepdims=True)
        named = (added >= np.minimum(most, STANDS_OUT * most)).tolist()
        names = (list(itertools.compress(self._names, flags)) for flags in named)
        return zip(rows.tolist(), names, strict=True)
