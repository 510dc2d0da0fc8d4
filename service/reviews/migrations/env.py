"""Alembic runs this, on the connection and inside the transaction that it is given."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="demur_schema")
context.run_migrations()
