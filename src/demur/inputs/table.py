"""A model's table input: each instance is a row of named columns."""

import collections
import contextlib
import functools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import msgspec
import numpy as np
from msgspec.structs import astuple
from pydantic import Field

from demur.arrays import Floats
from demur.errors import DemurError, listed, quoted
from demur.inputs import sending
from demur.inputs.base import (
    GRAPH_INPUT,
    Input,
    Json,
    Outgoing,
    RequestTensor,
    ReviewField,
    Source,
    Tensors,
    Values,
    array_schema,
    is_frame,
    named_tensors,
    object_schema,
)
from demur.inputs.columns import (
    CategoryColumn,
    Column,
    NumberColumn,
    Problem,
    Rows,
    column_words,
    match_names,
)
from demur.inputs.encoding import Encoded, Encoder, familiar_range
from demur.inputs.instances import KEY, InstanceReader
from demur.io.tables.options import ReadOptions

MOST_LINES = 50
NO_PREDICTION = "the prediction is missing"
# A load test's numbers stay this share of their range from the example, so most are ordinary.
JITTER, LOAD_TEST_ROWS = 0.02, 1_000


class TableInput(Input):
    load_test_batch: ClassVar[int] = LOAD_TEST_ROWS

    kind: Literal["table"] = "table"
    name: str = "instance"
    columns: list[Column] = Field(min_length=1)
    example: dict[str, float | str | None] = Field(
        default_factory=dict, description="A made-up, ordinary row."
    )
    given: tuple[str, ...] = Field(
        default=(), description="For each target, the column with another model's prediction."
    )

    @functools.cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.columns)

    @functools.cached_property
    def _reader(self) -> InstanceReader:
        return InstanceReader(self.columns, nan_is_missing=True)

    @functools.cached_property
    def _json_reader(self) -> InstanceReader:
        return InstanceReader(self.columns, nan_is_missing=False)

    def graph_shapes(self) -> dict[str, tuple[int, ...]]:
        return {GRAPH_INPUT: (self.encoder.width,)}

    def encode(self, rows: Rows) -> Encoded[Tensors]:
        inputs, novel, problems, context = self.encoder.encode(rows)
        if self.given:
            given = rows.values[:, self._given_places]
            lacking = np.argwhere(np.isnan(given)).tolist()
            problems = {
                row: Problem(self.given[at], NO_PREDICTION) for row, at in lacking
            } | problems
            context = {**context, "given": given}
        return Encoded({GRAPH_INPUT: inputs}, novel, problems, context)

    @functools.cached_property
    def _given_places(self) -> list[int]:
        return list(map(self.column_names().index, self.given))

    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]

    def prediction_columns(self) -> tuple[str, ...]:
        return self.given

    def cause_names(self) -> tuple[list[str], list[str]]:
        return self.column_names(), [self.columns[at].name for at in self.encoder.numbers] * 2

    def read(self, given: Any) -> Rows:
        if is_frame(given) or is_columns(given):
            from demur.io.tables.frames import read_frame

            return read_frame(given, self.columns)
        if isinstance(given, np.ndarray) and given.ndim in (1, 2):
            return self._reader.rows_of_array(given)
        if isinstance(given, Mapping):
            given = [given]
        if not isinstance(given, list | tuple):
            raise DemurError(
                f"cannot predict for {quoted(given)}; pass dicts, an array of [rows, columns] or "
                "a frame, or score a file with demur.score"
            )
        if given and all(isinstance(cell, str | int | float | None) for cell in given):
            raise DemurError("that is a list of single values; put each row in a list or a dict")
        return self._reader.rows(given)

    def read_json(self, instances: list[Any]) -> Values:
        return *self._json_reader.read(instances), None

    def typed_json(self) -> tuple[Any, Callable[[list[Any]], Values]]:
        """Takes the usual request, with exact names and plain numbers, in half the time."""
        reader, numbers = self._json_reader, self._json_reader.required_numbers
        fields = {f"column_{at}": float if number else Any for at, number in enumerate(numbers)}
        instance: Any = tuple.__class_getitem__(tuple(fields.values()))
        # msgspec refuses a name that JSON has to escape.
        with contextlib.suppress(ValueError):
            rename = dict(zip(fields, reader.names, strict=True))
            instance |= msgspec.defstruct("Instance", list(fields.items()), rename=rename, gc=False)
        all_typed = all(numbers)

        def read(instances: list[Any]) -> Values:
            cells: list[Any] = []
            for row in instances:
                cells += row if type(row) is tuple else astuple(row)
            return cells, {} if all_typed else reader.read_others(cells), None

        return instance, read

    def with_markers(self, markers: tuple[str, ...]) -> Self:
        columns = [column.with_markers(markers) for column in self.columns]
        return self.model_validate(self.model_dump() | {"columns": columns})

    def tensor_metadata(self) -> list[tuple[str, str, list[int]]]:
        if all(column.kind == "number" for column in self.columns):
            return [(GRAPH_INPUT, "FP64", [-1, len(self.columns)])]
        return [(c.name, "FP64" if c.kind == "number" else "BYTES", [-1]) for c in self.columns]

    def read_tensors(self, tensors: Mapping[str, RequestTensor], count: int) -> Rows:
        cells = self._tensor_cells(tensors, count)
        if isinstance(cells, list):
            return self._reader.rows_of_cells(cells)
        return self._reader.rows_of_array(cells.reshape(count, -1))

    def tensor_instances(self, tensors: Mapping[str, RequestTensor], count: int) -> Any:
        cells = self._tensor_cells(tensors, count)
        if isinstance(cells, list):
            # Here NaN is a missing value, as null is in JSON.
            cells = np.fromiter((None if c != c else c for c in cells), object, len(cells))
        elif np.isnan(cells).any():
            cells = np.where(np.isnan(cells), None, cells)  # type: ignore[call-overload]
        return cells.reshape(count, -1)

    def _tensor_cells(
        self, tensors: Mapping[str, RequestTensor], count: int
    ) -> np.ndarray | list[Any]:
        """One row after another, from one matrix or from a tensor for each column."""
        names, width = self._reader.names, len(self.columns)
        given = list(tensors)
        if len(given) == 1 and given[0] not in names:
            matrix = tensors[given[0]]
            if [matrix.shape[0], *(matrix.shape[1:] or [1])] != [count, width]:
                wanted = f"[rows, {width}]: {listed(names, 20)}"
                raise matrix.error(f"its shape is {matrix.shape}; send {wanted}")
            return matrix.cells()
        flat: list[Any] = [None] * (count * width)
        for at, tensor in enumerate(named_tensors(tensors, names)):
            flat[at::width] = tensor.column(count)
        return flat

    @contextlib.contextmanager
    def open(self, data: Any, options: ReadOptions, bytes_each: int) -> Iterator[Source]:
        from demur.io.tables.frames import FrameReader
        from demur.io.tables.source import open_table

        with open_table(data, options) as table:
            read = FrameReader(table, self.columns, options).read
            yield Source(table, read, lambda batch: self._send_frame(read(batch), batch.frame))

    def outgoing(self, given: Any) -> Outgoing:
        rows = self.read(given)
        if is_frame(given) or is_columns(given):
            from demur.io.tables.source import as_frame

            return self._send_frame(rows, as_frame(given, ReadOptions()))
        if isinstance(given, np.ndarray):
            given = given.reshape(-1, len(self.columns))
        given = [given] if isinstance(given, Mapping) else given
        return sending.outgoing(self.encoder, rows, given.__getitem__, self.keys_in(given))

    def to_json(self, instance: Any) -> Json:
        (cells,), problems, *_ = self.outgoing([instance])
        if problems:
            raise DemurError(str(problems[0]))
        return cells

    def read_matrix(self, content: bytes) -> Floats:
        return sending.read_matrix(self.columns, content)

    def matrix_instances(self, values: Floats) -> list[Json]:
        return sending.spelt(self.columns, values)

    def _send_frame(self, rows: Rows, frame: Any) -> Outgoing:
        has_keys = KEY in frame.columns and not self.has_key_column()
        keys = frame[KEY].to_list() if has_keys else [None] * len(frame)
        return sending.outgoing(self.encoder, rows, lambda row: frame.row(row, named=True), keys)

    def summary_lines(self) -> list[str]:
        width = min(32, max(map(len, self.column_names())))
        lines = [
            f"  {column.name:{width}}  {column_words(column)}"
            + ", sometimes missing" * column.optional
            + ", the given prediction" * (column.name in self.given)
            for column in self.columns
        ]
        if len(lines) <= MOST_LINES:
            return lines
        kinds = collections.Counter(column.kind for column in self.columns).most_common()
        counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds)
        return [*lines[:10], f"  and more ({counts} in all), which `demur inspect --json` lists"]

    def usage(self) -> str:
        return '{"column": value, ...}, ...'

    def instance_schema(self) -> Json:
        cells = {column.name: _cell_schema(column) for column in self.columns}
        by_name = {"title": "By name"} | object_schema(cells)
        in_order = {"title": "In order", "prefixItems": list(cells.values())}
        return {"anyOf": [by_name, array_schema({}, len(cells)) | in_order]}

    def example_instance(self) -> Json:
        return self.example

    def load_test_instances(self) -> list[Json]:
        rng = random.Random(0)

        def cell(column: Column, value: Any) -> Any:
            if not isinstance(column, NumberColumn) or value is None:
                return value
            moved = value + rng.uniform(-JITTER, JITTER) * (column.high - column.low)
            return min(max(float(f"{moved:.5g}"), column.low), column.high)

        return [
            {c.name: cell(c, self.example[c.name]) for c in self.columns}
            for _ in range(LOAD_TEST_ROWS)
        ]

    def interface(self) -> object:
        return [(column.name, column.kind) for column in self.columns]

    def describe(self) -> Json:
        columns = [column.model_dump(mode="json", exclude={"effects"}) for column in self.columns]
        given = {"prediction_columns": list(self.given)} if self.given else {}
        return {"columns": columns, "example": self.example, "input": None} | given

    def by_name(self, stored: Any) -> Json:
        if isinstance(stored, list) and len(stored) == len(self.columns):
            return dict(zip(self.column_names(), stored, strict=True))
        return super().by_name(stored)

    def review_fields(self, stored: Json, causes: Sequence[str]) -> list[ReviewField]:
        cells, fields = dict(stored), []
        for column in self.columns:
            try:
                cell = cells.pop(match_names([column.name], list(cells))[0])
                flag = _oddity(column, cell)
            except DemurError:
                cell, flag = None, "Not sent"
            # The client sends every number as a float, and 33 should not be shown as 33.0.
            if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15:
                cell = int(cell)
            flag = flag or "Unusual beside the other inputs" * (column.name in causes)
            seen = column_words(column).removeprefix("number ").removeprefix("category: ")
            fields.append(ReviewField(column.name, cell, seen, flag))
        return fields + super().review_fields(cells, causes)


def is_columns(rows: object) -> bool:
    sequences = (list, tuple, np.ndarray)
    return isinstance(rows, Mapping) and all(isinstance(v, sequences) for v in rows.values())


def _cell_schema(column: Column) -> Json:
    kind = "number" if column.kind == "number" else "string"
    schema = {"type": [kind, "null"], "title": column.name, "description": column_words(column)}
    if isinstance(column, CategoryColumn):
        return schema | {"examples": list(column.levels[:50])}
    return schema


def _oddity(column: Column, cell: Any) -> str:
    try:
        value = column.read(cell)
    except DemurError:
        return "Cannot be read"
    if math.isnan(value):
        return "" if column.optional else "Never missing in training"
    low, high = (
        (column.low, column.high) if isinstance(column, NumberColumn) else familiar_range(column)
    )
    if isinstance(column, CategoryColumn):
        return "Not seen in training" * (value > high)
    return "Below the training data" if value < low else "Above the training data" * (value > high)
