"""Scores a table of any size: its rows, in order, with the answers appended."""

import collections
import contextlib
import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from demur.cells import fold
from demur.columns import Rows
from demur.devices import Device
from demur.errors import DemurError, listed
from demur.files import PathLike, check_destination, same_file
from demur.keywords import sort_options
from demur.model import Model, load
from demur.policy import REASONS, PerTarget
from demur.predictions import COVARIANCES, PER_TARGET, Predictions
from demur.progress import progress_bar
from demur.sites import Joints
from demur.tables.options import ReadOptions
from demur.tables.table import Batch
from demur.tables.writing import format_of, open_writer
from demur.threads import ahead
from demur.unlabelled import open_unlabelled


@dataclass
class Scored:
    rows: int = 0
    deferred: collections.Counter[str] = field(default_factory=collections.Counter)
    """How many rows were deferred for each reason."""
    first_problem: str | None = None


def score(
    model: Model | PathLike,
    data: Any,
    out: PathLike,
    *,
    deferred: PathLike | None = None,
    prefix: str = "",
    format: str | None = None,
    max_aleatoric: PerTarget | None = None,
    max_epistemic: PerTarget | None = None,
    max_uncertainty: PerTarget | None = None,
    device: Device = "auto",
    quiet: bool = True,
    **reading: Any,
) -> Scored:
    """Writes every row of `data` to `out`, or with `deferred`, the deferred rows there instead."""
    paths = [out] if deferred is None else [out, deferred]
    if deferred is not None and same_file(Path(out), Path(deferred)):
        raise DemurError("--out and --deferred name the same file")
    for path in paths:
        if path != "-":
            check_destination(path, data, model)
    forms = [format_of(path, format) for path in paths]
    loaded = model if isinstance(model, Model) else load(model, device)
    limits = loaded.limits(max_aleatoric, max_epistemic, max_uncertainty)
    options, summary = *sort_options(reading, ReadOptions), Scored()

    def answer(item: tuple[Batch, Rows]) -> tuple[Batch, Predictions]:
        return item[0], loaded.answer(item[1]).tightened(limits)

    with contextlib.ExitStack() as stack:
        table, read = stack.enter_context(open_unlabelled(data, loaded.manifest, options))
        _refuse_clashes(table.names, _answer_columns(loaded.predict([]), prefix), table.label)
        writers = [stack.enter_context(open_writer(*to)) for to in zip(paths, forms, strict=True)]
        advance = stack.enter_context(progress_bar("Scoring", quiet))
        for batch, result in ahead(answer, ((b, read(b)) for b in table.batches)):
            frame = batch.frame.hstack(_answer_columns(result, prefix))
            parts = (
                [frame] if deferred is None else map(frame.filter, (~result.defer, result.defer))
            )
            for write, part in zip(writers, parts, strict=True):
                write(part, batch.plain_numbers)
            summary.rows += len(result)
            counts = np.bincount(result.codes, minlength=len(REASONS)).tolist()
            summary.deferred += {r: n for r, n in zip(REASONS, counts, strict=True) if r}
            if result.details and summary.first_problem is None:
                row = min(result.details)
                summary.first_problem = f"{table.place(batch, row)}: {result.details[row]}"
            advance(batch.done)
    return summary


def _answer_columns(result: Predictions, prefix: str) -> list[pl.Series]:
    targets, sites = result.targets, result.sites
    joints = [f"{name}_" for name in sites.names] if isinstance(sites, Joints) else [""]
    numbers: dict[str, Any] = {}
    for site, joint in enumerate(joints):
        place = (slice(None), site) if joint else (slice(None),)
        for at, target in enumerate(targets):
            for name in PER_TARGET:
                values = getattr(result, name)
                values = np.full(result.prediction.shape, np.nan) if values is None else values
                several = len(targets) > 1
                numbers[f"{joint}{target}_{name}" if several else name] = (
                    values[*place, at] if several else values
                )
        for name in COVARIANCES:
            if (matrices := getattr(result, name)) is not None:
                for one, other in itertools.combinations(range(len(targets)), 2):
                    pair = f"{joint}{targets[one]}_{targets[other]}"
                    numbers[f"{pair}_{name}"] = matrices[*place, one, other]
    numbers["novelty"] = result.novelty
    causes = result.cause_texts()
    cause = pl.repeat(None, len(result), dtype=pl.String, eager=True).alias("cause")
    columns = [
        *(pl.Series(name, values, nan_to_null=True) for name, values in numbers.items()),
        pl.Series("defer", result.defer),
        pl.Series("reason", REASONS, pl.String).gather(result.codes),
        cause.scatter(list(causes), list(causes.values())) if causes else cause,
    ]
    return [column.alias(prefix + column.name) for column in columns]


def _refuse_clashes(names: list[str], answers: list[pl.Series], label: str) -> None:
    taken = {fold(column.name) for column in answers}
    if clashes := [name for name in names if fold(name) in taken]:
        raise DemurError(
            f"{label} already has {listed(clashes)}, which the output adds; "
            "give the new columns a prefix, such as --prefix model_"
        )
