"""Opens a graph in ONNX Runtime, on the CPU or on CUDA, and compares outputs."""

import contextlib
import ctypes
import functools
import importlib.metadata
import io
import os
import re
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
# Older ones replay a CUDA graph wrongly after a run of another size, and keep one cuDNN plan.
OLDEST_FOR_CUDA = 1, 32
# For CUDA 13, which both ONNX Runtime and torch are built for.
OLDEST_DRIVER = 580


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


def version() -> tuple[int, ...]:
    return tuple(map(int, onnxruntime().__version__.split(".")[:2]))


def cpu_session(graph: bytes, threads: int = 1) -> Session:
    options = _options(threads)
    # Between runs, its threads would go on spinning on cores that requests need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return _session(graph, options, "CPUExecutionProvider")


def cuda_session(graph: bytes, most_bytes: int, replays: bool) -> Session:
    """Call `load_cuda` first. A session that `replays` captures its runs as CUDA graphs."""
    settings = {
        "use_tf32": 0,
        "enable_cuda_graph": int(replays),
        # Left alone, the arena doubles each time that it grows, without a limit.
        "gpu_mem_limit": most_bytes,
        "arena_extend_strategy": "kSameAsRequested",
        # Timing every algorithm takes long, and may choose another one at each load.
        "cudnn_conv_algo_search": "HEURISTIC",
    }
    options = _options()
    # A memory pattern is one more block for each batch size, beside those of its first run.
    options.enable_mem_pattern = False
    session = _session(graph, options, (CUDA, settings))
    # Without the CUDA libraries, ONNX Runtime moves to the CPU and raises nothing.
    if session.get_providers()[0] != CUDA:
        raise DemurError(
            f"its libraries did not load; they need NVIDIA driver {OLDEST_DRIVER} or later, "
            'and in a clone: pip install ".[gpu]"'
        )
    return session


def cause(error: Exception) -> str:
    """ONNX Runtime puts long C++ signatures in front of what went wrong."""
    found = re.search(r"CU[A-Z_]+ failure -?\d+: [^;]*|Available memory of .*", str(error))
    return one_line(found[0] if found else error) or type(error).__name__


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


def _session(graph: bytes, options: Any, provider: object) -> Session:
    return onnxruntime().InferenceSession(graph, options, providers=[provider], enable_fallback=0)


def _options(threads: int = 1) -> Any:
    options = onnxruntime().SessionOptions()
    # Usually one: giving each core a slice of the batch beats splitting small operators.
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # A graph may name files that hold its weights. Under this folder, there are none.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.devnull
    )
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return options


def load_cuda() -> None:
    """Raises a DemurError that says why, if this machine or this installation cannot use CUDA."""
    # Asking the driver first spares a machine without a GPU from mapping the CUDA libraries.
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise DemurError("there is no NVIDIA driver") from None
    if status := driver.cuInit(0):
        raise DemurError(f"the NVIDIA driver found no usable GPU (CUDA error {status})")
    if CUDA not in onnxruntime().get_available_providers():
        raise DemurError("this build of ONNX Runtime has no CUDA support")
    if version() < OLDEST_FOR_CUDA:
        old = f"ONNX Runtime {onnxruntime().__version__} is too old for it"
        raise DemurError(f'{old}; in a clone, run: pip install ".[gpu]"')
    with contextlib.redirect_stdout(io.StringIO()):
        onnxruntime().preload_dlls()
