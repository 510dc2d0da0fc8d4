"""Work on other threads, for code that releases the interpreter's lock."""

import collections
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from demur.runtime.environment import cpu_limit

Item = TypeVar("Item")
Result = TypeVar("Result")
_this_thread = threading.local()


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map` over the cores. Nested, it stays on its thread.

    The caller works through its own items, and idle threads help it. So it never waits for
    another caller's work, such as a large batch of another model.
    """
    threads = min(len(items), cpu_limit())
    if threads < 2 or getattr(_this_thread, "is_working", False):
        return list(map(work, items))
    waiting = collections.deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: dict[int, Exception] = {}

    def work_through() -> None:
        _this_thread.is_working = True
        try:
            while True:
                try:
                    at, item = waiting.popleft()
                except IndexError:
                    return
                try:
                    results[at] = work(item)
                except Exception as error:
                    errors[at] = error
                    return
        finally:
            waiting.clear()
            _this_thread.is_working = False

    helpers = [_helpers(os.getpid()).submit(work_through) for _ in range(threads - 1)]
    work_through()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    if errors:
        raise errors[min(errors)]
    return [results.pop(at) for at in range(len(items))]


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
def _helpers(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so each process has a pool of its own."""
    return ThreadPoolExecutor(cpu_limit() - 1, thread_name_prefix="demur-core")
