"""The rows below a header, without empty rows, comments and a closing note."""

import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from demur.arrays import Flags
from demur.errors import quoted
from demur.io.tables import cells
from demur.io.tables.header import SAMPLE_ROWS, Header, has_value, is_measure
from demur.io.tables.table import Batch, Table, joined

_NOTE_LABEL = re.compile(r"\D[\w ]{1,24}:(?: |$)|\*+ ?[^\W\d]|©|\(?\d+ (?:rows?|records?)\b")


def table_below(header: Header, raw: Iterator[Batch], label: str) -> Table:
    """`raw` has every row of the file, with columns by position."""
    names = list(header.names.values())
    batches = _rows(header, raw)
    return Table(label, names, batches, unnamed=header.unnamed, notices=header.notices)


def _rows(header: Header, raw: Iterator[Batch]) -> Iterator[Batch]:
    """Rows that look like a closing note are held back, until more rows show that they are not."""
    held: list[Batch] = []
    previous, comments = header.last_row, header.comments
    for batch in raw:
        keep = _filled(batch.frame) & (batch.numbers > header.last_row)
        is_comment = keep & _comments(batch, header)
        comments += int(is_comment.sum())
        batch = joined([*held, batch.take(keep & ~is_comment)])
        is_row = np.arange(len(batch.numbers)) < _start_of_note(batch, header, previous)
        held, batch = [batch.take(~is_row)], batch.take(is_row)
        previous = max(batch.numbers[-1:], default=previous)
        yield _named(batch, header)
    if comments:
        header.notices.append(f"Skipped {comments:,} lines that start with #.")
    for note in (note for note in held if len(note.numbers)):
        text = next(filter(None, note.frame.row(0)))
        header.notices.append(f"Skipped a closing note from row {note.numbers[0]}: {quoted(text)}.")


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
    """In a column of text, #ff0000 is a cell. Among numbers, only #DIV/0! and its kin are."""
    first, found = batch.frame.to_series(), np.zeros(len(batch.numbers), bool)
    marked = first.str.starts_with("#")
    if 0 not in header.numeric and marked.any():
        spaced = first.str.contains(r"^#+(?:\s|$)")
        marked &= spaced | pl.Series(np.isin(np.arange(len(first)), list(batch.broken)))
    for row in marked.arg_true():
        start, *rest = (cell or "" for cell in batch.frame.row(row))
        if row in batch.broken:
            found[row] = start.startswith("# ") or not has_value(rest)
        elif not cells.is_error(cells.fold(start)) or (start == "#" and not any(rest)):
            found[row] = 0 in header.numeric or not has_value(rest)
    return found


def _start_of_note(batch: Batch, header: Header, previous: int) -> int:
    """The position of the first row of a closing note, or the batch's length if it has none."""
    start = len(batch.numbers)
    for row in reversed(range(max(0, start - SAMPLE_ROWS), start)):
        texts = [(cell or "").strip() for cell in batch.frame.row(row)]
        at, text = next(((at, text) for at, text in enumerate(texts) if text), (0, ""))
        is_labelled = bool(_NOTE_LABEL.match(text))
        if not is_labelled and (is_measure(text) or cells.fold(text) in cells.MISSING):
            break
        others = [texts[other] for other in header.numeric - {at} if other < len(texts)]
        no_values = bool(others) and not any(map(is_measure, others))
        misfits = (at in header.numeric) + (row in batch.broken) + no_values
        # One odd cell makes an invalid row. A note also reads as one, or is set apart.
        wording = 2 if is_labelled else len(text.split()) > 2
        after_gap = batch.numbers[row] - 1 > (batch.numbers[row - 1] if row else previous)
        if not misfits or misfits + wording < 2:
            break
        if (wording or after_gap) and misfits + wording + after_gap >= 3:
            start = row
    return start


def _named(batch: Batch, header: Header) -> Batch:
    broken = dict(batch.broken)
    for at, column in enumerate(batch.frame):
        if at not in header.names and column.null_count() < len(column):
            for row in column.str.contains(r"\S").arg_true():
                why = f"it has {quoted(column[row])} in column {at + 1}, which has no name"
                broken.setdefault(row, why)
    frame = batch.frame.select(pl.nth(at).alias(name) for at, name in header.names.items())
    return Batch(frame, batch.numbers, broken, batch.done)
