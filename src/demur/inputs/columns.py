"""The kinds of input column, and how each turns a cell into one number.

That number is the value itself, seconds for a date or a time, or a category's position.
NaN stands for a missing value.
"""

import datetime
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from demur.arrays import Floats
from demur.errors import DemurError, listed, quoted
from demur.io.tables import cells
from demur.text.numbers import input_number


class Record(BaseModel):
    """A part of the manifest."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class BaseColumn(Record):
    name: str
    optional: bool = Field(default=False, description="Training had missing values here.")
    missing: tuple[str, ...] = Field(
        default=(), description="Further spellings of a missing value."
    )

    def read(self, cell: object, convention: str | None = None) -> float:
        """A cell's value, or a DemurError that says why it has none."""
        if isinstance(cell, dict | list | tuple | bytes):
            raise DemurError(f"{quoted(cell)} is not a single value")
        if isinstance(cell, int) and cell.bit_length() > 1_000:
            raise DemurError("it is too large a number")
        text = "" if cell is None else cells.fold(str(cell))
        return math.nan if text in self.blanks else self._read(cell, text, convention)

    def with_markers(self, markers: tuple[str, ...]) -> Self:
        missing = tuple(dict.fromkeys(self.missing + markers))
        return self.model_validate(self.model_dump() | {"missing": missing}) if markers else self

    def _read(self, cell: object, text: str, convention: str | None) -> float:
        raise NotImplementedError

    @functools.cached_property
    def blanks(self) -> frozenset[str]:
        return self._usual_blanks() | {cells.fold(marker) for marker in self.missing}

    def _usual_blanks(self) -> frozenset[str]:
        return cells.MISSING

    @functools.cached_property
    def blank_numbers(self) -> list[float]:
        readings = [cells.number_readings(cells.fold(marker)) for marker in self.missing]
        return [next(iter(reading.values())) for reading in readings if reading]


class NumberColumn(BaseColumn):
    """Encoded as (asinh((value - origin) / knee) - center) / scale, which tames heavy tails."""

    kind: Literal["number"] = "number"
    percent: bool = Field(default=False, description="Training wrote 0.12 as 12%.")
    unit: str | None = Field(default=None, description="A value may have this unit, and no other.")
    boolean: bool = Field(default=False, description="Training had 0 and 1, so true is 1.")
    low: float = 0
    high: float = 0
    margin: float = Field(default=0, description="Further outside low and high, a value is novel.")
    origin: float = 0
    knee: float = Field(default=1, gt=0)
    center: float = 0
    scale: float = Field(default=1, gt=0)

    def _read(self, cell: object, text: str, convention: str | None) -> float:
        if isinstance(cell, float | np.floating):
            value = float(cell)
        elif isinstance(cell, datetime.timedelta):
            value = cell.total_seconds()
        elif self.boolean and text in cells.TRUTHS:
            value = cells.TRUTHS[text]
        else:
            text, unit = cells.split_unit(text) if self.unit else (text, "")
            if unit and cells.unit_key(unit) != cells.unit_key(self.unit or ""):
                raise cells.Unreadable(f"{quoted(cell)} is not in this column's unit, {self.unit}")
            readings = cells.number_readings(text)
            # With no convention known, 1.234 is read as JSON and Python would read it.
            mark = convention or (None if "," in text else ".")
            value = cells.settle(readings, mark, cell, "number")
            if "%" in text and value and not self.percent:
                raise DemurError(
                    f"{quoted(cell)} could be {value:g} or {100 * value:g}; "
                    "this column's other values have no percent sign, so write it as they are"
                )
        if math.isinf(value):
            raise DemurError(f"{quoted(cell)} is not a finite number")
        return math.nan if value in self.blank_numbers else value

    def read_numbers(self, values: Floats) -> Floats:
        """`read` for a whole array of numbers."""
        if not self.blank_numbers:
            return values
        return np.where(np.isin(values, self.blank_numbers), np.nan, values)


class CategoryColumn(BaseColumn):
    """The commonest levels get an input each. Any other value has position len(levels)."""

    MOST_INPUTS: ClassVar[int] = 24
    ROWS_FOR_AN_INPUT: ClassVar[int] = 25
    """A smaller group is known by its effects alone."""

    kind: Literal["category"] = "category"
    literal: bool = Field(default=False, description="Values such as NA are levels, not missing.")
    boolean: bool = Field(
        default=False, description="Yes, true and 1 are one level, as are no, false and 0."
    )
    exact: bool = Field(default=False, description="Case and padding tell levels apart.")
    levels: tuple[str, ...] = Field(default=(), description="Commonest first.")
    pooled: bool = Field(
        default=False, description="Training had rare values, pooled as one level."
    )
    effects: tuple[tuple[float, ...], ...] = Field(
        default=(), description="With many levels: each one's shrunken mean of each target."
    )
    grouping: bool = Field(
        default=False, description="Its levels are groups, and new ones are calibrated apart."
    )
    most_inputs: int = MOST_INPUTS
    widening: float = Field(default=1, description="Of the answer, for any other value.")

    def _read(self, cell: object, text: str, convention: str | None) -> float:
        return self.positions.get(self.key(cell if self.exact else text), float(len(self.levels)))

    def key(self, cell: object) -> str:
        if self.exact:
            return str(cell)
        key = cells.category_key(cell)
        return f"{cells.TRUTHS[key]:.0f}" if self.boolean and key in cells.TRUTHS else key

    def _usual_blanks(self) -> frozenset[str]:
        return frozenset({"", "nan", "<na>"}) if self.literal else cells.MISSING

    @functools.cached_property
    def positions(self) -> dict[str, float]:
        known = {self.key(level): float(at) for at, level in enumerate(self.levels)}
        return known | {cells.category_key(marker): math.nan for marker in self.missing}


