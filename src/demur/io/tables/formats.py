"""Reads Parquet, JSON Lines and spreadsheets."""

import contextlib
import datetime
import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from demur.errors import DemurError, listed, quoted, suggestion
from demur.io.tables.body import table_below
from demur.io.tables.header import SAMPLE_ROWS, checked_names, find_header
from demur.io.tables.options import ReadOptions
from demur.io.tables.table import JSON_START, Batch, Table, batch_rows, in_batches

COMMENT_STARTS = ("#", "//", "```")


def read_parquet(path: Path, label: str, options: ReadOptions) -> Table:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20)
    names = checked_names(file.schema_arrow.names, options)

    def batches() -> Iterator[Batch]:
        start, rows = 0, file.metadata.num_rows
        with file:
            blocks = file.iter_batches(batch_rows(len(names)))
            for block in blocks if rows else [file.schema_arrow.empty_table()]:
                frame = pl.DataFrame(block.rename_columns(names))
                numbers = np.arange(len(frame)) + start + 1
                start += len(frame)
                yield Batch(frame, numbers, done=start / max(rows, 1))

    return Table(label, names, batches())


def read_json_lines(path: Path, label: str, options: ReadOptions) -> Table:
    """Two passes: the first finds every key and its type, so that all batches agree."""
    seen: dict[tuple[str, type], None] = {}
    rows = 0
    for _, record, _ in _records(path):
        rows += 1
        if isinstance(record, dict):
            seen.update(dict.fromkeys(zip(record, map(_kind, record.values()), strict=True)))
    kinds: dict[str, set[type]] = {}
    for key, kind in seen:
        kinds.setdefault(key, set()).add(kind)
    if not kinds:
        raise DemurError("no line is a JSON object; JSON Lines has one object on each line")
    names = checked_names(list(kinds), options)

    def batches() -> Iterator[Batch]:
        records, done = _records(path), 0
        while block := list(itertools.islice(records, batch_rows(len(names)) // 4 + 1)):
            objects = [record if isinstance(record, dict) else {} for _, record, _ in block]
            frame = pl.DataFrame(
                [
                    series_of(name, [record.get(key) for record in objects], kinds[key])
                    for name, key in zip(names, kinds, strict=True)
                ]
            )
            if not options.names:
                starts = [
                    line.strip()[:-1] + "," if record else "{"
                    for record, (_, _, line) in zip(objects, block, strict=True)
                ]
                frame = frame.with_columns(pl.Series(JSON_START, starts))
            broken = {row: why for row, (_, why, _) in enumerate(block) if isinstance(why, str)}
            done += len(block)
            yield Batch(frame, np.array([number for number, _, _ in block]), broken, done / rows)

    stored = (name for name, key in zip(names, kinds, strict=True) if float in kinds[key])
    return Table(label, names, batches(), stored_numbers=frozenset(stored))


def series_of(name: str, values: list[Any], kinds: set[type] | None = None) -> pl.Series:
    """Python values as a typed column. Mixed ones become text, which is read cell by cell."""
    kinds = (kinds or set(map(_kind, values))) - {type(None)}
    for dtype, allowed in ((pl.Int64, {int}), (pl.Float64, {int, float}), (pl.Boolean, {bool})):
        if kinds and kinds <= allowed:
            return pl.Series(name, values, dtype)
    return pl.Series(name, [None if v is None else _as_text(v) for v in values], pl.String)


def read_spreadsheet(path: Path, label: str, options: ReadOptions) -> Table:
    import python_calamine

    try:
        with path.open("rb") as file, python_calamine.load_workbook(file) as book:
            sheets = {name: _sheet(book, name) for name in book.sheet_names}
    except python_calamine.CalamineError as error:
        raise DemurError(f"it is not a whole xlsx workbook ({error})") from error
    filled = [name for name, sheet in sheets.items() if sheet.height]
    # A sheet of one column beside a wider one holds notes.
    used = [name for name in filled if min(sheets[name].width, sheets[name].height) > 1] or filled
    if options.sheet is not None and options.sheet not in sheets:
        raise DemurError(f"no sheet {quoted(options.sheet)}; {suggestion(options.sheet, sheets)}")
    if options.sheet is None and len(used) > 1:
        raise DemurError(f"the sheets {listed(used)} all hold data; choose one with --sheet")
    rows = _unmerged(sheets[options.sheet or next(iter(used or sheets))])
    grid = [list(map(_sheet_text, row)) for row in rows]
    header = find_header(grid[: SAMPLE_ROWS + (options.header_row or 0)], options)
    frame = pl.DataFrame(grid, orient="row").select(pl.all().replace("", None))
    stored = (n for at, n in header.names.items() if any(type(row[at]) is float for row in rows))
    return replace(
        table_below(header, in_batches(frame, 1), label), stored_numbers=frozenset(stored)
    )


def _sheet(book: Any, name: str) -> Any:
    from python_calamine import MergedCellsNotSupported

    try:
        return book.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:
        return book.get_sheet_by_name(name, load_merged_cells=False)


def _unmerged(sheet: Any) -> list[list[Any]]:
    """A merged cell fills its range, unless it is alone in its row: that is a title or a note."""
    from python_calamine import MergedCellsNotSupported

    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    with contextlib.suppress(MergedCellsNotSupported):
        for (top, left), (bottom, right) in sheet.merged_cell_ranges:
            if top < len(rows) and left < len(rows[top]):
                value, is_alone = rows[top][left], rows[top].count("") == len(rows[top]) - 1
                for row in () if is_alone and left < right else rows[top : bottom + 1]:
                    row[left : right + 1] = [value] * len(row[left : right + 1])
    return rows


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any] | str, str]]:
    """Each line's number, its object or why it has none, and its text."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip() and not line.startswith(COMMENT_STARTS):
                record = parse_json(line)
                if not isinstance(record, dict):
                    record = f"{quoted(line, 2_000)} is not a JSON object"
                yield number, record, line


def parse_json(line: str) -> Any:
    try:
        return msgspec.json.decode(line)
    except (msgspec.DecodeError, RecursionError):
        try:
            # Python's json module writes NaN, which strict parsers refuse.
            return json.loads(line)
        except (ValueError, RecursionError):
            return None


def _kind(value: object) -> type:
    """A whole number too long for a float counts as text, which keeps its digits."""
    return str if type(value) is int and value.bit_length() > 53 else type(value)


def _as_text(value: object) -> str:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value.isoformat() if isinstance(value, datetime.date) else str(value)


def _sheet_text(value: object) -> str:
    # A workbook stores every number as a float, and shows 7.0 as 7.
    return _as_text(value).removesuffix(".0") if isinstance(value, float) else _as_text(value)
