"""Finds cases, and says who holds which."""

import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
import sqlalchemy as sa

from demur.errors import DemurError
from demur.service.jobs import key_text
from demur.service.reviews.database import Query, Row
from demur.service.reviews.schema import cases, is_open
from demur.service.reviews.store import BRIEF, Store

Kind = Literal["deferred", "audit"]
Order = Literal["oldest", "newest", "uncertain"]
Status = Literal["open", "held", "closed", "accepted", "corrected", "rejected", "cancelled", "any"]
Text = Annotated[str, msgspec.Meta(pattern=r"^[^\x00\ud800-\udfff]*$", max_length=10_000)]
# A search looks at no more keys than this, from the first that matches.
MOST_MATCHES = 1_000
CANDIDATES = 16


class Search(msgspec.Struct, kw_only=True, omit_defaults=True):
    search: Text | None = None
    """A review id, a key or the start of one."""
    status: Status | None = None
    """By default `open`, or with a search, `any`."""
    kind: Kind | None = None
    model: Text | None = None
    reviewer: Text | None = None
    order: Order = "oldest"
    after: Text | None = None


def find(store: Store, asked: Search, limit: int, *where: Any) -> tuple[list[Row], str | None]:
    """A page of cases, and the `after` of the next page if there is one."""
    status = asked.status or ("any" if asked.search else "open")
    if status == "any" and not asked.search:
        raise DemurError("status any needs a search; choose open or closed")
    is_closed, descends = status not in ("open", "held", "any"), asked.order != "oldest"
    by = "uncertainty" if asked.order == "uncertain" else "decided" if is_closed else "created"
    if is_closed and by == "uncertainty" and not (asked.search or asked.reviewer):
        raise DemurError("closed cases are ordered by time; choose oldest or newest")
    place = cases.c[by], cases.c.id
    query = sa.select(*BRIEF).where(*where, *_conditions(asked, status))
    if asked.after is not None:
        pair, last = sa.tuple_(*place), _read_cursor(asked.after)
        query = query.where(pair < last if descends else pair > last)
    query = query.order_by(*(column.desc() if descends else column for column in place))
    is_scan = status == "open" and not (asked.search or asked.reviewer)
    parts = _queues(store, asked, query) if is_scan else [query]
    rows = [row for part in parts for row in store.database.all(part.limit(limit + 1))]
    rows.sort(key=lambda row: (getattr(row, by), row.id), reverse=descends)
    more = f"{getattr(rows[limit - 1], by)!r}_{rows[limit - 1].id}" if len(rows) > limit else None
    return rows[:limit], more


def claim(
    store: Store, reviewer: str, seconds: float, asked: Search, skipped: Sequence[str] = ()
) -> Row | None:
    """The first open case that no one holds. Deferred ones come first: a pipeline waits."""
    kinds: list[Kind] = [asked.kind] if asked.kind else ["deferred", "audit"]
    for kind in kinds:
        wanted = Search(kind=kind, model=asked.model, order=asked.order)
        while found := find(store, wanted, CANDIDATES, _is_free(), cases.c.id.not_in(skipped))[0]:
            for row in found:
                if (held := _lease(store, row.id, reviewer, seconds, _is_free())) is not None:
                    return held
    return None


def hold(store: Store, identifier: str, reviewer: str, seconds: float) -> Row:
    """Takes or renews the lease unless another has it, and gives the case as it then is."""
    case, may = store.get(identifier), sa.or_(_is_free(), cases.c.reviewer == reviewer)
    return _lease(store, identifier, reviewer, seconds, may) or store.get(case.id)


def release(store: Store, reviewer: str, identifier: str | None = None) -> None:
    """Of that case, or of all that the reviewer holds."""
    held = sa.update(cases).where(is_open, cases.c.reviewer == reviewer)
    held = held if identifier is None else held.where(cases.c.id == identifier)
    with store.database.writing() as connection:
        connection.execute(held.values(reviewer=None, lease_until=None))


def _lease(store: Store, identifier: str, reviewer: str, seconds: float, may: Any) -> Row | None:
    lease = sa.update(cases).where(cases.c.id == identifier, is_open, may)
    lease = lease.values(reviewer=reviewer, lease_until=time.time() + seconds)
    with store.database.writing() as connection:
        return connection.execute(lease.returning(cases)).one_or_none()


def _is_free() -> sa.ColumnElement[bool]:
    return sa.func.coalesce(cases.c.lease_until, 0) < time.time()


def _conditions(asked: Search, status: Status) -> Iterator[sa.ColumnElement[bool]]:
    if asked.search:
        text = key_text(asked.search.strip()) or ""
        keys = sa.select(cases.c.id, cases.c.key).where(cases.c.key >= text).order_by(cases.c.key)
        near = keys.limit(MOST_MATCHES).subquery()
        matches = sa.select(near.c.id).where(sa.func.substr(near.c.key, 1, len(text)) == text)
        yield cases.c.id.in_(matches.union(sa.select(sa.literal(text))))
    if status == "held":
        # As a subquery, so that the database starts from the few that are held.
        held = sa.select(cases.c.id).where(cases.c.lease_until >= time.time()).correlate(None)
        yield cases.c.id.in_(held)
    elif status != "any":
        yield is_open if status == "open" else ~is_open
    if status not in ("open", "held", "closed", "any"):
        yield cases.c.status == status
    if asked.kind is not None:
        yield cases.c.deferred == (asked.kind == "deferred")
    for name in ("model", "reviewer"):
        if (value := getattr(asked, name)) is not None:
            yield cases.c[name] == value


def _queues(store: Store, asked: Search, query: Query) -> Iterator[Query]:
    """The indexes order each model's deferred cases and audits apart."""
    for name in {row.name for row in store.versions() if asked.model in (None, row.name)}:
        for deferred in (True, False) if asked.kind is None else (asked.kind == "deferred",):
            yield query.where(cases.c.model == name, cases.c.deferred == deferred)


def _read_cursor(text: str) -> tuple[float, str]:
    value, _, identifier = text.partition("_")
    try:
        return float(value), identifier
    except ValueError:
        raise DemurError("after must be the cursor that the last page gave") from None
