"""Finds what ties a table's rows together, from the errors of a short pilot fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import polars as pl

from demur.arrays import Flags, Floats, Indices, Singles
from demur.errors import DemurError, quoted
from demur.inputs.columns import CategoryColumn, Column, DateColumn, NumberColumn, Rows, match_names
from demur.inputs.encoding import Encoder
from demur.io.tables.cells import date_text
from demur.training.data import column_stats, column_types, dependence
from demur.training.data.dependence import normal_scores, numbered
from demur.training.data.labelled import Labelled
from demur.training.data.partition import Dependence
from demur.training.data.splitting import Groups
from demur.training.tasks.pilot import PilotTask

FEWEST_ROWS, FEWEST_TESTED_DATES, FEWEST_SPARE = 60, 4, 30
# Fewer repeats than this share are handled, but are not worth a line.
FEW_COPIES = 0.05
# An id must account for this much of what neighbours share, unless its own share is large.
EXPLAINS_NEIGHBOURS, LARGE_SHARE = 0.6, 0.25
# A serial number gives less away than a name, so the model may know it from fewer rows.
FEWEST_OF_AN_ID = 3


class Candidate(NamedTuple):
    name: str
    keys: Floats
    ordered: bool
    at: int | None
    """Its place among the inputs, if it is one."""


def find_dependence(table: Labelled, seed: int, may_change: bool) -> Dependence:
    """If it `may_change` the table, it marks the columns that it finds, as a new model needs."""
    found = repeats(table, seed)
    _, first, case = np.unique(np.asarray(found.twins), return_index=True, return_inverse=True)
    distinct = first[case] == np.arange(len(case))
    rows = np.flatnonzero(distinct & ~table.fit_only)
    if len(rows) < FEWEST_ROWS or (pilot := _pilot(table, rows, seed)) is None:
        return found
    inputs, raw = pilot
    errors, rng = normal_scores(raw), np.random.default_rng(seed)
    # Corrections of unusual cases are far off anyway, and say nothing of the other rows.
    low, high = np.quantile(inputs[rows], [0.005, 0.995], axis=0)
    ordinary = table.fit_only & ((inputs >= low) & (inputs <= high)).all(axis=1)
    stale = any(dependence.one_sided(e[ordinary], e[rows]) for e in raw.T)

    def neighbours(errors: Floats) -> tuple[float, int]:
        by_target = zip(errors.T, np.nan_to_num(table.targets[rows]).T, strict=True)
        return max(dependence.shared_by_neighbours(e, inputs[rows], y) for e, y in by_target)

    shared, run = neighbours(errors[rows])
    group = _group(table, errors, rows, min(EXPLAINS_NEIGHBOURS * shared, LARGE_SHARE))
    levels = None if group is None else np.unique(group.keys, False, True, equal_nan=False)[1]
    dated = np.union1d(rows, np.flatnonzero(ordinary))
    date = _date_that_matters(table, errors, dated, levels, rng)
    if levels is not None:
        shared, run = neighbours(_within(errors[rows], levels[rows]))
    runs = ((np.cumsum(distinct) - 1) // run)[first][case] if shared and date is None else None

    words = [found.words] if found.words else []
    if group is not None and levels is not None:
        fact = f"rows of one {quoted(group.name)} depend on each other"
        if may_change and (kept := _keep_as_groups(table, group, levels, rows)):
            found = replace(found, levels=levels, kept=kept, runs=runs)
            words.append(f"{fact}, so known and new ones are calibrated apart")
        elif date is None:
            found, runs = replace(found, groups=_groups(levels)), None
            words.append(f"{fact}, so they stay together")
    elif runs is not None:
        found = replace(found, groups=_groups(runs))
    if runs is not None:
        words.append(f"neighbouring rows depend on each other, so runs of {run} rows stay together")
    if date is not None:
        dates = by_date(table, date, may_change)
        found = replace(found, groups=dates.groups, backtest=may_change)
        words.append(str(dates.words))
    if stale:
        words.append("the corrections show that the target has moved since the held-out rows")
    column = None if group is None else group.name
    return replace(found, stale=stale, words="; ".join(words) or None, column=column)


def _groups(keys: Indices) -> Groups:
    return Groups("", keys.astype(float), (), few=True)


def _group(table: Labelled, errors: Floats, rows: Indices, least: float) -> Candidate | None:
    """The column whose rows share most of their errors."""
    group = None
    for candidate in _candidates(table):
        keys, ordered = candidate.keys[rows], candidate.ordered
        share = max(dependence.shared_by_levels(e[rows], keys, ordered) for e in errors.T)
        if share > least:
            group, least = candidate, share
    return group


def _within(errors: Floats, levels: Indices) -> Floats:
    """Less the mean of each row's group."""
    level = np.unique(levels, return_inverse=True)[1]
    sums = np.column_stack([np.bincount(level, e) for e in errors.T])
    return np.asarray(errors - (sums / np.bincount(level)[:, None])[level])


