"""A table with labels, whole and in memory."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from demur.arrays import Flags, Floats
from demur.errors import DemurError, listed, quoted
from demur.inputs.columns import CategoryColumn, Column, DateColumn, Problem, match_names
from demur.inputs.encoding import LARGEST_VALUE
from demur.io.coco import EXPORTED, SOURCE
from demur.io.tables.body import ends_with_totals
from demur.io.tables.cells import fold
from demur.io.tables.frames import FrameReader
from demur.io.tables.header import has_value
from demur.io.tables.options import ReadOptions
from demur.io.tables.source import open_table
from demur.io.tables.table import Batch, joined
from demur.text.progress import say_some
from demur.training.data import column_types, numeric_dates
from demur.training.data.splitting import Groups

Say = Callable[[str], None]


class LoadedTable:
    """A whole table in memory. A row that cannot be read is an error."""

    def __init__(self, data: Any, options: ReadOptions, say: Say) -> None:
        with open_table(data, options) as self.table:
            self.batch = joined(list(self.table.batches))
        self.options, self.say, self._data = options, say, data
        self.dates: dict[str, DateColumn] = {}
        """The date columns known so far, by the table's own names."""
        self.exact: set[str] = set()
        """Columns of text that a wrapped model reads letter for letter."""
        say_some(self.table.notices, say)
        if self.batch.broken:
            row = min(self.batch.broken)
            raise DemurError(f"{self.table.place(self.batch, row)}: {self.batch.broken[row]}")
        if not len(self.batch.frame):
            raise DemurError(f"{self.table.label} has no rows")
        if SOURCE not in map(fold, self.table.names):
            keep = np.ones(len(self.batch.frame), bool)
            for start, file in self._files():
                if ends_with_totals(file.frame):
                    keep[row := start + len(file.frame) - 1] = False
                    say(f"Skipped {self.table.place(self.batch, row)}, which holds totals.")
            self.batch = self.batch.take(keep)
        self.marks = [name for name in self.table.names if fold(name) == SOURCE]
        self.fit_only = np.zeros(len(self.batch.frame), bool)
        for name in self.marks:
            sources = self.batch.frame[name].cast(pl.String).str.strip_chars().str.to_lowercase()
            self.fit_only = (sources == "review").fill_null(False).to_numpy()
        exported = ("review_id", *EXPORTED) if self.marks else ()
        self.marks += [name for name in self.table.names if fold(name) in exported]

    @functools.cached_property
    def folder(self) -> Path:
        return self.options.image_folder(self._data)

    def as_corrections(self) -> Self:
        self.fit_only = np.ones_like(self.fit_only)
        return self

    def without_corrections(self) -> Self:
        keep = unbiased(self.fit_only, self.table.label, self.say)
        self.batch = self.batch.take(keep)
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

    def read(
        self, columns: Sequence[Column], targets: int | None = None, hint: str = ""
    ) -> tuple[Floats, list[Column]]:
        """The first `targets` columns are targets, and the others are inputs.

        A few unreadable cells of a numeric input count as missing. A target's may hide a bias,
        as <5 does, so only a target with a unit is let off.
        """
        targets = len(columns) if targets is None else targets
        lenient = [
            at
            for at, c in enumerate(columns)
            if (c.kind == "number" and (at >= targets or c.unit))
            or (c.kind == "date" and c.numbers)
        ]
        # The reading options are for the main table, so a message about corrections names none.
        options = None if self.fit_only.all() else self.options
        reader = FrameReader(self.table, columns, options, lenient)
        parts, skipped = [], {at: dict[int, Problem]() for at in lenient}
        for start, file in self._files():
            rows = reader.read(file)
            for row, at in np.argwhere(np.abs(rows.values) > LARGEST_VALUE).tolist():
                message = f"{rows.values[row, at]:g} is too large a number"
                found = reader.unreadable.get(at, rows.problems)
                found = found if np.isinf(rows.values[row, at]) else rows.problems
                found.setdefault(row, Problem(columns[at].name, message))
                rows.values[row, at] = np.nan
            self._refuse({start + row: why for row, why in rows.problems.items()}, hint)
            for at, found in reader.unreadable.items():
                skipped[at] |= {start + row: why for row, why in found.items()}
                found.clear()
            parts.append(rows.values)
        for found in skipped.values():
            if len(found) > column_types.MOST_UNREADABLE * len(self.batch.frame):
                self._refuse(found, hint)
        notices = [
            self._counted_missing(reader.names[at], found) for at, found in skipped.items() if found
        ]
        say_some(notices, self.say)
        read = list(columns)
        for at, (column, name) in enumerate(zip(columns, reader.names, strict=True)):
            if isinstance(column, DateColumn):
                self.dates[name] = column
                read[at] = column.model_copy(update={"order": reader.conventions.order_used(name)})
        return parts[0] if len(parts) == 1 else np.concatenate(parts), read

    def _files(self) -> Iterator[tuple[int, Batch]]:
        """The rows of each file, and the position of the first."""
        frame, numbers = self.batch.frame, self.batch.numbers
        starts = np.searchsorted(numbers, [start for start, _ in self.table.parts]).tolist()
        for start, stop in itertools.pairwise(sorted({0, *starts, len(frame)})):
            yield start, Batch(frame.slice(start, stop - start), numbers[start:stop])

    def _refuse(self, problems: dict[int, Problem], hint: str) -> None:
        for row, problem in sorted(problems.items())[:1]:
            advice = "" if "; " in problem.message else f"; correct it, or use --missing{hint}"
            if (
                not row
                and self.batch.numbers[0] > 1
                and not has_value(list(map(str, self.batch.frame.row(0))))
            ):
                advice += f", or --header-row {self.batch.numbers[0]} if this row is the header"
            raise DemurError(problem.at(self.table.place(self.batch, row)) + advice)

    def _counted_missing(self, name: str, problems: dict[int, Problem]) -> str:
        shown = self.batch.frame[name].gather(sorted(problems)).unique(maintain_order=True)
        count = f"{len(problems):,} unreadable cell{'s' * (len(problems) > 1)}"
        return (
            f"Counted {count} of {quoted(name.strip())} as missing: {listed(shown, 5)}. "
            f"The first is in {self.table.place(self.batch, min(problems))}."
        )

    def labelled_rows(self, targets: Floats, given: Floats | None = None) -> np.ndarray:
        """`given` has any predictions that the rows must have too."""
        keep = ~np.isnan(targets).all(axis=1)
        if not keep.any():
            raise DemurError(f"{self.table.label}: no row has a target value")
        if not keep.all():
            self.say(f"Skipped {np.count_nonzero(~keep):,} rows without a target.")
        if given is not None and (lacking := keep & np.isnan(given).any(axis=1)).any():
            if not (keep := keep & ~lacking).any():
                raise DemurError(f"{self.table.label}: no row has a target and its prediction")
            self.say(f"Skipped {np.count_nonzero(lacking):,} rows without a prediction.")
        return np.asarray(keep)

    def groups(self, keep: np.ndarray, name: str, option: str) -> Groups:
        found = column_types.find_columns([name], self.table.names, option)
        if len(found) != 1:
            raise DemurError(f"{option} takes one column")
        series, markers = self.batch.frame[found[0]], self.options.markers
        draft = self.dates.get(found[0]) or column_types.draft_column(series, None, markers)
        if draft.kind == "number" and numeric_dates.likelihood(series, markers) == "likely":
            draft = numeric_dates.as_date(series, markers)
        column: Column = draft
        levels = None
        if draft.kind != "date":
            column = CategoryColumn(name=draft.name, missing=markers, literal=True)
            column = column_types.with_levels(column, series, fewest=1)
            levels = column.levels
        return Groups(column.name, self.read([column])[0][keep, 0], levels)


def load_with_corrections(
    data: Any, corrections: Sequence[Any], options: ReadOptions, say: Say
) -> tuple[LoadedTable, list[LoadedTable]]:
    # demur wrote the corrections, so how the data is read does not apply to them.
    plain = ReadOptions(missing=options.missing)
    loaded = LoadedTable(data, options, say)
    return loaded, [LoadedTable(path, plain, say).as_corrections() for path in corrections]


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
