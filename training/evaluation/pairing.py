"""Answers the rows that neither of two models fitted, and finds which depend on each other."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from demur.arrays import Indices
from demur.errors import DemurError
from demur.inputs.base import collected
from demur.io.tables.options import ReadOptions
from demur.model import Model
from demur.training.data.dependence import PERIODS, periods
from demur.training.data.fingerprints import Fingerprint
from demur.training.data.splitting import Groups
from demur.training.evaluation.evaluate import compare_held_out, compare_new
from demur.training.evaluation.per_row import Standard
from demur.training.options import SplitOptions
from demur.training.tasks.base import Task
from demur.training.tasks.detect import open_for_model

FEWEST_ROWS = 20
# Dependence may outlast a short period or run, so longer ones are tried too.
LONG_PERIODS = 10


class Answered(NamedTuple):
    table: Task
    lines: pl.DataFrame
    """As `per_row.compare` gives them. `row` is the same number in both models' lines."""
    basis: str


class Pairs(NamedTuple):
    old: Answered
    new: Answered
    rows: Indices
    """For each value of `row`, its position in the new model's table."""


def pair(
    models: tuple[Model, Model],
    data: Any,
    reading: ReadOptions,
    standard: Standard,
    say: Callable[[str], None],
) -> Pairs:
    with _repeatable(data) as source:
        tables = [open_for_model(source, model.manifest, reading, say) for model in models]
    old, new = (_answered(*each, standard) for each in zip(models, tables, strict=True))
    places = [each.lines.unique("row", maintain_order=True) for each in (old, new)]
    numbers = [t.numbers[p["row"].to_numpy()] for t, p in zip(tables, places, strict=True)]
    shared = np.intersect1d(numbers[0], numbers[1], return_indices=True)[1:]
    places = [each[at] for each, at in zip(places, shared, strict=True)]
    if {old.basis, new.basis} != {"new"} and all("new_group" in each.columns for each in places):
        # A group that one model held out whole is no fair test beside a model that knows it.
        alike = places[0]["new_group"] == places[1]["new_group"]
        places = [each.filter(alike) for each in places]
    count, label = len(places[1]), new.table.label
    if count < FEWEST_ROWS:
        raise DemurError(
            f"{label} has {count} rows that neither model fitted, and a comparison takes at least "
            f"{FEWEST_ROWS}; give labelled rows that are new to both"
        )
    if count < len(new.table):
        say(f"Left out {len(new.table) - count:,} rows that either model may have fitted or tuned.")

    def renumbered(answered: Answered, kept: pl.Series) -> Answered:
        lines = answered.lines.filter(pl.col("row").is_in(kept.implode()))
        row = pl.col("row").replace_strict(kept, np.arange(count))
        return answered._replace(lines=lines.with_columns(row))

    rows = [each["row"] for each in places]
    return Pairs(renumbered(old, rows[0]), renumbered(new, rows[1]), rows[1].to_numpy())


@contextlib.contextmanager
def _repeatable(data: Any) -> Iterator[Any]:
    """Each model reads the data in its own terms, and a stream can be read only once."""
    is_path = isinstance(data, str | os.PathLike)
    if is_path and (data == "-" or Path(data).is_fifo()):
        with tempfile.TemporaryDirectory(prefix="demur-") as scratch:
            content = sys.stdin.buffer.read() if data == "-" else Path(data).read_bytes()
            (copy := Path(scratch, "input")).write_bytes(content)
            yield copy
    else:
        yield collected(data)


def _answered(model: Model, table: Task, standard: Standard) -> Answered:
    if (held_out := compare_held_out(model, table, standard)) is not None:
        return Answered(table, *held_out)
    rows = np.flatnonzero(Fingerprint(table.row_hashes).unfitted(model.manifest.training))
    if not len(rows):
        raise DemurError(
            f"{model.name} may have fitted every row of {table.label}; give labelled rows that "
            "are new to both models"
        )
    return Answered(table, compare_new(model, table, rows, standard), "new")


def clusterings(models: tuple[Model, Model], pairs: Pairs, asked: SplitOptions) -> list[Indices]:
    """Each numbers the paired rows, with one number for rows that may depend on each other.

    They come from what the data shows, and from the columns by which either model was split.
    """
    table, found = pairs.new.table, [np.arange(len(pairs.rows))]
    dependence = table.dependence(asked, 0, training=False)
    known = [] if dependence.groups is None else [dependence.groups]
    for model in () if asked.split_by else models:
        for split in filter(None, (model.manifest.training.split, model.calibration.split)):
            for name in filter(None, (split.by, *split.columns)):
                # These rows need not have a column that is no input.
                with contextlib.suppress(DemurError):
                    known.append(table.grouped_by(name, "--split-by"))
    for groups in known:
        found += _clusters(groups, pairs.rows)
    others = dependence.twins, dependence.levels, dependence.runs
    return found + [_numbered(keys[pairs.rows]) for keys in others if keys is not None]


def _clusters(groups: Groups, rows: Indices) -> list[Indices]:
    keys = groups.keys[rows]
    if np.isnan(keys).all():
        return []
    if groups.levels is None:
        return [periods(keys, count) for count in (PERIODS, LONG_PERIODS)]
    are_runs = not groups.name and np.mean(np.diff(groups.keys) < 0) < 0.01
    return [_numbered(keys), *[periods(keys, LONG_PERIODS)] * bool(are_runs)]


def _numbered(keys: np.ndarray) -> Indices:
    """A row without a key is alone."""
    return np.unique(keys, return_inverse=True, equal_nan=False)[1]
