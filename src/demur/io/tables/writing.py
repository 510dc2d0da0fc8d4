"""Writes scored rows as CSV, Parquet or JSON Lines: the whole file, or none of it."""

import contextlib
import gzip
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any

import polars as pl

from demur.errors import DemurError
from demur.io.files import PathLike, atomic_write
from demur.io.tables.formulas import escaped
from demur.io.tables.table import JSON_START

Write = Callable[[pl.DataFrame, Collection[str]], None]
"""Takes rows, and the names of any columns known to hold only numbers."""

FORMATS = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".jsonl": "jsonl"}
FORMATS |= {".ndjson": "jsonl", ".pq": "parquet", ".txt": "csv", "": "csv"}


def format_of(path: PathLike, asked: str | None) -> str:
    suffix = Path(str(path).lower().removesuffix(".gz")).suffix
    chosen = asked or FORMATS.get(suffix)
    if chosen is None or chosen not in FORMATS.values():
        raise DemurError(f"cannot write {path} as {asked or suffix}; use csv, parquet or jsonl")
    return chosen


@contextlib.contextmanager
def open_writer(path: PathLike, form: str) -> Iterator[Write]:
    with contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(_standard_output() if path == "-" else atomic_write(path))
        if str(path).lower().endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", 1, file, mtime=0))
        started: list[Any] = []

        def write_parquet(frame: pl.DataFrame, numbers: Collection[str]) -> None:
            import pyarrow.parquet

            table = frame.drop(JSON_START, strict=False).to_arrow()
            if not started:
                writer = pyarrow.parquet.ParquetWriter(file, table.schema)
                started.append(stack.enter_context(writer))
            started[0].write_table(table)

        def write_csv(frame: pl.DataFrame, numbers: Collection[str]) -> None:
            frame = frame.drop(JSON_START, strict=False)
            separator = "\t" if form == "tsv" else ","
            if not started:
                started.append(escaped(pl.Series(frame.columns)).to_frame().transpose())
                started[0].write_csv(file, include_header=False, separator=separator)
            cells = pl.DataFrame([c if c.name in numbers else escaped(_flat(c)) for c in frame])
            cells.write_csv(file, include_header=False, separator=separator)

        def write_json_lines(frame: pl.DataFrame, numbers: Collection[str]) -> None:
            if JSON_START in frame.columns:
                added = frame.columns[frame.columns.index(JSON_START) + 1 :]
                lines = pl.col(JSON_START) + pl.struct(added).struct.json_encode().str.slice(1)
                frame.select(lines).write_csv(file, include_header=False, quote_style="never")
            else:
                cells = [_flat(c) if c.dtype == pl.Binary else c for c in frame]
                pl.DataFrame(cells).write_ndjson(file)

        yield {"parquet": write_parquet, "jsonl": write_json_lines}.get(form, write_csv)


@contextlib.contextmanager
def _standard_output() -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.buffer.flush()


def _flat(column: pl.Series) -> pl.Series:
    """A column in a type that text can hold."""
    if column.dtype.is_nested():
        cells = [None if c is None else json.dumps(c, default=str) for c in column.to_list()]
        return pl.Series(column.name, cells, pl.String)
    if column.dtype == pl.Binary:
        return column.bin.encode("base64")
    if column.dtype == pl.Duration:
        return column.dt.to_string()
    return column.cast(pl.String) if column.dtype in (pl.Categorical, pl.Enum) else column
