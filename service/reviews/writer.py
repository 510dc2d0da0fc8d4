"""The event loop's side of the queue: commits in groups, on threads, and replies afterwards."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from demur.errors import DemurError
from demur.io.tables.cells import DAY
from demur.model import Model
from demur.service.errors import Overloaded, StoreUnavailable
from demur.service.jobs import Job, error_reply
from demur.service.logs import log, with_fields
from demur.service.reviews.audits import Summary, measure
from demur.service.reviews.store import Store
from demur.service.settings import Settings

Result = TypeVar("Result")
TIMEOUT_SECONDS, SCRAPE_SECONDS, PURGE_SECONDS = 10, 2, 600
# Counting a large queue takes time, so it gets at most this share of it.
COUNTING_SHARE, QUICK_SECONDS = 0.05, 0.1
UNAVAILABLE = "the review store is unavailable; retry shortly"


class Pending(NamedTuple):
    model: Model
    jobs: list[Job]
    reply: Callable[[list[Job]], None]
    size: int


class ReviewWriter:
    def __init__(self, settings: Settings) -> None:
        if settings.audit_share and settings.retention_days <= settings.audit_due_days:
            raise DemurError(
                "--retention-days must be above --audit-due-days, or overdue audits would not count"
            )
        self.settings, self.store = settings, Store(settings.reviews or "")
        self.is_up, self.stored, self.lost_audits = True, 0, 0
        self._commit_thread = ThreadPoolExecutor(1, thread_name_prefix="demur-commit")
        self._helpers = ThreadPoolExecutor(4, thread_name_prefix="demur-reviews")
        self._waiting: list[Pending] = []
        self._committing: list[Pending] | None = None
        self._bytes, self._stalled = 0, False
        self._counting: asyncio.Future[Summary | None] | None = None
        self._counted: Summary | None = None
        self._count_again = 0.0

    def close(self) -> None:
        for threads in (self._commit_thread, self._helpers):
            threads.shutdown(wait=False, cancel_futures=True)
        self.store.close()

    def submit(self, model: Model, jobs: list[Job], reply: Callable[[list[Job]], None]) -> None:
        """Calls `reply` once the jobs' cases are committed, or once they have a 503 instead."""
        size = sum(len(job.body) + len(job.reply.body if job.reply else b"") for job in jobs)
        waiting = Pending(model, jobs, reply, size)
        if self._stalled:
            self._fail([waiting], StoreUnavailable(UNAVAILABLE))
        elif self._bytes > self.settings.max_queue_mb * 2**20:
            self._fail([waiting], Overloaded("the review store is behind; retry shortly"))
        else:
            self._bytes += size
            self._waiting.append(waiting)
            self._commit()

    async def call(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Runs a function that uses the store. Why the store failed is only for the log."""
        running = asyncio.get_running_loop().run_in_executor(self._helpers, work, *arguments)
        try:
            return await asyncio.wait_for(running, TIMEOUT_SECONDS)
        except (StoreUnavailable, TimeoutError) as error:
            self._set_health(error)
            raise StoreUnavailable(UNAVAILABLE) from None

    async def summary(self) -> Summary | None:
        """The backlog and what the audits show, or None if the store does not say in time."""
        stale = time.monotonic() > self._count_again
        if self._counting is None or (self._counting.done() and stale):
            self._counting = asyncio.ensure_future(self._count())
        await asyncio.wait([self._counting], timeout=SCRAPE_SECONDS)
        return self._counting.result() if self._counting.done() else self._counted

    async def metrics(self) -> list[Metric]:
        summary = await self.summary()
        return [
            GaugeMetricFamily("demur_review_store_up", "0 while it fails.", self.is_up),
            CounterMetricFamily(
                "demur_review_cases", "Cases that this replica stored.", self.stored
            ),
            CounterMetricFamily("demur_audits_lost", "Not stored, in an outage.", self.lost_audits),
            *(summary.metrics() if summary else ()),
        ]

    async def purge_expired(self) -> None:
        kept = self.settings.retention_days * DAY
        while True:
            with contextlib.suppress(StoreUnavailable):
                while await self.call(self.store.purge, time.time() - kept):
                    pass
            await asyncio.sleep(min(PURGE_SECONDS, max(1, kept / 10)))

    async def _count(self) -> Summary | None:
        started, settings = time.monotonic(), self.settings
        days = settings.retention_days * DAY, settings.audit_due_days * DAY
        try:
            self._counted = await self.call(measure, self.store, *days)
            took = time.monotonic() - started
            self._count_again = started + took / COUNTING_SHARE * (took > QUICK_SECONDS)
            # A store that can be read may still be full, so only a write shows that it is back.
            if not (self.is_up or self._stalled):
                await self.call(self.store.prove_writable)
                self._set_health(None)
        except StoreUnavailable:
            self._counted = None
        return self._counted

    def _commit(self) -> None:
        if self._committing is None and self._waiting:
            self._committing, self._waiting = self._waiting, []
            loop = asyncio.get_running_loop()
            work = loop.run_in_executor(self._commit_thread, self._write, list(self._committing))
            timer = loop.call_later(TIMEOUT_SECONDS, self._timed_out)
            work.add_done_callback(functools.partial(self._committed, timer))

    def _write(self, group: list[Pending]) -> int:
        for model in {waiting.model for waiting in group}:
            self.store.register(model.name, model.version, model.manifest)
        jobs = [job for waiting in group for job in waiting.jobs]
        new = [case for job in jobs for case in job.cases or ()]
        images = {name: file for job in jobs for name, file in (job.images or {}).items()}
        self.store.add(new, images)
        return len(new)

    def _committed(self, timer: asyncio.TimerHandle, work: asyncio.Future[int]) -> None:
        timer.cancel()
        group, self._committing, self._stalled = self._committing or [], None, False
        self._bytes -= sum(waiting.size for waiting in group)
        self._commit()
        self._set_health(error := work.exception())
        if error is not None:
            self._fail(group, StoreUnavailable(UNAVAILABLE))
            return
        self.stored += work.result()
        for waiting in group:
            waiting.reply(waiting.jobs)

    def _timed_out(self) -> None:
        """The write may yet commit. A retry under the same Idempotency-Key then adds nothing."""
        group = [*(self._committing or []), *self._waiting]
        self._committing, self._waiting, self._bytes, self._stalled = [], [], 0, True
        self._set_health(TimeoutError())
        self._fail(group, StoreUnavailable(UNAVAILABLE))

    def _fail(self, group: list[Pending], error: DemurError) -> None:
        """No caller was promised an audit, so a request with nothing deferred is answered."""
        for waiting in group:
            for job in waiting.jobs:
                if any(case.deferred for case in job.cases or ()):
                    job.reply = error_reply(error)
                else:
                    self.lost_audits += len(job.cases or ())
            waiting.reply(waiting.jobs)

    def _set_health(self, error: BaseException | None) -> None:
        if error is None and not self.is_up:
            log.info("The review store is back")
        elif error is not None and self.is_up:
            why = str(error) if isinstance(error, StoreUnavailable) else type(error).__name__
            log.error("The review store is unavailable", extra=with_fields(why=why))
        self.is_up = error is None
