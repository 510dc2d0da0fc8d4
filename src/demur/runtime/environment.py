"""What this machine and this installation provide."""

import functools
import importlib.metadata
import importlib.util

from demur.errors import DemurError

EXTRAS = {
    "train": ("torch", "onnx", "onnxscript", "scipy", "matplotlib"),
    "vision": ("timm",),
    "postgres": ("psycopg",),
}


@functools.cache
def cpu_limit() -> int:
    """Cores that this process may use, after its container's quota and its affinity."""
    import loky

    return int(loky.cpu_count())


def require_extra(extra: str) -> None:
    for module in EXTRAS[extra]:
        if importlib.util.find_spec(module) is None:
            raise DemurError(
                f"this needs {module}, which is part of the {extra} extra; "
                f'in a clone of demur, run: pip install ".[{extra}]"'
            )


def require_one_onnxruntime() -> None:
    """The two distributions overwrite each other's files."""
    names = ("onnxruntime", "onnxruntime-gpu")
    if all(any(importlib.metadata.distributions(name=name)) for name in names):
        raise DemurError(
            "both onnxruntime and onnxruntime-gpu are installed, and they overwrite each other; "
            "run: pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )
