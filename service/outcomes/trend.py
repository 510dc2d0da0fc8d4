"""Coverage, risk and the share deferred over time, from sums that are kept by the minute."""

import math
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
import sqlalchemy as sa

from demur.service.logs import moment
from demur.service.outcomes.evidence import Evidence, mean_of_known
from demur.service.reviews.database import Database
from demur.service.reviews.schema import TOTALS, Version, minutes, named

MOST_PERIODS = 40
LENGTHS = 1, 5, 15, 60, 360, 1_440, 10_080
"""Of a period, in minutes."""


class Period(msgspec.Struct):
    """Outcomes count for the period of their prediction."""

    start: str
    predictions: int
    outcomes: int
    deferred: float | None
    adjusted: float | None
    coverage: float | None
    risk: float | None


def add(
    database: Database,
    connection: sa.Connection,
    version: Version,
    rows: Sequence[Mapping[str, float]],
) -> None:
    """Each row has a `minute` and some of the totals."""
    insert = database.backend.insert(minutes)
    sums = {name: minutes.c[name] + insert.excluded[name] for name in TOTALS}
    upsert = insert.on_conflict_do_update(index_elements=list(minutes.primary_key), set_=sums)
    if rows:
        connection.execute(
            upsert, [{**named(version), **dict.fromkeys(TOTALS, 0), **r} for r in rows]
        )


def add_outcomes(
    database: Database,
    connection: sa.Connection,
    version: Version,
    changes: Sequence[tuple[Evidence, int]],
) -> None:
    """Each part is added with its sign."""
    for part, sign in changes:
        if not len(part := part.distinct()):
            continue
        starts, places = np.unique(part.minute, return_inverse=True)
        missed = np.where(part.accepted > 0, part.missed, np.nan)
        covered = 1 - mean_of_known(part.outside.sum(axis=1), axis=1)
        values = {"covered": covered, "outcomes": ~np.isnan(covered)}
        values |= {"missed": missed, "trials": ~np.isnan(missed)}
        sums = {name: sign * np.bincount(places, np.nan_to_num(v)) for name, v in values.items()}
        rows = [
            {"minute": int(minute)} | {name: float(total[at]) for name, total in sums.items()}
            for at, minute in enumerate(starts)
        ]
        add(database, connection, version, rows)


def periods(database: Database, version: Version) -> list[Period]:
    """They are of equal length and leave no gap."""
    ends = sa.select(sa.func.min(minutes.c.minute), sa.func.max(minutes.c.minute))
    ((first, last),) = database.all(ends.filter_by(**named(version)))
    if first is None:
        return []
    needed = math.ceil((last - first + 1) / MOST_PERIODS)
    length = next((length for length in LENGTHS if length >= needed), needed)
    place = (minutes.c.minute // sa.literal_column(str(length), sa.Integer)).label("place")
    sums = sa.select(place, *(sa.func.sum(minutes.c[name]) for name in TOTALS))
    found = {
        row[0]: row[1:] for row in database.all(sums.filter_by(**named(version)).group_by(place))
    }

    def period(at: int) -> Period:
        count, deferred, adjusted, outcomes, covered, trials, missed = found.get(at, [0] * 7)
        pairs = (deferred, count), (adjusted, count), (covered, outcomes), (missed, trials)
        shares = (part / whole if whole >= 1 else None for part, whole in pairs)
        return Period(moment(60 * at * length), round(count), round(outcomes), *shares)

    return list(map(period, range(first // length, last // length + 1)))
