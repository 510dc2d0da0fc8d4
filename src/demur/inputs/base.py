"""What every kind of input does. Nothing outside this folder asks which kind it has."""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import msgspec
import numpy as np

from demur.arrays import Floats
from demur.errors import DemurError, errors_at, quoted
from demur.inputs.columns import Problem, Record, Rows, match_names, name_key
from demur.inputs.encoding import Encoded
from demur.inputs.instances import KEY
from demur.io.images import Photo, Pixels, Window
from demur.io.tables.options import ReadOptions

if TYPE_CHECKING:
    # Polars is imported only to read a file or a frame, so that the server starts without it.
    import polars as pl

    from demur.io.sources import Listing
    from demur.io.tables.table import Batch, Table

GRAPH_INPUT = "inputs"
"""The tensor's name, in a graph that takes only one."""
MOST_EXTRA_FIELDS = 50

Json = dict[str, Any]
Tensors = Mapping[str, np.ndarray]
Values = tuple[list[float] | np.ndarray, dict[int, Problem], Floats | None]
"""The fields of `Rows`. The values may be a flat list, which a batch converts all at once."""
Save = Callable[[str, bytes], str]
"""Writes a file that has this suffix and content, and returns its path."""


class RequestTensor(msgspec.Struct, gc=False):
    """One tensor of a /v2 request."""

    name: str
    shape: list[int]
    cells: Callable[..., np.ndarray | list[Any]]
    """The elements in row-major order. With `as_text=False`, strings stay bytes."""

    def error(self, why: str) -> DemurError:
        return DemurError(f"input {quoted(self.name)}: {why}")

    def column(self, count: int, as_text: bool = True) -> list[Any]:
        if self.shape not in ([count], [count, 1]):
            raise self.error(f"its shape is {self.shape}, and must be [{count}]")
        cells = self.cells(as_text)
        return cells if isinstance(cells, list) else list(cells.tolist())


class Matrix(NamedTuple):
    """Rows as one version of a model reads them. They travel far faster than as JSON."""

    values: Floats
    odd: dict[int, Json]
    """The instances that the values do not say all of, by row."""


class Outgoing(NamedTuple):
    """What a client sends. It reads the rows first, exactly as a local model would."""

    instances: Iterable[Json]
    problems: dict[int, Problem]
    """These rows go in a form that the service must also find invalid. Iterating may add more."""
    keys: Sequence[Any]
    """One for each row, which may be None."""
    matrix: Matrix | None = None
    """The same rows, if the input has this form for them."""


class Source(NamedTuple):
    """An open file: the table whose rows get the answers, and two ways to take a batch of it."""

    table: "Table"
    read: Callable[["Batch"], Rows]
    outgoing: Callable[["Batch"], Outgoing]


class ReviewField(NamedTuple):
    name: str
    value: Any
    seen: str = ""
    """What training had there."""
    flag: str = ""


