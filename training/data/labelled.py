"""Reads a table with targets: for a new model, or in the terms of an existing one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from demur.arrays import Flags, Floats, Indices
from demur.errors import DemurError, listed, quoted
from demur.inputs.columns import Column, NumberColumn
from demur.io.tables.cells import fold
from demur.manifest import Target
from demur.training.data import column_types
from demur.training.data.loader import LoadedTable, unbiased
from demur.training.data.splitting import Groups
from demur.training.options import ColumnOptions


@dataclass
class Labelled:
    label: str
    columns: list[Column]
    values: Floats
    target_columns: list[NumberColumn]
    targets: Floats
    """[rows, targets], with NaN where a row lacks one."""
    numbers: Indices
    grouped_by: Callable[[str, str], Groups]
    """From a column's name, and the option that gave it."""
    fit_only: Flags


def read_for_training(
    loaded: LoadedTable, more: Sequence[LoadedTable], asked: ColumnOptions
) -> Labelled:
    options, say = loaded.options, loaded.say
    table, frame, markers = loaded.table, loaded.batch.frame, options.markers
    targets, ignored, categorical, numeric, split_by = column_roles(loaded, asked)
    kind = {
        name: "category" if name in categorical else column_types.kind_of(frame[name], markers)
        for name in table.names
        if name not in ignored
    } | dict.fromkeys(numeric, "number")
    for name in targets:
        if kind[name] not in ("number", "empty"):
            numbers = [other.strip() for other in kind if kind[other] == "number"]
            raise DemurError(
                f"the target {quoted(name)} does not hold numbers, and demur predicts numbers; "
                f"name a numeric column with --target: {listed(numbers, 12) or 'there is none'}"
            )
    if not asked.target:
        say(f"Predicting the last column, {listed(targets)}; --target names another.")
    inputs = [name for name in kind if name not in targets]
    inputs = [name for name in inputs if name not in split_by or kind[name] == "date"]

    def with_corrections(name: str) -> pl.Series:
        """These may bring a new category."""
        others = [own.cells(name) for own in more if fold(name) in map(fold, own.table.names)]
        joins = others and kind[name] == "category"
        return pl.concat([loaded.cells(name), *others]) if joins else frame[name]

    drafts = [
        column_types.draft_column(
            with_corrections(name), kind[name], markers, literal=name in categorical
        )
        for name in targets + inputs
    ]
    values, drafts = loaded.read(drafts, ", --categorical or --ignore")
    keep = loaded.labelled_rows(values[:, : len(targets)])

    used = []
    for at, name in enumerate(inputs, len(targets)):
        why = column_types.why_useless(drafts[at], values[keep & ~loaded.fit_only, at])
        only_number = len(inputs) == 1 and kind[name] == "number"
        if why is None or (why != "it is empty" and (name in numeric or only_number)):
            used.append(at)
        else:
            say(f"Left out {quoted(name.strip())}: {why}.")
    if not used:
        raise DemurError(f"{table.label} has no column to predict {listed(targets)} from")
    read = [*range(len(targets)), *used]
    parts, pairs = [values[np.ix_(keep, np.array(read))]], [(loaded, keep)]
    for own in more:
        added, _ = own.read([drafts[at] for at in read])
        kept = own.labelled_rows(added[:, : len(targets)])
        parts.append(added[kept])
        pairs.append((own, kept))
    values = np.concatenate(parts) if more else parts[0]
    return Labelled(
        table.label,
        [drafts[at] for at in used],
        values[:, len(targets) :],
        [draft for draft in drafts[: len(targets)] if isinstance(draft, NumberColumn)],
        values[:, : len(targets)],
        np.concatenate([own.batch.numbers[kept] for own, kept in pairs]),
        functools.partial(loaded.groups, keep),
        np.concatenate([own.fit_only[kept] for own, kept in pairs]),
    )


def read_for_model(
    loaded: LoadedTable, columns: Sequence[Column], fitted: Sequence[Target]
) -> Labelled:
    targets = [target.column for target in fitted]
    values, _ = loaded.read([*targets, *columns])
    keep = loaded.labelled_rows(values[:, : len(targets)])
    return Labelled(
        loaded.table.label,
        list(columns),
        values[keep, len(targets) :],
        targets,
        values[keep, : len(targets)],
        loaded.batch.numbers[keep],
        functools.partial(loaded.groups, keep),
        loaded.fit_only[keep],
    )


def column_roles(
    loaded: LoadedTable, asked: ColumnOptions, never_target: str = ""
) -> list[list[str]]:
    """The columns that are targets, ignored, categorical, numeric and split by."""
    table = loaded.table
    unbiased(loaded.fit_only, table.label, lambda text: None)
    roles = {
        option: column_types.find_columns(getattr(asked, option), table.names, f"--{option}")
        for option in ("target", "ignore", "categorical", "numeric")
    }
    roles["ignore"] += loaded.marks
    roles["split-by"] = column_types.find_columns(asked.split_by, table.names, "--split-by")
    if len(roles["split-by"]) > 1:
        raise DemurError("--split-by takes one column")
    if not roles["target"]:
        roles["target"] = [n for n in table.names if n not in (*roles["ignore"], never_target)][-1:]
        if not roles["target"]:
            raise DemurError(f"{table.label} has no column left to predict")
    clashes = [("target", other) for other in ("ignore", "categorical", "split-by")]
    for one, other in (*clashes, ("categorical", "numeric"), ("ignore", "numeric")):
        if both := [name for name in roles[one] if name in roles[other]]:
            raise DemurError(f"{listed(both)} is given to both --{one} and --{other}")
    return list(roles.values())
