"""Reads a frame's columns as a model's columns.

Polars converts the plain cells. Each distinct other cell goes to `Column.read`, which
defines what it means.
"""

import functools
import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import polars as pl

from demur.arrays import Floats
from demur.errors import DemurError, quoted
from demur.inputs.columns import (
    CategoryColumn,
    Column,
    DateColumn,
    NumberColumn,
    Problem,
    Rows,
    match_names,
)
from demur.inputs.instances import InstanceReader
from demur.io.tables.cells import FURTHEST_SECONDS, PER_SECOND, Ambiguous, Unreadable
from demur.io.tables.conventions import UNKNOWN, Conventions
from demur.io.tables.options import ReadOptions
from demur.io.tables.table import Batch, Table
from demur.runtime.forks import polars_is_stuck, require_polars


class FrameReader:
    def __init__(
        self,
        table: Table,
        columns: Sequence[Column],
        options: ReadOptions | None,
        lenient: Collection[int] = (),
    ) -> None:
        """An unreadable cell of a `lenient` column is missing, and is noted in `unreadable`.

        `options` is None where the caller has none to give, so that no message suggests one.
        """
        self._has_options, options = options is not None, options or ReadOptions()
        try:
            self.names = match_names([column.name for column in columns], table.names)
        except DemurError as error:
            raise DemurError(f"{table.label}: {error}") from None
        self.conventions = Conventions(options)
        self.unreadable: dict[int, dict[int, Problem]] = {at: {} for at in lenient}
        self._table = table
        self._columns = [column.with_markers(options.markers) for column in columns]
        self._levels: dict[int, pl.Enum] = {}
        self._read_cell = [functools.lru_cache(16_384, typed=True)(c.read) for c in self._columns]

    def read(self, batch: Batch) -> Rows:
        """A batch's rows are all from one file."""
        _, file = self._table.part(max(batch.numbers[:1], default=0))
        series = [_plain(batch.frame.get_column(name)) for name in self.names]
        exact = (isinstance(column, CategoryColumn) and column.exact for column in self._columns)
        series = [unpadded(s) if is_exact else s for s, is_exact in zip(series, exact, strict=True)]
        conventions = self._conventions(series, file)
        values = np.empty((len(series), len(batch.frame)))
        problems = {row: Problem(None, why) for row, why in batch.broken.items()}
        for at, (cells, convention) in enumerate(zip(series, conventions, strict=True)):
            column = self._columns[at]
            stored = cells.name in file.stored_numbers
            if isinstance(column, CategoryColumn) and _has_many_texts(cells, column):
                if at not in self._levels:
                    self._levels[at] = _levels(column)
                quick = cells.cast(self._levels[at], strict=False).to_physical().cast(pl.Float64)
            else:
                quick = _quick_values(cells, column, None if stored else convention)
            values[at] = quick.to_numpy()
            if isinstance(column, NumberColumn) and column.blank_numbers:
                values[at] = column.read_numbers(values[at])
            if quick.null_count() > cells.null_count():
                left = (quick.is_null() & cells.is_not_null()).arg_true().to_numpy()
                values[at, left] = self._read_each(at, cells, left, convention, problems)
            elif column.kind == "number":
                batch.plain_numbers.add(cells.name)
        return Rows(values.T, problems)

    def _conventions(self, series: list[pl.Series], file: Table) -> list[str | None]:
        texts = [(c, s) for c, s in zip(self._columns, series, strict=True) if s.dtype == pl.String]
        found = self.conventions.decimal_marks([s for c, s in texts if c.kind == "number"], file)
        try:
            for column, cells in texts:
                if isinstance(column, DateColumn):
                    found[cells.name] = self.conventions.date_order(cells, column.order)
        except DemurError as error:
            raise DemurError(f"{file.label}: {self._advised(error, 'date')}") from None
        return [found.get(cells.name) for cells in series]

    def _advised(self, error: DemurError, kind: str) -> str:
        option = "--date-order" if kind == "date" else "--decimal"
        return f"{error}" + f", or give {option}" * (self._has_options and type(error) is Ambiguous)

    def _read_each(
        self,
        at: int,
        cells: pl.Series,
        rows: np.ndarray,
        convention: str | None,
        problems: dict[int, Problem],
    ) -> Floats:
        column, cells = self._columns[at], cells.gather(rows)
        distinct = cells.unique()
        places = cells.replace_strict(distinct, np.arange(len(distinct))).to_numpy()
        values, faults = np.full(len(distinct), math.nan), {}
        for place, cell in enumerate(distinct.to_list()):
            try:
                values[place] = self._read_cell[at](cell, convention)
            except DemurError as error:
                forgiven = self.unreadable.get(at) if isinstance(error, Unreadable) else None
                found = problems if forgiven is None else forgiven
                faults[place] = found, Problem(column.name, self._advised(error, column.kind))
        if faults:
            faulty = np.isin(places, list(faults))
            for row, place in zip(rows[faulty].tolist(), places[faulty].tolist(), strict=True):
                found, problem = faults[place]
                found.setdefault(row, problem)
        return np.asarray(values[places])


