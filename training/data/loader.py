"""A table with labels, whole and in memory."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import polars as pl

from demur.arrays import Flags, Floats
from demur.errors import DemurError
from demur.inputs.columns import CategoryColumn, Column, DateColumn, Problem, match_names
from demur.inputs.encoding import LARGEST_VALUE
from demur.io.coco import SOURCE
from demur.io.tables.cells import fold
from demur.io.tables.frames import FrameReader
from demur.io.tables.options import ReadOptions
from demur.io.tables.source import open_table
from demur.io.tables.table import Batch, joined
from demur.training.data import column_types
from demur.training.data.splitting import Groups

Say = Callable[[str], None]
_TOTALS = frozenset({"total", "totals", "grand total", "sum"})


class LoadedTable:
    """A whole table in memory, read strictly: any unreadable cell is an error."""

    def __init__(self, data: Any, options: ReadOptions, say: Say) -> None:
        with open_table(data, options) as self.table:
            self.batch = joined(list(self.table.batches))
        self.options, self.say, self.folder = options, say, options.image_folder(data)
        if self.batch.broken:
            row = min(self.batch.broken)
            raise DemurError(f"{self.table.place(self.batch, row)}: {self.batch.broken[row]}")
        if not len(self.batch.frame):
            raise DemurError(f"{self.table.label} has no rows")
        if SOURCE not in map(fold, self.table.names) and _ends_with_totals(self.batch.frame):
            say(f"Skipped row {self.batch.numbers[-1]}, which holds totals.")
            self.batch = Batch(self.batch.frame.head(-1), self.batch.numbers[:-1])
        self.marks = [name for name in self.table.names if fold(name) == SOURCE]
        self.fit_only = np.zeros(len(self.batch.frame), bool)
        for name in self.marks:
            sources = self.batch.frame[name].cast(pl.String).str.strip_chars().str.to_lowercase()
            self.fit_only = (sources == "review").fill_null(False).to_numpy()
        self.marks += [
            name for name in self.table.names if self.marks and fold(name) == "review_id"
        ]

    def as_corrections(self) -> Self:
        self.fit_only = np.ones_like(self.fit_only)
        return self

    def without_corrections(self) -> Self:
        keep = unbiased(self.fit_only, self.table.label, self.say)
        self.batch = Batch(self.batch.frame.filter(keep), self.batch.numbers[keep])
        self.fit_only = self.fit_only[keep]
        return self

    def cells(self, name: str) -> pl.Series:
        """As text."""
        try:
            return self.batch.frame[match_names([name.strip()], self.table.names)[0]].cast(
                pl.String
            )
        except DemurError as error:
            raise DemurError(f"{self.table.label}: {error}") from None

    def read(self, columns: Sequence[Column], hint: str = "") -> tuple[Floats, list[Column]]:
        reader = FrameReader(self.table, columns, self.options)
        rows = reader.read(self.batch)
        for row, at in np.argwhere(np.abs(rows.values) > LARGEST_VALUE)[:1].tolist():
            message = f"{rows.values[row, at]:g} is too large a number"
            rows.problems.setdefault(row, Problem(columns[at].name, message))
        if rows.problems:
            row, problem = min(rows.problems.items())
            advice = "" if "; " in problem.message else f"; correct it, or use --missing{hint}"
            raise DemurError(problem.at(self.table.place(self.batch, row)) + advice)
        orders = map(reader.conventions.order_used, reader.names)
        return rows.values, [
            c.model_copy(update={"order": order}) if isinstance(c, DateColumn) else c
            for c, order in zip(columns, orders, strict=True)
        ]

    def labelled_rows(self, targets: Floats) -> np.ndarray:
        keep = ~np.isnan(targets).all(axis=1)
        if not keep.any():
            raise DemurError(f"{self.table.label}: no row has a target value")
        if not keep.all():
            self.say(f"Skipped {np.count_nonzero(~keep):,} rows without a target.")
        return np.asarray(keep)

    def groups(self, keep: np.ndarray, name: str, option: str) -> Groups:
        found = column_types.find_columns([name], self.table.names, option)
        if len(found) != 1:
            raise DemurError(f"{option} takes one column")
        series, markers = self.batch.frame[found[0]], self.options.markers
        column: Column = DateColumn(name=series.name.strip(), missing=markers)
        levels = None
        if column_types.kind_of(series, markers) != "date":
            column = CategoryColumn(name=column.name, missing=markers, literal=True)
            column = column_types.with_levels(column, series, fewest=1)
            levels = column.levels
        return Groups(column.name, self.read([column])[0][keep, 0], levels)


def unbiased(from_review: Flags, label: str, say: Say) -> Flags:
    """The rows that may calibrate or evaluate. People saw the others because they were hard."""
    if from_review.all():
        raise DemurError(
            f"{label} holds corrections of deferred cases, which are no fair sample; "
            "give them to `train --corrections`, and measure on `reviews export --audits`"
        )
    if from_review.any():
        say(f"Skipped {from_review.sum():,} corrections of deferred cases: no fair sample.")
    return ~from_review


def _ends_with_totals(frame: pl.DataFrame) -> bool:
    return any(
        isinstance(cell, str) and fold(cell).rstrip(":") in _TOTALS and (column == cell).sum() == 1
        for column, cell in zip(frame, frame.row(-1), strict=True)
    )
