"""Rows to the instances that are sent. They are read here first, exactly as a local model would."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from demur.errors import DemurError
from demur.inputs.columns import CategoryColumn, Column, NumberColumn, Problem, Rows, as_instance
from demur.inputs.encoding import Encoder
from demur.inputs.instances import KEY
from demur.inputs.table import RowReader, is_columns, is_frame, own_instances
from demur.io.tables.cells import fold
from demur.manifest import Input

LONGEST_UNREADABLE = 400
Original = Callable[[int], Any]
"""From a row's position to the row as it was given."""


class Outgoing(NamedTuple):
    instances: Sequence[Any]
    problems: dict[int, Problem]
    """These rows are sent in a form that the service must also find invalid."""


class Encoding(Sequence[Any]):
    """Opens each image only when its turn comes."""

    def __init__(
        self,
        own: Input,
        given: Sequence[Any],
        keys: Sequence[Any] | None,
        problems: dict[int, Problem],
    ) -> None:
        self._own, self._given, self._keys, self._problems = own, given, keys, problems

    def __len__(self) -> int:
        return len(self._given)

    def __getitem__(self, row: Any) -> Any:
        given, instance = self._given[row], {}
        if row not in self._problems:
            try:
                instance = self._own.to_json(given)
            except DemurError as error:
                self._problems[row] = Problem(None, str(error))
        if row in self._problems:
            instance = {"unreadable": str(self._problems[row])}
        key = given.get(KEY) if isinstance(given, Mapping) else None
        return instance | _keyed(key if self._keys is None else self._keys[row])


def from_python(
    columns: Sequence[Column], own: Input | None, rows: Any, keys: Sequence[Any] | None
) -> Outgoing:
    if own is not None:
        return from_instances(own, own_instances(own, rows), keys)
    read = RowReader(columns).read(rows)
    if is_frame(rows) or is_columns(rows):
        from demur.io.tables.options import ReadOptions
        from demur.io.tables.source import as_frame

        return from_frame(columns, read, as_frame(rows, ReadOptions()), keys)
    if isinstance(rows, np.ndarray):
        rows = rows.reshape(-1, len(columns))
    given = [rows] if isinstance(rows, Mapping) else rows
    if keys is None:
        keys = [row.get(KEY) if isinstance(row, Mapping) else None for row in given]
    return _from_rows(columns, read, given.__getitem__, keys)


def from_instances(
    own: Input,
    given: Sequence[Any],
    keys: Sequence[Any] | None,
    problems: dict[int, Problem] | None = None,
) -> Outgoing:
    _check_keys(keys, len(given))
    problems = dict(problems or {})
    return Outgoing(Encoding(own, given, keys, problems), problems)


def from_frame(
    columns: Sequence[Column], read: Rows, frame: Any, keys: Sequence[Any] | None
) -> Outgoing:
    if keys is None and KEY in frame.columns:
        keys = frame[KEY].to_list()
    return _from_rows(columns, read, lambda row: frame.row(row, named=True), keys)


def _from_rows(
    columns: Sequence[Column], read: Rows, original: Original, keys: Sequence[Any] | None
) -> Outgoing:
    _check_keys(keys, len(read.values))
    with np.errstate(all="ignore"):
        problems = Encoder(columns).encode(read).problems

    def cell_text(row: int, at: int) -> str:
        given = original(row)
        if isinstance(given, Mapping):
            folded = {fold(str(name)): cell for name, cell in given.items()}
            return str(given.get(columns[at].name, folded.get(fold(columns[at].name))))
        return str(given[at])

    by_column = []
    for at, (column, values) in enumerate(zip(columns, read.values.T, strict=True)):
        cells: list[Any] = values.tolist()
        if not isinstance(column, NumberColumn):
            distinct, places = np.unique(values, return_inverse=True)
            spelt = [as_instance([column], [value])[column.name] for value in distinct.tolist()]
            cells = np.array(spelt, object)[places].tolist()
        if isinstance(column, CategoryColumn):
            for row in np.flatnonzero(values == len(column.levels)).tolist():
                cells[row] = _sendable(cell_text(row, at))
        by_column.append(cells)
    names = [column.name for column in columns]
    instances = [dict(zip(names, cells, strict=True)) for cells in zip(*by_column, strict=True)]
    for row, problem in problems.items():
        at = 0 if problem.column is None else names.index(problem.column)
        text = f"{problem}: {original(row)}" if problem.column is None else cell_text(row, at)
        instances[row][names[at]] = {"unreadable": _sendable(text[:LONGEST_UNREADABLE])}
    if keys is not None and KEY not in names:
        for instance, key in zip(instances, keys, strict=True):
            if key is not None:
                instance |= _keyed(key)
    return Outgoing(instances, problems)


def plain_key(key: Any) -> str | None:
    """A whole number is the same key in a column of floats."""
    if key is None or (isinstance(key, float) and math.isnan(key)):
        return None
    return _sendable(str(int(key) if isinstance(key, float) and key.is_integer() else key))


def _keyed(key: Any) -> dict[str, str]:
    return {} if (text := plain_key(key)) is None else {KEY: text}


def _sendable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _check_keys(keys: Sequence[Any] | None, rows: int) -> None:
    if keys is not None and len(keys) != rows:
        raise DemurError(f"there are {len(keys):,} keys for {rows:,} rows")
