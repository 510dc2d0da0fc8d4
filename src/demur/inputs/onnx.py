"""A table that goes through the user's own ONNX model, whose prediction is one more column."""

import base64
import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from pydantic import Field, SerializationInfo, field_serializer

from demur.arrays import Floats
from demur.errors import quoted
from demur.inputs.base import (
    Json,
    Outgoing,
    RequestTensor,
    Source,
    Tensors,
    Values,
    collected,
    is_frame,
)
from demur.inputs.columns import (
    CategoryColumn,
    Column,
    NumberColumn,
    Problem,
    Record,
    Rows,
    match_names,
)
from demur.inputs.encoding import Encoded
from demur.inputs.table import TableInput, is_columns
from demur.io.tables.options import ReadOptions
from demur.runtime.wrapped import WrappedGraph

if TYPE_CHECKING:
    import polars as pl

TEXT = "object"
Originals = Callable[[int, list[int]], Sequence[Any]]
"""From a column's position and some rows, those cells as they were given."""


class Feed(Record):
    """One of the wrapped graph's inputs."""

    name: str
    dtype: str
    shape: tuple[int, ...] = Field(description="Without the batch axis.")
    columns: tuple[str, ...]


class WrappedModel(Record):
    feeds: list[Feed]
    outputs: list[str]
    targets: int
    batch: int | None = Field(default=None, description="If the graph takes only one size.")
    graph: str = Field(description="The ONNX file, compressed.", repr=False)

    @field_serializer("graph")
    def _only_in_the_file(self, graph: str, info: SerializationInfo) -> str:
        """A review database keeps the manifest too, and has no use for the weights."""
        return graph if info.context == "file" else ""

    @functools.cached_property
    def _graph(self) -> WrappedGraph:
        return WrappedGraph(zlib.decompress(base64.b64decode(self.graph)), self.outputs, self.batch)

    @np.errstate(all="ignore")
    def predict(self, columns: Sequence[Column], rows: Rows) -> tuple[Floats, dict[int, Problem]]:
        """`rows` are from `with_texts`. A row with a problem has NaN."""
        places = {column.name: at for at, column in enumerate(columns)}
        problems, tensors, count = dict(rows.problems), {}, len(rows.values)
        for feed in self.feeds:
            tensor = np.empty((count, len(feed.columns)), feed.dtype)
            for to, at in enumerate(map(places.__getitem__, feed.columns)):
                tensor[:, to] = _fed(columns[at], rows.values[:, at], tensor.dtype, problems)
            tensors[feed.name] = tensor.reshape(count, *feed.shape)
        usable, predictions = np.ones(count, bool), np.full((count, self.targets), np.nan)
        usable[list(problems)] = False
        for row, why in self._graph.run(tensors, np.flatnonzero(usable), predictions).items():
            problems[row] = Problem(None, f"the wrapped model refused it: {why}")
        for row in np.flatnonzero(~np.isfinite(predictions).all(axis=1)).tolist():
            problems.setdefault(row, Problem(None, "the wrapped model's prediction is not finite"))
            predictions[row] = np.nan
        return predictions, problems


