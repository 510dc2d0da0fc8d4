"""Works out from a table's own cells which decimal mark and which date order it uses."""

from collections.abc import Callable, Iterable, Sequence

import polars as pl

from demur import cells
from demur.errors import DemurError, quoted
from demur.tables.options import ReadOptions

UNKNOWN = "unknown"
"""Under this convention, every cell with two readings is refused."""
_SAMPLE = 50


class Conventions:
    """Keeps what earlier batches of the table showed."""

    def __init__(self, options: ReadOptions, delimiter: str | None) -> None:
        self._options, self._delimiter = options, delimiter
        self._marks: dict[str, set[str]] = {}
        self._orders: dict[str, dict[str, str]] = {}
        self._assumed: dict[str, str] = {}

    def decimal_marks(self, columns: Sequence[pl.Series]) -> dict[str, str | None]:
        """For text columns of numbers: a column's own evidence, or else that of the others."""
        if self._options.decimal:
            return dict.fromkeys((column.name for column in columns), self._options.decimal)
        for column in columns:
            if not self._marks.get(column.name):
                self._marks[column.name] = self._marks_shown(column)
        everywhere: set[str] = set().union(*self._marks.values())
        # Files with semicolons come from places that write 1.234 for a thousand and more.
        default = UNKNOWN if self._delimiter == ";" or everywhere else None
        shown = {column.name: self._marks[column.name] or everywhere for column in columns}
        return {name: min(marks) if len(marks) == 1 else default for name, marks in shown.items()}

    def date_order(self, column: pl.Series, trained_with: str | None) -> str | None:
        if self._options.date_order:
            return self._options.date_order
        days = column.str.extract(r"(?:^|[^\d./:-])(\d\d?[-/.]\d\d?[-/.]\d{2,4})").drop_nulls()
        shown = self._orders.setdefault(column.name, {})
        shown |= _evidence(days.unique(maintain_order=True), cells.date_readings)
        assumed = self._assumed.get(column.name)
        if len(shown) > 1 or (assumed and shown and assumed not in shown):
            raise DemurError(
                f"column {quoted(column.name)} has dates such as "
                f"{' and '.join(map(quoted, shown.values()))}, which do not fit the order of day "
                "and month in its other rows; give --date-order dmy or mdy"
            )
        elsewhere = {order for orders in self._orders.values() for order in orders}
        order = min(shown or elsewhere) if len(shown or elsewhere) == 1 else trained_with
        if order and len(days):
            self._assumed[column.name] = order
        return order

    def order_used(self, name: str) -> str | None:
        return self._options.date_order or self._assumed.get(name)

    def _marks_shown(self, column: pl.Series) -> set[str]:
        marked = column.filter(column.str.contains_any([".", ","]))
        grouped = marked.str.contains(r"^\D*[1-9]\d{0,2}[.,]\d{3}\D*$")
        marks = set(_evidence(marked.filter(~grouped).head(_SAMPLE), cells.number_readings))
        # "987" beside "1,234", where commas also separate the cells: those are thousands.
        if not marks and self._delimiter == "," and marked.str.contains(",").any():
            return {"."} if column.str.contains(r"^\D*\d{3}\D*$").any() else set()
        return marks


def _evidence(texts: Iterable[str], readings: Callable[[str], cells.Readings]) -> dict[str, str]:
    """For each convention, a cell that can be read in no other way."""
    read = ((text, readings(cells.fold(text))) for text in texts)
    return {min(found): text for text, found in read if len(found) == 1}
