"""Takes real values by key. They become outcomes, and settle the cases that have those keys."""

import collections
import copy
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from demur.arrays import Floats
from demur.errors import DemurError
from demur.service.errors import StoreUnavailable
from demur.service.jobs import key_text
from demur.service.outcomes.monitor import Monitor
from demur.service.outcomes.recording import add_outcomes, outcomes_of
from demur.service.reviews.cases import Case
from demur.service.reviews.database import Row
from demur.service.reviews.decisions import correction, read_label
from demur.service.reviews.store import PIPELINE, Resolution, Store

MOST_PROBLEMS = 100


class Problem(msgspec.Struct):
    key: str | None
    why: str


class Labelled(msgspec.Struct):
    """Each label is matched, unknown or unusable. `closed` counts the open cases that ended."""

    matched: int = 0
    unknown: int = 0
    unusable: int = 0
    closed: int = 0
    problems: list[Problem] = []
    """The first of the unusable ones."""

    def refuse(self, key: str | None, why: str, count: int = 1) -> None:
        self.unusable += count
        if len(self.problems) < MOST_PROBLEMS:
            self.problems.append(Problem(key, why))


def by_key(labels: Sequence[Any], counts: Labelled) -> dict[str, list[Any]]:
    values = collections.defaultdict(list)
    for given in labels:
        key = key_text(given.get("key")) if isinstance(given, dict) else None
        if key is None or given.keys() != {"key", "value"}:
            counts.refuse(key, 'a label is {"key": ..., "value": ...}')
        else:
            values[key].append(given["value"])
    return values


def label(
    store: Store, model: str, values: Mapping[str, list[Any]], refused: Labelled
) -> tuple[Labelled, list[Monitor]]:
    """Adds to the counts. Sending the same labels again changes nothing, so it is safe to retry."""
    while True:
        counts = copy.deepcopy(refused)
        if (monitors := _label(store, model, values, counts)) is not None:
            return counts, monitors


def _label(
    store: Store, model: str, values: Mapping[str, list[Any]], counts: Labelled
) -> list[Monitor] | None:
    """None if another request has labelled one of these keys meanwhile."""
    cases = _grouped(store.with_keys(model, list(values)))
    predictions = _grouped(store.outcomes.with_keys(model, list(values)))
    resolved: list[tuple[Row, Resolution]] = []
    answered: list[tuple[Row, Floats]] = []
    for key, given in values.items():
        if key not in cases and key not in predictions:
            counts.unknown += len(given)
            continue
        try:
            if any(value != given[0] for value in given[1:]):
                raise DemurError("it is given two different values")
            of_cases, of_predictions = (
                list(_changes(store, rows, given[0]))
                for rows in _meant(cases[key], predictions[key])
            )
        except StoreUnavailable:
            raise
        except DemurError as error:
            counts.refuse(key, str(error), len(given))
            continue
        counts.matched += len(given)
        resolved += [
            (row, correction(Case(store, row), PIPELINE, value)) for row, value in of_cases
        ]
        answered += of_predictions
    if not (resolved or answered):
        return []
    new = outcomes_of(store, model, answered, real=True)
    # These were merged with what was known, which would undo a value that has come since.
    merged = list({row.key for row, truth in answered if truth.size > 1})
    known = _labelled(row for key in merged for row in predictions[key])
    with store.deciding(len(resolved)) as transaction:
        now = store.outcomes.with_keys(model, merged, transaction.connection) if merged else []
        if _labelled(now) != known:
            return None
        store.resolve(transaction, resolved, "any")
        monitors = add_outcomes(store, transaction, model, new)
    counts.closed += sum(row.decided is None for row, _ in resolved)
    return monitors


def _labelled(rows: Iterable[Row]) -> set[tuple[str, int, float]]:
    return {(row.version, row.number, row.labelled) for row in rows if row.labelled is not None}


def _grouped(rows: list[Row]) -> dict[str, list[Row]]:
    by_key = collections.defaultdict(list)
    for row in rows:
        by_key[row.key].append(row)
    return by_key


def _meant(cases: list[Row], predictions: list[Row]) -> tuple[list[Row], list[Row]]:
    """All that still lack a real value. If none does, the label corrects the latest value."""
    predictions = [row for row in predictions if row.numbers is not None]
    if not (cases or predictions):
        raise DemurError("its map was not kept, since the case was neither deferred nor audited")
    times = {row.labelled for row in (*cases, *predictions)}
    meant = None if None in times else max(times)
    predictions = [row for row in predictions if row.labelled == meant]
    # A job that ran again under its idempotency key has a new prediction, and its old case.
    if any(row.reason for row in predictions) and all(row.labelled for row in cases):
        meant = max((row.labelled for row in cases), default=None)
    return [row for row in cases if row.labelled == meant], predictions


def _changes(store: Store, rows: list[Row], value: Any) -> Iterator[tuple[Row, Floats]]:
    """What a label leaves out stays as the last real value had it."""
    for row in rows:
        truth = read_label(store.manifest(row.model, row.version), value, complete=False)
        if row.labelled is not None:
            known = np.array(json.loads(row.label), float).reshape(truth.shape)
            truth = np.where(np.isnan(truth), known, truth)
            if np.array_equal(truth, known, equal_nan=True):
                continue
        yield row, truth