class DateColumn(BaseColumn):
    """Encoded as its cycles, and a trend that is flat outside low and high."""

    kind: Literal["date"] = "date"
    low: float = 0
    high: float = 0
    earliest: float = Field(default=0, description="An earlier date is novel.")
    latest: float = Field(default=0, description="A later date is novel.")
    drifts: bool = Field(default=False, description="Answers widen with the time past `high`.")
    cycles: tuple[Literal["hour", "weekday", "season"], ...] = ()
    order: cells.DateOrder | None = Field(
        default=None, description="How training's file wrote dates."
    )
    numbers: cells.DateForm | None = Field(default=None, description="How a number is a date.")

    def _read(self, cell: object, text: str, convention: str | None) -> float:
        if isinstance(cell, datetime.datetime):
            text = cell.isoformat().casefold()
        if self.numbers and (numbers := cells.number_readings(text)):
            value = numbers.get(".", numbers.get(",", math.nan))
            if value in self.blank_numbers:
                return math.nan
            # Unix time in another unit is told by where it lands.
            forms = [self.numbers, *(cells.PER_SECOND if self.numbers in cells.PER_SECOND else ())]
            dates = [d for form in forms if (d := cells.number_as_date(value, form)) is not None]
            if dates:
                return next((d for d in dates if self.earliest < d < self.latest), dates[0])
        readings = cells.date_readings(text)
        if convention and readings and convention not in readings:
            raise DemurError(f"{quoted(cell)} is not in the order {convention}; correct it")
        return cells.settle(readings, convention or self.order, cell, "date")


class TimeColumn(BaseColumn):
    """A time of day, encoded as a daily cycle."""

    kind: Literal["time"] = "time"
    low: float = 0
    high: float = 0

    def _read(self, cell: object, text: str, convention: str | None) -> float:
        return cells.settle(cells.time_readings(text), None, cell, "time of day")


Column = Annotated[
    NumberColumn | CategoryColumn | DateColumn | TimeColumn, Field(discriminator="kind")
]


class Problem(NamedTuple):
    """Why a row cannot be read. `column` is None when the whole row is at fault."""

    column: str | None
    message: str

    def __str__(self) -> str:
        if self.column is None:
            return self.message
        return f"column {quoted(self.column)}: {self.message}"

    def at(self, place: str) -> str:
        return f"{place}{': ' if self.column is None else ', '}{self}"


@dataclass(slots=True)
class Rows:
    """What every reader produces: [rows, columns] in the model's order, or images or tensors."""

    values: np.ndarray
    problems: dict[int, Problem] = field(default_factory=dict)
    windows: Floats | None = None
    """[rows, 4]: the centre and the half sides of the part of each image that was taken."""

    def between(self, start: int, stop: int) -> "Rows":
        problems = {row - start: why for row, why in self.problems.items() if start <= row < stop}
        windows = None if self.windows is None else self.windows[start:stop]
        return Rows(self.values[start:stop], problems, windows)

    def content(self, row: int) -> bytes:
        """The same for the same values. The bytes of an array of objects are only addresses."""
        values = self.values[row]
        return repr(list(values)).encode() if values.dtype == object else bytes(values.tobytes())


def as_instance(
    columns: Sequence[Column], values: Sequence[float]
) -> dict[str, float | str | None]:
    """The reverse of reading: cells that have these values."""

    def cell(column: Column, value: float) -> float | str | None:
        if math.isnan(value):
            return None
        if isinstance(column, NumberColumn):
            return value
        if isinstance(column, CategoryColumn):
            return column.levels[int(value)] if value < len(column.levels) else "(other)"
        if isinstance(column, DateColumn):
            return cells.date_text(value)
        return cells.date_text(value).partition("T")[2] or "00:00:00"

    return {column.name: cell(column, value) for column, value in zip(columns, values, strict=True)}


def column_words(column: Column) -> str:
    if isinstance(column, NumberColumn):
        low, high = input_number(column.low), input_number(column.high)
        words = (
            f"number, always {low}" if column.low == column.high else f"number from {low} to {high}"
        )
        return f"{words} ({column.unit})" if column.unit else words
    if isinstance(column, CategoryColumn):
        if column.exact and not column.levels:
            return "text"
        more = f" and {len(column.levels) - 5:,} more" if len(column.levels) > 5 else ""
        return (
            f"category: {', '.join(column.levels[:5])}{more}" + ", rare ones pooled" * column.pooled
        )
    if isinstance(column, DateColumn):
        used = ", ".join(("trend", *column.cycles))
        order = f", read as {column.order}" if column.order else ""
        order += f", read as {column.numbers}" if column.numbers else ""
        low, high = map(cells.date_text, (column.low, column.high))
        return f"date from {low} to {high}{order} ({used})"
    return "time of day"


def name_key(name: str) -> str:
    """A header that is written as a comment starts with a #."""
    return cells.fold(name).removeprefix("#").strip() or cells.fold(name)


def match_names(wanted: Sequence[str], present: Sequence[str]) -> list[str]:
    """Which present name stands for each wanted one, whatever its case and padding."""
    spelt = {name.strip(): name for name in present}
    taken = set(wanted)
    by_fold: dict[str, list[str]] = {}
    for name in present:
        if name.strip() not in taken:
            by_fold.setdefault(name_key(name), []).append(name)
    matches = [[spelt[n]] if n in spelt else by_fold.get(name_key(n), []) for n in wanted]
    absent = [name for name, found in zip(wanted, matches, strict=True) if not found]
    if absent:
        raise DemurError(f"no column {listed(absent)}, which the model needs")
    for found in matches:
        if len(found) > 1:
            raise DemurError(f"{listed(found)} name the same column; remove or rename one")
    return [found[0] for found in matches]
