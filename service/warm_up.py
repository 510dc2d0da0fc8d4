"""Runs a model before it is served, and sizes its batches by how long that takes."""

import time
from typing import NamedTuple

from demur.inputs.columns import Rows
from demur.model import Model
from demur.runtime.environment import cpu_limit
from demur.service.limits import most_instances

# Work up to this long runs on the event loop, where it costs no hand-over between threads.
INLINE_SECONDS = 0.001
# A batch takes about this long at most, so that replies keep flowing.
BATCH_SECONDS = 0.1
WARM_UP_ROWS = 128


class BatchRows(NamedTuple):
    inline: int
    """The most that the model can answer on the event loop."""
    queued: int
    """A batch on its thread is full with this many."""


def warm_up(model: Model) -> BatchRows:
    example = model.read(model.manifest.input.example_instance())

    def seconds(rows: int) -> float:
        windows = None if example.windows is None else example.windows.repeat(rows, axis=0)
        repeated, times = Rows(example.values.repeat(rows, axis=0), {}, windows), []
        for _ in range(3):
            started = time.perf_counter()
            model.answer(repeated)
            times.append(time.perf_counter() - started)
        return min(times)

    def for_each_more(rows: int) -> float:
        return max(seconds(rows) - one, 1e-6) / (rows - 1)

    one, most = seconds(1), min(WARM_UP_ROWS, most_instances(model.manifest))
    count = max(2, min(int(BATCH_SECONDS / one), most))
    each = for_each_more(count)
    queued = max(cpu_limit(), int(BATCH_SECONDS / each))
    # A batch for the GPU waits for that device's thread, which the event loop must never do.
    on_cpu = model.graph.runner.crossover - 1
    if one > INLINE_SECONDS or on_cpu < 2:
        return BatchRows(int(one <= INLINE_SECONDS and on_cpu), queued)
    if count > on_cpu:
        each = for_each_more(int(on_cpu))
    return BatchRows(int(min(on_cpu, 1 + (INLINE_SECONDS - one) / each)), queued)
