"""A model's plain tensor input: each instance is an array of one shape."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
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
from demur.inputs.columns import Problem, Rows
from demur.inputs.encoding import Encoded
from demur.inputs.table import TableInput
from demur.io.tables.options import ReadOptions

if TYPE_CHECKING:
    from demur.io.sources import Listing


class TensorInput(Input):
    kind: Literal["tensor"] = "tensor"
    shape: tuple[PositiveInt, ...] = Field(min_length=1)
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
        if hasattr(given, "detach"):
            given = given.detach().cpu().float().numpy()
        if isinstance(given, Mapping) or (_depth(given) == len(self.shape) and len(given)):
            return [given]
        if not isinstance(given, np.ndarray | list | tuple):
            raise DemurError(f"cannot predict for {quoted(given)}; pass [rows, {self.words()[1:]}")
        return given  # type: ignore[return-value]

    def rows(self, instances: Sequence[Any], request: bool = False) -> Rows:
        problems = {}
        values = np.zeros((len(instances), *self.shape), np.float32)
        with np.errstate(over="ignore"):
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
            values[row] = 0
        return Rows(values, problems)

    def tensor_metadata(self) -> list[tuple[str, str, list[int]]]:
        return [(self.name, "FP32", [-1, *self.shape])]

    def tensor_instances(self, tensors: Mapping[str, RequestTensor], count: int) -> Any:
        given = list(tensors.values())
        (tensor,) = given if len(given) == 1 else named_tensors(tensors, [self.name])
        if tensor.shape != [count, *self.shape]:
            raise tensor.error(f"its shape is {tensor.shape}; send {[count, *self.shape]}")
        cells = tensor.cells()
        if isinstance(cells, list) and not {int, float, bool}.issuperset(map(type, cells)):
            raise tensor.error("its data must all be numbers")
        return np.reshape(cells, tensor.shape)

    def listing(self, data: Any, options: ReadOptions) -> "Listing | None":
        from demur.io.sources import Listing

        if isinstance(data, str | os.PathLike) and os.fspath(data).lower().endswith(".npy"):
            try:
                array = np.load(data, mmap_mode="r")
            except (ValueError, EOFError) as error:
                raise DemurError(f"{data} is not a whole .npy file of numbers") from error
        elif isinstance(data, np.ndarray) or hasattr(data, "detach"):
            array, data = np.asarray(self.instances(data)), "the data"
        else:
            return None
        if array.shape[1:] != self.shape:
            raise DemurError(
                f"{data} holds {list(array.shape)}, and each row must be {self.words()}"
            )
        return Listing(os.fspath(data), {"row": np.arange(1, len(array) + 1)}, array)

    def instance_schema(self) -> Json:
        number: Json = {"type": "number"}
        return object_schema({self.name: functools.reduce(array_schema, self.shape[::-1], number)})

    def example_instance(self) -> Json:
        return {self.name: np.resize(self.typical, self.shape).tolist()}

    def to_json(self, instance: Any) -> Json:
        read = self.rows([instance])
        if read.problems:
            raise DemurError(str(read.problems[0]))
        return {self.name: read.values[0].tolist()}

    def words(self) -> str:
        return f"{list(self.shape)} numbers"

    def _numbers(self, given: Any, shape: tuple[int, ...]) -> np.ndarray:
        try:
            array = np.asarray(given)
        except (ValueError, TypeError, RuntimeError):
            array = np.asarray(None)
        if array.dtype.kind not in "fiub" or array.shape != shape:
            found = f", not {list(array.shape)}" * (array.shape not in ((), shape))
            raise DemurError(f"{self.name} must be an array of {self.words()}{found}")
        return array


def _depth(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + (_depth(value[0]) if value else 0)
    return 99 if isinstance(value, Mapping) else np.ndim(value)
