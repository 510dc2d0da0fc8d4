"""Decides what each column of a training table holds, and which are no use as inputs."""

import collections
import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from demur.errors import DemurError, quoted, suggestion
from demur.inputs.columns import (
    CategoryColumn,
    Column,
    DateColumn,
    NumberColumn,
    TimeColumn,
    match_names,
)
from demur.io.tables import cells
from demur.training.options import Names

FEWEST_OF_A_LEVEL = 5
"""A rarer category is pooled, and the model file never names it."""
_SAMPLE = 400
_ID_NAME = re.compile(
    r"(?:.*[ _.-])?(?:id|key|index|idx|row|no|nr|num|number|#)|unnamed.*|(?-i:.*[a-z]I[dD])", re.I
)


def find_columns(asked: Names | None, present: Sequence[str], option: str) -> list[str]:
    """The table's own spelling of each name in a list, or in a string with commas."""
    found: list[str] = []
    for item in [asked] if isinstance(asked, str) else asked or ():
        is_one = cells.fold(str(item)) in map(cells.fold, present)
        for name in filter(None, map(str.strip, [str(item)] if is_one else str(item).split(","))):
            if cells.fold(name) not in map(cells.fold, present):
                hint = suggestion(name, map(str.strip, present))
                raise DemurError(f"{option}: there is no column {quoted(name)}; {hint}")
            found += match_names([name], present)
    return list(dict.fromkeys(found))


def kind_of(series: pl.Series, markers: tuple[str, ...]) -> str:
    """number, date, time, category, or empty. Text is judged by most of its distinct values."""
    if series.null_count() == len(series):
        return "empty"
    if series.dtype.is_numeric() or series.dtype == pl.Duration:
        return "number"
    if series.dtype in (pl.Date, pl.Datetime, pl.Time):
        return "time" if series.dtype == pl.Time else "date"
    if series.dtype != pl.String:
        return "category"
    blanks = NumberColumn(name="", missing=markers).blanks
    distinct = series.drop_nulls().unique(maintain_order=True).head(_SAMPLE)
    texts = [text for text in map(cells.fold, distinct) if text not in blanks]
    readers = (cells.number_readings, cells.date_readings, cells.time_readings)
    counts = [sum(bool(read(text)) for text in texts) for read in readers]
    if 2 * max(counts) > len(texts):
        return ("number", "date", "time")[int(np.argmax(counts))]
    return "category" if texts else "empty"


def draft_column(series: pl.Series, kind: str, markers: tuple[str, ...], literal: bool) -> Column:
    """Enough of a column to read its cells. `describe` completes it from the fitted rows."""
    name = series.name.strip()
    if kind == "category":
        return with_levels(CategoryColumn(name=name, missing=markers, literal=literal), series)
    if kind in ("date", "time"):
        return (DateColumn if kind == "date" else TimeColumn)(name=name, missing=markers)
    return NumberColumn(name=name, missing=markers, percent=_all_percentages(series, markers))


def _all_percentages(series: pl.Series, markers: tuple[str, ...]) -> bool:
    if series.dtype != pl.String or not (signed := series.str.contains("%", literal=True)).any():
        return False
    others = series.filter(~signed & ~series.str.strip_chars().is_in(markers))
    return not others.str.contains("[1-9]").any()


def with_levels(
    column: CategoryColumn, series: pl.Series, fewest: int = FEWEST_OF_A_LEVEL
) -> CategoryColumn:
    """Each level in its commonest spelling."""
    if series.dtype.is_nested() or series.dtype in (pl.Object, pl.Binary):
        return column
    blanks = set(map(cells.category_key, column.blanks))
    tally = series.alias("cell").drop_nulls().value_counts()
    counts: collections.Counter[str] = collections.Counter()
    spelling: dict[str, str] = {}
    for cell, count in tally.sort("count", "cell", descending=True).iter_rows():
        key = cells.category_key(cell)
        counts[key] += count
        spelling.setdefault(key, str(cell).strip())
    common = sorted(key for key, count in counts.items() if count >= fewest and key not in blanks)
    return column.model_copy(update={"levels": tuple(spelling[key] for key in common)})


def why_useless(column: Column, values: np.ndarray) -> str | None:
    """Why a column should be left out, if it should."""
    present = values[~np.isnan(values)]
    if not len(present):
        return "it is empty"
    if isinstance(column, CategoryColumn):
        if column.literal:
            return None if column.levels else f"no value is in {FEWEST_OF_A_LEVEL} rows or more"
        repeats = np.mean(present < len(column.levels))
        return None if repeats >= 0.2 else "it looks like free text or an id"
    whole = column.kind == "number" and len(present) == len(values) and not (values % 1).any()
    if not whole:
        return None
    steps = np.diff(values)
    are_years = values[0] >= 1_500 and values[-1] <= 2_200
    # Rows without a target have been skipped, which leaves gaps in a count.
    counts_rows = (steps > 0).all() and (steps == 1).sum() > 0.7 * len(steps) and not are_years
    named_id = _ID_NAME.fullmatch(column.name) and len(np.unique(values)) > 0.95 * len(values)
    return "it looks like a row id (--numeric keeps it)" if counts_rows or named_id else None