def by_date(table: Labelled, at: int, may_change: bool) -> Dependence:
    column, dates = table.columns[at], table.values[:, at].copy()
    if np.isnan(dates).all():
        raise DemurError(f"{table.label}: no row has a {quoted(column.name)}; fill it in")
    words = f"errors depend on {quoted(column.name)}, so the figures come from a backtest"
    if may_change:
        table.columns[at] = column.model_copy(update={"drifts": True})
        if (strays := column_stats.stray_dates(dates)).any():
            words += f"; it leaves out stray dates, such as {date_text(dates[strays].max())}"
            dates[strays] = np.nan
    else:
        dates[np.isnan(dates)] = np.nanmin(dates)
    return Dependence(Groups(column.name, dates, None), backtest=may_change, words=words)


def new_groups(table: Labelled, at: int) -> Indices:
    """The same number for the rows of a group that the model does not know. Others are alone."""
    column = cast(CategoryColumn, table.columns[at])
    (name,) = match_names([column.name], table.cells.columns)
    keys = np.unique([column.key(cell) for cell in table.cells[name]], return_inverse=True)[1]
    is_new = table.values[:, at] == len(column.levels)
    return np.where(is_new, keys, len(keys) + np.arange(len(keys)))


def repeats(table: Labelled, seed: int) -> Dependence:
    same, keep = dependence.copies(table.values, table.targets, np.random.default_rng(seed))
    first = np.unique(same, return_index=True)[1]
    copies, words = np.arange(len(same)) != first[same], None
    if copies.mean() >= FEW_COPIES:
        action = "each stays with its original" if keep else "each case counts once"
        words = f"{copies.sum():,} rows repeat others, so {action}"
    groups = _groups(same)._replace(extra_share=0) if keep and copies.any() else None
    if table.fit_only.any():
        # A correction with a row's inputs is that case again, unless few inputs are possible.
        by_inputs = numbered(table.values)
        original = first[~table.fit_only[first]]
        if len(np.unique(by_inputs[original])) > 0.8 * len(original):
            row_of = np.full(len(same), -1)
            row_of[by_inputs[original]] = same[original]
            same = np.where(table.fit_only & (row_of[by_inputs] >= 0), row_of[by_inputs], same)
    same = np.unique(same, return_inverse=True)[1]
    return Dependence(groups, twins=same, copies=None if keep else copies, words=words)


def _pilot(table: Labelled, rows: Indices, seed: int) -> tuple[Singles, Floats] | None:
    """Its inputs, and every row's errors in predicted deviations.

    It sees no trend and no many-valued label, and possible ids only smoothly, so that what
    a period or a group shares stays in the errors.
    """
    used = [
        at
        for at, column in enumerate(table.columns)
        if len(getattr(column, "levels", ())) < dependence.FEWEST_LEVELS
    ]
    values, ranks = table.values[:, used], normal_scores(table.unexplained)
    fit = np.isin(np.arange(len(values)), rows)
    described = column_stats.describe_all([table.columns[at] for at in used], values, fit, ranks)
    columns = [_without_trend(column) for column in described] or [NumberColumn(name="")]
    encoder = Encoder(columns)
    if not np.nanstd(ranks[rows], axis=0).all():
        return None
    inputs, waved = np.zeros((len(values), 1), np.float32), []
    if encoder.width:
        waved = [
            at for at, place in enumerate(encoder.numbers) if not _may_be_an_id(values[:, place])
        ]
        order = np.argsort(~np.isin(np.arange(encoder.width), waved), kind="stable")
        inputs = encoder.encode(Rows(values)).inputs.take(order, axis=1)
    pilot = PilotTask(inputs, len(waved), ranks)
    residuals, widths, _ = pilot.errors(rows, np.arange(len(values)), seed)
    return inputs, np.nan_to_num(residuals / widths)


def _may_be_an_id(values: Floats) -> bool:
    is_whole = not np.nan_to_num(values % 1).any()
    return is_whole and len(np.unique(values)) >= dependence.FEWEST_LEVELS


