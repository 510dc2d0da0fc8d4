"""Opens any table: a file in a known format, standard input, or a frame."""

import contextlib
import csv
import gzip
import itertools
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import polars as pl
import pyarrow as pa

from demur.errors import DemurError, quoted
from demur.io.files import PathLike, table_files
from demur.io.tables import formats
from demur.io.tables.delimited import as_utf8, read_delimited
from demur.io.tables.header import checked_names
from demur.io.tables.options import ReadOptions
from demur.io.tables.parts import joined_files
from demur.io.tables.table import Batch, Table, in_batches
from demur.runtime.environment import cpu_limit
from demur.runtime.forks import require_polars

_READ_ERRORS = (DemurError, OSError, EOFError, zlib.error, csv.Error, pa.ArrowException)


@contextlib.contextmanager
def open_table(data: Any, options: ReadOptions) -> Iterator[Table]:
    require_polars("reading a table")
    if not (paths := table_files(data)):
        frame = as_frame(data, options)
        yield Table("the data", frame.columns, in_batches(frame, 0))
    elif len(paths) == 1:
        with _open_path(data if data == "-" else paths[0], options) as table:
            yield table
    else:
        if len({path.resolve() for path in paths}) < len(paths):
            raise DemurError("a file is named twice, so its rows would count twice")
        label = f"{paths[0]} and {len(paths) - 1:,} more"
        yield joined_files(paths, label, lambda path: _open_path(path, options))


@contextlib.contextmanager
def _open_path(data: PathLike, options: ReadOptions) -> Iterator[Table]:
    pa.set_cpu_count(cpu_limit())
    label = "standard input" if data == "-" else os.fspath(data)
    with tempfile.TemporaryDirectory(prefix="demur-") as scratch:
        with _naming(label):
            table = _open_file(data, label, options, Path(scratch))
        table.batches = _named_batches(table.batches, label)
        yield table


def as_frame(data: Any, options: ReadOptions) -> pl.DataFrame:
    """A pandas or Polars frame, a dict of columns or a list of dicts, as a Polars frame."""
    if isinstance(data, pl.LazyFrame):
        require_polars("a LazyFrame")
        data = data.collect()
    if isinstance(data, pl.DataFrame):
        columns = data.get_columns()
    elif isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        keys = dict.fromkeys(key for row in data for key in row)
        columns = [formats.series_of(str(key), [row.get(key) for row in data]) for key in keys]
    elif hasattr(data, "items"):
        # A pandas index that has a name holds data.
        index = getattr(getattr(data, "index", None), "names", [None])
        if all(name is not None and name not in data for name in index):
            data = data.reset_index()
        columns = [_as_series(str(name), values) for name, values in data.items()]
    else:
        raise DemurError(
            f"cannot read {quoted(data)} as a table; pass a path, a frame or a dict of columns"
        )
    if len({len(column) for column in columns}) > 1:
        raise DemurError("the columns differ in length")
    names = checked_names([column.name for column in columns], options)
    return pl.DataFrame(dict(zip(names, columns, strict=True)))


def _as_series(name: str, values: Any) -> pl.Series:
    if isinstance(values, str | Mapping) or np.ndim(values) != 1:
        raise DemurError(f"column {quoted(name)} must be a sequence of single values")
    # Arrow would take True for 1.0 in a list of floats.
    if not isinstance(values, list | tuple) or bool not in map(type, values):
        with contextlib.suppress(pa.ArrowException, OverflowError):
            array: Any = pa.array(values, from_pandas=True)
            # pandas' intervals and periods mean what their text says.
            if not isinstance(getattr(array, "dictionary", array).type, pa.BaseExtensionType):
                return pl.Series(name, array)
    return formats.series_of(name, list(values))


def _open_file(data: Any, label: str, options: ReadOptions, scratch: Path) -> Table:
    # Some formats are read twice or from the end, so streams are copied to disk first.
    path = Path(data)
    if data == "-":
        path = _copied(sys.stdin.buffer, scratch / "input")
    elif path.is_dir():
        raise DemurError("this folder has no CSV, Parquet, JSON Lines, ARFF or xlsx file")
    elif not path.is_file():
        with path.open("rb") as stream:
            path = _copied(stream, scratch / "input")
    if _start(path).startswith(b"\x1f\x8b"):
        with gzip.open(path) as unzipped:
            path = _copied(unzipped, scratch / "unzipped")
    if _start(path).startswith(b"PAR1"):
        return formats.read_parquet(path, label, options)
    if _start(path).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return formats.read_spreadsheet(path, label, options)
    path = as_utf8(path, options.encoding, scratch)
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = iter(lambda: file.readline(4_096), "")
        text = (
            "".join(line.split()) for line in lines if not line.startswith(formats.COMMENT_STARTS)
        )
        start = "".join(itertools.islice(filter(None, text), 3))
    if start.startswith(('{"', '[{"')):
        return formats.read_json_lines(path, label, options)
    return read_delimited(path, label, options, scratch)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _copied(stream: IO[bytes] | gzip.GzipFile, path: Path) -> Path:
    with path.open("wb") as file:
        shutil.copyfileobj(stream, file)
    return path


@contextlib.contextmanager
def _naming(label: str) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        why = getattr(error, "strerror", None) or str(error)
        if "straddl" in why:
            why = "a row is longer than 4 MB, or a quote is never closed"
        raise DemurError(f"{label}: {why}") from error


def _named_batches(batches: Iterator[Batch], label: str) -> Iterator[Batch]:
    with _naming(label):
        yield from batches
