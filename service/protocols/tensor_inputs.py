"""Reads an inference request's tensors as a model's columns, images or tensor."""

from typing import Any

import numpy as np

from demur.errors import DemurError, listed
from demur.inputs.columns import Column, Rows, match_names
from demur.inputs.image import BOX_NAMES, ImageInput
from demur.inputs.instances import KEY, InstanceReader
from demur.model import Model
from demur.service.errors import HttpError
from demur.service.protocols.tensors import Tensor

MATRIX = "inputs"
Parts = dict[str, tuple[Tensor, memoryview]]
"""Each tensor by name, with its share of the binary data."""


class TensorReader:
    def __init__(self, model: Model) -> None:
        self._model, self._own = model, model.manifest.input
        if self._own is None:
            self._reader = InstanceReader(model.manifest.columns, nan_is_missing=True)

    def described(self) -> list[tuple[str, str, list[int]]]:
        """Each input's name, datatype and shape."""
        own, columns = self._own, self._model.manifest.columns
        if isinstance(own, ImageInput):
            return [(own.name, "BYTES", [-1]), *[("box", "FP64", [-1, 4])] * own.boxed]
        if own is not None:
            return [(own.name, "FP32", [-1, *own.shape])]
        if all(column.kind == "number" for column in columns):
            return [(MATRIX, "FP64", [-1, len(columns)])]
        return [(column.name, datatype_of(column), [-1]) for column in columns]

    def rows(self, parts: Parts, count: int) -> Rows:
        if self._own is not None:
            return self._own.rows(self.instances(parts, count), request=True)
        cells = self._cells(parts, count)
        if isinstance(cells, list):
            return self._reader.rows_of_cells(cells)
        return self._model.read(cells.reshape(count, -1))

    def instances(self, parts: Parts, count: int) -> Any:
        """Something that gives each row's instance, as the `instances` API would take it."""
        if isinstance(self._own, ImageInput):
            return _images(parts, count)
        if self._own is None:
            cells = self._cells(parts, count)
            if isinstance(cells, list):
                # Here NaN is a missing value, as null is there.
                cells = np.fromiter((None if c != c else c for c in cells), object, len(cells))
            elif np.isnan(cells).any():
                cells = np.where(np.isnan(cells), None, cells)  # type: ignore[call-overload]
            return cells.reshape(count, -1)
        tensor, data = self._only(parts) or _named(parts, [self._own.name])[0]
        if tensor.shape != [count, *self._own.shape]:
            raise tensor.refusal(f"its shape is {tensor.shape}; send {[count, *self._own.shape]}")
        cells = tensor.cells(data)
        if isinstance(cells, list):
            if not {int, float, bool}.issuperset(map(type, cells)):
                raise tensor.refusal("its data must all be numbers")
            cells = np.array(cells)
        return cells.reshape(tensor.shape)

    def _only(self, parts: Parts) -> tuple[Tensor, memoryview] | None:
        """A request's one tensor, unless that is one of a table's columns."""
        names = [name for name in parts if name != KEY or KEY in self._model.columns]
        alone = len(names) == 1 and (self._own is not None or names[0] not in self._model.columns)
        return parts[names[0]] if alone else None

    def _cells(self, parts: Parts, count: int) -> np.ndarray | list[Any]:
        """One row after another."""
        width = len(self._model.columns)
        if (only := self._only(parts)) is not None:
            tensor, data = only
            if [tensor.shape[0], *(tensor.shape[1:] or [1])] != [count, width]:
                columns = listed(self._model.columns, 20)
                raise tensor.refusal(
                    f"its shape is {tensor.shape}; send [rows, {width}]: {columns}"
                )
            return tensor.cells(data)
        flat: list[Any] = [None] * (count * width)
        for at, (tensor, data) in enumerate(_named(parts, self._model.columns)):
            flat[at::width] = column_cells(tensor, data, count)
        return flat


def column_cells(tensor: Tensor, data: memoryview, count: int, as_text: bool = True) -> list[Any]:
    if tensor.shape not in ([count], [count, 1]):
        raise tensor.refusal(f"its shape is {tensor.shape}, and must be [{count}]")
    cells = tensor.cells(data, as_text)
    return cells if isinstance(cells, list) else list(cells.tolist())


def datatype_of(column: Column) -> str:
    return "FP64" if column.kind == "number" else "BYTES"


def _named(parts: Parts, names: list[str]) -> list[tuple[Tensor, memoryview]]:
    try:
        return [parts[name] for name in match_names(names, list(parts))]
    except DemurError as error:
        raise HttpError(422, f"{error}; send one tensor for each column") from None


def _images(parts: Parts, count: int) -> list[dict[str, Any]]:
    """Binary data holds the files themselves, and JSON their base64."""
    files = column_cells(*_named(parts, [ImageInput.name])[0], count, as_text=False)
    boxes: Any = [None] * count
    for name, (tensor, data) in parts.items():
        if name.casefold() in BOX_NAMES:
            if tensor.shape != [count, 4]:
                raise tensor.refusal(f"its shape is {tensor.shape}, and must be [{count}, 4]")
            sides = tensor.cells(data)
            boxes = [sides[at : at + 4] for at in range(0, 4 * count, 4)]
    return [
        {ImageInput.name: {"b64": file} if isinstance(file, str) else file, "box": box}
        for file, box in zip(files, boxes, strict=True)
    ]
