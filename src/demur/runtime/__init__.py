"""Running a graph: ONNX Runtime, devices and threads."""

# It must watch for forks from the start, and not only once a table is read.
from demur.runtime import forks  # noqa: F401
