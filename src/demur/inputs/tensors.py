"""A model's plain tensor input: each instance is an array of one shape."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field, PositiveInt

from demur.errors import DemurError, quoted
from demur.inputs.columns import Problem, Record, Rows
from demur.inputs.encoding import Encoded


class TensorInput(Record):
    kind: Literal["tensor"] = "tensor"
    name: str = "inputs"
    shape: tuple[PositiveInt, ...] = Field(min_length=1)
    typical: tuple[float, ...] = Field(default=(0,), description="Repeated, it is the example.")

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
                    try:
                        own = instance.get(self.name) if isinstance(instance, Mapping) else instance
                        values[row] = self._numbers(own, self.shape)
                    except DemurError as error:
                        problems[row] = Problem(None, str(error))
        finite = np.isfinite(values).reshape(len(values), math.prod(self.shape)).all(axis=1)
        for row in np.flatnonzero(~finite).tolist():
            place = np.argwhere(~np.isfinite(values[row]))[0].tolist()
            problems[row] = Problem(None, f"the value at {place} is not a finite 32-bit number")
            values[row] = 0
        return Rows(values, problems)

    def encode(self, rows: Rows) -> Encoded:
        return Encoded(rows.values, None, rows.problems)

    def example(self) -> dict[str, Any]:
        return {self.name: np.resize(self.typical, self.shape).tolist()}

    def to_json(self, instance: Any) -> dict[str, Any]:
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
