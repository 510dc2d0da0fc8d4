"""The request bodies for a load test: made up from a manifest, or taken from a table."""

import itertools
import random
from collections.abc import Sequence
from typing import Any

import msgspec
from pydantic import TypeAdapter

from demur.errors import DemurError
from demur.inputs.columns import Column, as_instance
from demur.io.tables.options import ReadOptions
from demur.manifest import Input

Instance = dict[str, Any]
MOST_INSTANCES, MOST_BODIES = 4_000, 256
# Made-up numbers stay this share of their range from the example, so most are ordinary.
JITTER = 0.02


def made_up(manifest: dict[str, Any]) -> list[Instance]:
    rng, example = random.Random(0), manifest["example"]
    if manifest["input"] is not None:
        return [example]

    def cell(column: dict[str, Any]) -> Any:
        value = example[column["name"]]
        if column["kind"] != "number" or value is None:
            return value
        moved = value + rng.uniform(-JITTER, JITTER) * (column["high"] - column["low"])
        return min(max(float(f"{moved:.5g}"), column["low"]), column["high"])

    return [{c["name"]: cell(c) for c in manifest["columns"]} for _ in range(MOST_INSTANCES // 4)]


def from_table(manifest: dict[str, Any], data: str, options: ReadOptions) -> list[Instance]:
    """The table's first rows, with their values spelt as JSON spells them."""
    from demur.io.sources import open_instances
    from demur.io.tables.frames import FrameReader
    from demur.io.tables.source import open_table

    columns = TypeAdapter(list[Column]).validate_python(manifest["columns"])
    if manifest["input"] is not None:
        own: Input = TypeAdapter(Input).validate_python(manifest["input"])
        with open_instances(data, own, options, manifest["bytes_per_instance"]) as (table, read):
            return [own.to_json(instance) for instance in read(next(table.batches))[:MOST_BODIES]]
    with open_table(data, options) as table:
        batch = next(table.batches)
        rows = FrameReader(table, columns, options).read(batch)
    if rows.problems:
        row, problem = min(rows.problems.items())
        raise DemurError(problem.at(table.place(batch, row)))
    if not len(rows.values):
        raise DemurError(f"{table.label} has no rows")
    return [as_instance(columns, values) for values in rows.values[:MOST_INSTANCES].tolist()]


def bodies(instances: Sequence[Instance], batch_size: int) -> list[bytes]:
    """Dry runs, so that a load test leaves no trace in a production service's deferral counts."""
    stream = itertools.cycle(instances)
    count = max(1, min(MOST_BODIES, len(instances) // batch_size))
    batches = (list(itertools.islice(stream, batch_size)) for _ in range(count))
    return [msgspec.json.encode({"instances": b, "parameters": {"dry_run": True}}) for b in batches]