class Input(Record):
    """A new kind overrides the methods that raise NotImplementedError, and any others it needs."""

    media_types: ClassVar[tuple[str, ...]] = ()
    """Of the files that an instance can hold. A request's body may then be such a file."""
    instances_per_request: ClassVar[int] = 2_000
    """The most that a client sends at once."""
    load_test_batch: ClassVar[int] = 4
    """The largest batch that a load test tries unasked."""
    inline_bytes: ClassVar[float] = math.inf
    """A larger body is too slow to read on the service's event loop."""

    kind: str
    name: str = "inputs"
    """The field of an instance, or the column of a file, that holds it."""

    # The graph

    def graph_shapes(self) -> dict[str, tuple[int, ...]]:
        """Each of the graph's input tensors, without its batch axis."""
        raise NotImplementedError

    def encode(self, rows: Rows) -> Encoded[Tensors]:
        return Encoded({GRAPH_INPUT: rows.values}, None, rows.problems)

    def column_names(self) -> list[str]:
        return [self.name]

    def has_key_column(self) -> bool:
        """If so, an instance's `key` is an input, and not the caller's name for it."""
        return KEY in map(name_key, self.column_names())

    def prediction_columns(self) -> tuple[str, ...]:
        """Those in which callers send another model's prediction of each target."""
        return ()

    def cause_names(self) -> tuple[list[str], list[str]]:
        """The name of each encoded cell, and of each of the graph's per-input novelty scores."""
        return [self.name], []

    # Reading Python's values and JSON

    def rows(self, instances: Sequence[Any], request: bool = False) -> Rows:
        """An instance at fault becomes a Problem. Only a `request` over a limit raises."""
        raise NotImplementedError

    def instances(self, given: Any) -> Sequence[Any]:
        """What Python code passes, which is one instance or many, as many."""
        return given if isinstance(given, list | tuple) else [given]

    def read(self, given: Any) -> Rows:
        return self.rows(self.instances(as_records(given)))

    def read_json(self, instances: list[Any]) -> Values:
        rows = self.rows(instances, request=True)
        return rows.values, rows.problems, rows.windows

    def typed_json(self) -> tuple[Any, Callable[[list[Any]], Values]]:
        """A msgspec type for the usual instance, and a faster `read_json` for those that fit."""
        return Any, self.read_json

    def read_each(self, read: Callable[[Any], None], requests: Sequence[Any]) -> None:
        for request in requests:
            read(request)

    def with_markers(self, markers: tuple[str, ...]) -> Self:
        """The same input, knowing further spellings of a missing value."""
        return self

    def keys_in(self, instances: Sequence[Any]) -> list[Any]:
        if self.has_key_column():
            return [None] * len(instances)
        return [row.get(KEY) if isinstance(row, Mapping) else None for row in instances]

    # Reading /v2 tensors

    def tensor_metadata(self) -> list[tuple[str, str, list[int]]]:
        """The name, datatype and shape of each tensor that a request has."""
        raise NotImplementedError

    def tensor_instances(self, tensors: Mapping[str, RequestTensor], count: int) -> Any:
        """A sequence of the request's instances, as `rows` takes them."""
        raise NotImplementedError

    def read_tensors(self, tensors: Mapping[str, RequestTensor], count: int) -> Rows:
        return self.rows(self.tensor_instances(tensors, count), request=True)

    # Reading files

    def listing(self, data: Any, options: ReadOptions) -> "Listing | None":
        """The instances of data that is no table, such as a folder."""
        return None

    def frame_instances(self, frame: "pl.DataFrame", columns: list[str], folder: Path) -> list[Any]:
        """The instances in a table, which spells `column_names` as `columns`.

        Any paths in it start at `folder`.
        """
        return list(map(cell_numbers, frame[columns[0]].to_list()))

    @contextlib.contextmanager
    def open(self, data: Any, options: ReadOptions, bytes_each: int) -> Iterator[Source]:
        from demur.io.sources import in_small_batches, open_listing

        listing = self.listing(data, options)
        with open_listing(listing, data, options) as table:
            table.batches = in_small_batches(table.batches, bytes_each)
            with errors_at(table.label):
                columns = [] if listing else match_names(self.column_names(), table.names)

            def instances(batch: "Batch") -> list[Any]:
                if listing:
                    return [listing.instances[number - 1] for number in batch.numbers]
                return self.frame_instances(batch.frame, columns, options.image_folder(data))

            def read(batch: "Batch") -> Rows:
                rows = self.rows(instances(batch))
                rows.problems |= _broken(batch)
                return rows

            yield Source(table, read, lambda batch: self._send(instances(batch), _broken(batch)))

    # The client

    def to_json(self, instance: Any) -> Json:
        raise NotImplementedError

    def share_of_request(self, instance: Json) -> float:
        """How much it takes of the input's own limit on one request."""
        return 0

    def read_matrix(self, content: bytes) -> Floats:
        """The checked values of a client's `Matrix`."""
        raise DemurError("this model takes no matrix; send instances")

    def matrix_instances(self, values: Floats) -> list[Json]:
        """Only an input that has `read_matrix` needs it."""
        raise NotImplementedError

    def outgoing(self, given: Any) -> Outgoing:
        return self._send(self.instances(as_records(given)), {})

    def _send(self, instances: Sequence[Any], problems: dict[int, Problem]) -> Outgoing:
        """Opens each instance's file only when its turn comes."""

        def as_json(row: int) -> Json:
            if row not in problems:
                try:
                    return self.to_json(instances[row])
                except DemurError as error:
                    problems[row] = Problem(None, str(error))
            return {"unreadable": str(problems[row])}

        return Outgoing(map(as_json, range(len(instances))), problems, self.keys_in(instances))

    # Describing it

    def words(self) -> str:
        raise NotImplementedError

    def summary_lines(self) -> list[str]:
        return [f"  {self.name}  {self.words()}"]

    def usage(self) -> str:
        """The outline of an instance, for an error message."""
        return f'{{"{self.name}": [...]}}'

    def instance_schema(self) -> Json:
        raise NotImplementedError

    def example_instance(self) -> Json:
        raise NotImplementedError

    def load_test_instances(self) -> list[Json]:
        return [self.example_instance()]

    def interface(self) -> object:
        """What callers rely on. A served model is replaced only by one that has the same."""
        return self.name, self.tensor_metadata()

    def describe(self) -> Json:
        """Its keys in `inspect --json` and in the service's description of a model."""
        return {"columns": [], "example": {}, "input": self.model_dump(mode="json")}

    # Reviews

    def to_store(self, instance: Any) -> tuple[Any, bytes | None]:
        """What the review queue keeps: the part that JSON can hold, and any file."""
        return instance, None

    def by_name(self, stored: Any) -> Json:
        return stored if isinstance(stored, dict) else {self.name: stored}

    def review_fields(self, stored: Json, causes: Sequence[str]) -> list[ReviewField]:
        """`causes` are the columns that made the case novel."""
        return [ReviewField(*field) for field in stored.items()][:MOST_EXTRA_FIELDS]

    def review_picture(self, stored: Json, file: bytes | None) -> tuple[Pixels, Window] | None:
        return None

    def image_size(self, file: bytes | None) -> tuple[int, int] | None:
        """The width and height of a case's image, if it has one that can be read."""
        with contextlib.suppress(DemurError):
            return None if file is None else Photo(file).upright_size()
        return None

    def review_windows(self, stored: Json, file: bytes | None) -> Floats | None:
        """`Rows.windows` for this one case."""
        return None

    def export(self, stored: Json, file: bytes | None, save: Save) -> Json:
        """The case's cells, in a table that training reads."""
        return self.to_json(stored)


