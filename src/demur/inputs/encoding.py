"""Columns to the graph's input, with a status for each row. Training uses this too."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from demur.arrays import Flags, Floats, Indices, Singles
from demur.inputs.columns import (
    CategoryColumn,
    Column,
    DateColumn,
    NumberColumn,
    Problem,
    Rows,
    TimeColumn,
)
from demur.io.tables.cells import DAY

LARGEST_VALUE = float(np.finfo(np.float32).max)
TIME_MARGIN = 3_600
# Periods in days. The hour has harmonics because a day often has two peaks.
CYCLES = {"hour": (1, 1 / 2, 1 / 3), "weekday": (7, 7 / 2, 7 / 3), "season": (365.2425,)}
Inputs = TypeVar("Inputs")


class Encoded(NamedTuple, Generic[Inputs]):
    inputs: Inputs
    novel: Flags | None
    """[rows, columns]: cells that are novel by rule. None when no cell is."""
    problems: dict[int, Problem]
    context: Mapping[str, np.ndarray] = MappingProxyType({})
    """What else widens an answer, as fields of `Outputs`."""


class Encoder:
    """Lays the inputs out as: numbers, missing flags, categories, then dates and times.

    Each part is in the order of its columns' names, so a table's column order changes nothing.
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns
        ordered = sorted(enumerate(columns), key=lambda pair: pair[1].name.casefold())
        numbers = [(at, c) for at, c in ordered if isinstance(c, NumberColumn) and c.low < c.high]
        self.numbers = np.array([at for at, _ in numbers], np.intp)
        self.flagged = [at for at, c in ordered if c.optional and c.kind != "category"]
        # Each has the shape of one row, so that a lone row needs no broadcasting, which is slow.
        self._origin = np.array([[c.origin for _, c in numbers]])
        self._per_knee = np.array([[1 / c.knee for _, c in numbers]])
        self._center = np.array([[c.center for _, c in numbers]])
        self._per_scale = np.array([[1 / c.scale for _, c in numbers]])
        self._codes = {at: _codes(c) for at, c in ordered if isinstance(c, CategoryColumn)}
        self._clocks = {at: c for at, c in ordered if isinstance(c, DateColumn | TimeColumn)}
        self._low, self._high = np.array([[familiar_range(c)] for c in columns]).T.copy()
        self._optional = np.array([c.optional for c in columns])
        self.pooled = {at: c for at, c in ordered if isinstance(c, CategoryColumn) and c.pooled}
        self._other, self._widening = np.full(len(columns), np.nan), np.ones(len(columns))
        for at, column in self.pooled.items():
            self._other[at], self._widening[at] = len(column.levels), column.widening
        self.grouping = next((at for at, c in self.pooled.items() if c.grouping), None)
        self.drifting = next((at for at, c in ordered if c.kind == "date" and c.drifts), None)

        widths = {at: codes.shape[1] for at, codes in self._codes.items()}
        widths |= {at: _clock_inputs(c, np.zeros(0)).shape[1] for at, c in self._clocks.items()}
        self.width = len(numbers) + len(self.flagged)
        self.spans: dict[int, slice] = {}
        for at, width in widths.items():
            self.spans[at] = slice(self.width, self.width + width)
            self.width += width

    def encode(self, rows: Rows) -> Encoded[Singles]:
        """Never raises for a row. Call it with NumPy's overflow warnings off."""
        values, problems, novel = rows.values, rows.problems, None
        familiar = (values >= self._low) & (values <= self._high)
        ordinary = np.count_nonzero(familiar) == familiar.size
        if not ordinary:
            novel = ~(familiar | (np.isnan(values) & self._optional))
            unusable = ~familiar & (np.abs(values) > LARGEST_VALUE)
            if unusable.any():
                problems = self._too_large(values, unusable) | problems
                values = np.where(unusable, np.nan, values)

        numbers = values.take(self.numbers, axis=1)
        numbers -= self._origin
        numbers *= self._per_knee
        np.arcsinh(numbers, out=numbers)
        numbers -= self._center
        numbers *= self._per_scale
        if not ordinary:
            numbers[np.isnan(numbers)] = 0
        count = len(self.numbers)
        if count == self.width:
            return Encoded(numbers.astype(np.float32), novel, problems)

        inputs = np.empty((len(values), self.width), np.float32)
        inputs[:, :count] = numbers
        if self.flagged:
            inputs[:, count : count + len(self.flagged)] = np.isnan(values.take(self.flagged, 1))
        for at, codes in self._codes.items():
            # fmin sends a missing value to the last row of codes.
            levels = np.fmin(values[:, at], len(codes) - 1.0).astype(int)
            inputs[:, self.spans[at]] = codes.take(levels, 0)
        for at, column in self._clocks.items():
            inputs[:, self.spans[at]] = _clock_inputs(column, values[:, at])
        return Encoded(inputs, novel, problems, self._context(values))

    def hide(self, inputs: Singles, rows: Flags | Indices, at: int) -> None:
        """Changes these rows in place, as if the column had a value that training never saw."""
        inputs[rows, self.spans[at]] = self._codes[at][-2]

    def owners(self) -> Indices:
        """The column behind each input."""
        spans = [[at] * (span.stop - span.start) for at, span in self.spans.items()]
        return np.concatenate([self.numbers, self.flagged, *spans]).astype(np.intp)

    def _context(self, values: Floats) -> dict[str, np.ndarray]:
        context = {}
        if self.pooled:
            context["unseen_cells"] = unseen = values == self._other
            context["widening"] = np.maximum.reduce(unseen * self._widening, 1, initial=1)
            if self.grouping is not None:
                # A row without its group's name is no better known.
                context["new_group"] = ~(values[:, self.grouping] < self._other[self.grouping])
        if (at := self.drifting) is not None and isinstance(date := self.columns[at], DateColumn):
            context["horizon"] = np.fmax(values[:, at] - date.high, 0)
        return context

    def _too_large(self, values: Floats, unusable: Flags) -> dict[int, Problem]:
        return {
            int(row): Problem(self.columns[at].name, f"{values[row, at]:g} is too large a number")
            for row, at in np.argwhere(unusable)
        }


