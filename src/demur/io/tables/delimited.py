"""Reads CSV and its relatives, as a stream."""

import collections
import csv
import itertools
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import chardet
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from demur.errors import DemurError
from demur.io.tables import spaced
from demur.io.tables.body import table_below
from demur.io.tables.cells import fold, number_readings
from demur.io.tables.formulas import unescaped
from demur.io.tables.header import (
    SAMPLE_ROWS,
    Grid,
    Header,
    find_header,
    has_value,
    is_measure,
    is_value,
    usual_width,
    without_comments,
)
from demur.io.tables.options import ReadOptions
from demur.io.tables.table import Batch, Table

T = TypeVar("T")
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


def read_delimited(path: Path, label: str, options: ReadOptions, scratch: Path) -> Table:
    head, delimiter = _head(path), options.delimiter
    with path.open(encoding="utf-8-sig") as lines:
        if spaced.is_arff("".join(head)):
            path, delimiter = spaced.with_tabs(spaced.split_arff(lines), scratch / "tabs"), "\t"
        elif isinstance(found := _separator(head, options), str):
            delimiter = found
        else:
            rows = spaced.split_spaced(lines, found)
            path, delimiter = spaced.with_tabs(rows, scratch / "tabs"), "\t"
    grid = _sample(csv.reader(_head(path), delimiter=delimiter), options)
    grid = [unescaped(pl.Series(row)).to_list() if "'" in "".join(row) else row for row in grid]
    rows_only = without_comments(grid)
    header = find_header(grid, options, _has_row_names(rows_only, head, delimiter))
    width = max(usual_width(rows_only), max(header.names, default=0) + 1)
    table = table_below(header, _raw_batches(path, delimiter, width, header), label)
    return replace(table, delimiter=delimiter)


def _head(path: Path) -> list[str]:
    """Enough lines to find the header in, however wide the table or long its comments."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return file.readlines(BLOCK_BYTES // 8) + list(itertools.islice(file, 5))


def _sample(rows: Iterator[list[str]], options: ReadOptions) -> Grid:
    grid: list[list[str]] = []
    for row in rows:
        grid.append(row)
        if row and not row[0].startswith("#"):
            break
    return grid + list(itertools.islice(rows, SAMPLE_ROWS + (options.header_row or 0)))


def _separator(head: list[str], options: ReadOptions) -> str | re.Pattern[str]:
    """The character between cells, or with runs of spaces between them, a cell's pattern."""

    def best(splits: dict[T, Iterator[list[str]]]) -> tuple[T, Grid]:
        grids = {key: without_comments(_sample(rows, options)) for key, rows in splits.items()}
        return max(grids.items(), key=lambda pair: _regularity(pair[1]))

    candidates = options.delimiter or DELIMITERS
    delimiter, grid = best({d: csv.reader(head, delimiter=d) for d in candidates})
    if options.delimiter in (None, " "):
        cell, by_spaces = best({c: spaced.split_spaced(head, c) for c in spaced.SPACED_CELLS})
        if options.delimiter and _regularity(by_spaces) >= _regularity(grid):
            return cell
        if not options.delimiter and _spaces_fit_better(by_spaces, grid, delimiter):
            return cell
    is_one_column = usual_width(grid) == 1 and not options.delimiter
    return "," if is_one_column and "," not in "".join(head) else delimiter


def _spaces_fit_better(by_spaces: Grid, grid: Grid, delimiter: str) -> bool:
    """It takes evidence, since a cell may have spaces too: 74 bhp, 12 High St, a date and time."""
    width, (is_table, regular) = usual_width(grid), _regularity(by_spaces)
    rows = [row for row in grid if len(row) == width][-20:]
    if not is_table:
        return False
    first = next(filter(None, by_spaces))
    if width == 1:
        is_headed = len(first) == usual_width(by_spaces)
        texts = [fold(row[0]) for row in rows[1:]]
        is_whole = all(is_measure(text) and not number_readings(text) for text in texts)
        is_split = any(map(has_value, by_spaces)) and not is_whole
        return _are_packed(rows) or (is_headed and is_split)
    has_runs = delimiter == "\t" and not all(cell for row in rows for cell in row[1:-1])
    is_headless = delimiter == "\t" and has_value(first)
    return regular + is_headless > _regularity(grid)[1] and (has_runs or _are_packed(rows))


def _are_packed(rows: Grid) -> bool:
    """Whether most rows have a cell with several values in it, and spaces between them."""

    def is_packed(cell: str) -> bool:
        return sum(map(is_value, cell.split()[:9])) > 1 and not is_measure(cell)

    return 2 * sum(any(map(is_packed, row[:9])) for row in rows) > len(rows)


def _regularity(grid: Grid) -> tuple[bool, int]:
    width = usual_width(grid)
    return width > 1, sum(len(row) == width for row in grid)


def _has_row_names(grid: Grid, head: list[str], delimiter: str) -> bool:
    """R starts each row with its name, and gives that column no cell in the header."""
    width, filled = usual_width(grid), [row for row in grid if row]
    rows = [row for row in filled if len(row) == width]
    if not rows or len(filled[0]) != width - 1 or not all(map(has_value, rows[:1])):
        return False
    names = [row[0] for row in rows]
    if len(set(names)) < len(names) or has_value(filled[0]) or not any(r[-1].strip() for r in rows):
        return False
    # Without quotes, a decimal comma or a number's unit also makes one cell too many.
    has_unit = any(
        len(set(column)) == 1 and not has_value(column) for column in zip(*rows, strict=True)
    )
    are_names = all(map(str.isdigit, names)) or not has_value(names)
    is_quoted = 2 * sum(line.startswith('"') for line in head) > len(head)
    return is_quoted or (delimiter != "," and are_names and not has_unit)


def _raw_batches(path: Path, delimiter: str, width: int, header: Header) -> Iterator[Batch]:
    """Every record of the file. Arrow hands over those of another width, which go back in place."""
    ragged: collections.deque[tuple[int, str]] = collections.deque()

    def set_aside(row: pyarrow.csv.InvalidRow) -> Literal["skip"]:
        ragged.append((row.number or 0, row.text))
        return "skip"

    names = [str(at) for at in range(width)]
    schema = dict.fromkeys(names, pl.String)
    number, bytes_read, size = 1, 0, path.stat().st_size
    has_quotes = _has_quotes(path)
    with pyarrow.csv.open_csv(
        str(path),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            quote_char='"' if has_quotes else False,
            newlines_in_values=has_quotes,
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
            texts = [] if block is None else list(map(_text, block.columns))
            if has_quotes and any(b"\n" in text for text in texts):
                _refuse_swallowed_rows(frame, number, delimiter)
            if odd or any(b"'" in text for text in texts):
                frame = pl.DataFrame([unescaped(column) for column in frame])
            bytes_read += BLOCK_BYTES
            broken = {row: why for row, (_, why) in odd.items() if why}
            yield Batch(frame, np.arange(len(frame)) + number, broken, min(1, bytes_read / size))
            number += len(frame)


def _has_quotes(path: Path) -> bool:
    """Without any, Arrow finds the ends of the rows far sooner."""
    with path.open("rb") as file:
        return any(b'"' in block for block in iter(lambda: file.read(1 << 16), b""))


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


def _text(cells: "pa.Array[Any]") -> bytes:
    text = cells.buffers()[-1]
    return b"" if text is None else bytes(text.to_pybytes())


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
