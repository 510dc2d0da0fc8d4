"""Gives every row its role, in the way that the rows' dependence calls for."""

import itertools
from dataclasses import dataclass

import numpy as np

from demur.arrays import Flags, Floats, Indices
from demur.errors import DemurError, quoted
from demur.inputs.columns import CategoryColumn
from demur.training.data import splitting
from demur.training.data.dependence import PERIODS, periods
from demur.training.data.splitting import CERTIFY, FIT, SKIP, TRIAL, TUNE, Groups, Partition

# Each backtest fits up to one of these shares of the dates, and is scored up to the next.
ORIGINS = 0.55, 0.7, 0.85
MOST_BACKTESTED = 3_000
NEW_SHARE, KNOWN_SHARE, FEWEST_NEW = 0.16, 0.1, 8


@dataclass(frozen=True)
class Dependence:
    """What ties a task's rows together. Arrays have an entry for every row."""

    groups: Groups | None = None
    """Each stays on one side of every split. If they are dates, the latest are held out."""
    levels: Indices | None = None
    """Of an input whose known and new levels are calibrated apart."""
    kept: int = 0
    """A known level keeps this many rows in the fit."""
    runs: Indices | None = None
    """Of neighbours that depend on each other even within a level."""
    twins: Indices | None = None
    """The same for rows that are one case. A correction of a held-out case is not fitted."""
    copies: Flags | None = None
    """Rows that add nothing to an earlier one."""
    backtest: bool = False
    """The task can be fitted again up to a date, so the model itself fits all the dates."""
    least_certify: float = 0
    """Of the rows. A fit that has little to learn can spare more, for steadier coverage."""
    stale: bool = False
    words: str | None = None
    column: str | None = None
    """The one that was found to name groups."""

    def usable(self, rows: int) -> Flags:
        return np.ones(rows, bool) if self.copies is None else ~self.copies

    def units(self, rows: int) -> Indices:
        """The same number for rows that a member's fold keeps together."""
        if self.groups is not None and self.backtest:
            return periods(self.groups.keys, PERIODS)
        alone = np.arange(rows) if self.twins is None else self.twins
        if self.levels is not None:
            # A large group has an input of its own, which every member must learn.
            large = np.bincount(self.levels)[self.levels] >= CategoryColumn.ROWS_FOR_AN_INPUT
            return np.where(large, rows + (alone if self.runs is None else self.runs), self.levels)
        if self.groups is None:
            return alone
        keyed = splitting.units(len(self.groups.keys), self.groups)
        return np.concatenate([keyed, rows + alone[len(keyed) :]])


def for_training(
    dependence: Dependence, fit_only: Flags, level: float, certifying: bool, seed: int
) -> Partition:
    rng, rows = np.random.default_rng(seed), len(fit_only)
    usable = dependence.usable(rows)
    free, groups = usable & ~fit_only, dependence.groups
    what = "rows with a target" if usable.all() else "rows that do not repeat another"
    splitting.require_rows(int(free.sum()), level, splitting.FEWEST_FIT, what)
    partition = Partition.all(np.where(usable, FIT, SKIP))
    if groups is not None and dependence.backtest:
        return _backtests(partition, groups, dependence.levels, free, level, rng)
    if dependence.levels is not None:
        _known_and_new(partition, dependence, free, level, certifying, rng)
        whole = np.isin(dependence.levels, dependence.levels[partition.hidden])
    else:
        part = splitting.split_for_training(
            int(free.sum()),
            level,
            certifying,
            groups and groups.of(free),
            rng,
            dependence.least_certify,
        )
        partition.roles[free], partition.folds[free] = part.roles, part.folds
        units = dependence.units(rows)
        whole = np.isin(units, units[partition.held_out])
    if dependence.twins is not None:
        whole |= np.isin(dependence.twins, dependence.twins[partition.held_out])
    partition.roles[whole & fit_only] = SKIP
    return partition


def for_calibration(dependence: Dependence, rows: int, level: float, seed: int) -> Partition:
    usable = dependence.usable(rows)
    groups, partition = dependence.groups, Partition.all(np.full(rows, SKIP))
    rng = np.random.default_rng(seed)
    if groups is not None and groups.levels is None:
        # A sample of the last few days is one period, with no later part to hold out.
        groups = groups if len(np.unique(groups.keys)) >= splitting.FEWEST_DATES else None
    part = splitting.split_for_calibration(
        int(usable.sum()), level, groups and groups.of(usable), rng
    )
    partition.roles[usable], partition.folds[usable] = part.roles, part.folds
    if (levels := dependence.levels) is not None:
        trials = rng.permutation(np.flatnonzero(partition.roles == TRIAL))
        _count_once(partition.roles, trials, levels)
    return partition


