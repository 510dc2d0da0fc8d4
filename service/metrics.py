"""Prometheus metrics. Only the event loop touches the counts, so they need no locks."""

import bisect
import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from demur.arrays import Floats
from demur.policy import REASONS

if TYPE_CHECKING:
    from demur.service.registry import Registry

SECONDS = [round(step * 10.0**power, 6) for power in range(-4, 2) for step in (1, 2.5, 5)]
SIZES = [2**power for power in range(17)]
NOVELTIES = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99]
# Counting arrays one at a time would cost a lone request more than its reply does.
MOST_UNCOUNTED = 32
LABELS = ["model", "sampling"]

HISTOGRAMS = {
    "request_duration_seconds": "From a request's last byte to its reply, for answered requests.",
    "inference_duration_seconds": "Time to encode, run and finish one batch.",
    "queue_wait_seconds": "From a request's last byte to the start of its batch.",
    "batch_size": "Instances in one batch.",
    "novelty": "Of each instance, without dry runs. Cases like the held-out ones spread evenly.",
}
COUNTERS = {
    "predictions": "Instances answered.",
    "dry_run_predictions": "Instances answered as a dry run. Their deferrals are not counted.",
    "abandoned_requests": "Requests dropped before inference because the caller had left.",
    "busy_seconds": "Time spent on batches. Its rate is the model's busy fraction.",
}


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self.total += value

    def observe_since(self, now: float, starts: Sequence[float]) -> None:
        """Observes `now` less each of the ascending starts: most batches fall in one bucket."""
        bucket = bisect.bisect_left(self._bounds, now - starts[0])
        if bucket == bisect.bisect_left(self._bounds, now - starts[-1]):
            self._counts[bucket] += len(starts)
        else:
            for start in starts:
                self._counts[bisect.bisect_left(self._bounds, now - start)] += 1
        self.total += now * len(starts) - sum(starts)

    def observe_all(self, values: Floats) -> None:
        values = values[~np.isnan(values)]
        counts = np.bincount(np.searchsorted(self._bounds, values), minlength=len(self._counts))
        self._counts = (counts + self._counts).tolist()
        self.total += float(values.sum())

    def buckets(self) -> list[tuple[str, float]]:
        names = [*map(floatToGoString, self._bounds), "+Inf"]
        return list(zip(names, itertools.accumulate(self._counts), strict=True))


class ModelMetrics:
    def __init__(self, labels: list[str]) -> None:
        self.labels = labels
        self.request_duration_seconds = Histogram(SECONDS)
        self.inference_duration_seconds = Histogram(SECONDS)
        self.queue_wait_seconds = Histogram(SECONDS)
        self.batch_size = Histogram(SIZES)
        self.novelty = Histogram(NOVELTIES)
        self._uncounted: list[Floats] = []
        self.predictions = self.dry_run_predictions = self.abandoned_requests = 0
        self.busy_seconds = 0.0
        self.by_code = [0] * len(REASONS)
        self.errors = collections.Counter(dict.fromkeys((400, 401, 413, 422, 429, 500, 503), 0))

    def observe_novelty(self, arrays: list[Floats], now: bool = False) -> None:
        self._uncounted += arrays
        if len(self._uncounted) > (0 if now else MOST_UNCOUNTED):
            self.novelty.observe_all(np.concatenate(self._uncounted))
            self._uncounted = []


@dataclass
class Scrape(Collector):
    registry: "Registry"
    unrouted_errors: Mapping[int, int]
    reviews: list[Metric]

    def collect(self) -> Iterator[Metric]:
        models = [batcher.metrics for batcher in self.registry.models.values()]
        for metrics in models:
            metrics.observe_novelty([], now=True)
        for name, meaning in HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"demur_{name}", meaning, labels=LABELS)
            for metrics in models:
                counts = getattr(metrics, name)
                histogram.add_metric(metrics.labels, counts.buckets(), counts.total)
            yield histogram
        for name, meaning in COUNTERS.items():
            counter = CounterMetricFamily(f"demur_{name}", meaning, labels=LABELS)
            for metrics in models:
                counter.add_metric(metrics.labels, getattr(metrics, name))
            yield counter

        by_reason, by_version = [*LABELS, "reason"], [*LABELS, "version", "method", "device"]
        deferred = CounterMetricFamily("demur_deferred", "Instances deferred.", labels=by_reason)
        errors = CounterMetricFamily("demur_errors", "Error replies.", labels=[*LABELS, "status"])
        queued = GaugeMetricFamily("demur_queue_bytes", "Requests waiting.", labels=LABELS)
        info = GaugeMetricFamily("demur_model_info", "Always 1.", labels=by_version)
        expected = GaugeMetricFamily("demur_expected_deferred_share", "Held out.", labels=LABELS)
        for batcher in self.registry.models.values():
            model, metrics, labels = batcher.model, batcher.metrics, batcher.metrics.labels
            for reason, count in zip(REASONS, metrics.by_code, strict=True):
                if reason:
                    deferred.add_metric([*labels, reason], count)
            for status, count in metrics.errors.items():
                errors.add_metric([*labels, str(status)], count)
            if (held_out := model.manifest.held_out) is not None:
                expected.add_metric(labels, held_out.deferred)
            queued.add_metric(labels, batcher.queued_bytes)
            info.add_metric([*labels, model.version, model.manifest.method, model.device], 1)
        for status, count in self.unrouted_errors.items():
            errors.add_metric(["", "", str(status)], count)
        reloads = CounterMetricFamily("demur_model_reloads", "Changed files.", labels=["result"])
        for result, count in self.registry.reloads.items():
            reloads.add_metric([result], count)
        refused = len(self.registry.refused_files)
        yield GaugeMetricFamily("demur_model_files_refused", "Refused, and still there.", refused)
        yield from (deferred, errors, queued, expected, info, reloads, *self.reviews)
        yield from ProcessCollector(registry=None).collect()
