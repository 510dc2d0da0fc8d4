"""Works out from a table's own cells which decimal mark and which date order it uses."""

from collections.abc import Sequence

import polars as pl

from demur.errors import quoted
from demur.io.tables import cells
from demur.io.tables.options import ReadOptions
from demur.io.tables.table import Table

UNKNOWN = "unknown"
"""Under this convention, every cell with two readings is refused."""
_SAMPLE = 50


class Conventions:
    """Keeps what earlier batches of the table showed."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._file: Table | None = None
        self._marks: dict[str, set[str]] = {}
        self._orders: dict[str, set[str]] = {}
        self._assumed: dict[str, str] = {}

    def decimal_marks(self, columns: Sequence[pl.Series], file: Table) -> dict[str, str | None]:
        """For text columns of numbers: a column's own evidence, or else that of the others."""
        if self._options.decimal:
            return dict.fromkeys((column.name for column in columns), self._options.decimal)
        if file is not self._file:
            self._file, self._marks = file, {}
        for column in columns:
            if not self._marks.get(column.name):
                self._marks[column.name] = _marks_shown(column, file.delimiter)
        everywhere: set[str] = set().union(*self._marks.values())
        # Files with semicolons come from places that write 1.234 for a thousand and more.
        default = UNKNOWN if file.delimiter == ";" or everywhere else None
        shown = {column.name: self._marks[column.name] or everywhere for column in columns}
        return {name: min(marks) if len(marks) == 1 else default for name, marks in shown.items()}

    def date_order(self, column: pl.Series, trained_with: str | None) -> str | None:
        if self._options.date_order:
            return self._options.date_order
        days = column.str.extract(r"(?:^|[^\d./:-])(\d\d?[-/.]\d\d?[-/.]\d{2,4})").drop_nulls()
        possible = self._orders.setdefault(column.name, set(cells.DATE_ORDERS))
        assumed = self._assumed.get(column.name)
        for day in days.unique(maintain_order=True):
            possible &= set(cells.date_readings(day) or possible)
            if not possible or (assumed and assumed not in possible):
                raise cells.Ambiguous(
                    f"column {quoted(column.name)} has {quoted(day)}, which does not fit the order "
                    "of day and month in its other rows; correct it"
                )
        everywhere = set.intersection(*self._orders.values())
        shown = [min(orders) for orders in (possible, everywhere) if len(orders) == 1]
        order = shown[0] if shown else trained_with if trained_with in possible else None
        if order and len(days):
            self._assumed[column.name] = order
        return order

    def order_used(self, name: str) -> str | None:
        return self._options.date_order or self._assumed.get(name)


def _marks_shown(column: pl.Series, delimiter: str | None) -> set[str]:
    marked = column.filter(column.str.contains_any([".", ","]))
    grouped = marked.str.contains(r"^\D*[1-9]\d{0,2}[.,]\d{3}\D*$")
    texts = (
        cells.split_unit(cells.fold(cell))[0] for cell in marked.filter(~grouped).head(_SAMPLE)
    )
    marks = {min(found) for found in map(cells.number_readings, texts) if len(found) == 1}
    # "987" beside "1,234", where commas also separate the cells: those are thousands.
    if not marks and delimiter == "," and marked.str.contains(",").any():
        return {"."} if column.str.contains(r"^\D*\d{3}(?:\D*|\s*\p{L}+\d)$").any() else set()
    return marks