def _count_once(roles: np.ndarray, rows: Indices, units: Indices) -> None:
    """A group or a run is one trial, its first of `rows`, however many of them are answered."""
    roles[rows] = CERTIFY
    roles[rows[np.unique(units[rows], return_index=True)[1]]] = TRIAL


def split_lines(dependence: Dependence, partition: Partition, fit_only: Flags) -> list[str]:
    """What was found and done."""
    lines = [f"Split: {dependence.words}."] if dependence.words else []
    if skipped := np.count_nonzero(fit_only & (partition.roles == SKIP)):
        lines.append(f"Left out {skipped:,} corrections that repeat a row or a held-out group.")
    return lines


def _known_and_new(
    partition: Partition,
    dependence: Dependence,
    free: Flags,
    level: float,
    certifying: bool,
    rng: np.random.Generator,
) -> None:
    """Holds out some whole groups, as new ones, and single rows of the others."""
    levels, roles, rows = np.asarray(dependence.levels), partition.roles, int(free.sum())
    new = free & _some_levels(levels, free, NEW_SHARE * (1 + certifying / 2), rng)
    partition.hidden[new] = True
    _count_once(roles, rng.permutation(np.flatnonzero(new)), levels)

    # A group's first rows in this order are fitted, so that it is still known.
    runs = np.arange(len(levels)) if dependence.runs is None else dependence.runs
    order = rng.permutation(np.flatnonzero(free & ~new))
    order = order[np.argsort(rng.permutation(len(runs))[runs[order]], kind="stable")]
    order = order[np.argsort(levels[order], kind="stable")]
    place = np.arange(len(order)) - levels[order].searchsorted(levels[order])
    spare = order[place >= dependence.kept]
    spare = spare[np.argsort(rng.permutation(len(runs))[runs[spare]], kind="stable")]
    fewest = splitting.fewest_held_out(level)
    wanted = min(KNOWN_SHARE * (1 + certifying) * rows, splitting.MOST_CERTIFY)
    known = spare[: max(fewest, round(wanted))]
    tune, certify = np.split(known, [max(splitting.FEWEST_TUNE, len(known) // 4)])
    roles[tune] = TUNE
    _count_once(roles, certify, runs)
    if (twins := dependence.twins) is not None:
        roles[(roles == FIT) & np.isin(twins, twins[known])] = SKIP
    partition.folds[:] = levels % splitting.CROSS_FIT_FOLDS * partition.held_out


def _some_levels(levels: Indices, rows: Flags, share: float, rng: np.random.Generator) -> Flags:
    """The rows of random levels, about this share in all. A very large level is not picked."""
    sizes = np.bincount(levels[rows], minlength=levels.max() + 1)
    wanted = min(share * int(rows.sum()), splitting.MOST_CERTIFY)
    order = rng.permutation(np.flatnonzero(sizes))
    order = order[np.argsort(sizes[order] > wanted / 4, kind="stable")]
    count = max(FEWEST_NEW, int(np.cumsum(sizes[order]).searchsorted(wanted)))
    return np.isin(levels, order[: min(count, len(order) * 3 // 4)])


def _backtests(
    partition: Partition,
    dates: Groups,
    levels: Indices | None,
    free: Flags,
    level: float,
    rng: np.random.Generator,
) -> Partition:
    keys, roles = dates.keys, partition.roles
    origins = _origins(keys[free & ~np.isnan(keys)])
    scored = rng.permutation(np.flatnonzero(free & (keys > origins[0])))[:MOST_BACKTESTED]
    fewest = splitting.fewest_held_out(level)
    if min(len(scored), int(np.sum(free & (keys <= origins[0])))) < fewest:
        raise DemurError(
            f"a backtest by {quoted(dates.name)} takes {fewest} earlier rows and {fewest} later "
            "ones; add data, or give --split-by none"
        )
    fitted = roles == FIT
    roles[scored] = TRIAL
    roles[scored[: max(splitting.FEWEST_TUNE, len(scored) // 4)]] = TUNE
    if levels is not None:
        new = _some_levels(levels, free, NEW_SHARE, rng)
        fitted &= ~new
        _count_once(roles, scored[new[scored] & (roles[scored] == TRIAL)], levels)
    partition.folds[scored] = periods(keys[scored], splitting.CROSS_FIT_FOLDS)
    for first, last in itertools.pairwise([*origins, np.inf]):
        later = partition.held_out & (keys > first) & (keys <= last)
        if later.any():
            partition.backtests.append((fitted & (keys <= first), later))
    return partition


def _origins(dates: Floats) -> Floats:
    distinct = np.unique(dates)
    latest = distinct[max(0, len(distinct) - 2)]
    return np.unique(np.quantile(dates, ORIGINS, method="lower").clip(max=latest))
