"""A load test's figures, as a table and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from demur.loadtest.generator import Load
from demur.options import BenchOptions
from demur.text.numbers import number
from demur.text.summary import aligned, percent

LIMITED = "the load generator was a bottleneck, so the server may be faster than this"
# The last reply comes a little after the end, so even an idle server reaches a little less.
SHARE_OF_RATE = 0.95


@dataclass
class Measurement:
    model: str
    sampling: str
    device: str
    batch_size: int
    concurrency: int
    rate: float | None
    """Requests a second, as asked."""
    requests: int
    requests_per_second: float
    rows_per_second: float
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    errors: int
    errors_by_kind: dict[str, int]
    generator_limited: bool
    seconds: float
    """With the wait for the last replies."""
    max_p99_ms: float | None

    @property
    def label(self) -> str:
        return f"{self.model} at batch {self.batch_size:,} on {_connections(self.concurrency)}"

    @property
    def error_counts(self) -> str:
        return ", ".join(f"{n:,} x {kind}" for kind, n in self.errors_by_kind.items()) or "0"

    @property
    def failure(self) -> str | None:
        """Without --max-p99, a measurement fails only if no request succeeded."""
        p99, limit, faults = self.p99_ms, self.max_p99_ms, []
        if p99 is None or (limit is not None and self.errors):
            faults.append(f"errors: {self.error_counts}")
        if p99 is not None and limit is not None and p99 > limit:
            faults.append(f"a p99 of {p99:.2f} ms, over --max-p99 {limit:g}")
        return f"{self.label} had {', and '.join(faults)}" if faults else None

    @property
    def shortfall(self) -> str | None:
        if self.rate is None or self.requests_per_second >= SHARE_OF_RATE * self.rate:
            return None
        reached = f"{number(self.requests_per_second)} of the {number(self.rate)} requests a second"
        return f"{self.label} reached {reached} ({percent(self.requests_per_second / self.rate)})"


def measurement(
    manifest: dict[str, Any], batch_size: int, concurrency: int, options: BenchOptions, load: Load
) -> Measurement:
    """Rates and latencies count successful requests only."""
    count, latencies = len(load.latencies), (None, None, None)
    if count:
        latencies = (1000 * np.percentile(load.latencies, (50, 95, 99))).tolist()
    return Measurement(
        *(manifest["name"], manifest["sampling"], manifest["device"]),
        *(batch_size, concurrency, options.rate),
        *(count, count / load.seconds, count * batch_size / load.seconds),
        *latencies,
        errors=load.errors.total(),
        errors_by_kind=dict(load.errors),
        generator_limited=load.generator_limited,
        seconds=load.seconds,
        max_p99_ms=options.max_p99,
    )


def ratios(measured: Sequence[Measurement]) -> list[dict[str, Any]]:
    """Each single-pass model's throughput over each MC-dropout model's, under the same load."""
    return [
        {
            "single_pass": single.model,
            "mc_dropout": sampled.model,
            "batch_size": single.batch_size,
            "concurrency": single.concurrency,
            "ratio": single.rows_per_second / sampled.rows_per_second,
        }
        for single in measured
        for sampled in measured
        if (single.sampling, sampled.sampling) == ("single_pass", "mc_dropout")
        and (single.batch_size, single.concurrency) == (sampled.batch_size, sampled.concurrency)
        and sampled.requests
        and single.rate is None
    ]


def as_json(measured: Sequence[Measurement]) -> dict[str, Any]:
    results = [asdict(m) | {"failure": m.failure} for m in measured]
    return {"results": results, "ratios": ratios(measured)}


def load_asked(options: BenchOptions) -> str:
    if options.rate is None:
        return (
            f"Each measurement ran for {options.seconds:g} s with no fixed rate: every connection "
            "sent its next request as soon as it had a reply."
        )
    return (
        f"Each measurement asked for {number(options.rate)} requests a second for "
        f"{options.seconds:g} s. Latency counts from when a request was due."
    )


def verdicts(measured: Sequence[Measurement], options: BenchOptions) -> list[str]:
    """Each failure or else that the limit held, and then each rate that was not reached."""
    lines = [f"Failed: {m.failure}." for m in measured if m.failure]
    if not lines and options.max_p99 is not None:
        lines.append(f"Passed: no request failed, and no p99 was over {options.max_p99:g} ms.")
    return lines + [f"Rate not reached: {m.shortfall}." for m in measured if m.shortfall]


def text(measured: Sequence[Measurement], options: BenchOptions) -> str:
    rates = ["asked/s", "reached/s"] if options.rate else ["requests/s"]
    header = ["model", "sampling", "device", "batch", "connections", "seconds", *rates, "rows/s"]
    rows = [
        [m.model, m.sampling, m.device, str(m.batch_size), str(m.concurrency), f"{m.seconds:.1f}"]
        + [number(n) for n in (m.rate, m.requests_per_second, m.rows_per_second) if n is not None]
        + ["-" if n is None else f"{n:.2f}" for n in (m.p50_ms, m.p95_ms, m.p99_ms)]
        + [m.error_counts, "*" * m.generator_limited]
        for m in side_by_side(measured)
    ]
    lines = aligned([[*header, "p50(ms)", "p95(ms)", "p99(ms)", "errors", ""], *rows])
    if any(m.generator_limited for m in measured):
        lines.append(f"* {LIMITED}")
    lines += ["", load_asked(options), *verdicts(measured, options)]
    if found := ratios(measured):
        lines += ["", "Single pass against MC dropout, in rows per second:"]
        lines += [
            f"  {r['single_pass']} / {r['mc_dropout']}, batch {r['batch_size']}, "
            f"{_connections(r['concurrency'])}: {r['ratio']:.1f}x"
            for r in found
        ]
    return "\n".join(lines)


def side_by_side(measured: Sequence[Measurement]) -> list[Measurement]:
    return sorted(
        measured, key=lambda m: (m.batch_size, m.concurrency, m.sampling != "single_pass")
    )


def _connections(count: int) -> str:
    return f"{count:,} connection{'s' * (count != 1)}"
