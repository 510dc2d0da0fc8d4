"""Progress on standard error: a bar in a terminal, and an occasional line in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from demur.keywords import spelling

Advance = Callable[[float], None]
LOG_SECONDS, NOTICES_SHOWN = 5, 12


def notice(text: str, quiet: bool) -> None:
    if not quiet:
        print(spelling.get()(text), file=sys.stderr, flush=True)


def say_some(notices: Sequence[str], say: Callable[[str], None]) -> None:
    """A wide table, or a folder of files, can have thousands of one kind."""
    for notice in notices[:NOTICES_SHOWN]:
        say(notice)
    if len(notices) > NOTICES_SHOWN:
        say(f"And {len(notices) - NOTICES_SHOWN:,} more like that.")


@contextlib.contextmanager
def progress_bar(title: str, quiet: bool) -> Iterator[Advance]:
    """Yields a function that takes the share done."""
    if quiet or not sys.stderr.isatty():
        started = last = time.monotonic()

        def log(done: float) -> None:
            nonlocal last
            if time.monotonic() - last > max(LOG_SECONDS, (last - started) / 10):
                last = time.monotonic()
                notice(f"{title}: {done:.0%}", quiet)

        yield log
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=1)
        yield lambda done: bar.update(task, completed=done)
