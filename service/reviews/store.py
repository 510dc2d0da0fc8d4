"""Every query of the review queue, written once for both databases. Threads may share it."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from demur.errors import quoted
from demur.manifest import Manifest
from demur.service.errors import NotFound
from demur.service.jobs import NewCase
from demur.service.reviews.database import Database
from demur.service.reviews.schema import cases, feed, images, is_audit, is_open, models

Row = sa.Row[*tuple[Any, ...]]
# Bulk work commits this many cases at a time, so that new ones can be stored in between.
CHUNK = 1_000
LATEST_AUDITS = 5_000
BRIEF = [column for column in cases.c if column.name not in ("instance", "answer", "label")]


class Outcome(msgspec.Struct, frozen=True):
    """How a case ends. The last three are JSON."""

    status: str
    reviewer: str
    note: str | None = None
    label: str | None = None
    value: str | None = None
    score: str | None = None


class Store:
    def __init__(self, address: str, create: bool = True) -> None:
        self.database = Database(address, create)
        self._manifests: dict[tuple[str, str], Manifest] = {}
        self._in_use: dict[str, str] = {}
        # One statement for any number of cases. Row by row, each would wait for the event
        # loop to hand over the interpreter.
        names = NewCase.__struct_fields__
        row = self.database.elements(sa.bindparam("rows", type_=sa.Text))
        readers = {"created": "as_float", "deferred": "as_boolean", "audit": "as_boolean"}
        fields = [
            getattr(row[at], readers.get(name, "as_string"))() for at, name in enumerate(names)
        ]
        select = sa.select(*fields).where(sa.true())
        self._insert = self.database.insert_new(cases).from_select(names, select)

    def close(self) -> None:
        self.database.close()

    def register(self, name: str, version: str, manifest: Manifest) -> None:
        """A case outlives its model file, so the terms in which to read it are kept too."""
        if self._in_use.get(name) != version:
            row, now = {"name": name, "version": version}, {"used": time.time()}
            with self.database.writing() as connection:
                insert = self.database.insert_new(models)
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

    def add(self, new: Sequence[NewCase], files: Mapping[str, bytes]) -> None:
        values = {"rows": msgspec.json.encode(new).decode()}
        if not files:
            self.database.commit(self._insert, values)
            return
        with self.database.writing() as connection:
            connection.execute(self._insert, values)
            rows = [{"id": name, "content": content} for name, content in files.items()]
            connection.execute(self.database.insert_new(images), rows)

    def prove_writable(self) -> None:
        with self.database.writing() as connection:
            connection.execute(sa.update(feed).values(position=feed.c.position + 1))

    def get(self, identifier: str) -> Row:
        found = self._all(sa.select(cases).filter_by(id=identifier)) if identifier.isalnum() else []
        if not found:
            raise NotFound(f"no review {quoted(identifier)}; it may have passed its retention")
        return found[0]

    def image(self, identifier: str) -> bytes | None:
        found = self._all(sa.select(images.c.content).filter_by(id=identifier))
        return found[0].content if found else None

    def claim(
        self, reviewer: str, seconds: float, model: str | None = None, kind: str | None = None
    ) -> Row | None:
        """The oldest open case that no one holds. Deferred ones come first: a pipeline waits."""
        now = time.time()
        free = sa.or_(cases.c.lease_until.is_(None), cases.c.lease_until < now)
        names = {row.name for row in self.versions() if model in (None, row.name)}

        def queues() -> Iterator[sa.Select[Any]]:
            for deferred in {"deferred": [True], "audit": [False]}.get(kind or "", [True, False]):
                waiting = sa.select(cases.c.id).filter_by(deferred=deferred).where(is_open, free)
                oldest, heads = waiting.order_by(cases.c.created).limit(1), {}
                for queue in (oldest.filter_by(model=name) for name in names):
                    if found := self._all(queue.add_columns(cases.c.created)):
                        heads[queue] = found[0].created
                yield from sorted(heads, key=heads.__getitem__)

        for queue in queues():
            first = queue.with_for_update(skip_locked=True).correlate(None).scalar_subquery()
            lease = sa.update(cases).where(cases.c.id == first)
            lease = lease.values(reviewer=reviewer, lease_until=now + seconds)
            with self.database.writing() as connection:
                if claimed := connection.execute(lease.returning(cases)).all():
                    return claimed[0]
        return None

    def decide(self, outcomes: Sequence[tuple[Row, Outcome]], overrule: bool = False) -> int:
        """Closes those that are open and, unless it may `overrule`, that no one else holds."""
        if not outcomes:
            return 0
        names = [*Outcome.__struct_fields__, "position"]
        close = sa.update(cases).where(cases.c.id == sa.bindparam("case"), is_open)
        with self.database.writing() as connection:
            advance = sa.update(feed).values(position=feed.c.position + len(outcomes))
            last = connection.execute(advance.returning(feed.c.position)).scalar_one()
            now = time.time()
            if not overrule:
                held = cases.c.reviewer == sa.bindparam("new_reviewer")
                close = close.where(sa.or_(held, sa.func.coalesce(cases.c.lease_until, 0) < now))
            close = close.values({name: sa.bindparam(f"new_{name}") for name in names})
            rows = [
                {f"new_{name}": value for name, value in msgspec.structs.asdict(outcome).items()}
                # No pipeline waits for an audit of an accepted case.
                | {"case": case.id, "new_position": position if case.deferred else None}
                for position, (case, outcome) in enumerate(outcomes, last - len(outcomes) + 1)
            ]
            return connection.execute(close.values(decided=now, lease_until=None), rows).rowcount

    def decisions(self, after: int, limit: int, model: str | None) -> Sequence[Row]:
        query = sa.select(*BRIEF).where(cases.c.position > after).order_by(cases.c.position)
        return self._all((query if model is None else query.filter_by(model=model)).limit(limit))

    def open_with_keys(self, model: str, keys: Sequence[str]) -> Sequence[Row]:
        # The model is checked here, so that the database goes by the keys' index.
        found = self._all(sa.select(cases).where(cases.c.key.in_(keys)))
        return [case for case in found if case.model == model and case.decided is None]

    def cancel(
        self, outcome: Outcome, model: str | None, version: str | None, before: float
    ) -> int:
        chosen = {n: v for n, v in {"model": model, "version": version}.items() if v is not None}
        query = sa.select(cases.c.id, cases.c.deferred).filter_by(**chosen)
        cancelled = 0
        while found := self._all(query.where(is_open, cases.c.created < before).limit(CHUNK)):
            cancelled += self.decide([(case, outcome) for case in found], overrule=True)
        return cancelled

    def purge(self, before: float) -> int:
        """Removes some of the cases that were closed before then."""
        query = sa.select(cases.c.id).where(cases.c.decided < before).limit(CHUNK)
        if old := [row.id for row in self._all(query)]:
            with self.database.writing() as connection:
                for table in (images, cases):
                    connection.execute(sa.delete(table).where(table.c.id.in_(old)))
        return len(old)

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

    def for_export(self, model: str, audits: bool) -> Iterator[Row]:
        """Every audit, or every deferred case that was corrected, with its image."""
        query = sa.select(cases, images.c.content).outerjoin(images, images.c.id == cases.c.id)
        chosen = is_audit if audits else sa.and_(cases.c.deferred, cases.c.label.is_not(None))
        query = query.where(cases.c.model == model, chosen).order_by(cases.c.created, cases.c.id)
        with self.database.reading() as connection:
            yield from connection.execution_options(yield_per=100).execute(query)

    def _all(self, query: sa.Select[*tuple[Any, ...]]) -> Sequence[Row]:
        with self.database.reading() as connection:
            return connection.execute(query).all()