def familiar_range(column: Column) -> tuple[float, float]:
    """Outside it, a value is novel whatever the rest of its row."""
    if isinstance(column, CategoryColumn):
        return 0, len(column.levels) - 1 + column.pooled
    if isinstance(column, DateColumn):
        return column.earliest, column.latest
    margin = TIME_MARGIN if isinstance(column, TimeColumn) else column.margin
    return column.low - margin, column.high + margin


def _codes(column: CategoryColumn) -> Singles:
    """The inputs for each level, then for any other value, then for a missing one."""
    count = len(column.levels)
    one_hot = list(range(min(count, column.most_inputs)))
    one_hot += [count] * column.pooled + [count + 1] * column.optional
    codes = np.arange(count + 2)[:, None] == np.array(one_hot if len(one_hot) > 1 else [])
    effects = np.pad(column.effects, ((0, 2), (0, 0))) if column.effects else codes[:, :0]
    return np.hstack([codes, effects]).astype(np.float32)


def _clock_inputs(column: DateColumn | TimeColumn, seconds: Floats) -> Floats:
    cycles = column.cycles if isinstance(column, DateColumn) else ("hour",)
    periods = np.array([days * DAY for cycle in cycles for days in CYCLES[cycle]])
    turns = seconds[:, None] / periods
    angles = (2 * np.pi * (turns - np.floor(turns))).astype(np.float32)
    parts: list[np.ndarray] = [np.sin(angles), np.cos(angles)]
    if isinstance(column, DateColumn) and column.low < column.high:
        trend = (seconds[:, None] - column.low) / (column.high - column.low)
        parts.append(3 * trend.clip(0, 1) - 1.5)
    return np.asarray(np.nan_to_num(np.hstack(parts)))
