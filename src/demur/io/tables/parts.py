"""Several files as one table."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from demur.errors import DemurError, listed
from demur.io.tables.cells import fold
from demur.io.tables.table import JSON_START, Batch, Table

Open = Callable[[Path], contextlib.AbstractContextManager[Table]]


def joined_files(paths: Sequence[Path], label: str, open_file: Open) -> Table:
    """Looks into every file first, so that all batches have the same columns and types."""
    names: list[str] = []
    empties = []
    for path in paths:
        with open_file(path) as part:
            frame = _with_partitions(next(part.batches).frame, path).clear()
            if not names:
                names, unnamed = [n for n in frame.columns if n != JSON_START], part.unnamed
            empties.append(_renamed(frame, names, f"{path} and {paths[0]}"))
    shared = names + [JSON_START] * all(JSON_START in frame.columns for frame in empties)
    try:
        schema = pl.concat([f.select(shared) for f in empties], how="vertical_relaxed").schema
    except pl.exceptions.PolarsError as error:
        raise DemurError(f"{label}: the files' columns differ in type ({error})") from error

    def batches() -> Iterator[Batch]:
        start = 0
        for before, (path, empty) in enumerate(zip(paths, empties, strict=True)):
            with open_file(path) as part:
                stored = set(map(fold, part.stored_numbers))
                numbers = [n for n in names if fold(n) in stored or empty[n].dtype.is_numeric()]
                table.parts.append((start, replace(part, stored_numbers=frozenset(numbers))))
                last = 0
                for batch in part.batches:
                    frame = _renamed(_with_partitions(batch.frame, path), names, label)
                    done = (before + batch.done) / len(paths)
                    frame = frame.select(shared).cast(schema)
                    yield Batch(frame, batch.numbers + start, batch.broken, done)
                    last = max(batch.numbers[-1:], default=last)
                table.notices += [f"{path}: {notice}" for notice in part.notices]
                start += last + 1

    table = Table(label, names, batches(), unnamed=unnamed)
    return table


def _with_partitions(frame: pl.DataFrame, path: Path) -> pl.DataFrame:
    """Spark and Arrow keep a partition's column in its folder's name, such as year=2024."""
    folders = itertools.takewhile(lambda name: "=" in name, reversed(path.parent.parts))
    pairs = [map(unquote, folder.split("=", 1)) for folder in folders]
    for name, value in pairs:
        if name not in frame.columns:
            cell = None if value == "__HIVE_DEFAULT_PARTITION__" else value
            frame = frame.select(pl.lit(cell, pl.String).alias(name), pl.all())
            frame = frame.drop(JSON_START, strict=False)
    return frame


def _renamed(frame: pl.DataFrame, names: list[str], files: str) -> pl.DataFrame:
    spelling = {fold(name): name for name in names} | {name: name for name in [*names, JSON_START]}
    found = {name: spelling.get(name, spelling.get(fold(name), name)) for name in frame.columns}
    if odd := sorted((set(found.values()) ^ set(names)) - {JSON_START}):
        raise DemurError(f"{files} are not one table: only one of them has {listed(odd)}")
    if len(set(found.values())) < len(found):
        raise DemurError(f"{files} are not one table: their columns differ in letter case")
    return frame.rename(found)
