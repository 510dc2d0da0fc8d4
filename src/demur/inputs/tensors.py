"""A model's plain tensor input: each instance is an array of one shape."""

import contextlib
import functools
import math
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import Field, PositiveInt

from demur.errors import DemurError, quoted
from demur.inputs.base import (
    GRAPH_INPUT,
    Input,
    Json,
    RequestTensor,
    Tensors,
    array_schema,
    named_tensors,
    object_schema,
)
from demur.inputs.columns import NumberColumn, Problem, Rows
from demur.inputs.encoding import Encoded
from demur.inputs.table import TableInput
from demur.io.tables.options import ReadOptions

if TYPE_CHECKING:
    import polars as pl

    from demur.io.sources import Listing

DataType = Literal["float32", "int64", "int32", "uint8", "bool"]
Bounds = tuple[tuple[float | None, float | None], ...]


class TensorInput(Input):
    kind: Literal["tensor"] = "tensor"
    shape: tuple[PositiveInt, ...]
    dtype: DataType = "float32"
    bounds: Bounds = Field(default=(), description="Repeated: each index's least and most.")
    typical: tuple[float, ...] = Field(default=(0,), description="Repeated, it is the example.")
    table: TableInput | None = Field(default=None, description="Encodes its numbers as columns.")

    def graph_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.table.graph_shapes() if self.table else {GRAPH_INPUT: self.shape}

    def encode(self, rows: Rows) -> Encoded[Tensors]:
        if self.table is None:
            return super().encode(rows)
        values = rows.values.reshape(-1, len(self.table.columns)).astype(np.float64)
        return self.table.encode(Rows(values, rows.problems))

    def cause_names(self) -> tuple[list[str], list[str]]:
        return self.table.cause_names() if self.table else super().cause_names()

    def instances(self, given: Any) -> Sequence[Any]:
        """What Python code passes: one instance, or many along a first axis."""
        given = as_numpy(given)
        if isinstance(given, Mapping):
            is_batch = self.name in given and depth(given[self.name]) == len(self.shape) + 1
            return as_numpy(given[self.name]) if is_batch else [given]
        if depth(given) == len(self.shape) and len(given):
            return [given]
        if not isinstance(given, np.ndarray | list | tuple):
            raise DemurError(f"cannot predict for {quoted(given)}; pass [rows, {self.words()[1:]}")
        return given  # type: ignore[return-value]

    def rows(self, instances: Sequence[Any], request: bool = False) -> Rows:
        problems = {}
        values = np.zeros((len(instances), *self.shape), self.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            try:
                values[:] = self._numbers(instances, values.shape)
            except DemurError:
                for row, instance in enumerate(instances):
                    array = instance.get(self.name) if isinstance(instance, Mapping) else instance
                    try:
                        values[row] = self._numbers(array, self.shape)
                    except DemurError as error:
                        problems[row] = Problem(None, str(error))
        finite = np.isfinite(values).reshape(len(values), math.prod(self.shape)).all(axis=1)
        for row in np.flatnonzero(~finite).tolist():
            place = np.argwhere(~np.isfinite(values[row]))[0].tolist()
            problems[row] = Problem(None, f"the value at {place} is not a finite 32-bit number")
        if self.bounds:
            problems = self._out_of_bounds(values) | problems
        if problems:
            # The graph runs these rows too, and one bad index would fail the whole batch.
            values[list(problems)] = self._ordinary()
        return Rows(values, problems)

    def tensor_metadata(self) -> list[tuple[str, str, list[int]]]:
        return [(self.name, self.dtype.replace("float", "fp").upper(), [-1, *self.shape])]

    def tensor_instances(self, tensors: Mapping[str, RequestTensor], count: int) -> Any:
        given = list(tensors.values())
        (tensor,) = given if len(given) == 1 else named_tensors(tensors, [self.name])
        if tensor.shape not in ([count, *self.shape], [count, *(self.shape or [1])]):
            raise tensor.error(f"its shape is {tensor.shape}; send {[count, *self.shape]}")
        cells = tensor.cells()
        if isinstance(cells, list) and not {int, float, bool}.issuperset(map(type, cells)):
            raise tensor.error("its data must all be numbers")
        return np.reshape(cells, (count, *self.shape))

    def listing(self, data: Any, options: ReadOptions) -> "Listing | None":
        from demur.io.sources import Listing

        if isinstance(data, str | os.PathLike) and os.fspath(data).lower().endswith(".npy"):
            try:
                array = np.load(data, mmap_mode="r")
            except (ValueError, EOFError) as error:
                raise DemurError(f"{data} is not a whole .npy file of numbers") from error
        elif is_array(data):
            array, data = np.asarray(self.instances(data)), "the data"
        else:
            return None
        if array.shape[1:] != self.shape:
            raise DemurError(
                f"{data} holds {list(array.shape)}, and each row must be {self.words()}"
            )
        return Listing(os.fspath(data), {"row": np.arange(1, len(array) + 1)}, array)

    def frame_instances(self, frame: "pl.DataFrame", columns: list[str], folder: Path) -> list[Any]:
        if self.shape:
            return super().frame_instances(frame, columns, folder)
        cells, column = frame[columns[0]].to_list(), NumberColumn(name=self.name, boolean=True)
        for row, cell in enumerate(cells):
            with contextlib.suppress(DemurError):
                cells[row] = column.read(cell) if isinstance(cell, str) else cell
        return cells

    def usage(self) -> str:
        return super().usage() if self.shape else f'{{"{self.name}": 0}}'

    def instance_schema(self) -> Json:
        kinds = {"float32": "number", "bool": "boolean"}
        number: Json = {"type": kinds.get(self.dtype, "integer")}
        return object_schema({self.name: functools.reduce(array_schema, self.shape[::-1], number)})

    def example_instance(self) -> Json:
        return {self.name: self._ordinary().tolist()}

    def to_json(self, instance: Any) -> Json:
        read = self.rows([instance])
        if read.problems:
            raise DemurError(str(read.problems[0]))
        return {self.name: read.values[0].tolist()}

    def words(self) -> str:
        kind = {"float32": "number", "bool": "boolean"}.get(self.dtype, "whole number")
        return f"{list(self.shape)} {kind}s" if self.shape else f"a {kind}"

    def _ordinary(self) -> np.ndarray:
        values = np.resize(self.typical, self.shape)
        values = values.clip(*self._limits()) if self.bounds else values
        return np.asarray(values, self.dtype)

    def _limits(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.array(self.bounds, float).T
        ends = np.nan_to_num(low, nan=-np.inf), np.nan_to_num(high, nan=np.inf)
        return np.resize(ends[0], self.shape), np.resize(ends[1], self.shape)

    def _out_of_bounds(self, values: np.ndarray) -> dict[int, Problem]:
        (low, high), problems = self._limits(), {}
        outside = (values < low) | (values > high)
        for row in np.flatnonzero(outside.reshape(len(values), low.size).any(axis=1)).tolist():
            at = np.unravel_index(outside[row].argmax(), self.shape)
            place = f" at {list(map(int, at))}" * bool(at)
            problems[row] = Problem(
                None,
                f"the value {values[row][at]:.10g}{place} is outside the model's embedding, "
                f"which takes {low[at]:.10g} to {high[at]:.10g}",
            )
        return problems

    def _numbers(self, given: Any, shape: tuple[int, ...]) -> np.ndarray:
        try:
            array = np.asarray(as_numpy(given))
        except (ValueError, TypeError, RuntimeError):
            array = np.asarray(None)
        if array.dtype.kind not in "fiub" or array.shape != shape:
            found = f", not {list(array.shape)}" * (array.shape not in ((), shape))
            wanted = "an array of " * bool(self.shape) + self.words()
            raise DemurError(f"{self.name} must be {wanted}{found}")
        if self.dtype != "float32" and (changed := array.astype(self.dtype) != array).any():
            raise DemurError(f"{self.name} is {self.dtype}, and cannot hold {array[changed][0]}")
        return array


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "detach")


def as_numpy(value: Any) -> Any:
    """A torch tensor as an array, and anything else as it is."""
    if not hasattr(value, "detach"):
        return value
    value = value.detach().cpu()
    return (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy()


def depth(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + (depth(value[0]) if value else 0)
    return 99 if isinstance(value, Mapping) else int(getattr(value, "ndim", 0))


def read_archive(path: Any) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        why = getattr(error, "strerror", None) or "it is not a whole .npz file of plain arrays"
        raise DemurError(f"{path}: {why}") from None
