"""Runs a model file's graph: each batch on the device that suits it, in slices that fit there."""

import functools
import logging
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
from demur.runtime.gpu import GpuGraph, open_on_gpu
from demur.runtime.lone import lone_session
from demur.runtime.probe import Probe
from demur.runtime.routing import measure_crossover
from demur.runtime.threads import in_parallel

SLICE_BYTES = 1 << 20
# An image model's weights do not fit the cache either, so this many slices share one read of them.
SHARING = 8
HEAD_PREFIX = "head_"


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
        self.gpu: GpuGraph | None = None
        self.crossover = math.inf
        """A batch with at least this many rows runs on the GPU."""
        self._needs_gpu = False
        self.content = graph
        self._slice_rows = max(1, SLICE_BYTES // self.manifest.bytes_per_instance)
        self.input_shapes = {i.name: tuple(i.shape[1:]) for i in self._session.get_inputs()}
        self._batch_axes = {
            output.name: [isinstance(size, int) for size in output.shape].index(False)
            for output in self._session.get_outputs()
        }
        self.outputs = list(self._batch_axes)
        self.served = [name for name in self.outputs if not name.startswith(HEAD_PREFIX)]
        """The outputs that answers are made from. The GPU gives only these."""

    def move_to(self, device: Device) -> None:
        """With auto, small batches stay on the CPU, and all do if the GPU is of no use."""
        if device not in typing.get_args(Device):
            raise DemurError(f"the device must be auto, cpu or cuda, not {quoted(device)}")
        if device == "cpu":
            return
        self._needs_gpu = device == "cuda"
        try:
            devices.load_cuda()
            gpu = open_on_gpu(self.content, self._probe, self.manifest.bytes_per_instance)
            crossover: float = 1
            if not self._needs_gpu:
                on_cpu = functools.partial(self._run_on_cpu, names=self.served)
                crossover = measure_crossover(self._probe, gpu.sizes, on_cpu, gpu.run)
            if crossover == math.inf:
                raise DemurError("the CPU is quicker at every batch size")
        except Exception as error:
            self.why_not_cuda = why = devices.cause(error)
            if self._needs_gpu:
                raise DemurError(f"CUDA was asked for, but {why}; use the device auto") from error
        else:
            self.gpu, self.crossover, self.device = gpu, crossover, "cuda"

    def placement(self) -> str:
        """Where batches run and why, in words."""
        if self.gpu is None:
            return "cpu" + (f" (not CUDA: {self.why_not_cuda})" if self.why_not_cuda else "")
        small = f", and cpu below {self.crossover:,} rows" if self.crossover > 1 else ""
        why = self.gpu.why_no_replay
        return f"cuda{small}" + (f" (without CUDA graphs: {why})" if why else "")

    def probe(self, rows: int) -> Tensors:
        """Inputs near the model's example."""
        return self._probe.inputs(rows)

    def run(self, inputs: Tensors, names: Sequence[str]) -> list[Singles]:
        rows = len(next(iter(inputs.values())))
        if 0 < rows <= self._slice_rows and rows < self.crossover:
            return self._run(inputs, names) if self._slice_rows > 1 else self._alone(inputs, names)
        if rows < self.crossover or [*names] != self.served or (gpu := self.gpu) is None:
            return self._run_on_cpu(inputs, names)
        try:
            # Each slice is a job of its own, so that other models' batches can come between.
            step = gpu.sizes[-1]
            slices = [gpu.run(_rows(inputs, range(at, at + step))) for at in range(0, rows, step)]
            return slices[0] if len(slices) == 1 else self._joined(slices, names)
        except Exception as error:
            if self._needs_gpu:
                raise
            # If the CPU fails too, the fault lies with these inputs and the GPU stays in use.
            outputs = self._run_on_cpu(inputs, names)
            self.gpu, self.crossover, self.device = None, math.inf, "cpu"
            self.why_not_cuda = devices.cause(error)
            logging.getLogger("demur").warning("A model now runs on %s", self.placement())
            return outputs

    @functools.cached_property
    def _probe(self) -> Probe:
        axes = {name: self._batch_axes[name] for name in self.served}
        return Probe(self._example(), functools.partial(self._run, names=self.served), axes)

    def _example(self) -> Tensors:
        model_input = self.manifest.input
        return model_input.encode(model_input.read(model_input.example_instance())).inputs

    def _run_on_cpu(self, inputs: Tensors, names: Sequence[str]) -> list[Singles]:
        """In slices that fit the cache, spread over the cores."""
        rows, step = len(next(iter(inputs.values()))), self._slice_rows
        if not rows:
            filler = self._run(self._example(), names)
            return [a.take([], self._batch_axes[n]) for n, a in zip(names, filler, strict=True)]

        shared = min(SHARING, SHARING * SLICE_BYTES // self.manifest.bytes_per_instance)

        def run_part(part: range) -> list[list[Singles]]:
            slices = _split(part, math.ceil(len(part) / max(step, shared)))
            return [self._run(_rows(inputs, each), names) for each in slices]

        threads = min(cpu_limit(), math.ceil(rows / step))
        parts = in_parallel(run_part, _split(range(rows), threads))
        return self._joined([outputs for part in parts for outputs in part], names)

    def _joined(self, slices: list[list[Singles]], names: Sequence[str]) -> list[Singles]:
        return [
            np.concatenate(pieces, axis=self._batch_axes[name])
            for name, pieces in zip(names, zip(*slices, strict=True), strict=True)
        ]

    def _alone(self, inputs: Tensors, names: Sequence[str]) -> list[Singles]:
        """One large instance cannot be sliced, so the cores share each operator."""
        session = lone_session(self, self.content) or self._session
        outputs: list[Singles] = session.run(names, inputs)
        return outputs

    def _run(self, inputs: Tensors, names: Sequence[str]) -> list[Singles]:
        outputs: list[Singles] = self._session.run(names, inputs)
        return outputs


def _rows(inputs: Tensors, rows: range) -> Tensors:
    return {name: values[rows.start : rows.stop] for name, values in inputs.items()}


def _split(rows: range, parts: int) -> list[range]:
    return [rows[len(rows) * at // parts : len(rows) * (at + 1) // parts] for at in range(parts)]
