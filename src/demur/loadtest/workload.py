"""The request bodies for a load test."""

import itertools
from collections.abc import Sequence
from typing import Any

import msgspec

from demur.client.client import Described
from demur.errors import DemurError
from demur.io.tables.options import ReadOptions

Instance = dict[str, Any]
MOST_BODIES = 256


def from_table(model: Described, data: str, options: ReadOptions) -> list[Instance]:
    """The table's first rows, as a client would send them."""
    with model.input.open(data, options, model.bytes_per_instance) as source:
        outgoing = source.outgoing(batch := next(source.table.batches))
        most = max(MOST_BODIES, 2 * model.input.instances_per_request)
        instances = list(itertools.islice(outgoing.instances, most))
    if outgoing.problems:
        row, problem = min(outgoing.problems.items())
        raise DemurError(problem.at(source.table.place(batch, row)))
    if not instances:
        raise DemurError(f"{source.table.label} has no rows")
    return instances


def bodies(instances: Sequence[Instance], batch_size: int) -> list[bytes]:
    """Dry runs, so that a load test leaves no trace in a production service's deferral counts."""
    stream = itertools.cycle(instances)
    count = max(1, min(MOST_BODIES, len(instances) // batch_size))
    batches = (list(itertools.islice(stream, batch_size)) for _ in range(count))
    return [msgspec.json.encode({"instances": b, "parameters": {"dry_run": True}}) for b in batches]
