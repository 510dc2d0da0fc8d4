"""Decides what each column of a training table holds, and which are no use as inputs."""

import collections
import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from demur.arrays import Floats
from demur.errors import DemurError, listed, quoted, suggestion
from demur.inputs.columns import (
    CategoryColumn,
    Column,
    DateColumn,
    NumberColumn,
    TimeColumn,
    match_names,
    name_key,
)
from demur.io.tables import cells
from demur.training.options import Names

FEWEST_OF_A_LEVEL = 5
"""A rarer category is pooled, and the model file never names it."""
MOST_UNREADABLE = 0.1
"""The share of a numeric input's rows that may be unreadable, and count as missing."""
RARE_UNIT = 0.05
_SAMPLE, _FEW_VALUES = 4_000, 10
_ID_NAME = re.compile(
    r"(?:.*[ _.-])?(?:id|key|index|idx|row|no|nr|num|number|#)|unnamed.*|(?-i:.*[a-z]I[dD])", re.I
)
# What pandas, Arrow, R and readr call an index that had no name.
_INDEX_NAME = re.compile(r"unnamed: ?\d+(?:\.\d+)?|__index_level_\d__|level_0|row\.?names|\.\.\.1")
_MULTIPLIERS = {"k", "m", "b", "mn", "bn", "thousand", "million", "billion", "lakh", "cr", "crore"}

Tally = collections.Counter[str]


def find_columns(asked: Names | None, present: Sequence[str], option: str) -> list[str]:
    """The table's own spelling of each name in a list, or in a string with commas."""
    found: list[str] = []
    known = set(map(name_key, present))
    for item in map(str, [asked] if isinstance(asked, str) else asked or ()):
        names = [item] if name_key(item) in known else item.split(",")
        for name in filter(None, map(str.strip, names)):
            if name_key(name) not in known:
                hint = suggestion(name, map(str.strip, present))
                raise DemurError(f"{option}: there is no column {quoted(name)}; {hint}")
            found.append(name)
    return match_names(list(dict.fromkeys(found)), present)


def draft_column(series: pl.Series, kind: str | None, markers: tuple[str, ...]) -> Column:
    """Enough of a column to read its cells. Without a `kind`, the cells decide."""
    name, literal = series.name.strip(), kind == "category"
    texts = _texts(series, markers)
    kind = kind or _kind_of(series, texts)
    if kind in ("date", "time"):
        return (DateColumn if kind == "date" else TimeColumn)(name=name, missing=markers)
    boolean = _is_boolean(series, markers)
    if kind == "category":
        column = CategoryColumn(name=name, missing=markers, literal=literal, boolean=boolean)
        return with_levels(column, series)
    unit = next((unit for unit, _ in _units(texts).most_common(1)), "")
    numbers = [text for text in texts if cells.number_readings(text)]
    signed = {"%" in text for text in numbers if "%" in text or re.search("[1-9]", text)}
    return NumberColumn(
        name=name, missing=markers, percent=signed == {True}, unit=unit or None, boolean=boolean
    )


