"""Rewrites ARFF, and columns with spaces between them, as tab-separated text, line for line."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from demur.errors import DemurError

_QUOTED = r"""(?:"(?:[^"\\]|""|\\.?)*"|'(?:[^'\\]|\\.)*')(?![^\s,])"""
# A cell ends at any space, or else only at a tab or at two spaces.
SPACED_CELLS = tuple(
    re.compile(rf"^\s*#\s+{bare}|{_QUOTED}|{bare}") for bare in (r"\S+", r"\S+(?: \S+)*")
)
_ARFF_START = re.compile(r"(?:\s*%.*\n)*\s*@relation\s", re.IGNORECASE)
_ARFF_NAME = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)", re.IGNORECASE)
_ARFF_CELL = re.compile(rf"(?:^|,)\s*({_QUOTED}|[^,]*)")


def split_spaced(lines: Iterable[str], cell: re.Pattern[str]) -> Iterator[list[str]]:
    return (list(map(_unquoted, cell.findall(line))) for line in lines)


def is_arff(head: str) -> bool:
    return bool(_ARFF_START.match(head))


def split_arff(lines: Iterable[str]) -> Iterator[list[str]]:
    """The header takes the place of the @data line."""
    names, is_data = [], False
    for number, line in enumerate(map(str.strip, lines), 1):
        if name := _ARFF_NAME.match(line):
            names.append(_unquoted(name[1]))
        if is_data and line.startswith("{"):
            raise DemurError(f"row {number} is sparse ARFF; save the table in the dense form")
        if is_data and line and not line.startswith("%"):
            yield [_unquoted(cell.strip()) for cell in _ARFF_CELL.findall(line)]
        else:
            yield names if line.lower().startswith("@data") else []
        is_data |= line.lower().startswith("@data")


def with_tabs(rows: Iterable[list[str]], path: Path) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows(rows)
    return path


def _unquoted(cell: str) -> str:
    if len(cell) < 2 or cell[0] != cell[-1] or cell[0] not in "\"'":
        return cell
    return re.sub(r"""\\(["'\\])|"(")""", r"\1\2", cell[1:-1])
