"""Prometheus metrics. Only the event loop touches the counts, so they need no locks."""

import bisect
import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from demur.arrays import Floats
from demur.model import Model
from demur.policy import REASONS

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
    def __init__(self, model: Model) -> None:
        self.model, self.labels = model, [model.name, model.manifest.sampling]
        self.request_duration_seconds = Histogram(SECONDS)
        self.inference_duration_seconds = Histogram(SECONDS)
        self.queue_wait_seconds = Histogram(SECONDS)
        self.batch_size = Histogram(SIZES)
        self.novelty = Histogram(NOVELTIES)
        self._uncounted: list[Floats] = []
        self.predictions = self.dry_run_predictions = self.abandoned_requests = 0
        self.busy_seconds = 0.0
        self.queue_bytes = 0
        self.by_code = [0] * len(REASONS)
        self.errors = collections.Counter(dict.fromkeys((400, 401, 413, 422, 429, 500, 503), 0))

    def observe_novelty(self, arrays: list[Floats], now: bool = False) -> None:
        self._uncounted += arrays
        if len(self._uncounted) > (0 if now else MOST_UNCOUNTED):
            self.novelty.observe_all(np.concatenate(self._uncounted))
            self._uncounted = []


class Metrics(Collector):
    def __init__(self) -> None:
        self._by_name: dict[str, ModelMetrics] = {}
        self._models = self._by_name.values()
        self.unrouted_errors = collections.Counter({404: 0})
        self.model_reloads = {"loaded": 0, "refused": 0}
        self.refused_files: set[Path] = set()
        self.more: Iterable[Metric] = ()
        """From the review queue, for the scrape that is under way."""
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def of(self, model: Model) -> ModelMetrics:
        """A new version carries on its model's counts, unless its labels differ."""
        metrics, new = self._by_name.get(model.name), ModelMetrics(model)
        metrics = self._by_name[model.name] = (
            metrics if metrics and metrics.labels == new.labels else new
        )
        metrics.model = model
        return metrics

    def collect(self) -> Iterator[Metric]:
        for metrics in self._models:
            metrics.observe_novelty([], now=True)
        for name, meaning in HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"demur_{name}", meaning, labels=LABELS)
            for metrics in self._models:
                counts = getattr(metrics, name)
                histogram.add_metric(metrics.labels, counts.buckets(), counts.total)
            yield histogram
        for name, meaning in COUNTERS.items():
            counter = CounterMetricFamily(f"demur_{name}", meaning, labels=LABELS)
            for metrics in self._models:
                counter.add_metric(metrics.labels, getattr(metrics, name))
            yield counter

        deferred = CounterMetricFamily(
            "demur_deferred", "Instances deferred.", labels=[*LABELS, "reason"]
        )
        errors = CounterMetricFamily("demur_errors", "Error replies.", labels=[*LABELS, "status"])
        queued = GaugeMetricFamily("demur_queue_bytes", "Requests waiting.", labels=LABELS)
        info = GaugeMetricFamily(
            "demur_model_info", "Always 1.", labels=[*LABELS, "version", "method", "device"]
        )
        for metrics in self._models:
            for reason, count in zip(REASONS, metrics.by_code, strict=True):
                if reason:
                    deferred.add_metric([*metrics.labels, reason], count)
            for status, count in metrics.errors.items():
                errors.add_metric([*metrics.labels, str(status)], count)
            queued.add_metric(metrics.labels, metrics.queue_bytes)
            model = metrics.model
            info.add_metric(
                [*metrics.labels, model.version, model.manifest.method, model.device], 1
            )
        for status, count in self.unrouted_errors.items():
            errors.add_metric(["", "", str(status)], count)
        reloads = CounterMetricFamily("demur_model_reloads", "Changed files.", labels=["result"])
        for result, count in self.model_reloads.items():
            reloads.add_metric([result], count)
        refused = GaugeMetricFamily(
            "demur_model_files_refused", "Refused, and still there.", len(self.refused_files)
        )
        yield from (deferred, errors, queued, info, reloads, refused, *self.more)
