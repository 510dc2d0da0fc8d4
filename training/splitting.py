"""Splits rows three ways, so that no promise rests on rows that shaped it."""

import math
from typing import NamedTuple

import numpy as np

from demur.arrays import Codes, Floats, Indices
from demur.errors import DemurError, quoted

FIT, TUNE, CERTIFY, TRIAL = range(4)
"""A TRIAL is a certify row that also counts towards a certificate: one for each group."""

FEWEST_TUNE, FEWEST_FIT, FEWEST_GROUPS = 5, 15, 10
MOST_TUNE, MOST_CERTIFY = 5_000, 10_000


class Groups(NamedTuple):
    name: str
    keys: Floats
    levels: tuple[str, ...] | None
    """What each key stands for, or None where the keys are dates."""


def rows_for_level(level: float) -> int:
    """The fewest rows with which a split-conformal interval at this level is finite."""
    return math.ceil(level / (1 - level) - 1e-9)


def split_for_training(
    rows: int, level: float, certifying: bool, groups: Groups | None, rng: np.random.Generator
) -> Codes:
    fewest = rows_for_level(level) + 1
    share = 0.2 if certifying else 0.1
    certify = max(fewest, min(round(share * rows), MOST_CERTIFY * (1 + certifying)))
    tune = max(FEWEST_TUNE, min(round(0.05 * rows), MOST_TUNE))
    _require_rows(rows, fewest + FEWEST_TUNE + max(FEWEST_FIT, fewest), level)
    return split(rows, tune, certify, groups, rng)


def split_for_calibration(
    rows: int, level: float, groups: Groups | None, rng: np.random.Generator
) -> Codes:
    fewest = rows_for_level(level) + 1
    _require_rows(rows, fewest + FEWEST_TUNE, level)
    tune = max(FEWEST_TUNE, min(rows // 4, MOST_TUNE, rows - fewest))
    return split(rows, tune, rows - tune, groups, rng, fit=False)


def split(
    rows: int,
    tune: int,
    certify: int,
    groups: Groups | None,
    rng: np.random.Generator,
    fit: bool = True,
) -> Codes:
    """A role for each row. Groups stay whole, and with dates the latest rows are held out."""
    unit = units(rows, groups)
    count = int(unit.max()) + 1
    by_date = groups is not None and groups.levels is None
    order = np.arange(count)[::-1] if by_date else rng.permutation(count)
    filled = np.cumsum(np.bincount(unit)[order])
    # However uneven the groups, each part gets at least one, and fitting two.
    last_certify = min(int(np.searchsorted(filled, certify)), count - 2 - 2 * fit)
    last_tune = min(int(np.searchsorted(filled, filled[last_certify] + tune)), count - 1 - 2 * fit)
    unit_roles = np.full(count, FIT, np.uint8)
    unit_roles[order[: last_tune + 1]] = TUNE
    unit_roles[order[: last_certify + 1]] = CERTIFY
    roles = unit_roles[unit]
    certified = rng.permutation(np.flatnonzero(roles == CERTIFY))
    if not by_date:
        certified = certified[np.unique(unit[certified], return_index=True)[1]]
    roles[certified] = TRIAL
    return roles


def units(rows: int, groups: Groups | None) -> Indices:
    """For each row, the number of the unit that must stay together."""
    if groups is None:
        return np.arange(rows)
    if missing := np.count_nonzero(np.isnan(groups.keys)):
        raise DemurError(f"--split-by: {missing} rows have no {quoted(groups.name)}; fill it in")
    distinct, unit = np.unique(groups.keys, return_inverse=True)
    if len(distinct) < FEWEST_GROUPS:
        raise DemurError(
            f"--split-by: {quoted(groups.name)} has {len(distinct)} different values, "
            f"and it takes {FEWEST_GROUPS} to hold some out"
        )
    return unit


def folds(unit: Indices, count: int, rng: np.random.Generator) -> Indices:
    """Deals the rows' units out into `count` folds."""
    distinct, position = np.unique(unit, return_inverse=True)
    return rng.permutation(len(distinct))[position] % count


def _require_rows(rows: int, needed: int, level: float) -> None:
    if rows < needed:
        raise DemurError(
            f"there are {rows} rows with a target, and {level * 100:g}% intervals take at least "
            f"{needed}; add rows, or lower --level"
        )