def _texts(series: pl.Series, markers: tuple[str, ...]) -> Tally:
    """How often each folded text is in a sample. Empty for a column of plain numbers."""
    filled = series.drop_nulls()
    if series.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return Tally()
    if (
        not (filled := filled.cast(pl.String).alias("cell"))
        .cast(pl.Float64, strict=False)
        .null_count()
    ):
        return Tally()
    if filled.n_unique() > _SAMPLE:
        filled = filled.sort().gather_every(len(filled) // _SAMPLE)
    blanks, texts = NumberColumn(name="", missing=markers).blanks, Tally()
    for cell, count in filled.value_counts().sort("cell").iter_rows():
        if (text := cells.fold(cell)) not in blanks:
            texts[text] += count
    return texts


def _kind_of(series: pl.Series, texts: Tally) -> str:
    """An empty column counts as numbers."""
    if series.dtype in (pl.Date, pl.Datetime, pl.Time):
        return "time" if series.dtype == pl.Time else "date"
    if series.dtype != pl.String:
        is_number = series.dtype.is_numeric() or series.dtype in (pl.Duration, pl.Null)
        return "number" if is_number else "category"
    readers = (cells.number_readings, cells.date_readings, cells.time_readings)
    counts = [sum(bool(read(text)) for text in texts) for read in readers]
    if 2 * max(counts[1:]) > len(texts) and max(counts) > counts[0]:
        return "date" if counts[1] >= counts[2] else "time"
    words = Tally(
        {t: n for t, n in texts.items() if not cells.number_readings(cells.split_unit(t)[0])}
    )
    if words and _are_truths(set(map(cells.category_key, texts))):
        return "category"
    numbers, units = len(texts) - len(words), _units(texts)
    few_words = numbers > 1 and words.total() <= MOST_UNREADABLE * texts.total()
    if not units or not units.most_common(1)[0][0]:
        return "number" if not texts or few_words or 2 * numbers > len(texts) else "category"
    if max(units.values()) <= (1 - RARE_UNIT) * units.total():
        return "category"
    if numbers > _FEW_VALUES:
        return "number" if few_words or 2 * numbers > len(texts) else "category"
    # AWD beside 2WD and 4WD is one more level.
    has_levels = any(n >= FEWEST_OF_A_LEVEL and not cells.is_error(t) for t, n in words.items())
    return "number" if few_words and not has_levels else "category"


def _units(texts: Tally) -> Tally:
    """How many numbers have each unit. Bare numbers of a unit's usual size count as having it."""
    units, spelt, sizes = Tally(), dict[str, str](), collections.defaultdict(list)
    for text, count in texts.most_common():
        number, unit = cells.split_unit(text)
        if size := abs(next(iter(cells.number_readings(number).values()), 0)):
            unit = spelt.setdefault(cells.unit_key(unit), unit)
            units[unit] += count
            sizes[unit].append(size)
    main = max(filter(None, units), key=units.__getitem__, default="")
    if units[""] and units[main] >= RARE_UNIT * units.total() and main not in {"", *_MULTIPLIERS}:
        ratio = np.median(sizes[main]) / np.median(sizes[""])
        units[main if 1 / 5 < ratio < 5 or main in cells.CURRENCIES else ""] += units.pop("")
    return units


def mixed_units(series: pl.Series) -> str | None:
    """Why a column of measures is not read as numbers."""
    texts = _texts(series, ())
    units = dict(_units(texts).most_common(3))
    if len(units) > 1 and sum(units.values()) > 0.9 * texts.total() and len(texts) > _FEW_VALUES:
        return f"it mixes the units {listed(units)}; convert them to one"
    return None


def _is_boolean(series: pl.Series, markers: tuple[str, ...]) -> bool:
    if not series.dtype.is_numeric() and series.dtype not in (
        pl.String,
        pl.Boolean,
        pl.Categorical,
        pl.Enum,
    ):
        return False
    distinct = series.drop_nulls().unique().head(50)
    blanks = set(map(cells.category_key, [*cells.MISSING, *markers]))
    return _are_truths(set(map(cells.category_key, distinct)) - blanks)


def _are_truths(keys: set[str]) -> bool:
    """Among more than two spellings, a letter needs its opposite: f, n and t are three classes."""
    paired = len(keys) == 2 or all((a in keys) == (b in keys) for a, b in ("tf", "yn"))
    return paired and set(map(cells.TRUTHS.get, keys)) == {0.0, 1.0}


def with_levels(
    column: CategoryColumn, series: pl.Series, fewest: int = FEWEST_OF_A_LEVEL
) -> CategoryColumn:
    """Each level in its commonest spelling."""
    if series.dtype.is_nested() or series.dtype in (pl.Object, pl.Binary):
        return column
    blanks = set(map(cells.category_key, column.blanks))
    tally = series.alias("cell").drop_nulls().value_counts()
    counts = Tally()
    spelling: dict[str, str] = {}
    for cell, count in tally.sort("count", "cell", descending=True).iter_rows():
        key = column.key(cell)
        counts[key] += count
        spelling.setdefault(key, key if column.exact else str(cell).strip())
    common = sorted(key for key, count in counts.items() if count >= fewest and key not in blanks)
    return column.model_copy(update={"levels": tuple(spelling[key] for key in common)})


def is_named_like_an_id(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name))


def why_useless(column: Column, values: Floats, series: pl.Series, unnamed: bool) -> str | None:
    """Why a column should be left out, if it should. `series` has the cells of these values."""
    present = values[~np.isnan(values)]
    if not len(present):
        return "it is empty"
    if isinstance(column, CategoryColumn):
        if column.literal:
            return None if column.levels else f"no value is in {FEWEST_OF_A_LEVEL} rows or more"
        repeats = np.mean(present < len(column.levels))
        if repeats >= 0.2 and 2 * series.filter(~np.isnan(values)).n_unique() <= len(present):
            return None
        if 2 * len(present) < len(values):
            return "it is mostly empty"
        return mixed_units(series) or "it looks like free text or an id"
    whole = column.kind == "number" and len(present) == len(values) and not (values % 1).any()
    if not whole or getattr(column, "unit", None):
        return None
    steps, distinct = np.diff(values), len(np.unique(values)) / len(values)
    are_years = values.min() >= 1_500 and values.max() <= 2_200
    # Rows without a target have been skipped, which leaves gaps in a count.
    counts_rows = (steps > 0).all() and (steps == 1).sum() > 0.7 * len(steps)
    # The index of joined frames starts again with each of them.
    is_index = (unnamed or _INDEX_NAME.fullmatch(column.name.lower())) and (
        distinct > 0.3 or np.mean(steps == 1) > 0.7
    )
    named_id = is_named_like_an_id(column.name) and distinct > 0.95
    is_id = ((counts_rows or is_index) and not are_years) or named_id
    return "it looks like a row id (--numeric keeps it)" if is_id else None
