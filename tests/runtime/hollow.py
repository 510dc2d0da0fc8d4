"""Stands in for a GPU, in a process that does not import torch.

ONNX Runtime's CUDA provider makes all its calls and copies, to libraries that compute nothing.
After each run, the CPU computes the outputs from the bound addresses. So a wrong offset or a wrong
padding gives a wrong answer, while a GPU's own arithmetic and its speed are not shown.
"""

import collections
import ctypes
import tempfile
from pathlib import Path

import numpy as np

from demur.runtime import devices
from tests.runtime import hollow_libraries

COUNTERS = {
    "bytes": "bytes",
    "uploads": "uploads",
    "downloads": "downloads",
    "forbidden": "forbidden",
    "kernels": "n___cudaLaunchKernel",
    "replays": "n_cudaGraphLaunch",
    "captures": "n_cudaStreamBeginCapture",
    "waits": "n_cudaStreamSynchronize",
}


class HollowGpu:
    def __init__(self):
        with tempfile.TemporaryDirectory() as folder:
            paths = hollow_libraries.build(Path(folder))
            loaded = {path.name: ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in paths}
        self._runtime, self._cudnn = loaded["libcudart.so.13"], loaded[hollow_libraries.CUDNN]
        self.capacity = ctypes.c_long.in_dll(self._runtime, "capacity")
        self.spoils_captures = ctypes.c_long.in_dll(self._runtime, "spoils")
        self.fault = lambda inputs, outputs, replayed: None
        """Called after each run. It may change the outputs or raise an error."""
        ort = devices.onnxruntime()
        ort.preload_dlls = lambda: None
        ort.InferenceSession = _computing(ort, self)

    def counts(self):
        read = ctypes.c_long.in_dll
        counts = {name: read(self._runtime, symbol).value for name, symbol in COUNTERS.items()}
        return collections.Counter(counts, plans=read(self._cudnn, "plans").value)


def _computing(ort, gpu):
    plain = ort.InferenceSession

    class Binding(ort.IOBinding):
        def __init__(self, session):
            super().__init__(session)
            self.inputs, self.outputs = {}, {}

        def bind_input(self, name, *place):
            super().bind_input(name, *place)
            self.inputs[name] = _at(*place)

        def bind_output(self, name, *place):
            super().bind_output(name, *place)
            self.outputs[name] = _at(*place)

    class CudaSession(plain):
        def __init__(self, graph, *options, **keywords):
            super().__init__(graph, *options, **keywords)
            self._cpu = devices.cpu_session(graph)

        def io_binding(self):
            return Binding(self)

        def run(self, names, inputs):
            super().run(names, inputs)
            outputs = self._cpu.run(names, inputs)
            gpu.fault(inputs, outputs, replayed=False)
            return outputs

        def run_with_iobinding(self, binding, options):
            super().run_with_iobinding(binding, options)
            outputs = self._cpu.run(list(binding.outputs), binding.inputs)
            gpu.fault(binding.inputs, outputs, replayed=True)
            for bound, output in zip(binding.outputs.values(), outputs, strict=True):
                bound[...] = output

    def session(*arguments, providers, **keywords):
        kind = plain if providers == ["CPUExecutionProvider"] else CudaSession
        return kind(*arguments, providers=providers, **keywords)

    return session


def _at(device, number, dtype, shape, address):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(address))