def read_frame(data: Any, columns: Sequence[Column]) -> Rows:
    from demur.io.tables.source import as_frame

    frame = as_frame(data, ReadOptions())
    reader = FrameReader(Table("the data", frame.columns, iter(())), columns, None)
    if polars_is_stuck():
        return _read_as_lists([frame.get_column(name).to_list() for name in reader.names], columns)
    return reader.read(Batch(frame, np.arange(len(frame))))


def _read_as_lists(lists: list[list[Any]], columns: Sequence[Column]) -> Rows:
    """Cell by cell, so not for text whose meaning rests on the rest of its column."""
    for cells, column in zip(lists, columns, strict=True):
        texts = {cell for cell in cells if isinstance(cell, str) and column.kind != "category"}
        if any(re.search(r"^\D*\d{1,3}[-/., ]+\d", text) for text in texts):
            require_polars(f"reading the text in column {quoted(column.name)}")
    return InstanceReader(columns, nan_is_missing=True).rows(list(zip(*lists, strict=True)))


def unpadded(cells: pl.Series) -> pl.Series:
    """Where the header has a space after each comma, that space is no part of the cells."""
    is_padded = cells.dtype == pl.String and cells.name.startswith(" ")
    return cells.str.strip_prefix(" ") if is_padded else cells


def _plain(cells: pl.Series) -> pl.Series:
    """A column in a type whose distinct values can be listed."""
    if cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary):
        return pl.Series(cells.name, [None if c is None else str(c) for c in cells.to_list()])
    if cells.dtype == pl.Duration:
        return cells.dt.total_microseconds() / 1e6
    return cells.cast(pl.String) if cells.dtype in (pl.Categorical, pl.Enum, pl.Null) else cells


def _has_many_texts(cells: pl.Series, column: CategoryColumn) -> bool:
    """Enough that listing the levels once costs less than reading each distinct cell."""
    return cells.dtype == pl.String and len(cells) > 4 * len(column.levels) > 0


def _levels(column: CategoryColumn) -> pl.Enum:
    """Its levels as they are spelt, up to the first that is now read as something else."""
    read = itertools.takewhile(
        lambda pair: column.read(pair[1]) == pair[0], enumerate(column.levels)
    )
    return pl.Enum([level for _, level in read])


def _quick_values(cells: pl.Series, column: Column, convention: str | None) -> pl.Series:
    """The values of the cells that need no interpretation, and null for the others."""
    if column.kind == "number" and cells.dtype.is_numeric():
        return cells.cast(pl.Float64)
    if column.kind == "number" and cells.dtype == pl.String:
        if convention in (",", UNKNOWN):
            cells = cells.str.replace(".", "?", literal=True)
        if convention == ",":
            cells = cells.str.replace(",", ".", literal=True)
        values = cells.cast(pl.Float64, strict=False)
        if values.null_count() > cells.null_count():
            values = cells.str.strip_chars().cast(pl.Float64, strict=False)
        return values
    is_plain = cells.dtype == pl.String or cells.dtype.is_numeric()
    if column.kind == "date" and column.numbers in PER_SECOND and is_plain and not column.missing:
        seconds = cells.cast(pl.Float64, strict=False) / PER_SECOND[column.numbers]
        is_fitted = column.earliest < column.latest
        low, high = (column.earliest, column.latest) if is_fitted else (0, FURTHEST_SECONDS)
        return seconds.set(~seconds.is_between(low, high, "none"), None)
    if column.kind == "date" and cells.dtype == pl.String and not column.missing:
        form = "%Y-%m-%d"
        if cells.str.len_bytes().max() != len("2024-01-31"):
            form += "T%H:%M:%S" if cells.str.contains("T", literal=True).any() else " %H:%M:%S"
        moments = cells.str.to_datetime(form, strict=False)
        # The format also takes a two-digit year, which may be a day.
        cells = moments.set(moments.dt.year() < 1000, None)
    if column.kind == "date" and cells.dtype in (pl.Date, pl.Datetime):
        return cells.dt.epoch("ms") / 1000
    return pl.repeat(None, len(cells), dtype=pl.Float64, eager=True)
