"""Review database format 1."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "models",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("version", sa.Text, primary_key=True),
        sa.Column("used", sa.Double, nullable=False),
        sa.Column("manifest", sa.Text, nullable=False),
    )
    op.create_table(
        "cases",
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
        sa.Column("instance", sa.Text, nullable=False),
        sa.Column("answer", sa.Text, nullable=False),
        sa.Column("label", sa.Text),
        sa.Column("value", sa.Text),
    )
    op.create_table(
        "images",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    feed = op.create_table("feed", sa.Column("position", sa.BigInteger, nullable=False))
    op.bulk_insert(feed, [{"position": 0}])
    for name, where, columns in (
        ("cases_open", sa.column("decided").is_(None), ["model", "deferred", "created"]),
        ("cases_closed", sa.column("decided").is_not(None), ["decided"]),
        ("cases_key", sa.column("key").is_not(None), ["key"]),
        ("cases_feed", sa.column("position").is_not(None), ["position"]),
        ("cases_audits", sa.column("audit") == sa.true(), ["model", "version", "created"]),
    ):
        op.create_index(name, "cases", columns, sqlite_where=where, postgresql_where=where)
