"""The rows below a header, without empty rows, comments, totals and a closing note."""

import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from demur.arrays import Flags
from demur.errors import quoted
from demur.io.tables import cells
from demur.io.tables.cells import fold
from demur.io.tables.header import SAMPLE_ROWS, Header, has_value, is_measure
from demur.io.tables.table import Batch, Table, joined

_TOTALS = frozenset({"total", "totals", "grand total", "sum"})
_NOTE_LABEL = re.compile(
    r"\D[\w ]{1,24}:(?: |$)|(?:sources?|notes?|last updated)$|©"
    r"|(?:\*+ ?|\d\. |[(\[]\w[)\]] )[^\W\d]|\(?\d+ (?:rows?|records?)\b",
    re.IGNORECASE,
)


def table_below(header: Header, raw: Iterator[Batch], label: str) -> Table:
    """`raw` has every row of the file, with columns by position."""
    names = list(header.names.values())
    batches = _rows(header, raw)
    return Table(label, names, batches, unnamed=header.unnamed, notices=header.notices)


def _rows(header: Header, raw: Iterator[Batch]) -> Iterator[Batch]:
    """Totals and a closing note are held back, until more rows show that the table goes on."""
    held: list[Batch] = []
    above: list[Batch] = []
    comments = header.comments
    for batch in raw:
        keep = _filled(batch.frame) & (batch.numbers > header.last_row)
        is_comment = keep & _comments(batch, header)
        comments += int(is_comment.sum())
        batch = joined([*held, batch.take(keep & ~is_comment)])
        end = joined([*(_last_rows(rows) for rows in above), _last_rows(batch)])
        note = _note_rows(end, header)
        totals = _ends_with_sums(end.frame.head(len(end.frame) - note), header)
        is_row = np.arange(len(batch.frame)) < len(batch.frame) - note - totals
        held, batch = [batch.take(~is_row)], batch.take(is_row)
        above = [batch] if len(batch.frame) else above
        yield _named(batch, header)
    if comments:
        header.notices.append(f"Skipped {comments:,} line{'s' * (comments > 1)} starting with #.")
    if totals:
        header.notices.append(f"Skipped row {end.numbers[-note - 1]}, which holds totals.")
    if note:
        text, number = next(filter(None, end.frame.row(-note))), end.numbers[-note]
        header.notices.append(f"Skipped a closing note from row {number}: {quoted(text)}.")


def ends_with_totals(frame: pl.DataFrame) -> bool:
    return any(
        isinstance(cell, str) and fold(cell).rstrip(":") in _TOTALS and (column == cell).sum() == 1
        for column, cell in zip(frame, frame.row(-1), strict=True)
    )


def _ends_with_sums(frame: pl.DataFrame, header: Header) -> bool:
    """Total is also a brand, so a row is kept from scoring only if a number in it is as large."""

    def size(cell: str | None) -> float:
        number, _ = cells.split_unit(fold(cell or ""))
        return abs(next(iter(cells.number_readings(number).values()), 0))

    if len(frame) < 4 or not ends_with_totals(frame):
        return False
    columns = (list(map(size, frame.to_series(at))) for at in header.numeric if at < frame.width)
    return any(sizes[-1] > 2 * max(sizes[:-1]) > 0 for sizes in columns)


def _last_rows(batch: Batch) -> Batch:
    start = max(0, len(batch.frame) - SAMPLE_ROWS)
    broken = {row - start: why for row, why in batch.broken.items() if row >= start}
    return Batch(batch.frame.slice(start), batch.numbers[start:], broken)


def _filled(frame: pl.DataFrame) -> Flags:
    filled = np.zeros(len(frame), bool)
    for column in frame:
        filled |= column.str.contains(r"[^\s`]").fill_null(False).to_numpy()
        if filled.all():
            break
    if frame.width == 1:
        # A table of one column writes a missing value as "", and a blank line as nothing.
        filled |= frame.to_series().eq_missing("").to_numpy()
    return filled


def _comments(batch: Batch, header: Header) -> Flags:
    """In a column of text, #ff0000 is a cell. Among numbers, #DIV/0! and its kin are."""
    first, found = batch.frame.to_series(), np.zeros(len(batch.numbers), bool)
    marked = first.str.starts_with("#")
    if 0 not in header.numeric and marked.any():
        spaced = first.str.contains(r"^#+(?:\s|$)")
        marked &= spaced | pl.Series(np.isin(np.arange(len(first)), list(batch.broken)))
    for row in marked.arg_true():
        start, *rest = (cell or "" for cell in batch.frame.row(row))
        if row in batch.broken:
            found[row] = start.startswith("# ") or not has_value(rest)
        elif not cells.is_error(fold(start)) or (start == "#" and not any(rest)):
            is_set_aside = start.startswith("# ") or is_measure(start.lstrip("#"))
            found[row] = not has_value(rest) or (0 in header.numeric and is_set_aside)
    return found


def _note_rows(batch: Batch, header: Header) -> int:
    """How many rows at the end are a closing note."""
    count, gaps = 0, np.diff(batch.numbers, prepend=header.last_row) > 1
    for row in reversed(range(len(batch.frame))):
        texts = [(cell or "").strip() for cell in batch.frame.row(row)]
        at, text = next(((at, text) for at, text in enumerate(texts) if text), (0, ""))
        if " " not in text and (is_measure(text) or fold(text) in cells.MISSING):
            break
        others = [texts[other] for other in header.numeric - {at} if other < len(texts)]
        no_values = bool(others) and not any(map(is_measure, others))
        misfits = (
            (at in header.numeric and not is_measure(text)) + (row in batch.broken) + no_values
        )
        # One odd cell makes an invalid row. A note also reads as one, or is set apart.
        wording = 2 if _NOTE_LABEL.match(text) else len(text.split()) > 2
        after_gap = bool(gaps[row])
        if not misfits or misfits + wording < 2:
            break
        if (wording or after_gap) and misfits + wording + after_gap >= 3:
            count = len(batch.frame) - row
    return count


def _named(batch: Batch, header: Header) -> Batch:
    broken = dict(batch.broken)
    for at, column in enumerate(batch.frame):
        if at not in header.names and column.null_count() < len(column):
            for row in column.str.contains(r"\S").arg_true():
                why = f"it has {quoted(column[row])} in column {at + 1}, which has no name"
                broken.setdefault(row, why)
    frame = batch.frame.select(pl.nth(at).alias(name) for at, name in header.names.items())
    return Batch(frame, batch.numbers, broken, batch.done)
