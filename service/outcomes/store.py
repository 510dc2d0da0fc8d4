"""The queries of keyed predictions, their outcomes and the monitors. Threads may share it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from demur.policy import DRIFT, REASONS
from demur.service.jobs import NewPrediction
from demur.service.outcomes.evidence import Finding
from demur.service.outcomes.monitor import LATEST, Monitor
from demur.service.reviews.database import CHUNK, Database, Row
from demur.service.reviews.schema import Version, models, monitors, named, outcomes, predictions

_FINDINGS = msgspec.json.Decoder(list[Finding]).decode
_MONITOR = msgspec.json.Decoder(Monitor).decode
_ANSWERED = predictions.outerjoin(
    outcomes, sa.and_(*(predictions.c[column.name] == column for column in outcomes.primary_key))
)


class NewOutcome(msgspec.Struct, array_like=True, gc=False):
    number: int
    audit: int | None
    real: bool
    repeat: bool
    label: Any
    finding: Finding


class OutcomeStore:
    def __init__(self, database: Database) -> None:
        self._database, identity = database, ("model", "version")
        self._insert_predictions = database.bulk_insert(predictions, NewPrediction, *identity)
        self._insert_outcomes = database.bulk_insert(outcomes, NewOutcome, *identity, "received")

    def add_predictions(
        self, connection: sa.Connection, model: str, version: str, new: Sequence[NewPrediction]
    ) -> None:
        """They come with gaps for numbers, and go on from the version's counts."""
        total, audits = sum(row.number for row in new), sum(row.audit or 0 for row in new)
        count = sa.update(models).filter_by(name=model, version=version)
        count = count.values(
            predictions=models.c.predictions + total, audits=models.c.audits + audits
        )
        after = connection.execute(count.returning(models.c.predictions, models.c.audits)).one()
        number, audit, rows = after.predictions - total, after.audits - audits, []
        for row in new:
            place = (audit := audit + 1) if row.audit else None
            number += row.number
            rows.append(
                (number, place, row.key, row.created, row.reason, row.adjustment, row.numbers)
            )
        self._insert_predictions(connection, rows, model=model, version=version)

    def with_keys(
        self, model: str, keys: Sequence[str], connection: sa.Connection | None = None
    ) -> list[Row]:
        """Oldest first. `labelled` is when its `label` came, if that is a real value."""
        labelled = sa.case((outcomes.c.real, outcomes.c.received)).label("labelled")
        query = sa.select(predictions, labelled, outcomes.c.label).select_from(_ANSWERED)
        query = query.where(predictions.c.key.in_(keys))
        run = self._database.all if connection is None else connection.execute
        # The model is checked here, so that the database goes by the keys' index.
        found = [row for row in run(query) if row.model == model]
        return sorted(found, key=lambda row: (row.created, row.number))

    def count_keys(self, keys: Sequence[str]) -> int:
        count = sa.func.count(predictions.c.key.distinct())
        return int(self._database.all(sa.select(count).where(predictions.c.key.in_(keys)))[0][0])

    def add(
        self, connection: sa.Connection, version: Version, new: Sequence[NewOutcome], now: float
    ) -> None:
        """The caller must hold the feed's lock, here and in the next five."""
        self._insert_outcomes(connection, new, received=now, **named(version))

    def remove(
        self, connection: sa.Connection, version: Version, numbers: Sequence[int]
    ) -> list[Finding]:
        removed: list[str] = []
        for at in range(0, len(numbers), CHUNK):
            remove = sa.delete(outcomes).filter_by(**named(version))
            remove = remove.where(outcomes.c.number.in_(numbers[at : at + CHUNK]))
            removed += connection.scalars(remove.returning(outcomes.c.finding))
        return _FINDINGS(f"[{','.join(removed)}]")

    def latest(self, connection: sa.Connection, version: Version, audits: bool) -> list[Finding]:
        order = outcomes.c.audit if audits else outcomes.c.number
        rows = sa.select(outcomes.c.finding).filter_by(**named(version)).where(order.is_not(None))
        found = rows.order_by(order.desc()).limit(LATEST).subquery()
        text = connection.scalar(sa.select(sa.func.aggregate_strings(found.c.finding, ",")))
        return _FINDINGS(f"[{text or ''}]")

    def drift_answered(
        self, connection: sa.Connection, version: Version, first: int, last: int, audits: bool
    ) -> float:
        """The share with a real value, of those in that range that were deferred as drift."""
        query = sa.select(sa.func.count(), sa.func.count().filter(outcomes.c.real))
        query = query.select_from(_ANSWERED).where(
            *(predictions.c[name] == value for name, value in named(version).items()),
            predictions.c.number.between(first, last),
            predictions.c.reason == REASONS[DRIFT],
            predictions.c.audit.is_not(None) if audits else sa.true(),
        )
        count, answered = connection.execute(query).one()
        return float(answered / count if count else 1)

    def monitor(self, connection: sa.Connection, version: Version) -> Monitor:
        stored = connection.scalar(sa.select(monitors.c.state).filter_by(**named(version)))
        return Monitor(*version) if stored is None else _MONITOR(stored)

    def set_monitor(self, connection: sa.Connection, monitor: Monitor) -> None:
        version = named((monitor.model, monitor.version))
        connection.execute(sa.delete(monitors).filter_by(**version))
        state = msgspec.json.encode(monitor).decode()
        connection.execute(sa.insert(monitors), version | {"state": state})

    def monitors(self, versions: Iterable[Version]) -> list[Monitor]:
        wanted = sa.tuple_(monitors.c.model, monitors.c.version).in_(list(versions))
        return [_MONITOR(r.state) for r in self._database.all(sa.select(monitors).where(wanted))]

    def purge(self, before: float) -> int:
        """Removes some of the predictions that were made before then, with their outcomes."""
        removed, is_old = 0, predictions.c.created < before
        for model, version in self._database.all(sa.select(models.c.name, models.c.version)):
            identity = named((model, version))
            first = sa.select(predictions.c.number, is_old.label("old")).filter_by(**identity)
            found = first.order_by(predictions.c.number).limit(5 * CHUNK).subquery()
            ((last,),) = self._database.all(
                sa.select(sa.func.max(found.c.number)).where(found.c.old)
            )
            if last is not None:
                with self._database.writing() as connection:
                    for table in (outcomes, predictions):
                        old = sa.delete(table).filter_by(**identity).where(table.c.number <= last)
                        removed += connection.execute(old).rowcount
        return removed

    def for_export(self, model: str, between: tuple[float, float]) -> Iterator[Row]:
        """Each keyed prediction that has a real value."""
        query = sa.select(predictions, outcomes.c.received, outcomes.c.label).select_from(_ANSWERED)
        query = query.where(predictions.c.model == model, outcomes.c.real, ~outcomes.c.repeat)
        query = query.where(predictions.c.created >= between[0], predictions.c.created < between[1])
        return self._database.stream(query.order_by(predictions.c.created, predictions.c.number))
