"""Keeps the garbage collector from walking torch's million objects again and again."""

import contextlib
import gc
from collections.abc import Iterator

# Young cycles are collected as often as ever. Python's own value is 10.
YOUNG_PER_FULL = 1_000


@contextlib.contextmanager
def few_full_collections() -> Iterator[None]:
    """For work that makes many objects which last, such as an import or an export."""
    before = gc.get_threshold()
    gc.set_threshold(*before[:2], YOUNG_PER_FULL)
    try:
        yield
    finally:
        gc.set_threshold(*before)
