"""Splits rows three ways, so that no promise rests on rows that shaped it."""

import math
from typing import NamedTuple

import numpy as np

from demur.arrays import Codes, Flags, Floats, Indices
from demur.errors import DemurError, quoted

FIT, TUNE, CERTIFY, TRIAL, SKIP = range(5)
"""A TRIAL is a certify row that also counts towards a certificate: one for each group."""

FEWEST_TUNE, FEWEST_FIT, FEWEST_DATES = 5, 15, 10
CROSS_FIT_FOLDS = 10
MOST_TUNE, MOST_CERTIFY = 5_000, 10_000


class Groups(NamedTuple):
    name: str
    keys: Floats
    levels: tuple[str, ...] | None
    """What each key stands for, or None where the keys are dates."""
    few: bool = False
    """Even a handful of groups will do, as with the actors of a motion-capture set."""
    extra_share: float = 0.05
    """Of the rows, also held out, since rows of one group tell less than independent ones."""

    def of(self, rows: Flags) -> "Groups":
        """Corrections come last, and may have no keys."""
        return self._replace(keys=self.keys[rows[: len(self.keys)]])


class Partition(NamedTuple):
    roles: Codes
    folds: Codes
    """For cross-fitting the certify rows. A group is all in one fold."""
    hidden: Flags
    """Held-out rows that stand for a new group, so they are read without its name."""
    backtests: list[tuple[Flags, Flags]]
    """The rows that each one fits, and those that it answers. The model fits them all."""

    @classmethod
    def all(cls, roles: np.ndarray) -> "Partition":
        return cls(
            roles.astype(np.uint8), np.zeros(len(roles), np.uint8), np.zeros(len(roles), bool), []
        )

    @property
    def held_out(self) -> Flags:
        return np.asarray((self.roles != FIT) & (self.roles != SKIP))


def rows_for_level(level: float) -> int:
    """The fewest rows with which a split-conformal interval at this level is finite."""
    return math.ceil(level / (1 - level) - 1e-9)


def split_for_training(
    rows: int,
    level: float,
    certifying: bool,
    groups: Groups | None,
    rng: np.random.Generator,
    least_share: float = 0,
) -> Partition:
    share = max(least_share, 0.2 if certifying else 0.1 + (groups.extra_share if groups else 0))
    certify = min(round(share * rows), MOST_CERTIFY * (1 + certifying))
    fewest_fit = max(FEWEST_FIT, rows_for_level(level) + 1)
    return _split(rows, min(round(0.05 * rows), MOST_TUNE), certify, fewest_fit, level, groups, rng)


def split_for_calibration(
    rows: int, level: float, groups: Groups | None, rng: np.random.Generator
) -> Partition:
    tune = min(rows // 4, MOST_TUNE)
    return _split(rows, tune, rows - tune, 0, level, groups, rng)


def _split(
    rows: int,
    tune: int,
    certify: int,
    fewest_fit: int,
    level: float,
    groups: Groups | None,
    rng: np.random.Generator,
) -> Partition:
    """About `tune` and `certify` rows are held out: whole groups, or the latest dates.

    Rows of one group are not independent, so it is groups that each part needs enough of.
    """
    unit = units(rows, groups)
    count = int(unit.max()) + 1
    fewest = rows_for_level(level) + 1, FEWEST_TUNE, fewest_fit
    by_date = groups is not None and groups.levels is None
    require_rows(rows, level, fewest_fit)
    few = groups is not None and groups.few and count < sum(fewest)
    if groups is not None:
        needed = FEWEST_DATES if by_date else 3 + min(2, fewest_fit) if few else sum(fewest)
        what = f"values of {quoted(groups.name)}" if groups.name else "images"
        _require(count, needed, f"different {what}", level)
    if by_date or few:
        certify, tune = max(certify, fewest[0]), max(tune, fewest[1])
        fewest = 2, 1, min(2, fewest_fit)

    order = np.arange(count)[::-1] if by_date else rng.permutation(count)
    if few and fewest_fit:
        order = _small_ones_first(np.bincount(unit), order, certify)
    filled = np.cumsum(np.bincount(unit)[order])
    certified = np.clip(filled.searchsorted(certify) + 1, fewest[0], count - sum(fewest[1:]))
    held_out = filled.searchsorted(filled[certified - 1] + tune) + 1 if fewest_fit else count
    held_out = np.clip(held_out, certified + fewest[1], count - fewest[2])
    place = np.argsort(order)[unit]
    roles = np.select([place < certified, place < held_out], [CERTIFY, TUNE], FIT).astype(np.uint8)
    trials = rng.permutation(np.flatnonzero(roles == CERTIFY))
    if not by_date:
        trials = trials[np.unique(unit[trials], return_index=True)[1]]
    roles[trials] = TRIAL
    folds = (place % CROSS_FIT_FOLDS * (roles >= CERTIFY)).astype(np.uint8)
    return Partition.all(roles)._replace(folds=folds)


def _small_ones_first(sizes: Indices, order: Indices, wanted: int) -> Indices:
    """Holding out a group that is larger than wanted would cost the fit much, and vary little."""
    return order[np.argsort(sizes[order] > wanted, kind="stable")]


def units(rows: int, groups: Groups | None) -> Indices:
    """For each row, the number of the unit that must stay together."""
    if groups is None:
        return np.arange(rows)
    if missing := np.count_nonzero(np.isnan(groups.keys)):
        raise DemurError(f"--split-by: {missing} rows have no {quoted(groups.name)}; fill it in")
    return np.unique(groups.keys, return_inverse=True)[1]


def folds(unit: Indices, count: int, rng: np.random.Generator) -> Indices:
    """Deals the rows' units out into `count` folds."""
    distinct, position = np.unique(unit, return_inverse=True)
    return rng.permutation(len(distinct))[position] % count


def fewest_held_out(level: float) -> int:
    return rows_for_level(level) + 1 + FEWEST_TUNE


def fewest_rows(level: float) -> int:
    """To train on, if none repeats another."""
    return fewest_held_out(level) + max(FEWEST_FIT, rows_for_level(level) + 1)


def require_rows(
    rows: int, level: float, fewest_fit: int, what: str = "rows with a target"
) -> None:
    _require(rows, fewest_held_out(level) + fewest_fit, what, level)


def _require(count: int, needed: int, what: str, level: float) -> None:
    if count < needed:
        raise DemurError(
            f"there are {count} {what}, and {level * 100:g}% intervals take at least {needed}; "
            "add data, or lower --level"
        )
