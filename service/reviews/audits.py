"""The backlog, and the figures that the audits give, with their bounds."""

import functools
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from prometheus_client.core import GaugeMetricFamily

from demur.manifest import Manifest
from demur.service.outcomes.monitor import Monitor
from demur.service.reviews.database import Row
from demur.service.reviews.schema import Version
from demur.service.reviews.store import Store

LATEST_VERSIONS = 4
# Two-sided 95%.
DEVIATIONS = 1.96


class Score(msgspec.Struct):
    """One audit against its real value. Lists are by target, over any joints or pixels."""

    covered: list[float | None]
    error: list[float | None]
    missed: float


class Bounded(msgspec.Struct):
    estimate: float | None
    lower: float | None
    upper: float | None


class Audited(msgspec.Struct):
    model: str
    version: str
    labelled: int
    unanswered: int
    """Overdue or likely to be, rejected or cancelled. The bounds allow for any outcome of these."""
    level: float
    coverage: dict[str, Bounded]
    coverage_accepted: dict[str, Bounded]
    signed_error: dict[str, Bounded]
    """Prediction less truth, among accepted cases."""
    risk: Bounded
    """The share of accepted cases outside the tolerance or, without one, the interval."""
    promised_risk: float | None
    broken: bool
    """The alarm of its outcomes is raised."""


class Queue(msgspec.Struct):
    model: str
    kind: str
    open: int
    oldest_seconds: float


class Summary(msgspec.Struct):
    queues: list[Queue]
    audits: list[Audited]
    outcomes: list[Monitor]

    def metrics(self) -> Iterator[GaugeMetricFamily]:
        def gauge(name: str, meaning: str, labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"demur_{name}", meaning, labels=labels.split())

        backlog = gauge("review_backlog", "Open cases.", "model kind")
        oldest = gauge("review_oldest_seconds", "The age of the oldest open case.", "model kind")
        for queue in self.queues:
            backlog.add_metric([queue.model, queue.kind], queue.open)
            oldest.add_metric([queue.model, queue.kind], queue.oldest_seconds)
        counts = gauge("audits", "Audits behind the live figures.", "model version state")
        broken = gauge("audit_promise_broken", "1 while the alarm is raised.", "model version")
        risk = gauge("audit_risk", "Accepted audits that missed.", "model version bound")
        by_target = {
            name: gauge(f"audit_{name}", "From audits alone.", "model version target bound")
            for name in ("coverage", "coverage_accepted", "signed_error")
        }
        for audited in self.audits:
            labels = [audited.model, audited.version]
            for state in ("labelled", "unanswered"):
                counts.add_metric([*labels, state], getattr(audited, state))
            broken.add_metric(labels, audited.broken)
            _add(risk, labels, audited.risk)
            for name, family in by_target.items():
                for target, bounded in getattr(audited, name).items():
                    _add(family, [*labels, target], bounded)
        yield from (backlog, oldest, counts, broken, risk, *by_target.values())


class Sample(NamedTuple):
    """The latest audits that are past their due time, closed before it, and still to come."""

    due: Sequence[Row]
    early: Sequence[Row]
    pending: Sequence[Row]

    def accepted(self) -> "Sample":
        return Sample(*([row for row in part if not row.deferred] for part in self))

    def scores(self) -> list[Score]:
        decode = msgspec.json.Decoder(Score).decode
        return [decode(row.score) for row in (*self.due, *self.early) if row.score]

    def unanswered(self) -> int:
        """With as many of the pending as the past suggests, or early labels would drown these."""
        overdue, dropped = (sum(not row.score for row in part) for part in (self.due, self.early))
        expected = round(len(self.early) * overdue / (len(self.due) - overdue + 1))
        return overdue + dropped + min(len(self.pending), expected)


