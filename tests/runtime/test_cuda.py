"""What can be checked of the GPU's path without a GPU."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest

from demur.runtime import devices, routing
from demur.runtime.gpu import batch_sizes
from demur.runtime.probe import Probe
from tests.helpers import ROOT, program
from tests.runtime.hollow_libraries import PROVIDER


@pytest.mark.skipif(not (PROVIDER.exists() or os.environ.get("CI")), reason="needs onnxruntime-gpu")
def test_serving_on_a_hollow_gpu(folder, pictures):
    program("gcc"), program("nm")
    if devices.version() < devices.OLDEST_FOR_CUDA:
        pytest.skip("this ONNX Runtime is too old for CUDA")
    command = [sys.executable, "-m", "pytest", "--noconftest", "tests/runtime/on_hollow_gpu.py"]
    models = folder / "braking.onnx", folder / "sampled.onnx", *pictures.glob("*.onnx")
    env = os.environ | {"EXPORTED_MODELS": "\n".join(map(str, models))}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("most", [1, 2, 3, 42, 128, 5_000, 16_384])
def test_there_are_at_most_eight_sizes_from_one_to_the_most_that_fit(most):
    sizes = batch_sizes(most)
    assert sizes[0] == 1 and most / 2 < sizes[-1] <= most
    assert sizes == sorted(set(sizes)) and len(sizes) == min(8, most.bit_length())


@pytest.mark.parametrize(
    ("cpu_ms", "gpu_ms", "expected"),
    [
        (lambda rows: 0.1 + rows / 100, lambda rows: 0.305, 41),
        (lambda rows: 15 * rows, lambda rows: 2 + rows / 10, 1),
        (lambda rows: rows / 100, lambda rows: 0.1 + rows / 90, math.inf),
        # 17 rows are padded to 64, which loses although 16 rows win.
        (lambda rows: rows, lambda rows: 1 + rows / 2, 34),
    ],
)
def test_the_gpu_takes_the_batches_from_which_it_always_wins(monkeypatch, cpu_ms, gpu_ms, expected):
    monkeypatch.setattr(routing, "_seconds", lambda run, inputs: run(inputs) / 1_000)
    probe = Probe({"x": np.ones((1, 1))}, lambda inputs: [inputs["x"]], {"y": 0})
    runs = (lambda inputs, ms=ms: ms(len(inputs["x"])) for ms in (cpu_ms, gpu_ms))
    assert routing.measure_crossover(probe, [1, 4, 16, 64], *runs) == expected


@np.errstate(invalid="ignore")
def test_the_probe_keeps_to_varied_inputs_that_the_graph_can_answer():
    def graph(inputs):
        shares, index = inputs["shares"], inputs["index"]
        return [np.log(shares / (0.1 - shares)) + np.arange(4)[index]]

    example = {"shares": np.full((1, 50), 0.01, np.float32), "index": np.int64([[3]])}
    (outputs,) = graph(Probe(example, graph, {"y": 0}).inputs(30))
    assert np.isfinite(outputs).all() and len(np.unique(outputs, axis=0)) > 5
