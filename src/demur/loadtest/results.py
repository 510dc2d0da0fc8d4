"""A load test's figures, as a table, as JSON and as a page."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from demur.io.files import PathLike
from demur.loadtest.generator import Load
from demur.text import pages
from demur.text.numbers import number
from demur.text.summary import aligned

LIMITED = "the load generator was a bottleneck, so the server may be faster than this"


@dataclass
class Measurement:
    model: str
    sampling: str
    device: str
    batch_size: int
    concurrency: int
    rate: float | None
    requests: int
    requests_per_second: float
    rows_per_second: float
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    errors: int
    errors_by_kind: dict[str, int]
    generator_limited: bool


def measurement(
    manifest: dict[str, Any], batch_size: int, concurrency: int, rate: float | None, load: Load
) -> Measurement:
    """Rates and latencies count successful requests only."""
    count, latencies = len(load.latencies), (None, None, None)
    if count:
        latencies = (1000 * np.percentile(load.latencies, (50, 95, 99))).tolist()
    model = manifest["name"], manifest["sampling"], manifest["device"]
    asked = batch_size, concurrency, rate
    throughput = count, count / load.seconds, count * batch_size / load.seconds
    errors = load.errors.total(), dict(load.errors)
    return Measurement(*model, *asked, *throughput, *latencies, *errors, load.generator_limited)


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
    return {"results": list(map(asdict, measured)), "ratios": ratios(measured)}


def text(measured: Sequence[Measurement]) -> str:
    header = "model sampling batch connections requests/s rows/s p50(ms) p95(ms) p99(ms) errors"
    rows = [
        [m.model, m.sampling, str(m.batch_size), str(m.concurrency)]
        + [number(n) for n in (m.requests_per_second, m.rows_per_second)]
        + ["-" if n is None else f"{n:.2f}" for n in (m.p50_ms, m.p95_ms, m.p99_ms)]
        + [error_words(m), "*" * m.generator_limited]
        for m in _side_by_side(measured)
    ]
    lines = aligned([[*header.split(), ""], *rows])
    if any(m.generator_limited for m in measured):
        lines.append(f"* {LIMITED}")
    if found := ratios(measured):
        lines += ["", "Single pass against MC dropout, in rows per second:"]
        lines += [
            f"  {r['single_pass']} / {r['mc_dropout']}, batch {r['batch_size']}, "
            f"{r['concurrency']} connections: {r['ratio']:.1f}x"
            for r in found
        ]
    return "\n".join(lines)


def write_page(path: PathLike, measured: Sequence[Measurement]) -> None:
    rows = _side_by_side(measured)
    values = {"rows": rows, "ratios": ratios(measured), "limited": LIMITED, "errors": error_words}
    pages.write_page(path, "demur.loadtest", "results.html", **values)


def failure(measured: Sequence[Measurement], max_p99: float | None) -> str | None:
    for m in measured:
        load = f"{m.model} at batch {m.batch_size} on {m.concurrency} connections"
        if m.p99_ms is None or (max_p99 is not None and m.errors):
            return f"{load} had errors: {error_words(m)}"
        if max_p99 is not None and m.p99_ms > max_p99:
            return f"{load} had a p99 of {m.p99_ms:.2f} ms, over --max-p99 {max_p99:g}"
    return None


def error_words(m: Measurement) -> str:
    return ", ".join(f"{count:,} x {kind}" for kind, count in m.errors_by_kind.items()) or "0"


def _side_by_side(measured: Sequence[Measurement]) -> list[Measurement]:
    return sorted(
        measured, key=lambda m: (m.batch_size, m.concurrency, m.sampling != "single_pass")
    )
