"""Review database format 2: outcomes, replaced decisions, sessions, and a queue to search."""

import json
from typing import Any

import numpy as np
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
    totals = "predictions", "deferred", "adjusted", "outcomes", "covered", "trials", "missed"
    _by_version(
        "minutes",
        sa.Column("minute", sa.BigInteger, primary_key=True),
        *(sa.Column(name, sa.Double, nullable=False) for name in totals),
    )
    op.create_table(
        "sessions",
        sa.Column("token", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("reviewer", "key")),
        sa.Column("expires", sa.Double, nullable=False),
    )
    op.add_column("cases", sa.Column("uncertainty", sa.Double, nullable=False, server_default="0"))
    op.drop_index("cases_open", "cases")
    _fill_uncertainty()
    for name, condition, columns in (
        ("cases_open", "decided IS NULL", "model deferred created id"),
        ("cases_uncertain", "decided IS NULL", "model deferred uncertainty id"),
        ("cases_held", "lease_until IS NOT NULL", "lease_until"),
        ("cases_reviewer", "reviewer IS NOT NULL", "reviewer decided"),
        ("outcomes_audits", "audit IS NOT NULL", "model version audit"),
    ):
        table, where = name.partition("_")[0], sa.text(condition)
        op.create_index(name, table, columns.split(), sqlite_where=where, postgresql_where=where)


def _fill_uncertainty() -> None:
    read = sa.text("SELECT id, answer FROM cases WHERE deferred AND id > :id ORDER BY id LIMIT 100")
    write = sa.text("UPDATE cases SET uncertainty = :uncertainty WHERE id = :id")
    connection, last = op.get_bind(), ""
    while found := connection.execute(read, {"id": last}).all():
        rows = []
        for last, text in found:
            answer = json.loads(text)
            lower, upper = (np.array(answer.get(end), float) for end in ("lower", "upper"))
            with np.errstate(all="ignore"):
                half = np.nan_to_num(np.exp(np.log((upper - lower) / 2).mean()))
            rows.append({"id": last, "uncertainty": float(half)})
        connection.execute(write, rows)


def _by_version(name: str, *columns: sa.Column[Any]) -> None:
    identity = (sa.Column(part, sa.Text, primary_key=True) for part in ("model", "version"))
    op.create_table(name, *identity, *columns, sqlite_with_rowid=False)
