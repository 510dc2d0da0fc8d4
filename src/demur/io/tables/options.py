"""The options that settle what a file leaves ambiguous."""

import codecs
from collections.abc import Sequence
from pathlib import Path

from demur.errors import DemurError, quoted
from demur.io.files import PathLike, table_files
from demur.io.tables.cells import DateOrder, DecimalMark
from demur.keywords import Options, option


class ReadOptions(Options, heading="Reading a file"):
    missing: str | float | Sequence[str | float] = option(
        (), "A value that means missing, such as -200. Can be repeated.", multiple=True
    )
    decimal: DecimalMark | None = option(None, "The file's decimal mark.")
    date_order: DateOrder | None = option(
        None, "The order of day, month and year in the file's dates."
    )
    header_row: int | None = option(
        None, "The number of the row with the column names, counted from 1. 0 means none.", ge=0
    )
    no_header: bool = option(
        False, "The file has no header. Name its columns column_1, column_2 and so on."
    )
    names: Sequence[str] = option("", "Column names, in place of the file's.", metavar="A,B,...")
    delimiter: str | None = option(
        None, "The character between cells, or the word `tab` or `space`."
    )
    encoding: str | None = option(None, "The text encoding, such as cp1250.")
    sheet: str | None = option(None, "The sheet of a workbook.")
    images: PathLike | None = option(
        None,
        "The folder that the images' file names start from.",
        usual="the data's folder",
        metavar="FOLDER",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_header:
            vars(self)["header_row"] = 0
        if isinstance(self.names, str):
            vars(self)["names"] = self.names.split(",") if self.names else ()
        spelt = {"tab": "\t", "\\t": "\t", "space": " "}
        vars(self)["delimiter"] = spelt.get(self.delimiter or "", self.delimiter)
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
        folders = {path.parent for path in table_files(data)} or {Path()}
        if len(folders) > 1:
            raise DemurError("the tables are in several folders; give the one for --images")
        return folders.pop()

    @property
    def markers(self) -> tuple[str, ...]:
        given = self.missing
        return tuple(map(str, [given] if isinstance(given, str | int | float) else given))
