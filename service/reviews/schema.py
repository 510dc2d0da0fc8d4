"""The tables as they are today. A change here needs a migration."""

import sqlalchemy as sa

metadata = sa.MetaData()

models = sa.Table(
    "models",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("version", sa.Text, primary_key=True),
    sa.Column("used", sa.Double, nullable=False),
    sa.Column("manifest", sa.Text, nullable=False),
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
)

images = sa.Table(
    "images",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("content", sa.LargeBinary, nullable=False),
)

# One row. A decision holds its lock until it commits, so positions appear in order.
feed = sa.Table("feed", metadata, sa.Column("position", sa.BigInteger, nullable=False))

is_open = cases.c.decided.is_(None)
is_audit = cases.c.audit == sa.true()


def _index(name: str, where: sa.ColumnElement[bool], *columns: str) -> None:
    on = (cases.c[column] for column in columns)
    sa.Index(name, *on, sqlite_where=where, postgresql_where=where)


_index("cases_open", is_open, "model", "deferred", "created")
_index("cases_closed", cases.c.decided.is_not(None), "decided")
_index("cases_key", cases.c.key.is_not(None), "key")
_index("cases_feed", cases.c.position.is_not(None), "position")
_index("cases_audits", is_audit, "model", "version", "created")
