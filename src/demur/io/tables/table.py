"""What every format is read into: named columns, in batches."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from demur.arrays import Flags, Indices

BATCH_CELLS = 500_000
JSON_START = "\0json"
"""An extra column from JSON Lines: each line's own text, open for more keys."""


@dataclass
class Batch:
    frame: pl.DataFrame
    numbers: Indices
    """Each row's number, as a spreadsheet or an editor shows it."""
    broken: dict[int, str] = field(default_factory=dict)
    """Why a row's cells cannot be trusted, by position."""
    done: float = 1.0
    """The share of the table read so far."""
    plain_numbers: set[str] = field(default_factory=set)
    """Columns that a reader has found to hold nothing but plain numbers."""

    def take(self, keep: Flags) -> "Batch":
        if keep.all():
            return self
        positions = np.cumsum(keep) - 1
        broken = {int(positions[row]): why for row, why in self.broken.items() if keep[row]}
        return Batch(self.frame.filter(keep), self.numbers[keep], broken, self.done)


@dataclass
class Table:
    label: str
    names: list[str]
    batches: Iterator[Batch]
    """At least one, so that a table without rows still has columns."""
    delimiter: str | None = None
    stored_numbers: frozenset[str] = frozenset()
    """Text columns that hold cells which the file stored as numbers, so with a decimal point."""
    unnamed: frozenset[str] = frozenset()
    """Columns whose cell in the header is empty."""
    notices: list[str] = field(default_factory=list)
    """What was skipped. It is complete once every batch has been read."""
    parts: list[tuple[int, "Table"]] = field(default_factory=list)
    """Of several files: each one opened so far, after the amount added to its row numbers."""

    def part(self, number: int) -> tuple[int, "Table"]:
        after = bisect.bisect(self.parts, number, key=lambda part: part[0])
        return self.parts[after - 1] if after else (0, self)

    def place(self, batch: Batch, row: int) -> str:
        start, part = self.part(batch.numbers[row])
        return f"{part.label}, row {batch.numbers[row] - start}"


def joined(batches: Sequence[Batch]) -> Batch:
    done, batches = batches[-1].done, [b for b in batches if len(b.numbers)] or batches[-1:]
    starts = np.cumsum([0] + [len(batch.numbers) for batch in batches]).tolist()
    broken = {
        start + row: why
        for start, batch in zip(starts, batches, strict=False)
        for row, why in batch.broken.items()
    }
    numbers = np.concatenate([batch.numbers for batch in batches])
    return Batch(pl.concat([batch.frame for batch in batches]), numbers, broken, done)


def batch_rows(width: int) -> int:
    return max(1, BATCH_CELLS // max(width, 1))


def in_batches(frame: pl.DataFrame, first_number: int) -> Iterator[Batch]:
    step = batch_rows(frame.width)
    for start in range(0, max(len(frame), 1), step):
        part = frame.slice(start, step)
        done = min(1.0, (start + step) / max(len(frame), 1))
        yield Batch(part, np.arange(len(part)) + start + first_number, done=done)
