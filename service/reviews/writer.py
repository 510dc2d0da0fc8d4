"""The event loop's side of the store: runs its work on threads, and replies afterwards."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from demur.errors import DemurError
from demur.io.tables.cells import DAY
from demur.model import Model
from demur.service.errors import StoreUnavailable
from demur.service.jobs import Job
from demur.service.outcomes.watch import Watch
from demur.service.reviews.audits import Summary, measure
from demur.service.reviews.commits import DeferralCommits, KeptCommits, Reply
from demur.service.reviews.health import Health
from demur.service.reviews.store import Store
from demur.service.settings import Settings

Result = TypeVar("Result")
QUEUE_SECONDS, SCRAPE_SECONDS, PURGE_SECONDS, COUNTS_SECONDS = 10, 2, 600, 5
# Counting a large queue takes time, so it gets at most this share of it.
COUNTING_SHARE, QUICK_SECONDS = 0.05, 0.1


class ReviewWriter:
    def __init__(self, settings: Settings) -> None:
        if settings.audit_share and settings.retention_days <= settings.audit_due_days:
            raise DemurError(
                "--retention-days must be above --audit-due-days, or overdue audits would not count"
            )
        self.settings, self.store, self.health = settings, Store(settings.reviews or ""), Health()
        self.watch = Watch(self.store, self.health, settings.on_drift == "adapt")
        most_bytes = settings.max_queue_mb * 2**20
        self.kept = KeptCommits(self.store, self.health, most_bytes)
        self._deferrals = DeferralCommits(self.store, self.health, most_bytes, self.kept)
        self._helpers = ThreadPoolExecutor(4, thread_name_prefix="demur-reviews")
        self._counting: asyncio.Future[Summary | None] | None = None
        self._counted: Summary | None = None
        self._count_again = 0.0

    def close(self) -> None:
        self._helpers.shutdown(wait=False, cancel_futures=True)
        for part in (self.watch, self._deferrals, self.kept, self.store):
            part.close()

    def submit(self, model: Model, jobs: list[Job], reply: Reply) -> list[Job]:
        """Returns the jobs that can be answered now. It calls `reply` for the rest, later."""
        ready: list[Job] = []
        others: list[Job] = []
        deferring = []
        for job in jobs:
            if job.request is not None and job.request.review_ids and job.cases:
                deferring.append(job)
            else:
                (others if job.kept or job.cases else ready).append(job)
        if deferring:
            self._deferrals.submit(model, deferring, reply)
        return ready + self.kept.submit(model, others, reply) if others else ready

    async def call(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Runs a function that uses the store, which then holds what this replica has answered."""
        if self.health.is_up:
            await self.kept.flushed()
        running = self._helpers.submit(work, *arguments)
        try:
            await asyncio.wait([result := asyncio.wrap_future(running)], timeout=QUEUE_SECONDS)
            # Once it has begun it may commit, so only the store's own limits can end it.
            if running.cancel():
                raise StoreUnavailable("the review database is too slow")
            return await result
        except StoreUnavailable as error:
            raise self.health.failed(error) from None

    async def summary(self) -> Summary | None:
        """The backlog and what the audits show, or None if the store does not say in time."""
        stale = time.monotonic() > self._count_again
        if self._counting is None or (self._counting.done() and stale):
            self._counting = asyncio.ensure_future(self._count())
        await asyncio.wait([self._counting], timeout=SCRAPE_SECONDS)
        return self._counting.result() if self._counting.done() else self._counted

    async def metrics(self) -> list[Metric]:
        summary, kept = await self.summary(), self.kept
        counts = {
            "review_cases": ("Cases that this replica stored.", self._deferrals.cases + kept.cases),
            "audits_lost": ("Not stored, in an outage.", kept.lost_audits),
            "keyed_predictions_lost": ("Not stored, in a long outage.", kept.lost_predictions),
        }
        return [
            GaugeMetricFamily("demur_review_store_up", "0 while it fails.", self.health.is_up),
            *(CounterMetricFamily(f"demur_{name}", *count) for name, count in counts.items()),
            *self.watch.metrics(),
            *(summary.metrics() if summary else ()),
        ]

    async def maintain(self) -> None:
        """The work that no request asks for. It runs until it is cancelled."""
        await asyncio.gather(self._purge(), self._store_counts(), self.watch.poll())

    async def _store_counts(self) -> None:
        while True:
            await asyncio.sleep(COUNTS_SECONDS)
            await self.watch.store_counts(self.call)

    async def _purge(self) -> None:
        kept = self.settings.retention_days * DAY
        while True:
            with contextlib.suppress(StoreUnavailable):
                while await self.call(self.store.purge, time.time() - kept):
                    pass
            await asyncio.sleep(min(PURGE_SECONDS, max(1, kept / 10)))

    async def _count(self) -> Summary | None:
        started, settings = time.monotonic(), self.settings
        days = settings.retention_days * DAY, settings.audit_due_days * DAY
        await self.kept.flushed()
        try:
            self._counted = await self.call(measure, self.store, *days)
            self._counted.outcomes = list(map(self.watch.as_served, self._counted.outcomes))
            took = time.monotonic() - started
            self._count_again = started + took / COUNTING_SHARE * (took > QUICK_SECONDS)
            # A store that can be read may still be full, so only a write shows that it is back.
            if not self.health.is_up:
                await self.call(self.store.prove_writable)
                self.health.worked()
        except StoreUnavailable:
            self._counted = None
        return self._counted
