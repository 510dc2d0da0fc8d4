"""The crossover: the batch size from which the GPU is quicker than the CPU."""

import functools
import math
import timeit
from collections.abc import Sequence

import numpy as np

from demur.runtime import gpu_thread
from demur.runtime.probe import Probe, Run, Tensors

# The service answers a small CPU batch on its event loop, and hands a GPU batch to a thread.
HANDOVER_SECONDS = 0.000_2
# A run this long is timed once, and the CPU's time for more rows is taken to grow in step.
LONG_SECONDS = 0.02


def measure_crossover(probe: Probe, sizes: Sequence[int], on_cpu: Run, on_gpu: Run) -> float:
    cpu: list[float] = []
    gpu: list[float] = []
    for at, size in enumerate(sizes):
        inputs = probe.inputs(size)
        # On the GPU's thread, so that the time leaves out any wait behind a model in service.
        gpu.append(gpu_thread.call(functools.partial(_seconds, on_gpu, inputs)))
        if at > 1 and cpu[-1] > LONG_SECONDS:
            cpu.append(cpu[-1] * size / sizes[at - 1])
        else:
            cpu.append(_seconds(on_cpu, inputs))
    return crossover(sizes, cpu, gpu)


def crossover(sizes: Sequence[int], cpu: Sequence[float], gpu: Sequence[float]) -> float:
    """From the seconds that each size takes. It is infinite if the CPU wins at the largest."""
    rows = np.arange(1, sizes[-1] + 1)
    padded = np.asarray(gpu)[np.searchsorted(sizes, rows)]
    on_cpu = rows[np.interp(rows, sizes, cpu) <= padded + HANDOVER_SECONDS]
    most = int(on_cpu.max(initial=0))
    return math.inf if most == sizes[-1] else most + 1


def _seconds(run: Run, inputs: Tensors) -> float:
    timer = timeit.Timer(functools.partial(run, inputs))
    first = timer.timeit(1)
    return first if first > LONG_SECONDS else min(timer.repeat(4, 1))
