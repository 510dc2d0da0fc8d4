"""Keeps each served version's monitor and counts in step with the database."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import msgspec
from prometheus_client.core import GaugeMetricFamily

from demur.manifest import Manifest
from demur.model import Model
from demur.service.errors import StoreUnavailable
from demur.service.logs import log, with_fields
from demur.service.outcomes import trend
from demur.service.outcomes.monitor import Live, Monitor
from demur.service.reviews.health import Health
from demur.service.reviews.schema import Version
from demur.service.reviews.store import Store

POLL_SECONDS = 0.5
COUNTS = "predictions", "deferred", "adjusted"
REPORTING = "Answers are not adjusted, because the service runs with --on-drift report."
GAUGES = {
    "drift_alarm": "1 while outcomes refute a promise.",
    "drift_adjusted": "1 while answers are adjusted from outcomes.",
    "outcomes": "Predictions that have an outcome.",
    "outcomes_fair": "1 if the latest outcomes answer most of their period's predictions.",
    "outcome_risk": "Share of the latest accepted outcomes that missed the tolerance.",
}


class Watch:
    def __init__(self, store: Store, health: Health, adapts: bool) -> None:
        self._store, self._health, self._adapts = store, health, adapts
        self._live: dict[Version, Live] = {}
        self._models: dict[Version, Manifest] = {}
        # The others may all be busy, and an alarm must not wait for them.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="demur-monitors")

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def follow(self, model: Model) -> Live:
        """Call it before the model answers. It blocks, and its result stays up to date."""
        live = self._live.setdefault(
            identity := (model.name, model.version), Live(Monitor(*identity))
        )
        self._models[identity] = model.manifest
        with contextlib.suppress(StoreUnavailable):
            self.update(self._store.outcomes.monitors([identity]))
        return live

    def of(self, model: Model) -> Monitor:
        return self.as_served(self._live[model.name, model.version].monitor)

    def as_served(self, monitor: Monitor) -> Monitor:
        if self._adapts or not monitor.alarm:
            return monitor
        return msgspec.structs.replace(monitor, adjustment=None, note=REPORTING)

    async def poll(self) -> None:
        loop, read = asyncio.get_running_loop(), self._store.outcomes.monitors
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                self.update(await loop.run_in_executor(self._thread, read, list(self._live)))
            except StoreUnavailable as error:
                self._health.failed(error)

    async def store_counts(self, call: Callable[..., Awaitable[None]]) -> None:
        """`call` runs a function that uses the store. Counts that it fails to store are kept."""
        for identity, live in list(self._live.items()):
            if (counts := {name: getattr(live, name) for name in COUNTS})["predictions"]:
                _add_counts(live, counts, -1)
                try:
                    await call(self._write_counts, identity, counts)
                except StoreUnavailable:
                    _add_counts(live, counts, 1)

    def _write_counts(self, identity: Version, counts: dict[str, int]) -> None:
        self._store.register(*identity, self._models[identity])
        with (database := self._store.database).writing() as connection:
            trend.add(database, connection, identity, [counts | {"minute": int(time.time() // 60)}])

    def update(self, monitors: Iterable[Monitor]) -> None:
        for new in monitors:
            live = self._live.get((new.model, new.version))
            if live is not None and new.revision > (old := live.monitor).revision:
                live.monitor = new
                _log_change(self.as_served(old), self.as_served(new))

    def metrics(self) -> Iterator[GaugeMetricFamily]:
        labels, monitors = (
            ["model", "version"],
            [self.as_served(live.monitor) for live in self._live.values()],
        )
        gauges = [
            GaugeMetricFamily(f"demur_{n}", about, labels=labels) for n, about in GAUGES.items()
        ]
        about = "Share of the latest outcomes inside the interval that was served."
        coverage = GaugeMetricFamily("demur_outcome_coverage", about, labels=[*labels, "target"])
        for monitor in monitors:
            flags = bool(monitor.alarm), monitor.adjustment is not None
            values = *flags, monitor.outcomes, monitor.fair, monitor.risk
            for gauge, value in zip(gauges, values, strict=True):
                if value is not None:
                    gauge.add_metric([monitor.model, monitor.version], value)
            for target, share in monitor.coverage.items():
                if share is not None:
                    coverage.add_metric([monitor.model, monitor.version, target], share)
        yield from (*gauges, coverage)


def _add_counts(live: Live, counts: dict[str, int], sign: int) -> None:
    for name, count in counts.items():
        setattr(live, name, getattr(live, name) + sign * count)


def _log_change(old: Monitor, new: Monitor) -> None:
    fields = {"model": new.model, "version": new.version}
    if new.alarm and (new.alarm, new.note) != (old.alarm, old.note):
        action = new.note or "Answers now follow the latest outcomes."
        fields |= {"refuted": ", ".join(new.alarm), "action": action}
        log.warning("Drift alarm: outcomes refute the model's promise", extra=with_fields(**fields))
    elif old.alarm and not new.alarm:
        log.info("The drift alarm has ended", extra=with_fields(**fields))
