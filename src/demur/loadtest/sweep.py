"""Runs a load test's measurements, one after another."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, unquote

from demur.errors import DemurError
from demur.loadtest import workload
from demur.loadtest.generator import generate
from demur.loadtest.results import Measurement, measurement
from demur.local_server import local_server
from demur.progress import progress_bar
from demur.remote import ask

WARM_UP_SHARE = 0.1
RATE_CONNECTIONS, FEW_IMAGES = 256, 4
_ROUTE = re.compile(r"(.*?)(?:/v1/models(?:/([^/]+?)(?::predict)?)?|/predict)?/*$", re.DOTALL)


def run(
    targets: Sequence[str],
    *,
    batch_sizes: Sequence[int] = (),
    concurrency: Sequence[int] = (),
    rate: float | None = None,
    seconds: float = 2.0,
    data: str | None = None,
    device: str = "auto",
    quiet: bool = False,
    **reading: Any,
) -> list[Measurement]:
    asked_sizes, batch_sizes = batch_sizes, batch_sizes or ((1,) if rate else (1, 32, 1_000))
    concurrency = concurrency or ((RATE_CONNECTIONS,) if rate else (1, 64))
    urls = [target for target in targets if target.startswith(("http://", "https://"))]
    if urls and len(targets) > 1:
        raise DemurError("give model files, or one URL")
    with contextlib.ExitStack() as stack:
        own_server = [*targets, "--device", device]
        base, manifests = _discover(
            urls[0] if urls else stack.enter_context(local_server(own_server)).url
        )
        advance = stack.enter_context(progress_bar("Measuring", quiet))
        measured: list[Measurement] = []
        for before, manifest in enumerate(manifests):
            url = f"{base}/v1/models/{quote(manifest['name'])}:predict"
            instances = (
                workload.from_table(manifest, data, **reading)
                if data
                else workload.made_up(manifest)
            )
            usual = max(batch_sizes) if manifest["input"] is None else FEW_IMAGES
            sizes = asked_sizes or {
                min(size, manifest["max_instances"], usual) for size in batch_sizes
            }
            plan = list(itertools.product(sorted(sizes), concurrency))
            for done, (size, connections) in enumerate(plan, 1):
                bodies = workload.bodies(instances, size)
                # A request that the server refuses would be timed to no purpose.
                ask(url, bodies[0])
                generate(url, bodies, 1, min(1.0, WARM_UP_SHARE * seconds), rate)
                load = generate(url, bodies, connections, seconds, rate)
                measured.append(measurement(manifest, size, connections, rate, load))
                advance((before + done / len(plan)) / len(manifests))
    return measured


def _discover(url: str) -> tuple[str, list[dict[str, Any]]]:
    """The server's base URL, and the manifest of the model that the URL names, or of them all."""
    base, name = next(_ROUTE.finditer(url)).groups()
    try:
        names = [unquote(name)] if name else [m["name"] for m in ask(f"{base}/v1/models")["models"]]
        manifests = [ask(f"{base}/v1/models/{quote(name)}") for name in names]
        if not manifests or not all(manifest["example"] for manifest in manifests):
            raise KeyError
    except (KeyError, TypeError):
        raise DemurError(f"{base} does not answer as a demur server does") from None
    return base, manifests
