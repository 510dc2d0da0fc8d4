"""Finds numbers that stand for a missing value, such as -200 or 9999."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from demur.arrays import Floats
from demur.inputs.columns import Column

FEWEST_ROWS = 3
_MANY_VALUES = 10
_NINES = re.compile(r"-?9(?:[9.]*9[9.]*[78]?|[78])?|-?32767|-32768|65535")


def sentinels(columns: Sequence[Column], values: Floats) -> dict[str, list[str]]:
    """Each code, as --missing takes it, and the columns in which it piles up far from the rest."""
    found: dict[str, list[str]] = {}
    for column, cells in zip(columns, values.T, strict=True):
        for code in _codes(cells) if column.kind == "number" else ():
            found.setdefault(_text(code), []).append(column.name)
    return found


def _codes(values: Floats) -> Iterator[float]:
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    outer = sorted({*range(len(distinct))[:3], *range(len(distinct))[-3:]})
    piles = [at for at in outer if counts[at] >= FEWEST_ROWS and distinct[at] != 0]
    # One file may have several codes, such as -999 and 9999.
    nines = [at for at in piles if abs(distinct[at]) > 90 and _NINES.fullmatch(_text(distinct[at]))]
    for at in piles:
        code, others = distinct[at], np.delete(distinct, [at, *nines])
        if len(others) < 2:
            continue
        gap = max(others[0] - code, code - others[-1])
        span = np.ptp(np.quantile(others, [0.01, 0.99], method="nearest"))
        is_negative = code < 0 <= others[0] and code % 1 == 0
        is_usual = is_negative or _NINES.fullmatch(_text(code))
        if len(others) < _MANY_VALUES:
            # Levels such as 1, 10, 100 and 1000 are far apart too.
            far = 2 * span if is_usual else np.inf
        elif is_negative:
            # A long tail on the other side says nothing about how far below zero this is.
            far = max(np.ptp(np.quantile(values[values > code], [0.25, 0.75])) / 2, span / 10)
        else:
            far = span / 2 if is_usual else 2 * span
        if gap > far:
            yield float(code)


def _text(code: float) -> str:
    return repr(float(code)).removesuffix(".0")
