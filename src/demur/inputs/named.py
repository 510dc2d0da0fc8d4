"""A model's several inputs: each instance has a field for each, with its own shape and type."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from demur.errors import DemurError, errors_at, listed, quoted
from demur.inputs.base import (
    GRAPH_INPUT,
    Input,
    Json,
    RequestTensor,
    Save,
    Tensors,
    named_tensors,
    object_schema,
)
from demur.inputs.columns import Problem, Rows, match_names
from demur.inputs.encoding import Encoded
from demur.inputs.image import IMAGE, ImageInput
from demur.inputs.tensors import TensorInput, as_numpy, depth, is_array, read_archive
from demur.io.images import Pixels, Window
from demur.io.tables.options import ReadOptions

if TYPE_CHECKING:
    import polars as pl

    from demur.io.sources import Listing

Part = Annotated[TensorInput | ImageInput, Field(discriminator="kind")]


class NamedInput(Input):
    """Rows are a structured array, with a field for each part."""

    kind: Literal["named"] = "named"
    name: str = "instance"
    parts: tuple[Part, ...] = Field(min_length=2)
    scored: tuple[str, ...] = Field(
        default=(), description="The part behind each number that has its own novelty score."
    )

    def graph_shapes(self) -> dict[str, tuple[int, ...]]:
        return {graph_name(part): part.shape for part in self.parts}

    def encode(self, rows: Rows) -> Encoded[Tensors]:
        inputs = {graph_name(part): rows.values[part.name].copy() for part in self.parts}
        return Encoded(inputs, None, rows.problems)

    def column_names(self) -> list[str]:
        return [part.name for part in self.parts]

    def cause_names(self) -> tuple[list[str], list[str]]:
        return self.column_names(), [*self.scored] * 2

    def instances(self, given: Any) -> Sequence[Any]:
        """What Python code passes: one dict or many, or a dict or a tuple of whole batches."""
        names = self.column_names()
        if isinstance(given, tuple) and len(given) == len(names) and any(map(is_array, given)):
            given = dict(zip(names, given, strict=True))
        if not isinstance(given, Mapping | list | tuple):
            raise DemurError(f"cannot predict for {quoted(given)}; pass {self.usage()}")
        if not isinstance(given, Mapping):
            return given
        sent = [p for p in self.parts if isinstance(p, TensorInput) and p.name in given]
        if not sent or any(depth(given[part.name]) <= len(part.shape) for part in sent):
            return [given]
        batches = {name: as_numpy(batch) for name, batch in given.items() if depth(batch)}
        if len(set(map(len, batches.values()))) > 1:
            counts = ", ".join(f"{len(batch):,} of {name}" for name, batch in batches.items())
            raise DemurError(f"there must be as many rows of each input, not {counts}")
        return [dict(zip(batches, row, strict=True)) for row in zip(*batches.values(), strict=True)]

    def rows(self, instances: Sequence[Any], request: bool = False) -> Rows:
        objects = [each if isinstance(each, Mapping) else {} for each in instances]
        read = {p.name: p.rows([self._cell(p, o) for o in objects], request) for p in self.parts}
        fields = [(name, part.values.dtype, part.values.shape[1:]) for name, part in read.items()]
        rows = Rows(np.empty(len(objects), fields))
        for name, part in read.items():
            rows.values[name] = part.values
            rows.windows = rows.windows if part.windows is None else part.windows
            for row, problem in part.problems.items():
                why = problem.message if name in objects[row] else f"it is missing; {self._hint()}"
                rows.problems.setdefault(row, Problem(name, why))
        return rows

    def tensor_metadata(self) -> list[tuple[str, str, list[int]]]:
        return [tensor for part in self.parts for tensor in part.tensor_metadata()]

    def tensor_instances(self, tensors: Mapping[str, RequestTensor], count: int) -> Any:
        given = zip(self.parts, named_tensors(tensors, self.column_names()), strict=True)
        return self._zipped([part.tensor_instances({part.name: t}, count) for part, t in given])

    def listing(self, data: Any, options: ReadOptions) -> "Listing | None":
        from demur.io.sources import Listing

        label = "the data"
        if isinstance(data, str | os.PathLike) and os.fspath(data).lower().endswith(".npz"):
            label, data = os.fspath(data), read_archive(data)
        if not (isinstance(data, Mapping) and any(map(is_array, data.values()))):
            return None
        with errors_at(label):
            names = self.column_names()
            found = zip(names, match_names(names, list(data)), strict=True)
            instances = self.instances({name: data[spelt] for name, spelt in found})
        return Listing(label, {"row": np.arange(1, len(instances) + 1)}, instances)

    def frame_instances(self, frame: "pl.DataFrame", columns: list[str], folder: Path) -> list[Any]:
        pairs = zip(self.parts, columns, strict=True)
        return self._zipped([p.frame_instances(frame[[name]], [name], folder) for p, name in pairs])

    def to_json(self, instance: Any) -> Json:
        if not isinstance(instance, Mapping):
            raise DemurError(self._hint())
        cells = (part.to_json(self._cell(part, instance)) for part in self.parts)
        return {name: value for cell in cells for name, value in cell.items()}

    def words(self) -> str:
        return listed(self.column_names())

    def summary_lines(self) -> list[str]:
        return [line for part in self.parts for line in part.summary_lines()]

    def usage(self) -> str:
        return "{" + ", ".join(part.usage()[1:-1] for part in self.parts) + "}"

    def instance_schema(self) -> Json:
        return object_schema(
            {p.name: p.instance_schema()["properties"][p.name] for p in self.parts}
        )

    def example_instance(self) -> Json:
        return {part.name: part.example_instance()[part.name] for part in self.parts}

    def _cell(self, part: Part, instance: Mapping[str, Any]) -> Any:
        """What the part takes for an instance."""
        return instance.get(part.name)

    def _zipped(self, by_part: list[Sequence[Any]]) -> list[Json]:
        return [
            {
                part.name: cell[IMAGE] if isinstance(part, ImageInput) else cell
                for part, cell in zip(self.parts, cells, strict=True)
            }
            for cells in zip(*by_part, strict=True)
        ]

    def _hint(self) -> str:
        return f"an instance is {self.usage()}"


class NamedImageInput(NamedInput):
    """One of the parts is an image."""

    media_types: ClassVar[tuple[str, ...]] = ImageInput.media_types
    instances_per_request: ClassVar[int] = ImageInput.instances_per_request
    inline_bytes: ClassVar[float] = ImageInput.inline_bytes

    kind: Literal["named_image"] = "named_image"  # type: ignore[assignment]

    @property
    def image(self) -> ImageInput:
        return next(part for part in self.parts if isinstance(part, ImageInput))

    def encode(self, rows: Rows) -> Encoded[Tensors]:
        odd = self.image.encode(rows).novel
        novel = None if odd is None else odd & [part.name == IMAGE for part in self.parts]
        return super().encode(rows)._replace(novel=novel)

    def instances(self, given: Any) -> Sequence[Any]:
        return [
            {**each, IMAGE: Path(each[IMAGE])}
            if isinstance(each, Mapping) and isinstance(each.get(IMAGE), str)
            else each
            for each in super().instances(given)
        ]

    def read_each(self, read: Callable[[Any], None], requests: Sequence[Any]) -> None:
        self.image.read_each(read, requests)

    def share_of_request(self, instance: Json) -> float:
        return self.image.share_of_request(self._cell(self.image, instance))

    def to_store(self, instance: Any) -> tuple[Any, bytes | None]:
        fields = instance if isinstance(instance, Mapping) else {}
        file = self.image.to_store(self._cell(self.image, fields))[1]
        return {name: value for name, value in fields.items() if name != IMAGE}, file

    def review_picture(self, stored: Json, file: bytes | None) -> tuple[Pixels, Window] | None:
        return self.image.review_picture({}, file)

    def export(self, stored: Json, file: bytes | None, save: Save) -> Json:
        cells: Json = {}
        for part in self.parts:
            cells |= part.export(stored, file, save)
        return cells

    def _cell(self, part: Part, instance: Mapping[str, Any]) -> Any:
        if part.name != IMAGE:
            return instance.get(part.name)
        # A box that the image's part cannot take must be refused, and not passed over.
        others = set(self.column_names()) - {IMAGE}
        return {name: value for name, value in instance.items() if name not in others}


def graph_name(part: Part) -> str:
    """With a prefix, so that it cannot clash with one of the graph's own names."""
    return f"{GRAPH_INPUT}.{part.name}"