def measure(store: Store, kept_seconds: float, due_seconds: float) -> Summary:
    now, versions = time.time(), store.versions()
    backlog = {(row.model, row.deferred): row for row in store.backlog()}
    queues = []
    for name in sorted({row.name for row in versions}):
        for kind, deferred in (("deferred", True), ("audit", False)):
            row = backlog.get((name, deferred))
            queues.append(Queue(name, kind, *((row.open, now - row.oldest) if row else (0, 0))))
    audits: list[Audited] = []
    shown = latest_versions(versions)
    monitors = {(m.model, m.version): m for m in store.outcomes.monitors(shown)}
    for identity in shown:
        latest = functools.partial(store.audits, *identity)
        # Open audits outlive retention, so older ones would be all the unanswered kind.
        due, recent = (now - kept_seconds, now - due_seconds), (now - due_seconds, math.inf)
        found = Sample(latest(due), latest(recent, closed=True), latest(recent, closed=False))
        if found.due or found.early:
            broken = identity in monitors and bool(monitors[identity].alarm)
            audits.append(_audited(*identity, store.manifest(*identity), found, broken))
    return Summary(queues, audits, [monitors[key] for key in shown if key in monitors])


def latest_versions(versions: Sequence[Row]) -> list[Version]:
    """The first few of each model."""
    return [
        (name, version)
        for at, (name, version) in enumerate(versions)
        if sum(row.name == name for row in versions[:at]) < LATEST_VERSIONS
    ]


def share_bounds(values: Sequence[float | None], unanswered: int) -> Bounded:
    """Wilson's interval, with the unanswered counted against it on either side."""
    known = [value for value in values if value is not None]
    if not (count := len(known) + unanswered):
        return Bounded(None, None, None)

    def bound(total: float, sign: int) -> float:
        # The half is the continuity correction, without which a few audits raise false alarms.
        total, square = min(max(total + sign / 2, 0), count), DEVIATIONS**2
        spread = DEVIATIONS * math.sqrt(total * (1 - total / count) + square / 4)
        return min(max((total + square / 2 + sign * spread) / (count + square), 0), 1)

    total = sum(known)
    estimate = total / len(known) if known else None
    return Bounded(estimate, bound(total, -1), bound(total + unanswered, 1))


def _mean_bounds(values: Sequence[float | None]) -> Bounded:
    """Of the labelled alone: an unanswered audit's error could be anything."""
    known = np.array([value for value in values if value is not None])
    if len(known) < 5:
        return Bounded(float(known.mean()) if len(known) else None, None, None)
    # Student's quantile, to the first order in 1 / n.
    half = (DEVIATIONS + 3 / (len(known) - 1)) * known.std(ddof=1) / math.sqrt(len(known))
    return Bounded(*(float(known.mean() + side * half) for side in (0, -1, 1)))


def _audited(name: str, version: str, manifest: Manifest, found: Sample, broken: bool) -> Audited:
    every, accepted = found.scores(), found.accepted().scores()
    unanswered, unanswered_accepted = found.unanswered(), found.accepted().unanswered()
    targets = list(enumerate(target.name for target in manifest.targets))

    def covered(scores: list[Score], missing: int) -> dict[str, Bounded]:
        return {n: share_bounds([s.covered[at] for s in scores], missing) for at, n in targets}

    coverage = covered(every, unanswered)
    risk = share_bounds([score.missed for score in accepted], unanswered_accepted)
    level = manifest.calibration.level if manifest.calibration else 0
    promised = manifest.policy.risk if manifest.policy else None
    return Audited(
        name,
        version,
        len(every),
        unanswered,
        level,
        coverage,
        covered(accepted, unanswered_accepted),
        {n: _mean_bounds([s.error[at] for s in accepted]) for at, n in targets},
        risk,
        promised,
        broken,
    )


def _add(family: GaugeMetricFamily, labels: list[str], bounded: Bounded) -> None:
    for bound, value in msgspec.structs.asdict(bounded).items():
        if value is not None:
            family.add_metric([*labels, bound], value)
