"""Finds the table in a grid of text: its header, and which rows and columns hold anything."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from demur.errors import DemurError, listed, quoted
from demur.io.tables import cells
from demur.io.tables.options import ReadOptions
from demur.io.tables.table import Batch

SAMPLE_ROWS = 200
Grid = Sequence[Sequence[str]]


@dataclass
class Header:
    header_row: int
    names: dict[int, str]
    """By position. A column with neither a name nor values is left out."""

    def trim(self, batch: Batch) -> Batch:
        """Names the columns of a batch of raw rows, and drops its titles and empty rows."""
        frame, broken = batch.frame, dict(batch.broken)
        for at, column in enumerate(frame):
            if at not in self.names and column.null_count() < len(column):
                for row in column.str.contains(r"\S").arg_true():
                    why = f"it has {quoted(column[row])} in column {at + 1}, which has no name"
                    broken.setdefault(row, why)
        filled = np.zeros(len(frame), bool)
        for column in frame:
            filled |= column.str.contains(r"[^\s`]").fill_null(False).to_numpy()
            if filled.all():
                break
        if frame.width == 1:
            # A table of one column writes a missing value as "", and a blank line as nothing.
            filled |= frame.to_series().eq_missing("").to_numpy()
        keep = filled & (batch.numbers > self.header_row)
        frame = frame.select(pl.nth(at).alias(name) for at, name in self.names.items())
        positions = np.cumsum(keep) - 1
        broken = {int(positions[row]): why for row, why in broken.items() if keep[row]}
        frame = frame if keep.all() else frame.filter(keep)
        return Batch(frame, batch.numbers[keep], broken, batch.done)


def find_header(grid: Grid, options: ReadOptions) -> Header:
    filled = [{at for at, cell in enumerate(row) if cell.strip()} for row in grid]
    if not any(filled):
        raise DemurError("it is empty")
    header_row = _header_row(grid, filled) if options.header_row is None else options.header_row
    if header_row > len(grid):
        raise DemurError(f"--header-row is {header_row}, but it has only {len(grid)} rows")
    header = grid[header_row - 1] if header_row else []
    width = len(header) or usual_width(grid)
    used = set().union(*filled[max(header_row - 1, 0) :]) & set(range(width))
    names = [header[at] if header and header[at].strip() else None for at in sorted(used)]
    named = checked_names([n or f"column_{at + 1}" for at, n in enumerate(names)], options)
    return Header(header_row, dict(zip(sorted(used), named, strict=True)))


def checked_names(names: Sequence[str], options: ReadOptions) -> list[str]:
    if options.names and len(options.names) != len(names):
        raise DemurError(f"--names gives {len(options.names)} names for {len(names)} columns")
    names = list(options.names or names)
    counts = collections.Counter(name.strip() for name in names)
    for name, count in counts.items():
        if count > 1:
            places = [at + 1 for at, other in enumerate(names) if other.strip() == name]
            raise DemurError(
                f"columns {listed(places)} of the header are all named {quoted(name)}; "
                "rename them, or list every column's name with --names"
            )
    return names


def usual_width(grid: Grid) -> int:
    widths = collections.Counter(len(row) for row in grid if any(map(str.strip, row)))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _header_row(grid: Grid, filled: list[set[int]]) -> int:
    """The fullest row of words above the first full row of values."""
    tally = collections.Counter(map(len, filter(None, filled)))
    usual = max(tally, key=lambda count: (tally[count], count))
    best, words = None, 0
    for at, row in enumerate(grid):
        texts = [cells.fold(cell) for cell in row]
        values = [cell for cell, text in zip(row, texts, strict=True) if _is_value(text)]
        count = sum(bool(text) and not text.startswith("```") for text in texts)
        if values and ((best is not None and words >= usual - 1) or count >= usual):
            if best is None or 2 * words <= usual:
                raise DemurError(
                    f"row {at + 1} has the value {quoted(values[0])} where column names belong; "
                    f"give --no-header if it has no header, or --header-row {at + 1} if that is it"
                )
            if words >= min(usual, 2):
                break
        if not values and count > words and not row[0].startswith("sep="):
            best, words = at, count
    if best is None:
        raise DemurError("no row looks like a header; give --header-row or --no-header")
    return best + 1


def _is_value(text: str) -> bool:
    return bool(cells.number_readings(text) or cells.date_readings(text))
