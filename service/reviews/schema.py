"""The tables as they are today. A change here needs a migration."""

from typing import Any

import sqlalchemy as sa

metadata = sa.MetaData()
Version = tuple[str, str]
"""A model's name and its version."""

models = sa.Table(
    "models",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("version", sa.Text, primary_key=True),
    sa.Column("used", sa.Double, nullable=False),
    sa.Column("manifest", sa.Text, nullable=False),
    sa.Column("predictions", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("audits", sa.BigInteger, nullable=False, server_default="0"),
)

# Times are seconds since 1970. A case is open until it has a `decided` time.
cases = sa.Table(
    "cases",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("version", sa.Text, nullable=False),
    sa.Column("created", sa.Double, nullable=False),
    sa.Column("key", sa.Text),
    sa.Column("deferred", sa.Boolean, nullable=False),
    sa.Column("audit", sa.Boolean, nullable=False),
    sa.Column("status", sa.Text, nullable=False, server_default="open"),
    sa.Column("reviewer", sa.Text),
    sa.Column("lease_until", sa.Double),
    sa.Column("decided", sa.Double),
    sa.Column("position", sa.BigInteger),
    sa.Column("score", sa.Text),
    sa.Column("note", sa.Text),
    # Last, because SQLite reads through a row's earlier columns to reach a later one.
    sa.Column("instance", sa.Text, nullable=False),
    sa.Column("answer", sa.Text, nullable=False),
    sa.Column("label", sa.Text),
    sa.Column("value", sa.Text),
    sa.Column("uncertainty", sa.Double, nullable=False, server_default="0"),
)

# Decisions that a later one replaced.
history = sa.Table(
    "history",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("decided", sa.Double, primary_key=True),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("reviewer", sa.Text),
    sa.Column("note", sa.Text),
    sa.Column("value", sa.Text),
)

images = sa.Table(
    "images",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("content", sa.LargeBinary, nullable=False),
)

# One row. A decision holds its lock until it commits, so positions appear in order.
feed = sa.Table("feed", metadata, sa.Column("position", sa.BigInteger, nullable=False))


def named(version: Version) -> dict[str, str]:
    return {"model": version[0], "version": version[1]}


def _by_version(name: str, *columns: sa.Column[Any]) -> sa.Table:
    identity = (sa.Column(part, sa.Text, primary_key=True) for part in ("model", "version"))
    return sa.Table(name, metadata, *identity, *columns, sqlite_with_rowid=False)


# Those that have a key or are audits. `number` counts all of a version's predictions, so that it
# shows what share of a period has outcomes. `audit` counts its audits.
predictions = _by_version(
    "predictions",
    sa.Column("number", sa.BigInteger, primary_key=True),
    sa.Column("audit", sa.BigInteger),
    sa.Column("key", sa.Text, nullable=False),
    sa.Column("created", sa.Double, nullable=False),
    sa.Column("reason", sa.Text),
    sa.Column("adjustment", sa.Text),
    sa.Column("numbers", sa.Text),
)

outcomes = _by_version(
    "outcomes",
    sa.Column("number", sa.BigInteger, primary_key=True),
    sa.Column("audit", sa.BigInteger),
    sa.Column("received", sa.Double, nullable=False),
    sa.Column("real", sa.Boolean, nullable=False),
    sa.Column("repeat", sa.Boolean, nullable=False),
    sa.Column("finding", sa.Text, nullable=False),
    sa.Column("label", sa.Text, nullable=False),
)

# Sums by the minute of the prediction, for the chart over time.
TOTALS = "predictions", "deferred", "adjusted", "outcomes", "covered", "trials", "missed"
minutes = _by_version(
    "minutes",
    sa.Column("minute", sa.BigInteger, primary_key=True),
    *(sa.Column(name, sa.Double, nullable=False) for name in TOTALS),
)

monitors = _by_version("monitors", sa.Column("state", sa.Text, nullable=False))

# The token and the review key are hashes.
sessions = sa.Table(
    "sessions",
    metadata,
    sa.Column("token", sa.Text, primary_key=True),
    sa.Column("reviewer", sa.Text, nullable=False),
    sa.Column("key", sa.Text, nullable=False),
    sa.Column("expires", sa.Double, nullable=False),
)

is_open = cases.c.decided.is_(None)
is_audit = cases.c.audit == sa.true()


def _index(name: str, where: sa.ColumnElement[bool], *columns: str) -> None:
    on = (metadata.tables[name.partition("_")[0]].c[column] for column in columns)
    sa.Index(name, *on, sqlite_where=where, postgresql_where=where)


_index("cases_open", is_open, "model", "deferred", "created", "id")
_index("cases_uncertain", is_open, "model", "deferred", "uncertainty", "id")
_index("cases_held", cases.c.lease_until.is_not(None), "lease_until")
_index("cases_reviewer", cases.c.reviewer.is_not(None), "reviewer", "decided")
_index("cases_closed", cases.c.decided.is_not(None), "decided")
_index("cases_key", cases.c.key.is_not(None), "key")
_index("cases_feed", cases.c.position.is_not(None), "position")
_index("cases_audits", is_audit, "model", "version", "created")
_index("outcomes_audits", outcomes.c.audit.is_not(None), "model", "version", "audit")
sa.Index("predictions_key", predictions.c.key)
