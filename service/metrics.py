"""Prometheus metrics. Only the event loop touches the counts, so they need no locks."""

import bisect
import collections
import itertools
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from demur.model import Model
from demur.policy import REASONS

SECONDS = [round(step * 10.0**power, 6) for power in range(-4, 2) for step in (1, 2.5, 5)]
SIZES = [2**power for power in range(17)]
LABELS = ["model", "sampling"]

HISTOGRAMS = {
    "request_duration_seconds": "From a request's last byte to its reply, for answered requests.",
    "inference_duration_seconds": "Time to encode, run and finish one batch.",
    "queue_wait_seconds": "From a request's last byte to the start of its batch.",
    "batch_size": "Instances in one batch.",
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

    def buckets(self) -> list[tuple[str, float]]:
        names = [*map(floatToGoString, self._bounds), "+Inf"]
        return list(zip(names, itertools.accumulate(self._counts), strict=True))


class ModelMetrics:
    def __init__(self, model: Model) -> None:
        self.model, self.labels = model, [model.name, model.manifest.sampling]
        self.request_duration_seconds = Histogram(SECONDS)
        self.inference_duration_seconds = Histogram(SECONDS)
        self.queue_wait_seconds = Histogram(SECONDS)
        self.batch_size = Histogram(SIZES)
        self.predictions = self.dry_run_predictions = self.abandoned_requests = 0
        self.busy_seconds = 0.0
        self.queue_bytes = 0
        self.by_code = [0] * len(REASONS)
        self.errors = collections.Counter(dict.fromkeys((400, 413, 422, 429, 500), 0))


class Metrics(Collector):
    def __init__(self, models: Sequence[ModelMetrics]) -> None:
        self._models = models
        self.unrouted_errors = collections.Counter({404: 0})
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        for name, meaning in HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"demur_{name}", meaning, labels=LABELS)
            for own in self._models:
                counts = getattr(own, name)
                histogram.add_metric(own.labels, counts.buckets(), counts.total)
            yield histogram
        for name, meaning in COUNTERS.items():
            counter = CounterMetricFamily(f"demur_{name}", meaning, labels=LABELS)
            for own in self._models:
                counter.add_metric(own.labels, getattr(own, name))
            yield counter

        deferred = CounterMetricFamily(
            "demur_deferred", "Instances deferred.", labels=[*LABELS, "reason"]
        )
        errors = CounterMetricFamily("demur_errors", "Error replies.", labels=[*LABELS, "status"])
        queued = GaugeMetricFamily("demur_queue_bytes", "Requests waiting.", labels=LABELS)
        info = GaugeMetricFamily(
            "demur_model_info", "Always 1.", labels=[*LABELS, "version", "method", "device"]
        )
        for own in self._models:
            for reason, count in zip(REASONS, own.by_code, strict=True):
                if reason:
                    deferred.add_metric([*own.labels, reason], count)
            for status, count in own.errors.items():
                errors.add_metric([*own.labels, str(status)], count)
            queued.add_metric(own.labels, own.queue_bytes)
            model = own.model
            info.add_metric([*own.labels, model.version, model.manifest.method, model.device], 1)
        for status, count in self.unrouted_errors.items():
            errors.add_metric(["", "", str(status)], count)
        yield from (deferred, errors, queued, info)
