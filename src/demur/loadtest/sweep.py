"""Makes a load test's requests, and runs its measurements one after another."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import msgspec

from demur.client.described import Described
from demur.client.transport import Connection, is_url, model_path
from demur.errors import DemurError
from demur.loadtest.generator import generate
from demur.loadtest.results import Measurement, measurement
from demur.local_server import local_server
from demur.options import BenchOptions
from demur.text.progress import progress_bar

WARM_UP_SHARE = 0.1
RATE_CONNECTIONS = 256
Instance = dict[str, Any]
MOST_BODIES = 256


def run(targets: Sequence[str], options: BenchOptions) -> list[Measurement]:
    rate, seconds, asked_sizes = options.rate, options.seconds, options.batch_sizes
    batch_sizes = asked_sizes or ((1,) if rate else (1, 32, 1_000))
    concurrency = options.concurrency or ((RATE_CONNECTIONS,) if rate else (1, 64))
    urls = list(filter(is_url, targets))
    if urls and len(targets) > 1:
        raise DemurError("give model files, or one URL")
    with contextlib.ExitStack() as stack:
        arguments = [*targets, "--device", options.device]
        url = urls[0] if urls else stack.enter_context(local_server(arguments)).url
        service = stack.enter_context(contextlib.closing(Connection(url, retries=0)))
        manifests = [service.ask(model_path(name)) for name in service.model_names()]
        if not manifests or not all(isinstance(m, dict) and "example" in m for m in manifests):
            raise DemurError(f"{service.base} does not answer as a demur server does")
        advance = stack.enter_context(progress_bar("Measuring", options.quiet))
        measured: list[Measurement] = []
        for before, manifest in enumerate(manifests):
            path = f"{model_path(manifest['name'])}:predict"
            send = functools.partial(generate, service.base + path, service.headers)
            model = Described.model_validate(manifest)
            instances = _instances(model, options)
            most = min(model.max_instances, model.input.load_test_batch)
            sizes = asked_sizes or {min(size, most) for size in batch_sizes}
            plan = list(itertools.product(sorted(sizes), concurrency))
            for done, (size, connections) in enumerate(plan, 1):
                bodies = request_bodies(instances, size)
                # A request that the server refuses would be timed to no purpose.
                service.ask(path, bodies[0])
                send(bodies, 1, min(1.0, WARM_UP_SHARE * seconds), rate)
                load = send(bodies, connections, seconds, rate)
                measured.append(measurement(manifest, size, connections, options, load))
                advance((before + done / len(plan)) / len(manifests))
    return measured


def _instances(model: Described, options: BenchOptions) -> list[Instance]:
    """The first rows of --data, as a client would send them, or else made-up ones."""
    if not options.data:
        return model.input.load_test_instances()
    with model.input.open(options.data, options, model.bytes_per_instance) as source:
        outgoing = source.outgoing(batch := next(source.table.batches))
        most = max(MOST_BODIES, 2 * model.input.instances_per_request)
        instances = list(itertools.islice(outgoing.instances, most))
    if outgoing.problems:
        row, problem = min(outgoing.problems.items())
        raise DemurError(problem.at(source.table.place(batch, row)))
    if not instances:
        raise DemurError(f"{source.table.label} has no rows")
    return instances


def request_bodies(instances: Sequence[Instance], batch_size: int) -> list[bytes]:
    """Dry runs, so that a load test leaves no trace in a production service's deferral counts."""
    stream = itertools.cycle(instances)
    count = max(1, min(MOST_BODIES, len(instances) // batch_size))
    batches = (list(itertools.islice(stream, batch_size)) for _ in range(count))
    return [msgspec.json.encode({"instances": b, "parameters": {"dry_run": True}}) for b in batches]
