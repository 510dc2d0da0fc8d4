"""Opens a graph in ONNX Runtime, on a device that has been shown to work."""

import contextlib
import ctypes
import functools
import importlib.metadata
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from demur.arrays import Singles
from demur.errors import DemurError, one_line

Session = Any

CUDA = "CUDAExecutionProvider"
# For a table, and for the deeper networks of images and tensors, which round more.
PARITY, DEEP_PARITY = 1e-4, 2e-3


@functools.cache
def onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    names = ("onnxruntime", "onnxruntime-gpu")
    if all(any(importlib.metadata.distributions(name=name)) for name in names):
        raise DemurError(
            "both onnxruntime and onnxruntime-gpu are installed, and they overwrite each other; "
            "run: pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )
    import onnxruntime as ort

    # Its failures also arrive as exceptions, which demur reports in its own words.
    ort.set_default_logger_severity(4)
    return ort


def cpu_session(graph: bytes) -> Session:
    return _session(graph, "CPUExecutionProvider")


def cuda_session(graph: bytes, cpu: Session) -> Session:
    """A session that runs on the GPU and agrees with the CPU, or a DemurError that says why not."""
    _load_cuda()
    try:
        session = _session(graph, (CUDA, {"use_tf32": 0}))
        # Without the CUDA libraries, ONNX Runtime moves to the CPU and raises nothing.
        if session.get_providers()[0] != CUDA:
            raise DemurError('its libraries did not load; in a clone, run: pip install ".[gpu]"')
        feed = probe_inputs(cpu)
        inputs = max(feed.values(), key=np.ndim)
        names = [output.name for output in cpu.get_outputs()]
        check_parity(inputs, names, cpu.run(names, feed), session.run(names, feed), "the CPU's")
    except Exception as error:
        raise DemurError(one_line(error)) from error
    return session


def probe_inputs(session: Session, rows: int | None = None) -> dict[str, np.ndarray]:
    declared, rng = session.get_inputs(), np.random.default_rng(0)
    rows = rows or (2 if any("uint8" in tensor.type for tensor in declared) else 33)

    def values(tensor: Any) -> np.ndarray:
        shape = rows, *tensor.shape[1:]
        if "uint8" in tensor.type:
            return rng.integers(0, 256, shape, np.uint8)
        return rng.uniform(-1, 1, shape).astype(np.float32)

    return {tensor.name: values(tensor) for tensor in declared}


def check_parity(
    inputs: np.ndarray,
    names: Sequence[str],
    expected: Sequence[Singles],
    actual: Sequence[Singles],
    whose: str,
) -> None:
    """Each output must match to within a share of its largest value, or of one standard unit."""
    for name, want, got in zip(names, expected, actual, strict=True):
        gap = np.abs(got - want).max() / max(1.0, np.abs(want).max())
        if not gap <= (PARITY if inputs.ndim == 2 else DEEP_PARITY):
            raise DemurError(f"the output {name} differs from {whose} by {gap:.2g}")


def _session(graph: bytes, provider: object) -> Session:
    ort = onnxruntime()
    options = ort.SessionOptions()
    # The runner gives each core a slice of the batch, which beats splitting small operators.
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # A graph may name files that hold its weights. Under this folder, there are none.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.devnull
    )
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return ort.InferenceSession(graph, options, providers=[provider], enable_fallback=0)


def _load_cuda() -> None:
    # Asking the driver first spares a machine without a GPU from mapping the CUDA libraries.
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise DemurError("there is no NVIDIA driver") from None
    if status := driver.cuInit(0):
        raise DemurError(f"the NVIDIA driver found no usable GPU (CUDA error {status})")
    if CUDA not in onnxruntime().get_available_providers():
        raise DemurError("this build of ONNX Runtime has no CUDA support")
    with contextlib.redirect_stdout(io.StringIO()):
        onnxruntime().preload_dlls()
