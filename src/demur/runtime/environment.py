"""What this machine and this installation provide."""

import functools
import importlib.util

from demur.errors import DemurError

EXTRAS = {
    "train": ("torch", "onnx", "onnxscript", "scipy", "matplotlib"),
    "vision": ("timm",),
    "postgres": ("psycopg",),
}
EXTRAS["sklearn"] = "sklearn", *EXTRAS["train"]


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
