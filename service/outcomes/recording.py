"""Turns values for kept predictions into stored outcomes, for pipelines and reviewers alike."""

import collections
import functools
from collections.abc import Sequence

import numpy as np

from demur.arrays import Floats
from demur.service.outcomes import trend
from demur.service.outcomes.evidence import Evidence, Finding, compare
from demur.service.outcomes.kept import read_numbers
from demur.service.outcomes.monitor import Monitor, assess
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
                NewOutcome(
                    *head, value, Finding(*head, int(row.created // 60), row.reason is None, *found)
                )
            )
    return new


def add_outcomes(
    store: Store, transaction: Transaction, model: str, new: ByVersion
) -> list[Monitor]:
    return [
        replace_outcomes(store, transaction, (model, version), [row.number for row in rows], rows)
        for version, rows in new.items()
    ]


def replace_outcomes(
    store: Store,
    transaction: Transaction,
    version: tuple[str, str],
    numbers: Sequence[int],
    new: Sequence[NewOutcome],
) -> Monitor:
    """Those predictions lose any outcomes that they have, and some or all get new ones."""
    connection, outcomes, manifest = (
        transaction.connection,
        store.outcomes,
        store.manifest(*version),
    )
    removed = outcomes.remove(connection, version, numbers)
    outcomes.add(connection, version, new, transaction.time)
    added, targets = [outcome.finding for outcome in new], len(manifest.targets)
    given, taken = Evidence.of(added, targets), Evidence.of(removed, targets)
    changes = [(given, 1), (taken, -1)]
    withdrawn = taken.misses() - given[np.isin(given.number, taken.number)].misses()
    trend.add_outcomes(store.database, connection, version, changes)

    def latest(audits: bool) -> Evidence:
        return Evidence.of(outcomes.latest(connection, version, audits), targets)

    before = outcomes.monitor(connection, version)
    before.outcomes += sum(sign * len(found.distinct()) for found, sign in changes)
    answered = functools.partial(outcomes.drift_answered, connection, version)
    monitor = assess(before, manifest, latest(False), lambda: latest(True), answered, withdrawn)
    outcomes.set_monitor(connection, monitor)
    return monitor
