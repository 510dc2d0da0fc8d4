"""Who is signed in to the page. A session is in the database, so it ends on every replica."""

import hashlib
import secrets
import time
from collections.abc import Collection

import sqlalchemy as sa

from demur.service.reviews.database import Database
from demur.service.reviews.schema import sessions

SESSION_SECONDS = 12 * 3_600


def begin(database: Database, reviewer: str, key: bytes) -> str:
    """Gives the token for the cookie."""
    token, now = secrets.token_urlsafe(24), time.time()
    row = {"token": _hash(token), "reviewer": reviewer, "key": _hash(token, key)}
    with database.writing() as connection:
        connection.execute(sa.delete(sessions).where(sessions.c.expires < now))
        connection.execute(sa.insert(sessions), row | {"expires": now + SESSION_SECONDS})
    return token


def reviewer(database: Database, token: str, keys: Collection[bytes]) -> str | None:
    """None once the session has ended, or its key is no longer among the `keys`."""
    query = (
        sa.select(sessions).filter_by(token=_hash(token)).where(sessions.c.expires > time.time())
    )
    valid = {_hash(token, key) for key in keys or [b""]}
    return next((row.reviewer for row in database.all(query) if row.key in valid), None)


def end(database: Database, token: str) -> None:
    with database.writing() as connection:
        connection.execute(sa.delete(sessions).filter_by(token=_hash(token)))


def _hash(token: str, key: bytes = b"") -> str:
    return hashlib.sha256(token.encode(errors="replace") + b"\0" + key).hexdigest()
