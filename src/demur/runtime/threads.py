"""Work on other threads, for code that releases the interpreter's lock."""

import collections
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from demur.runtime.environment import cpu_limit

Item = TypeVar("Item")
Result = TypeVar("Result")
_NAME = "demur-core"


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map` over the cores. Nested, it stays on its thread: waiting there could deadlock."""
    if min(len(items), cpu_limit()) < 2 or threading.current_thread().name.startswith(_NAME):
        return list(map(work, items))
    return list(_pool().map(work, items))


def ahead(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, with the next two results under way while the caller uses one."""
    with ThreadPoolExecutor(2) as pool:
        pending: collections.deque[Future[Result]] = collections.deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cpu_limit(), thread_name_prefix=_NAME)
