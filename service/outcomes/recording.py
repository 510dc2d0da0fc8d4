"""Turns values for kept predictions into stored outcomes, for pipelines and reviewers alike."""

import collections
from collections.abc import Sequence

import numpy as np

from demur.arrays import Floats
from demur.service.outcomes.evidence import Finding, compare
from demur.service.outcomes.kept import read_numbers
from demur.service.outcomes.monitor import Monitor
from demur.service.outcomes.store import NewOutcome
from demur.service.reviews.database import Row
from demur.service.reviews.store import Store, Transaction

ByVersion = dict[str, list[NewOutcome]]


def outcomes_of(
    store: Store, model: str, answered: Sequence[tuple[Row, Floats]], real: bool
) -> ByVersion:
    """The predictions of one key come oldest first."""
    by_version, new = collections.defaultdict(list), collections.defaultdict(list)
    for row, truth in answered:
        by_version[row.version].append((row, truth))
    for version, pairs in by_version.items():
        rows, truths = zip(*pairs, strict=True)
        numbers, truth = [read_numbers(row.numbers) for row in rows], np.array(truths)
        last = {row.key: row.number for row in rows}
        compared = compare(store.manifest(model, version), numbers, truth)
        for row, value, found in zip(rows, truth.tolist(), compared, strict=True):
            head = row.number, row.audit, real, row.number != last[row.key]
            new[version].append(
                NewOutcome(*head, value, Finding(*head, row.reason is None, *found))
            )
    return new


def add_outcomes(
    store: Store, transaction: Transaction, model: str, new: ByVersion
) -> list[Monitor]:
    connection, now = transaction.connection, transaction.time
    return [
        store.outcomes.add(connection, model, version, store.manifest(model, version), rows, now)
        for version, rows in new.items()
    ]
