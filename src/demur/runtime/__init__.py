"""Running a graph: ONNX Runtime, devices and threads."""
