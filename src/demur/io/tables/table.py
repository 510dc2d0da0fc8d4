"""What every format is read into: named columns, in batches."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from demur.arrays import Indices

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


@dataclass
class Table:
    label: str
    names: list[str]
    batches: Iterator[Batch]
    """At least one, so that a table without rows still has columns."""
    delimiter: str | None = None
    stored_numbers: frozenset[str] = frozenset()
    """Text columns that hold cells which the file stored as numbers, so with a decimal point."""

    def whole(self) -> Batch:
        batches = list(self.batches)
        starts = np.cumsum([0] + [len(batch.numbers) for batch in batches]).tolist()
        return Batch(
            pl.concat([batch.frame for batch in batches]),
            np.concatenate([batch.numbers for batch in batches]),
            {
                start + row: why
                for start, batch in zip(starts, batches, strict=False)
                for row, why in batch.broken.items()
            },
        )

    def place(self, batch: Batch, row: int) -> str:
        return f"{self.label}, row {batch.numbers[row]}"


def batch_rows(width: int) -> int:
    return max(1, BATCH_CELLS // max(width, 1))


def in_batches(frame: pl.DataFrame, first_number: int) -> Iterator[Batch]:
    step = batch_rows(frame.width)
    for start in range(0, max(len(frame), 1), step):
        part = frame.slice(start, step)
        done = min(1.0, (start + step) / max(len(frame), 1))
        yield Batch(part, np.arange(len(part)) + start + first_number, done=done)
