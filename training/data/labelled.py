"""Reads a table with targets: for a new model, or in the terms of an existing one."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl

from demur.arrays import Flags, Floats, Indices
from demur.errors import DemurError, listed, quoted
from demur.inputs.columns import CategoryColumn, Column, NumberColumn, match_names
from demur.inputs.table import TableInput
from demur.io.tables.cells import fold
from demur.io.tables.frames import unpadded
from demur.manifest import Target
from demur.text.progress import say_some
from demur.training.data import column_types, numeric_dates
from demur.training.data.loader import LoadedTable, unbiased
from demur.training.data.sentinels import sentinels
from demur.training.data.splitting import Groups
from demur.training.options import ColumnOptions

MOST_COLUMNS = 10_000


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
    cells: pl.DataFrame = field(default_factory=pl.DataFrame)
    """As they were given, without the targets or any corrections' files. Some may name groups."""
    numeric: Sequence[str] = ()
    """Inputs that were asked for as numbers."""
    given: tuple[str, ...] = ()
    """The inputs that hold another model's prediction of each target."""

    @property
    def predictions(self) -> Floats | None:
        names = [column.name for column in self.columns]
        return self.values[:, list(map(names.index, self.given))] if self.given else None

    @property
    def unexplained(self) -> Floats:
        """What is left to learn: the targets, less any given predictions."""
        return self.targets if (given := self.predictions) is None else self.targets - given

    def without_predictions(self) -> Self:
        kept = [at for at, column in enumerate(self.columns) if column.name not in self.given]
        columns = [self.columns[at] for at in kept]
        return replace(self, columns=columns, values=self.values[:, kept], given=())


def read_for_training(
    loaded: LoadedTable, more: Sequence[LoadedTable], asked: ColumnOptions
) -> Labelled:
    table, frame, say = loaded.table, loaded.batch.frame, loaded.say
    targets, ignored, categorical, numeric, split_by = column_roles(loaded, asked)
    given = _given_columns(loaded, asked, targets)
    numeric += given
    kinds = dict.fromkeys(categorical, "category") | dict.fromkeys(numeric, "number")
    names = [*targets, *(name for name in table.names if name not in {*targets, *ignored})]
    if len(names) > MOST_COLUMNS:
        raise DemurError(
            f"{table.label} has {len(names):,} columns, and the limit is {MOST_COLUMNS:,}"
        )
    by_name = {name: _draft(loaded, more, name, kinds.get(name)) for name in names}
    for name in targets:
        if by_name[name].kind != "number":
            numbers = [draft.name for draft in by_name.values() if draft.kind == "number"]
            advice = column_types.mixed_units(frame[name]) or (
                "demur predicts numbers; "
                f"name a numeric column with --target: {listed(numbers, 12) or 'there is none'}"
            )
            raise DemurError(f"the target {quoted(name)} does not hold numbers, and {advice}")
    if not asked.target:
        say(f"Predicting the last column, {listed(targets)}; --target names another.")
    _find_dates(loaded, by_name, {*targets, *kinds})
    inputs = [n for n in names[len(targets) :] if n not in split_by or by_name[n].kind == "date"]
    drafts = [by_name[name] for name in targets + inputs]
    values, drafts = loaded.read(drafts, len(targets), ", --categorical or --ignore")
    keep = loaded.labelled_rows(values[:, : len(targets)], _given(drafts, values, given))

    used, notices, rows = [], [], keep & ~loaded.fit_only
    for at, name in enumerate(inputs, len(targets)):
        draft, series = drafts[at], frame[name].filter(rows)
        why = column_types.why_useless(draft, values[rows, at], series, name in table.unnamed)
        only_number = len(inputs) == 1 and draft.kind == "number"
        if why is None or (why != "it is empty" and (name in numeric or only_number)):
            used.append(at)
            if (
                draft.kind == "category"
                and name not in kinds
                and (why := column_types.mixed_units(series))
            ):
                notices.append(f"Read {quoted(draft.name)} as a category: {why}.")
        else:
            notices.append(f"Left out {quoted(draft.name)}: {why}.")
    say_some(notices, say)
    if not used:
        raise DemurError(f"{table.label} has no column to predict {listed(targets)} from")
    read = [*range(len(targets)), *used]
    parts, pairs = [values[np.ix_(keep, np.array(read))]], [(loaded, keep)]
    for source in more:
        added, _ = source.read([drafts[at] for at in read], len(targets))
        predictions = _given([drafts[at] for at in read], added, given)
        kept = source.labelled_rows(added[:, : len(targets)], predictions)
        parts.append(added[kept])
        pairs.append((source, kept))
    values = np.concatenate(parts) if more else parts[0]
    _check_sentinels(loaded, [drafts[at] for at in read], values, set(map(str.strip, numeric)))
    return Labelled(
        table.label,
        [drafts[at] for at in used],
        values[:, len(targets) :],
        [draft for draft in drafts[: len(targets)] if isinstance(draft, NumberColumn)],
        values[:, : len(targets)],
        np.concatenate([source.batch.numbers[kept] for source, kept in pairs]),
        functools.partial(_groups, pairs),
        np.concatenate([source.fit_only[kept] for source, kept in pairs]),
        frame.drop(*targets, *loaded.marks).filter(keep),
        [name.strip() for name in numeric],
        tuple(name.strip() for name in given),
    )


def _given_columns(loaded: LoadedTable, asked: ColumnOptions, targets: Sequence[str]) -> list[str]:
    given = column_types.find_columns(asked.prediction, loaded.table.names, "--prediction")
    if given and len(given) != len(targets):
        raise DemurError(
            f"--prediction takes one column for each target, in the order {listed(targets)}"
        )
    for name in given:
        if _draft(loaded, (), name, None).kind != "number":
            raise DemurError(f"--prediction: the column {quoted(name)} does not hold numbers")
    return given


