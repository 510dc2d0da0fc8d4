"""Review database format 2: keyed predictions, outcomes, monitors and replaced decisions."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    for count in ("predictions", "audits"):
        op.add_column("models", sa.Column(count, sa.BigInteger, nullable=False, server_default="0"))
    op.create_table(
        "history",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("decided", sa.Double, primary_key=True),
        sa.Column("status", sa.Text, nullable=False),
        *(sa.Column(name, sa.Text) for name in ("reviewer", "note", "value")),
    )
    _by_version(
        "predictions",
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("audit", sa.BigInteger),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("created", sa.Double, nullable=False),
        *(sa.Column(name, sa.Text) for name in ("reason", "adjustment", "numbers")),
    )
    _by_version(
        "outcomes",
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("audit", sa.BigInteger),
        sa.Column("received", sa.Double, nullable=False),
        *(sa.Column(name, sa.Boolean, nullable=False) for name in ("real", "repeat")),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("finding", "label")),
    )
    _by_version("monitors", sa.Column("state", sa.Text, nullable=False))
    op.create_index("predictions_key", "predictions", ["key"])
    columns, where = ["model", "version", "audit"], sa.column("audit").is_not(None)
    op.create_index(
        "outcomes_audits", "outcomes", columns, sqlite_where=where, postgresql_where=where
    )


def _by_version(name: str, *columns: sa.Column[Any]) -> None:
    identity = (sa.Column(part, sa.Text, primary_key=True) for part in ("model", "version"))
    op.create_table(name, *identity, *columns, sqlite_with_rowid=False)