def named_tensors(tensors: Mapping[str, RequestTensor], names: list[str]) -> list[RequestTensor]:
    try:
        return [tensors[name] for name in match_names(names, list(tensors))]
    except DemurError as error:
        raise DemurError(f"{error}; send one tensor for each column") from None


def array_schema(items: Json, length: int) -> Json:
    return {"type": "array", "items": items, "minItems": length, "maxItems": length}


def object_schema(required: Json, **optional: Json) -> Json:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def cell_numbers(cell: Any) -> Any:
    """A cell of text holds an array as JSON does, with or without the outer brackets."""
    if not isinstance(cell, str):
        return cell
    text = cell.strip().translate({ord("("): "[", ord(")"): "]"})
    try:
        return json.loads(text if text.startswith(("[", "null")) else f"[{text}]") or None
    except (ValueError, RecursionError):
        return cell


def is_frame(rows: object) -> bool:
    kinds = (("pandas", "DataFrame"), ("polars", "DataFrame"), ("polars", "LazyFrame"))
    return any(isinstance(rows, getattr(sys.modules.get(lib), name, ())) for lib, name in kinds)


def collected(rows: Any) -> Any:
    """A LazyFrame's rows. Collect it once, since their order may differ the next time."""
    return rows.collect() if type(rows).__name__ == "LazyFrame" else rows


def as_records(given: Any) -> Any:
    if is_frame(given):
        given = collected(given)
        return given.to_dicts() if hasattr(given, "to_dicts") else given.to_dict("records")
    return given


def _broken(batch: "Batch") -> dict[int, Problem]:
    return {row: Problem(None, why) for row, why in batch.broken.items()}
