"""A run of one batch size, captured as a CUDA graph: one upload, one launch and one download."""

from collections.abc import Callable, Mapping

import numpy as np

from demur.arrays import Singles
from demur.errors import DemurError
from demur.runtime import devices
from demur.runtime.probe import Tensors

# As cudaMalloc aligns its blocks. Kernels read several numbers at once, and rely on it.
ALIGNMENT = 256


class Replay:
    """Its first run captures the graph, which then always uses the same buffers."""

    def __init__(
        self, session: devices.Session, graph_id: int, inputs: Tensors, outputs: Tensors
    ) -> None:
        """The tensors show the shapes and the types."""
        places = *session.get_input_memory_infos(), *session.get_output_memory_infos()
        # ONNX Runtime refuses other nodes on the CPU, but would try to capture these.
        if any(place.name != "Cuda" for place in places):
            raise DemurError("a part of the graph runs on the CPU")
        self._session, self._binding = session, session.io_binding()
        self._inputs = _Buffer(inputs, self._binding.bind_input)
        self._outputs = _Buffer(outputs, self._binding.bind_output)
        self._staged = np.zeros(self._inputs.size, np.uint8)
        self._staged_inputs = self._inputs.tensors(self._staged)
        self._options = devices.onnxruntime().RunOptions()
        self._options.add_run_config_entry("gpu_graph_id", str(graph_id))

    def __call__(self, inputs: Tensors) -> list[Singles]:
        for name, staged in self._staged_inputs.items():
            np.copyto(staged, inputs[name], casting="no")
        self._inputs.on_gpu.update_inplace(self._staged)
        self._session.run_with_iobinding(self._binding, self._options)
        return list(self._outputs.tensors(self._outputs.on_gpu.numpy()).values())


class _Buffer:
    """Several tensors in one block of the GPU's memory, so that one copy moves them all.

    It lies outside the session's arena, whose free blocks the captured graphs write to.
    """

    def __init__(self, like: Tensors, bind: Callable[..., None]) -> None:
        self._places: dict[str, tuple[tuple[int, ...], np.dtype, int]] = {}
        self.size = 0
        for name, tensor in like.items():
            self._places[name] = tensor.shape, tensor.dtype, self.size
            self.size += tensor.nbytes + -tensor.nbytes % ALIGNMENT
        values = devices.onnxruntime().OrtValue
        self.on_gpu = values.ortvalue_from_shape_and_type([self.size], np.uint8, "cuda", 0)
        for name, (shape, dtype, start) in self._places.items():
            bind(name, "cuda", 0, dtype.type, shape, self.on_gpu.data_ptr() + start)

    def tensors(self, copy: np.ndarray) -> Mapping[str, np.ndarray]:
        """Views of a copy of the block."""
        return {
            name: np.ndarray(shape, dtype, copy, start)
            for name, (shape, dtype, start) in self._places.items()
        }
