"""Reads CSV and its relatives, as a stream."""

import collections
import csv
import io
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import chardet
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from demur.errors import DemurError
from demur.io.tables.cells import number_readings
from demur.io.tables.header import SAMPLE_ROWS, Grid, Header, find_header, usual_width
from demur.io.tables.options import ReadOptions
from demur.io.tables.table import Batch, Table

BLOCK_BYTES = 4 << 20
# In order of preference: where two fit equally well, the commas are decimal marks.
DELIMITERS = "\t;|,"
ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "cp932", "cp949", "gb18030"),
)

csv.field_size_limit(BLOCK_BYTES)


def as_utf8(path: Path, encoding: str | None, scratch: Path) -> Path:
    """The file itself, or a copy of it in UTF-8."""
    if encoding is None:
        with path.open("rb") as file:
            blocks = iter(lambda: file.read(1 << 16), b"")
            # Only bytes outside plain ASCII tell encodings apart.
            sample = next((b for b in blocks if not b.isascii() or b"\0" in b), None)
            if sample is None:
                return path
            sample += file.read(1 << 16)
            if file.tell() > 2 << 16:
                sample = sample.partition(b"\n")[2]
        encoding = chardet.detect(sample, include_encodings=ENCODINGS)["encoding"]
    if encoding is None:
        raise DemurError("it is not text, nor Parquet or xlsx; if it is text, give --encoding")
    copy = scratch / "utf8"
    try:
        with (
            path.open(encoding=encoding, newline="") as text,
            copy.open("w", encoding="utf-8", newline="") as out,
        ):
            shutil.copyfileobj(text, out)
    except UnicodeError as error:
        raise DemurError(f"it is not all in {encoding}; name its --encoding") from error
    return copy


def read_delimited(path: Path, label: str, options: ReadOptions) -> Table:
    with path.open(encoding="utf-8-sig", newline="") as file:
        head = "".join(file.readlines(BLOCK_BYTES // 8))
    grids = {d: _grid(head, d, options) for d in options.delimiter or DELIMITERS}
    delimiter = max(grids, key=lambda candidate: _regularity(grids[candidate]))
    if usual_width(grids[delimiter]) == 1 and not options.delimiter:
        delimiter = "," if "," not in head else delimiter
    header = find_header(grids[delimiter], options)
    width = max(usual_width(grids[delimiter]), max(header.names, default=0) + 1)
    batches = map(header.trim, _raw_batches(path, delimiter, width, header))
    return Table(label, list(header.names.values()), batches, delimiter)


def _grid(text: str, delimiter: str, options: ReadOptions) -> Grid:
    records = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    return list(itertools.islice(records, SAMPLE_ROWS + (options.header_row or 0)))


def _regularity(grid: Grid) -> tuple[bool, int]:
    width = usual_width(grid)
    return width > 1, sum(len(row) == width for row in grid)


def _raw_batches(path: Path, delimiter: str, width: int, header: Header) -> Iterator[Batch]:
    """Every record of the file. Arrow hands over those of another width, which go back in place."""
    ragged: collections.deque[tuple[int, str]] = collections.deque()

    def set_aside(row: pyarrow.csv.InvalidRow) -> Literal["skip"]:
        ragged.append((row.number or 0, row.text))
        return "skip"

    names = [str(at) for at in range(width)]
    schema = dict.fromkeys(names, pl.String)
    number, bytes_read, size = 1, 0, path.stat().st_size
    with pyarrow.csv.open_csv(
        str(path),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.large_string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
            check_utf8=False,
        ),
    ) as reader:
        for block in itertools.chain(reader, [None]):
            frame = pl.DataFrame(schema=schema) if block is None else pl.DataFrame(block)
            odd: dict[int, tuple[list[str | None], str | None]] = {}
            while ragged and ragged[0][0] <= number + len(frame) + len(odd):
                at, text = ragged.popleft()
                odd[at - number] = _mend(text, at, delimiter, width, header)
            if odd:
                mended = pl.DataFrame([row for row, _ in odd.values()], schema, orient="row")
                regular = np.delete(np.arange(len(frame) + len(odd)), list(odd))
                frame = pl.concat([frame, mended])[np.argsort(np.r_[regular, list(odd)])]
            if block is not None and any(map(_has_line_break, block.columns)):
                _refuse_swallowed_rows(frame, number, delimiter)
            bytes_read += BLOCK_BYTES
            broken = {row: why for row, (_, why) in odd.items() if why}
            yield Batch(frame, np.arange(len(frame)) + number, broken, min(1, bytes_read / size))
            number += len(frame)


def _mend(
    text: str, number: int, delimiter: str, width: int, header: Header
) -> tuple[list[str | None], str | None]:
    """A ragged record at the table's width, and why it cannot be trusted, if it cannot."""
    if "\n" in text and text.count('"') % 2:
        raise _unclosed_quote(number)
    row = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    needed, why = max(header.names) + 1, None
    if len(row) < needed or any(map(str.strip, row[width:])):
        why = f"it has {len(row)} cells, and the header has {needed}"
        row[needed - 1 :] = [delimiter.join(row[needed - 1 :])] if len(row) >= needed else []
    return [cell or None for cell in (row + [""] * width)[:width]], why


def _has_line_break(cells: "pa.Array[Any]") -> bool:
    text = cells.buffers()[-1]
    return text is not None and b"\n" in text.to_pybytes()


def _refuse_swallowed_rows(frame: pl.DataFrame, number: int, delimiter: str) -> None:
    """A stray quote can join several rows into one of the right width."""
    for at, column in enumerate(frame):
        for row in column.str.contains("\n", literal=True).arg_true():
            lines = [line.split(delimiter) for line in column[row].splitlines()]
            widths = [frame.width - at, *[frame.width] * (len(lines) - 2), at + 1]
            is_rows = frame.width > 1 and list(map(len, lines)) == widths
            if is_rows and any(number_readings(cell) for line in lines for cell in line):
                raise _unclosed_quote(number + row)


def _unclosed_quote(number: int) -> DemurError:
    return DemurError(f"row {number} opens a quote that runs over the rows below it; close it")
