"""Runs a model file's graph, in slices that fit the cache and spread over the cores."""

import math
import typing
from collections.abc import Sequence

import numpy as np

from demur.arrays import Singles
from demur.errors import DemurError, quoted
from demur.inputs.base import Tensors
from demur.manifest import BLANK, METADATA_KEY, SEAL_KEY, Manifest
from demur.options import Device
from demur.runtime import devices
from demur.runtime.environment import cpu_limit
from demur.runtime.threads import in_parallel

SLICE_BYTES = {"cpu": 1 << 20, "cuda": 256 << 20}


class Runner:
    def __init__(self, graph: bytes) -> None:
        """Opens the file on the CPU."""
        devices.onnxruntime()
        try:
            self._session = devices.cpu_session(graph)
        except Exception as error:
            raise DemurError("it is not a whole ONNX file; copy or train it again") from error
        metadata = self._session.get_modelmeta().custom_metadata_map
        if METADATA_KEY not in metadata:
            raise DemurError("it is an ONNX file that `demur train` did not write")
        self.manifest = Manifest.parse(metadata[METADATA_KEY])
        self.seal: str = metadata.get(SEAL_KEY, BLANK)
        self.device = "cpu"
        self.why_not_cuda: str | None = None
        self.content = graph
        self.input_shapes = {i.name: tuple(i.shape[1:]) for i in self._session.get_inputs()}
        self._batch_axes = {
            output.name: [isinstance(size, int) for size in output.shape].index(False)
            for output in self._session.get_outputs()
        }
        self.outputs = list(self._batch_axes)

    def move_to(self, device: Device) -> None:
        if device not in typing.get_args(Device):
            raise DemurError(f"the device must be auto, cpu or cuda, not {quoted(device)}")
        if device == "cpu":
            return
        try:
            self._session = devices.cuda_session(self.content, self._session)
            self.device = "cuda"
        except DemurError as error:
            if device == "cuda":
                raise DemurError(f"CUDA was asked for, but {error}; use the device auto") from error
            self.why_not_cuda = str(error)

    def probe(self, rows: int) -> Tensors:
        """Random inputs that the graph takes."""
        return devices.probe_inputs(self._session, rows)

    def run(self, inputs: Tensors, names: Sequence[str]) -> list[Singles]:
        rows = len(next(iter(inputs.values())))
        step = max(1, SLICE_BYTES[self.device] // self.manifest.bytes_per_instance)
        if not rows:
            filler = self._run(self.probe(1), names)
            return [a.take([], self._batch_axes[n]) for n, a in zip(names, filler, strict=True)]
        if rows <= step:
            return self._run(inputs, names)

        def run_part(part: range) -> list[list[Singles]]:
            slices = _split(part, math.ceil(len(part) / step))
            feeds = ({name: a[s.start : s.stop] for name, a in inputs.items()} for s in slices)
            return [self._run(feed, names) for feed in feeds]

        threads = min(cpu_limit(), math.ceil(rows / step))
        if threads > 1 and self.device == "cpu":
            parts = in_parallel(run_part, _split(range(rows), threads))
            slices = [outputs for part in parts for outputs in part]
        else:
            slices = run_part(range(rows))
        return [
            np.concatenate(pieces, axis=self._batch_axes[name])
            for name, pieces in zip(names, zip(*slices, strict=True), strict=True)
        ]

    def _run(self, inputs: Tensors, names: Sequence[str]) -> list[Singles]:
        outputs: list[Singles] = self._session.run(names, inputs)
        return outputs


def _split(rows: range, parts: int) -> list[range]:
    return [rows[len(rows) * at // parts : len(rows) * (at + 1) // parts] for at in range(parts)]
