"""Reads instances, as JSON or Python gives them: objects by column name, or arrays in order."""

import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from demur.arrays import Floats
from demur.errors import DemurError, quoted
from demur.inputs.columns import Column, NumberColumn, Problem, Rows, match_names

KEY = "key"
"""In an instance: the caller's own name for it."""
_NUMBER_TYPES = frozenset({int, float})
_CACHED_CELLS = 4_096
_LONGEST_CACHED = 100
_LONGEST_KEYS = 10_000


class InstanceReader:
    def __init__(self, columns: Sequence[Column], *, nan_is_missing: bool) -> None:
        """JSON has null for a missing value, so a NaN there is a fault upstream."""
        self._columns = columns
        self._nan_is_missing = nan_is_missing
        self.names = [column.name for column in columns]
        first = self.names[0]
        self._by_name: Callable[[Any], Any] = (
            operator.itemgetter(*self.names) if len(columns) > 1 else lambda row: (row[first],)
        )
        self._plain = [isinstance(c, NumberColumn) and not c.blank_numbers for c in columns]
        self._cached_match = functools.lru_cache(16)(self._match)
        self._all_plain = all(self._plain)
        self.required_numbers = [
            plain and not column.optional
            for plain, column in zip(self._plain, columns, strict=True)
        ]
        self._others = [at for at, required in enumerate(self.required_numbers) if not required]
        self._read_text = [functools.lru_cache(_CACHED_CELLS)(column.read) for column in columns]

    def read(self, instances: Sequence[Any]) -> tuple[list[float], dict[int, Problem]]:
        """Every instance's values, one after another, and the problems by position."""
        problems: dict[int, Problem] = {}
        return self._values(self._flatten(instances, problems), problems), problems

    def rows(self, instances: Sequence[Any]) -> Rows:
        values, problems = self.read(instances)
        return Rows(as_matrix(values, len(self._columns)), problems)

    def rows_of_array(self, array: np.ndarray) -> Rows:
        width = len(self._columns)
        if np.ma.is_masked(array):
            array = np.array(array.tolist(), object)
        array = np.asarray(array)
        if array.ndim == 1:
            array = array[:, None] if width == 1 else array[None]
        if array.shape[1] != width:
            raise DemurError(f"the array has {array.shape[1]} columns, and the model has {width}")
        numbers = [c for c in self._columns if isinstance(c, NumberColumn)]
        if array.dtype.kind not in "fiu" or len(numbers) < width:
            return self.rows(array.tolist())
        values = array.astype(np.float64)
        for at, column in enumerate(numbers):
            if column.blank_numbers:
                values[:, at] = column.read_numbers(values[:, at])
        return Rows(values)

    def rows_of_cells(self, cells: list[Any]) -> Rows:
        """The same for cells that are already one row after another."""
        problems: dict[int, Problem] = {}
        return Rows(as_matrix(self._values(cells, problems), len(self._columns)), problems)

    def read_others(self, cells: list[Any]) -> dict[int, Problem]:
        """Reads cells in place, given that the `required_numbers` are finite numbers already."""
        problems: dict[int, Problem] = {}
        self._read_columns(self._others, cells, problems)
        return problems

    def _values(self, cells: list[Any], problems: dict[int, Problem]) -> list[float]:
        if not (self._all_plain and _are_finite_numbers(cells)):
            self._read_columns(range(len(self._columns)), cells, problems)
        return cells

    def _read_columns(
        self, places: Sequence[int], cells: list[Any], problems: dict[int, Problem]
    ) -> None:
        width = len(self._columns)
        for at in places:
            column = cells[at::width]
            if not (self._plain[at] and _are_finite_numbers(column)):
                cells[at::width] = self._read_column(at, column, problems)

    def _flatten(self, instances: Sequence[Any], problems: dict[int, Problem]) -> list[Any]:
        kinds = set(map(type, instances))
        try:
            if kinds == {dict}:
                return list(itertools.chain.from_iterable(map(self._by_name, instances)))
            if kinds == {list} and set(map(len, instances)) == {len(self.names)}:
                return list(itertools.chain.from_iterable(instances))
        except KeyError:
            pass
        cells: list[Any] = []
        for row, instance in enumerate(instances):
            try:
                cells += self._cells(instance)
            except DemurError as error:
                problems[row] = Problem(None, str(error))
                cells += [None] * len(self.names)
        return cells

    def _cells(self, instance: object) -> list[Any]:
        if isinstance(instance, Mapping):
            by_text = {str(key): cell for key, cell in instance.items()}
            keys = tuple(by_text)
            match = self._match if sum(map(len, keys)) > _LONGEST_KEYS else self._cached_match
            if isinstance(names := match(keys), str):
                raise DemurError(names)
            return [by_text[name] for name in names]
        if isinstance(instance, np.ndarray):
            instance = instance.tolist()
        if not isinstance(instance, list | tuple):
            raise DemurError(
                f"{quoted(instance)} is not an instance; send an object by column name, "
                "or an array of values in the model's column order"
            )
        if len(instance) != len(self.names):
            raise DemurError(
                f"it has {len(instance)} values, and the model has {len(self.names)} columns: "
                + ", ".join(self.names[:20])
            )
        return list(instance)

    def _match(self, keys: tuple[str, ...]) -> list[str] | str:
        """The key for each column, or why there is none."""
        try:
            return match_names(self.names, keys)
        except DemurError as error:
            return str(error)

    def _read_column(self, at: int, cells: list[Any], problems: dict[int, Problem]) -> list[float]:
        column, read_text, plain = self._columns[at], self._read_text[at], self._plain[at]
        values = []
        for row, cell in enumerate(cells):
            try:
                if type(cell) is float and math.isfinite(cell) and plain:
                    values.append(cell)
                elif type(cell) is str and len(cell) < _LONGEST_CACHED:
                    values.append(read_text(cell))
                elif type(cell) is float and math.isnan(cell) and not self._nan_is_missing:
                    raise DemurError("NaN is not a number in JSON; send null for a missing value")
                else:
                    values.append(column.read(cell))
            except DemurError as error:
                problems.setdefault(row, Problem(column.name, str(error)))
                values.append(math.nan)
        return values


def as_matrix(values: list[float], width: int) -> Floats:
    # struct converts a list three times as fast as NumPy does.
    return np.frombuffer(struct.pack(f"{len(values)}d", *values)).reshape(-1, width)


def sendable(text: str) -> str:
    """A lone surrogate has no UTF-8 form."""
    return text.encode(errors="backslashreplace").decode()


def _are_finite_numbers(cells: list[Any]) -> bool:
    try:
        return _NUMBER_TYPES.issuperset(map(type, cells)) and math.isfinite(sum(cells, 0.0))
    except OverflowError:
        return False
