"""Reads Parquet, JSON Lines and spreadsheets."""

import datetime
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from demur.errors import DemurError, listed, quoted, suggestion
from demur.tables.layout import SAMPLE_ROWS, checked_names, find_layout
from demur.tables.options import ReadOptions
from demur.tables.table import Batch, Table, batch_rows, in_batches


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
    for _, record in _records(path):
        rows += 1
        if isinstance(record, dict):
            seen.update(dict.fromkeys(zip(record, map(type, record.values()), strict=True)))
    kinds: dict[str, set[type]] = {}
    for key, kind in seen:
        kinds.setdefault(key, set()).add(kind)
    if not kinds:
        raise DemurError("no line is a JSON object; JSON Lines has one object on each line")
    names = checked_names(list(kinds), options)

    def batches() -> Iterator[Batch]:
        records, done = _records(path), 0
        while block := list(itertools.islice(records, batch_rows(len(names)) // 4 + 1)):
            objects = [record if isinstance(record, dict) else {} for _, record in block]
            frame = pl.DataFrame(
                series_of(name, [record.get(key) for record in objects], kinds[key])
                for name, key in zip(names, kinds, strict=True)
            )
            broken = {row: why for row, (_, why) in enumerate(block) if isinstance(why, str)}
            done += len(block)
            yield Batch(frame, np.array([number for number, _ in block]), broken, done / rows)

    return Table(label, names, batches())


def series_of(name: str, values: list[Any], kinds: set[type] | None = None) -> pl.Series:
    """Python values as a typed column. Mixed ones become text, which is read cell by cell."""
    kinds = (kinds or set(map(type, values))) - {type(None)}
    for dtype, allowed in ((pl.Int64, {int}), (pl.Float64, {int, float}), (pl.Boolean, {bool})):
        if kinds and kinds <= allowed:
            try:
                return pl.Series(name, values, dtype)
            except (OverflowError, TypeError) as error:
                raise DemurError(f"column {quoted(name)} has a number past 64 bits") from error
    return pl.Series(name, [None if v is None else _as_text(v) for v in values], pl.String)


def read_spreadsheet(path: Path, label: str, options: ReadOptions) -> Table:
    import python_calamine

    try:
        with path.open("rb") as file, python_calamine.load_workbook(file) as book:
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=False)
                for name in book.sheet_names
            }
    except python_calamine.CalamineError as error:
        raise DemurError(f"it is not a whole xlsx workbook ({error})") from error
    filled = [name for name, sheet in sheets.items() if sheet.height]
    # A sheet of one column beside a wider one holds notes.
    used = [name for name in filled if min(sheets[name].width, sheets[name].height) > 1] or filled
    if options.sheet is not None and options.sheet not in sheets:
        raise DemurError(f"no sheet {quoted(options.sheet)}; {suggestion(options.sheet, sheets)}")
    if options.sheet is None and len(used) > 1:
        raise DemurError(f"the sheets {listed(used)} all hold data; choose one with --sheet")
    sheet = sheets[options.sheet or next(iter(used or sheets))]
    grid = [list(map(_sheet_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    layout = find_layout(grid[: SAMPLE_ROWS + (options.header_row or 0)], options)
    frame = pl.DataFrame(grid, orient="row").select(pl.all().replace("", None))
    return Table(label, list(layout.names.values()), map(layout.trim, in_batches(frame, 1)))


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any] | str]]:
    """Each line's number with its object, or with why it has none."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                record = parse_json(line)
                is_object = isinstance(record, dict)
                yield number, record if is_object else f"{quoted(line, 2000)} is not a JSON object"


def parse_json(line: str) -> Any:
    try:
        return msgspec.json.decode(line)
    except (msgspec.DecodeError, RecursionError):
        try:
            # Python's json module writes NaN, which strict parsers refuse.
            return json.loads(line)
        except (ValueError, RecursionError):
            return None


def _as_text(value: object) -> str:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value.isoformat() if isinstance(value, datetime.date) else str(value)


def _sheet_text(value: object) -> str:
    # A workbook stores every number as a float, and shows 7.0 as 7.
    return _as_text(value).removesuffix(".0") if isinstance(value, float) else _as_text(value)