def _given(columns: Sequence[Column], values: Floats, given: Sequence[str]) -> Floats:
    names = set(map(str.strip, given))
    return values[:, [column.name in names for column in columns]]


def _groups(sources: Sequence[tuple[LoadedTable, Flags]], name: str, option: str) -> Groups:
    """Of the data, and of its corrections. One that names no known group is a group by itself."""
    groups = sources[0][0].groups(sources[0][1], name, option)
    if groups.levels is None:
        return groups
    column = CategoryColumn(name=groups.name, literal=True, levels=groups.levels)
    keys = [groups.keys]
    for source, kept in sources[1:]:
        has_it = fold(groups.name) in map(fold, source.table.names)
        found = source.read([column])[0][kept, 0] if has_it else np.full(kept.sum(), np.nan)
        alone = len(groups.levels) + sum(map(len, keys)) + np.arange(len(found))
        keys.append(np.where(found < len(groups.levels), found, alone))
    return groups._replace(keys=np.concatenate(keys))


def _draft(loaded: LoadedTable, more: Sequence[LoadedTable], name: str, kind: str | None) -> Column:
    markers = loaded.options.markers
    draft = loaded.dates.get(name) or column_types.draft_column(
        loaded.batch.frame[name], kind, markers
    )
    if isinstance(draft, CategoryColumn):
        if name in loaded.exact:
            exact = CategoryColumn(name=draft.name, missing=markers, literal=True, exact=True)
            draft = column_types.with_levels(exact, unpadded(loaded.batch.frame[name]))
        # Corrections may bring a new category.
        others = [table.cells(name) for table in more if fold(name) in map(fold, table.table.names)]
        if others:
            return column_types.with_levels(draft, pl.concat([loaded.cells(name), *others]))
    return draft


def _find_dates(loaded: LoadedTable, drafts: dict[str, Column], settled: set[str]) -> None:
    """Replaces the drafts of numbers that are likely to be dates."""
    notices, markers = [], loaded.options.markers
    for name, draft in drafts.items():
        if draft.kind == "number" and not draft.unit and name not in settled:
            series = loaded.batch.frame[name]
            if (likelihood := numeric_dates.likelihood(series, markers)) == "likely":
                drafts[name] = numeric_dates.as_date(series, markers)
            elif likelihood:
                notices.append(
                    f"Read {draft.name!r} as numbers. If they are dates, give --date {draft.name!r}"
                )
    say_some(notices, loaded.say)


def _check_sentinels(
    loaded: LoadedTable, columns: Sequence[Column], values: Floats, kept: set[str] | None
) -> None:
    """`kept` columns were asked for as they are. Without it the model exists, so nothing stops."""
    notices = []
    for code, found in sentinels(columns, values).items():
        if names := [name for name in found if name not in (kept or ())]:
            fact = f"{code} piles up far outside the other values of {listed(names)}"
            advice = f"means missing, give --missing {code}"
            if len(names) > 1 and kept is not None:
                raise DemurError(
                    f"{loaded.table.label}: {fact}; if it {advice} or, to keep it as a value, "
                    f"give --numeric {','.join(names)!r}"
                )
            notices.append(f"{fact}, and is read as a value. If it {advice}")
    say_some(notices, loaded.say)


def read_for_model(
    loaded: LoadedTable, model_input: TableInput, fitted: Sequence[Target]
) -> Labelled:
    targets, columns = [target.column for target in fitted], model_input.columns
    values, read = loaded.read([*targets, *columns], len(targets))
    _check_sentinels(loaded, read, values, None)
    keep = loaded.labelled_rows(values[:, : len(targets)], _given(read, values, model_input.given))
    return Labelled(
        loaded.table.label,
        list(columns),
        values[keep, len(targets) :],
        targets,
        values[keep, : len(targets)],
        loaded.batch.numbers[keep],
        functools.partial(loaded.groups, keep),
        loaded.fit_only[keep],
        loaded.batch.frame.drop(match_names([t.name for t in targets], loaded.table.names)).filter(
            keep
        ),
        given=model_input.given,
    )


def column_roles(
    loaded: LoadedTable, asked: ColumnOptions, never_target: str = ""
) -> list[list[str]]:
    """The columns that are targets, ignored, categorical, numeric and split by. Notes the dates."""
    table = loaded.table
    unbiased(loaded.fit_only, table.label, lambda text: None)
    roles = {
        option: column_types.find_columns(getattr(asked, option), table.names, f"--{option}")
        for option in ("target", "ignore", "categorical", "numeric", "date", "prediction")
    }
    roles["ignore"] += loaded.marks
    roles["split-by"] = column_types.find_columns(asked.split_column, table.names, "--split-by")
    if len(roles["split-by"]) > 1:
        raise DemurError("--split-by takes one column")
    if not roles["target"]:
        others = *roles["ignore"], *roles["prediction"], never_target
        roles["target"] = [name for name in table.names if name not in others][-1:]
        if not roles["target"]:
            raise DemurError(f"{table.label} has no column left to predict")
    inputs_only = "ignore", "categorical", "date", "split-by"
    clashes = [*itertools.product(("target", "prediction"), inputs_only), ("target", "prediction")]
    clashes += [("date", other) for other in ("ignore", "categorical", "numeric")]
    for one, other in (*clashes, ("categorical", "numeric"), ("ignore", "numeric")):
        if both := [name for name in roles[one] if name in roles[other]]:
            raise DemurError(f"{listed(both)} is given to both --{one} and --{other}")
    del roles["prediction"]
    for name in roles.pop("date"):
        loaded.dates[name] = numeric_dates.as_date(loaded.batch.frame[name], loaded.options.markers)
    return list(roles.values())
