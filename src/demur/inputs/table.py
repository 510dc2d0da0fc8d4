"""Whatever Python code passes to `predict`, as rows."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from demur.errors import DemurError, quoted
from demur.inputs.columns import Column, NumberColumn, Rows
from demur.inputs.instances import InstanceReader
from demur.manifest import Input


class RowReader:
    """For a table model."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns, self._reader = columns, InstanceReader(columns, nan_is_missing=True)

    def read(self, rows: Any) -> Rows:
        if is_frame(rows) or is_columns(rows):
            from demur.io.tables.frames import read_frame

            return read_frame(rows, self._columns)
        if isinstance(rows, np.ndarray) and rows.ndim in (1, 2):
            return self._read_array(rows)
        if isinstance(rows, Mapping):
            rows = [rows]
        if not isinstance(rows, list | tuple):
            raise DemurError(
                f"cannot predict for {quoted(rows)}; pass dicts, an array of [rows, columns] or "
                "a frame, or score a file with demur.score"
            )
        if rows and all(isinstance(cell, str | int | float | None) for cell in rows):
            raise DemurError("that is a list of single values; put each row in a list or a dict")
        return self._reader.rows(rows)

    def _read_array(self, array: np.ndarray) -> Rows:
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
            return self._reader.rows(array.tolist())
        values = array.astype(np.float64)
        for at, column in enumerate(numbers):
            if column.blank_numbers:
                values[:, at] = column.read_numbers(values[:, at])
        return Rows(values)


def own_instances(own: Input, rows: Any) -> Sequence[Any]:
    """For an image or a tensor model."""
    if is_frame(rows):
        rows = rows.to_dicts() if hasattr(rows, "to_dicts") else rows.to_dict("records")
    return own.instances(rows)


def is_frame(rows: object) -> bool:
    libraries = [sys.modules.get(name) for name in ("pandas", "polars")]
    return any(library and isinstance(rows, library.DataFrame) for library in libraries)


def is_columns(rows: object) -> bool:
    sequences = (list, tuple, np.ndarray)
    return isinstance(rows, Mapping) and all(isinstance(v, sequences) for v in rows.values())
