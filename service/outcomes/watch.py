"""Keeps this replica's copy of each served version's monitor in step with the database."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import msgspec
from prometheus_client.core import GaugeMetricFamily

from demur.model import Model
from demur.service.errors import StoreUnavailable
from demur.service.logs import log, with_fields
from demur.service.outcomes.monitor import Monitor
from demur.service.reviews.health import Health
from demur.service.reviews.store import Store

POLL_SECONDS = 0.5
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
        self._monitors: dict[tuple[str, str], Monitor] = {}
        # The others may all be busy, and an alarm must not wait for them.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="demur-monitors")

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def follow(self, model: Model) -> Mapping[tuple[str, str], Monitor]:
        """Call it before the model answers. It blocks, and its result stays up to date."""
        self._monitors.setdefault(identity := (model.name, model.version), Monitor(*identity))
        with contextlib.suppress(StoreUnavailable):
            self.update(self._store.outcomes.monitors([identity]))
        return self._monitors

    def of(self, model: Model) -> Monitor:
        return self.as_served(self._monitors[model.name, model.version])

    def as_served(self, monitor: Monitor) -> Monitor:
        if self._adapts or not monitor.alarm:
            return monitor
        return msgspec.structs.replace(monitor, adjustment=None, note=REPORTING)

    async def poll(self) -> None:
        loop, read = asyncio.get_running_loop(), self._store.outcomes.monitors
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                self.update(await loop.run_in_executor(self._thread, read, list(self._monitors)))
            except StoreUnavailable as error:
                self._health.failed(error)

    def update(self, monitors: Iterable[Monitor]) -> None:
        for new in monitors:
            old = self._monitors.get(identity := (new.model, new.version))
            if old is not None and new.revision > old.revision:
                self._monitors[identity] = new
                _log_change(self.as_served(old), self.as_served(new))

    def metrics(self) -> Iterator[GaugeMetricFamily]:
        labels, monitors = ["model", "version"], list(map(self.as_served, self._monitors.values()))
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


def _log_change(old: Monitor, new: Monitor) -> None:
    fields = {"model": new.model, "version": new.version}
    if new.alarm and (new.alarm, new.note) != (old.alarm, old.note):
        action = new.note or "Answers now follow the latest outcomes."
        fields |= {"refuted": ", ".join(new.alarm), "action": action}
        log.warning("Drift alarm: outcomes refute the model's promise", extra=with_fields(**fields))
    elif old.alarm and not new.alarm:
        log.info("The drift alarm has ended", extra=with_fields(**fields))
