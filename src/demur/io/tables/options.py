"""The options that settle what a file leaves ambiguous."""

import codecs
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from demur.errors import DemurError, quoted
from demur.io.files import PathLike
from demur.io.tables.cells import DATE_ORDERS, DateOrder, DecimalMark


@dataclass(frozen=True)
class ReadOptions:
    missing: Sequence[str | float] = ()
    """Further spellings of a missing value, such as -200."""
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    header_row: int | None = None
    """The row that holds the column names, from 1. Zero when there is none."""
    names: Sequence[str] = ()
    """Column names to use in place of the file's."""
    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    images: PathLike | None = None
    """The folder that images' names start from, if not the file's own."""

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise DemurError(f"--decimal must be . or , and not {quoted(self.decimal)}")
        if self.date_order not in (None, *DATE_ORDERS):
            raise DemurError(f"--date-order must be dmy, mdy or ymd, not {quoted(self.date_order)}")
        if self.header_row is not None and self.header_row < 0:
            raise DemurError("--header-row counts from 1")
        if self.delimiter is not None and (
            len(self.delimiter.encode()) != 1 or self.delimiter in '"\r\n'
        ):
            raise DemurError(f"--delimiter must be one character, not {quoted(self.delimiter)}")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise DemurError(f"--encoding {quoted(self.encoding)} is not known") from None

    def image_folder(self, data: object) -> Path:
        if self.images is not None:
            return Path(self.images)
        return Path(data).parent if isinstance(data, str | os.PathLike) else Path()

    @property
    def markers(self) -> tuple[str, ...]:
        several = not isinstance(self.missing, str | int | float)
        return tuple(map(str, self.missing)) if several else (str(self.missing),)
