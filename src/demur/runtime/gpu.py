"""A graph on the GPU. It only ever runs the few batch sizes that were checked against the CPU."""

import bisect
import functools
import re
import weakref
from typing import Any

import numpy as np

from demur.arrays import Singles
from demur.errors import DemurError
from demur.runtime import devices, gpu_thread
from demur.runtime.probe import Probe, Run, Tensors
from demur.runtime.replay import Replay

# ONNX Runtime keeps cuDNN's plans for this many shapes.
MOST_SIZES = 8
# The largest batch fills this much in the graph's widest layer, and the arena holds 16 of those.
LAYER_BYTES, ARENA_LAYERS = 128 << 20, 16
MOST_ROWS = 16_384
OUT_OF_MEMORY = re.compile("available memory|out of memory|failed to allocate|alloc_failed", re.I)


class GpuGraph:
    def __init__(
        self, graph: bytes, probe: Probe, sizes: list[int], most_bytes: int, replays: bool
    ) -> None:
        """Warms each size, and raises an error unless each then agrees with the CPU."""
        self.sizes, self.why_no_replay = sizes, ""
        self._batch_axes = probe.batch_axes
        # Only the GPU's thread touches what these hold, and only it may drop them.
        self._sessions: list[devices.Session] = []
        self._runs: list[Run] = []
        self.close = weakref.finalize(self, _release, self._runs, self._sessions)
        self.close.atexit = False
        try:
            gpu_thread.call(
                lambda: self._sessions.append(devices.cuda_session(graph, most_bytes, replays))
            )
            # The largest goes first, so that the others fit in the memory that it took.
            for size in reversed(sizes):
                gpu_thread.call(functools.partial(self._warm, probe, size, replays))
            # One size may spoil another's graph, so each follows a smaller and a larger one.
            # Every run has new inputs, and the second round is padded.
            padded = [smaller + 1 for smaller in (0, *sizes[:-1])]
            for turn, counts in enumerate((sizes, padded[::-1], sizes[::2] + sizes[1::2]), 1):
                for rows in counts:
                    probe.check(self.run, rows, turn)
        except BaseException:
            self.close()
            raise

    def run(self, inputs: Tensors) -> list[Singles]:
        """Takes up to the largest size. Any thread may call it."""
        rows = len(next(iter(inputs.values())))
        at = bisect.bisect_left(self.sizes, rows)
        if rows < self.sizes[at]:
            # Zeros might be no valid input, so the last row fills the rest.
            places = np.arange(self.sizes[at])
            inputs = {name: a.take(places, 0, mode="clip") for name, a in inputs.items()}
        outputs = gpu_thread.call(lambda: self._runs[at](inputs))
        return [
            np.ascontiguousarray(output[(slice(None),) * axis + (slice(rows),)])
            for output, axis in zip(outputs, self._batch_axes.values(), strict=True)
        ]

    def _warm(self, probe: Probe, size: int, replays: bool) -> None:
        (session,), inputs = self._sessions, probe.inputs(size)
        run: Run = functools.partial(session.run, list(self._batch_axes))
        if replays:
            run = Replay(session, size, inputs, probe.outputs(size))
        self._runs.insert(0, run)
        run(inputs)


def open_on_gpu(graph: bytes, probe: Probe, bytes_per_instance: int) -> GpuGraph:
    """With CUDA graphs if they work, and else with plain runs. A DemurError says why neither do."""
    largest = min(MOST_ROWS, max(1, LAYER_BYTES // bytes_per_instance))
    most_bytes = ARENA_LAYERS * max(LAYER_BYTES, bytes_per_instance) + 2 * len(graph)
    why_no_replay = ""
    while True:
        try:
            opened = GpuGraph(graph, probe, batch_sizes(largest), most_bytes, not why_no_replay)
        except Exception as error:
            if largest > 1 and OUT_OF_MEMORY.search(str(error)):
                largest = max(1, largest // 4)
            elif why_no_replay:
                raise DemurError(devices.cause(error)) from error
            else:
                why_no_replay = devices.cause(error)
        else:
            opened.why_no_replay = why_no_replay
            return opened


def batch_sizes(most: int) -> list[int]:
    """Powers of two from 1, spread as evenly as they can be."""
    powers = np.linspace(0, most.bit_length() - 1, MOST_SIZES).round()
    return [2 ** int(power) for power in np.unique(powers)]


def _release(*held: list[Any]) -> None:
    for objects in held:
        gpu_thread.release(objects)
