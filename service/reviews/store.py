"""The queries that add, decide and remove cases, for both databases. Threads may share it."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import sqlalchemy as sa

from demur.errors import quoted
from demur.manifest import Manifest
from demur.service.errors import NotFound
from demur.service.jobs import NewCase
from demur.service.outcomes.store import OutcomeStore
from demur.service.reviews.database import CHUNK, Database, Row
from demur.service.reviews.schema import (
    cases,
    feed,
    history,
    images,
    is_audit,
    is_open,
    minutes,
    models,
)

LATEST_AUDITS = 5_000
PIPELINE = "pipeline"
"""The reviewer of a case that has a real value."""
BRIEF = [column for column in cases.c if column.name not in ("instance", "answer", "label")]


class Resolution(msgspec.Struct, frozen=True):
    """How a case ends. The last three are JSON."""

    status: str
    reviewer: str
    note: str | None = None
    label: str | None = None
    value: str | None = None
    score: str | None = None


class Transaction(NamedTuple):
    """One that holds the feed's lock."""

    connection: sa.Connection
    time: float
    first_position: int


class Store:
    def __init__(self, address: str, create: bool = True) -> None:
        self.database = Database(address, create)
        self.outcomes, self._all = OutcomeStore(self.database), self.database.all
        self._manifests: dict[tuple[str, str], Manifest] = {}
        self._in_use: dict[str, str] = {}

        def keep_latest_answer(insert: Any) -> Any:
            """A retry may have been answered under another adjustment, or with other limits."""
            answer = {"answer": insert.excluded.answer}
            return insert.on_conflict_do_update(index_elements=["id"], set_=answer, where=is_open)

        self._insert = self.database.bulk_insert(cases, NewCase, on_conflict=keep_latest_answer)

    def close(self) -> None:
        self.database.close()

    def register(self, name: str, version: str, manifest: Manifest) -> None:
        """A case outlives its model file, so the terms in which to read it are kept too."""
        if self._in_use.get(name) != version:
            row, now = {"name": name, "version": version}, {"used": time.time()}
            with self.database.writing() as connection:
                insert = self.database.backend.insert(models).on_conflict_do_nothing()
                connection.execute(insert, row | now | {"manifest": manifest.model_dump_json()})
                connection.execute(sa.update(models).filter_by(**row).values(now))
            self._in_use[name] = version

    def manifest(self, name: str, version: str) -> Manifest:
        if (name, version) not in self._manifests:
            query = sa.select(models.c.manifest).filter_by(name=name, version=version)
            self._manifests[name, version] = Manifest.parse(self._all(query)[0].manifest)
        return self._manifests[name, version]

    def versions(self) -> Sequence[Row]:
        """The one that came into use last is first, also after a rollback."""
        return self._all(sa.select(models.c.name, models.c.version).order_by(models.c.used.desc()))

    def add(
        self, connection: sa.Connection, new: Sequence[NewCase], files: Mapping[str, bytes]
    ) -> None:
        self._insert(connection, list({case.id: case for case in new}.values()))
        if rows := [{"id": name, "content": content} for name, content in files.items()]:
            connection.execute(self.database.backend.insert(images).on_conflict_do_nothing(), rows)

    def prove_writable(self) -> None:
        with self.deciding(1):
            pass

    def get(self, identifier: str, transaction: Transaction | None = None) -> Row:
        run = self._all if transaction is None else transaction.connection.execute
        found = list(run(sa.select(cases).filter_by(id=identifier))) if identifier.isalnum() else []
        if not found:
            raise NotFound(f"no review {quoted(identifier)}; it may have passed its retention")
        return found[0]

    def image(self, identifier: str) -> bytes | None:
        found = self._all(sa.select(images.c.content).filter_by(id=identifier))
        return found[0].content if found else None

    @contextlib.contextmanager
    def deciding(self, count: int) -> Iterator[Transaction]:
        """For up to `count` decisions, and for any outcomes."""
        with self.database.writing() as connection:
            advance = sa.update(feed).values(position=feed.c.position + count)
            last = connection.execute(advance.returning(feed.c.position)).scalar_one()
            yield Transaction(connection, time.time(), last - count + 1)

    def resolve(
        self,
        transaction: Transaction,
        resolved: Sequence[tuple[Row, Resolution]],
        which: Literal["free", "open", "own", "any"],
    ) -> int:
        """A `free` case is open, and no one else holds it. An `own` one its reviewer has closed.

        A decision that is replaced goes to `history`, and the status `open` takes one back.
        """
        if not resolved:
            return 0
        connection, now, first = transaction
        is_own = cases.c.reviewer == resolved[0][1].reviewer
        is_free = sa.or_(is_own, sa.func.coalesce(cases.c.lease_until, 0) < now)
        allowed = {"free": is_open & is_free, "open": is_open, "own": ~is_open & is_own}
        close = sa.update(cases).where(cases.c.id == sa.bindparam("case"))
        close = close.where(condition := allowed.get(which, sa.true()))
        if which in ("own", "any"):
            earlier = sa.select(*(cases.c[column.name] for column in history.c))
            earlier = earlier.where(cases.c.id.in_([case.id for case, _ in resolved]), ~is_open)
            connection.execute(
                sa.insert(history).from_select(history.c.keys(), earlier.where(condition))
            )
        names = [*Resolution.__struct_fields__, "position"]
        close = close.values({name: sa.bindparam(f"new_{name}") for name in names})
        rows = [
            {f"new_{name}": value for name, value in msgspec.structs.asdict(resolution).items()}
            # No pipeline waits for an audit of an accepted case.
            | {"case": case.id, "new_position": position if case.deferred else None}
            for position, (case, resolution) in enumerate(resolved, first)
        ]
        decided = None if resolved[0][1].status == "open" else now
        return connection.execute(close.values(decided=decided, lease_until=None), rows).rowcount

    def history(self, identifier: str) -> Sequence[Row]:
        return self._all(sa.select(history).filter_by(id=identifier).order_by(history.c.decided))

    def decisions(self, after: int, limit: int, model: str | None) -> Sequence[Row]:
        query = sa.select(*BRIEF).where(cases.c.position > after).order_by(cases.c.position)
        return self._all((query if model is None else query.filter_by(model=model)).limit(limit))

    def with_keys(self, model: str, keys: Sequence[str]) -> list[Row]:
        """`labelled` is when its `label` came, if that is a real value."""
        is_real = sa.and_(cases.c.reviewer == PIPELINE, cases.c.label.is_not(None))
        query = sa.select(cases, sa.case((is_real, cases.c.decided)).label("labelled"))
        # The model is checked here, so that the database goes by the keys' index.
        return [row for row in self._all(query.where(cases.c.key.in_(keys))) if row.model == model]

    def cancel(self, model: str | None, version: str | None, before: float) -> int:
        chosen = {n: v for n, v in {"model": model, "version": version}.items() if v is not None}
        query = sa.select(cases.c.id, cases.c.deferred).filter_by(**chosen)
        cancelled, resolution = 0, Resolution("cancelled", "operator")
        while found := self._all(query.where(is_open, cases.c.created < before).limit(CHUNK)):
            with self.deciding(len(found)) as transaction:
                resolved = [(case, resolution) for case in found]
                cancelled += self.resolve(transaction, resolved, "open")
        return cancelled

    def purge(self, before: float) -> int:
        """Removes some of the cases that were closed before then, and of the predictions."""
        query = sa.select(cases.c.id).where(cases.c.decided < before).limit(CHUNK)
        if old := [row.id for row in self._all(query)]:
            with self.database.writing() as connection:
                for table in (images, history, cases):
                    connection.execute(sa.delete(table).where(table.c.id.in_(old)))
        if self._all(
            sa.select(minutes.c.minute).where(past := minutes.c.minute < before // 60 - 1).limit(1)
        ):
            with self.database.writing() as connection:
                connection.execute(sa.delete(minutes).where(past))
        return len(old) + self.outcomes.purge(before)

    def backlog(self) -> Sequence[Row]:
        """Each queue's model, whether it is of deferred cases, its length and its oldest time."""
        queue = cases.c.model, cases.c.deferred
        counts = sa.func.count().label("open"), sa.func.min(cases.c.created).label("oldest")
        query = sa.select(*queue, *counts).where(is_open)
        return self._all(query.group_by(*queue).order_by(*queue))

    def audits(
        self, model: str, version: str, between: tuple[float, float], closed: bool | None = None
    ) -> Sequence[Row]:
        """The latest that were made between those times."""
        query = sa.select(cases.c.deferred, cases.c.score).filter_by(model=model, version=version)
        query = query.where(is_audit, cases.c.created > between[0], cases.c.created <= between[1])
        query = query if closed is None else query.where(~is_open if closed else is_open)
        return self._all(query.order_by(cases.c.created.desc()).limit(LATEST_AUDITS))

    def for_export(self, model: str, audits: bool, between: tuple[float, float]) -> Iterator[Row]:
        """Every audit, or every deferred case that was corrected, with its image."""
        query = sa.select(cases, images.c.content).outerjoin(images, images.c.id == cases.c.id)
        chosen = is_audit if audits else sa.and_(cases.c.deferred, cases.c.label.is_not(None))
        query = query.where(cases.c.created >= between[0], cases.c.created < between[1])
        query = query.where(cases.c.model == model, chosen).order_by(cases.c.created, cases.c.id)
        return self.database.stream(query)