def _without_trend(column: Column) -> Column:
    changes: dict[str, object] = {"effects": ()} if isinstance(column, CategoryColumn) else {}
    if isinstance(column, DateColumn):
        cycles = tuple(cycle for cycle in column.cycles if cycle != "season")
        changes = {"high": column.low, "cycles": cycles}
    return column.model_copy(update=changes)


def _candidates(table: Labelled) -> Iterator[Candidate]:
    """Columns of labels or of whole numbers, whether or not they are inputs."""
    inputs = {column.name: at for at, column in enumerate(table.columns)}
    for name, at in inputs.items():
        values = table.values[:, at]
        if table.columns[at].kind == "number" and name not in table.given and _may_be_an_id(values):
            yield Candidate(name, values.copy(), True, at)
    for cells in table.cells:
        place = inputs.get(name := cells.name.strip())
        column = None if place is None else table.columns[place]
        if cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary):
            continue
        if column is not None and not isinstance(column, CategoryColumn):
            continue
        text = cells.cast(pl.String).str.strip_chars().str.to_lowercase()
        numbers = text.cast(pl.Float64, strict=False)
        ordered = column is None and numbers.null_count() <= text.null_count() + len(text) // 10
        keys = np.full(len(table.values), np.nan)
        keys[: len(text)] = (numbers if ordered else text.rank("dense")).cast(pl.Float64).to_numpy()
        if column is not None:
            known = table.values[:, place]
            keys = np.where(known < len(column.levels), -1 - known, keys + 0 * known)
        if _may_be_an_id(keys):
            yield Candidate(name, keys, ordered, place)


def _date_that_matters(
    table: Labelled, errors: Floats, rows: Indices, levels: Indices | None, rng: np.random.Generator
) -> int | None:
    views = [(errors[rows], rows)]
    if levels is not None:
        # What a group shares would pass for its period's. So look within groups, and between.
        shuffled = rng.permutation(rows)
        one_each = shuffled[np.unique(levels[shuffled], return_index=True)[1]]
        views = [(_within(errors[rows], levels[rows]), rows), (errors[one_each], one_each)]
    shares = {
        at: max(
            dependence.shared_in_time(e, table.values[some, at], rng)
            for v, some in views
            for e in v.T
        )
        for at, column in enumerate(table.columns)
        if isinstance(column, DateColumn)
        and len(np.unique(dates := table.values[rows, at]))
        >= FEWEST_TESTED_DATES + np.isnan(dates).any()
        and np.isnan(dates).mean() < 0.5
    }
    return max(shares, key=shares.__getitem__) if any(shares.values()) else None


def _keep_as_groups(table: Labelled, group: Candidate, levels: Indices, rows: Indices) -> int:
    """Makes an input's levels the groups, and returns how many rows each must keep in the fit.

    That is 0 if too few are large enough to be known.
    """
    if group.at is None:
        return 0
    column, values = table.columns[group.at], table.values[:, group.at]
    fewest = FEWEST_OF_AN_ID if column.kind == "number" else column_types.FEWEST_OF_A_LEVEL
    enough = bool(np.maximum(np.bincount(levels[rows]) - fewest + 1, 0).sum() >= FEWEST_SPARE)
    if isinstance(column, NumberColumn):
        # Left as a number, an id would make every later one novel.
        if column.unit or not _is_a_label(table, group, rows):
            return 0
        distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        common = distinct[counts >= fewest]
        places = np.where(np.isin(values, common), common.searchsorted(values), len(common))
        values[:] = places + 0 * values
        names = tuple(f"{value:.0f}" for value in common)
        column = CategoryColumn(name=column.name, missing=column.missing, levels=names)
    table.columns[group.at] = column.model_copy(update={"grouping": enough})
    return (fewest - 1) * enough


def _is_a_label(table: Labelled, group: Candidate, rows: Indices) -> bool:
    """A quantity, such as a house's size, tells something about the next value too."""
    known: Flags = ~np.isnan(group.keys[rows])
    if group.name in table.numeric or np.abs(group.keys[rows][known]).max() > 1e15:
        return False
    level = np.unique(group.keys[rows][known], return_inverse=True)[1]
    most = 0.25 + 2 / math.sqrt(level.max() + 1)
    return column_types.is_named_like_an_id(group.name) or all(
        dependence.adjacent(ranks, level) < most * dependence.intraclass(ranks, level)[0]
        for ranks in np.nan_to_num(normal_scores(table.unexplained[rows][known])).T
    )