class OnnxInput(TableInput):
    """`columns` are what callers send. Its rows hold objects, as `with_texts` makes them."""

    kind: Literal["onnx"] = "onnx"  # type: ignore[assignment]
    wrapped: WrappedModel
    predictions: list[NumberColumn]
    unused: tuple[str, ...] = Field(default=(), description="Only the wrapped model reads these.")

    @functools.cached_property
    def table(self) -> TableInput:
        """What demur's own graph reads."""
        columns = [*(self.columns[at] for at in self._used), *self.predictions]
        return TableInput(columns=columns, given=tuple(c.name for c in self.predictions))

    @functools.cached_property
    def _used(self) -> list[int]:
        return [at for at, column in enumerate(self.columns) if column.name not in self.unused]

    @functools.cached_property
    def _plain(self) -> TableInput:
        return TableInput(columns=self.columns)

    def graph_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.table.graph_shapes()

    def cause_names(self) -> tuple[list[str], list[str]]:
        return self.table.cause_names()

    def encode(self, rows: Rows) -> Encoded[Tensors]:
        """Labelled data comes as rows of `table`, since its predictions are needed before this."""
        if rows.values.dtype != object:
            return self.table.encode(rows)
        predictions, problems = self.wrapped.predict(self.columns, rows)
        values = rows.values[:, self._used]
        for cells, column in zip(values.T, self.table.columns, strict=False):
            if isinstance(column, CategoryColumn):
                cells[[type(cell) is str for cell in cells]] = len(column.levels)
        return self.table.encode(Rows(np.hstack([values.astype(float), predictions]), problems))

    def read(self, given: Any) -> Rows:
        given = given.detach().cpu().numpy() if hasattr(given, "detach") else collected(given)
        if isinstance(given, np.ndarray) and given.ndim > 2:
            given = given.reshape(len(given), -1)
        rows = super().read(given)
        if is_frame(given) or is_columns(given):
            from demur.io.tables.source import as_frame

            frame = functools.cache(lambda: as_frame(given, ReadOptions()))
            return with_texts(self.columns, rows, lambda *at: of_frame(self.columns, frame())(*at))
        if isinstance(given, np.ndarray):
            given = given.reshape(-1, len(self.columns))
        return self._with_instances(rows, [given] if isinstance(given, Mapping) else given)

    def read_json(self, instances: list[Any]) -> Values:
        values, problems, _ = super().read_json(instances)
        rows = Rows(np.reshape(values, (-1, len(self.columns))), problems)
        return self._with_instances(rows, instances).values, problems, None

    def typed_json(self) -> tuple[Any, Callable[[list[Any]], Values]]:
        return Any, self.read_json

    def read_tensors(self, tensors: Mapping[str, RequestTensor], count: int) -> Rows:
        rows = super().read_tensors(tensors, count)
        return self._with_instances(rows, self.tensor_instances(tensors, count))

    def read_matrix(self, content: bytes) -> Any:
        return super().read_matrix(content).astype(object)

    def matrix_instances(self, values: Floats) -> list[Json]:
        return super().matrix_instances(values.astype(float))

    @contextlib.contextmanager
    def open(self, data: Any, options: ReadOptions, bytes_each: int) -> Iterator[Source]:
        with super().open(data, options, bytes_each) as source:
            yield source._replace(
                read=lambda batch: with_texts(
                    self.columns, source.read(batch), of_frame(self.columns, batch.frame)
                )
            )

    def outgoing(self, given: Any) -> Outgoing:
        return self._plain.outgoing(given)

    def with_markers(self, markers: tuple[str, ...]) -> Self:
        columns = [column.with_markers(markers) for column in self.columns]
        return self.model_validate(dict(self) | {"columns": columns})

    def load_test_instances(self) -> list[Json]:
        """A number that is moved a little may no longer be one that the wrapped model takes."""
        return [self.example]

    def describe(self) -> Json:
        return super().describe() | {"wrapped": self.wrapped.model_dump(exclude={"graph"})}

    def _with_instances(self, rows: Rows, instances: Any) -> Rows:
        def cell(instance: Any, at: int) -> Any:
            if not isinstance(instance, Mapping):
                return instance[at]
            if (name := self.columns[at].name) in instance:
                return instance[name]
            by_text = {str(key): value for key, value in instance.items()}
            return by_text[match_names(self.column_names(), list(by_text))[at]]

        return with_texts(
            self.columns, rows, lambda at, some: [cell(instances[r], at) for r in some]
        )


def with_texts(columns: Sequence[Column], rows: Rows, originals: Originals) -> Rows:
    """A category that demur does not know keeps its text, which the wrapped model may know."""
    values = rows.values.astype(object)
    for at, column in enumerate(columns):
        other = len(column.levels) if isinstance(column, CategoryColumn) else np.nan
        if others := np.flatnonzero(rows.values[:, at] == other).tolist():
            values[others, at] = np.array(list(map(str, originals(at, others))), object)
    return Rows(values, rows.problems)


def of_frame(columns: Sequence[Column], frame: "pl.DataFrame") -> Originals:
    from demur.io.tables.frames import unpadded

    names = match_names([column.name for column in columns], frame.columns)
    return lambda at, rows: unpadded(frame[names[at]].gather(rows)).to_list()


def _fed(column: Column, cells: np.ndarray, dtype: np.dtype, problems: dict[int, Problem]) -> Any:
    """One column as a tensor of `dtype` holds it. A missing text is empty, as skl2onnx has it."""
    if isinstance(column, CategoryColumn):
        levels = (*column.levels, "")
        texts = [c if type(c) is str else levels[int(c) if c == c else -1] for c in cells]
        if dtype == TEXT:
            return texts
        cells = np.array([_number(text) for text in texts])
        wrong = np.isnan(cells) & np.array(texts, object).astype(bool)
    else:
        cells, wrong = cells.astype(float), np.zeros(len(cells), bool)
    if dtype.kind != "f":
        wrong |= cells.astype(dtype) != cells
    for row in np.flatnonzero(wrong).tolist():
        shown = "a missing value" if np.isnan(cells[row]) else quoted(float(cells[row]))
        why = f"the wrapped model takes {dtype} here, which cannot hold {shown}"
        problems.setdefault(row, Problem(column.name, why))
    return cells


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan
