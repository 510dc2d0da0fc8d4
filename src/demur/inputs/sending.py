"""A table's rows on their way from a client to the service."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from demur.arrays import Floats
from demur.errors import DemurError, quoted
from demur.inputs.base import Json, Matrix, Outgoing
from demur.inputs.columns import CategoryColumn, Column, NumberColumn, Rows, as_instance
from demur.inputs.encoding import LARGEST_VALUE, Encoder
from demur.inputs.instances import sendable
from demur.io.tables.cells import DAY, fold

LONGEST_UNREADABLE = 400
# The years 1 to 9999, which are all that a date's text can have.
EARLIEST_SECONDS, LATEST_SECONDS = -62_135_596_800, 253_402_300_799


def outgoing(
    encoder: Encoder, rows: Rows, original: Callable[[int], Any], keys: list[Any]
) -> Outgoing:
    """Spells each cell in one plain way. A new category keeps its `original` spelling."""
    columns, values, problems = encoder.columns, rows.values, rows.problems
    names = [column.name for column in columns]
    if (np.abs(values) > LARGEST_VALUE).any():
        with np.errstate(all="ignore"):
            problems = encoder.encode(rows).problems

    def cell_text(row: int, at: int) -> str:
        given = original(row)
        if isinstance(given, Mapping):
            folded = {fold(str(name)): cell for name, cell in given.items()}
            return str(given.get(names[at], folded.get(fold(names[at]))))
        return str(given[at])

    changes: dict[int, Json] = {}
    for at, column in enumerate(columns):
        if isinstance(column, CategoryColumn):
            for row in np.flatnonzero(values[:, at] == len(column.levels)).tolist():
                changes.setdefault(row, {})[column.name] = sendable(cell_text(row, at))
    for row, problem in problems.items():
        at = 0 if problem.column is None else names.index(problem.column)
        text = f"{problem}: {original(row)}" if problem.column is None else cell_text(row, at)
        changes.setdefault(row, {})[names[at]] = {"unreadable": sendable(text[:LONGEST_UNREADABLE])}
    plain = spelt(columns, values[list(changes)]) if changes else []
    odd = {row: cells | changes[row] for row, cells in zip(changes, plain, strict=True)}

    def instances() -> Iterator[Json]:
        for row, cells in enumerate(spelt(columns, values)):
            yield odd.get(row, cells)

    return Outgoing(instances(), problems, keys, Matrix(values, odd))


def spelt(columns: Sequence[Column], values: Floats) -> list[Json]:
    """`as_instance` for many rows."""
    by_column = []
    for column, cells in zip(columns, values.T, strict=True):
        if isinstance(column, NumberColumn):
            by_column.append(np.where(np.isnan(cells), np.array(None), cells).tolist())
        else:
            distinct, places = np.unique(cells, return_inverse=True)
            texts = [as_instance([column], [value])[column.name] for value in distinct.tolist()]
            by_column.append(np.array(texts, object)[places].tolist())
    names = [column.name for column in columns]
    return [dict(zip(names, cells, strict=True)) for cells in zip(*by_column, strict=True)]


def read_matrix(columns: Sequence[Column], content: bytes) -> Floats:
    """Refuses a value that no cell is read as."""
    if len(content) % (8 * len(columns)):
        raise DemurError(f"the matrix must have rows of {len(columns)} 64-bit numbers")
    values = np.frombuffer(content, "<f8").reshape(-1, len(columns)).astype(np.float64)
    for column, cells in zip(columns, values.T, strict=True):
        if isinstance(column, CategoryColumn):
            wrong = (cells < 0) | (cells > len(column.levels)) | (cells > np.floor(cells))
        elif column.kind == "date":
            wrong = (cells < EARLIEST_SECONDS) | (cells > LATEST_SECONDS)
        elif column.kind == "time":
            wrong = (cells < 0) | (cells > 2 * DAY)
        else:
            continue
        if wrong.any():
            raise DemurError(f"column {quoted(column.name)} cannot hold {cells[wrong][0]:g}")
    return values
