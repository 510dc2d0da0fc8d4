"""Serving on CUDA, over the hollow libraries. test_cuda.py runs these in a process of their own."""

import gc
import itertools
import json
import math
import multiprocessing
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

import demur
from demur.local_server import local_server
from demur.runtime import devices, gpu_thread, runner
from demur.runtime import gpu as gpu_module
from demur.runtime.gpu import open_on_gpu
from demur.runtime.probe import Probe
from tests.helpers import ROOT, assert_same_answers, call, metric
from tests.runtime.hollow import HollowGpu

TABLE, POSE = ROOT / "tests/stored/format-2/spending.onnx", ROOT / "tests/stored/format-1/pose.onnx"
# test_cuda.py adds models that today's exporter wrote.
EXPORTED = os.environ.get("EXPORTED_MODELS", "").splitlines()
SERVE = "from tests.runtime.hollow import HollowGpu as G; from demur.cli import main; G(); main()"


@pytest.fixture(scope="module")
def hollow():
    assert "torch" not in sys.modules, "it brings the real libraries"
    return HollowGpu()


@pytest.fixture
def gpu(hollow, monkeypatch):
    """The CPU computes for it, so its batches are kept small."""
    monkeypatch.setattr(gpu_module, "LAYER_BYTES", 8 << 20)
    monkeypatch.setattr(gpu_module, "MOST_ROWS", 512)
    monkeypatch.setattr(hollow, "fault", hollow.fault)
    monkeypatch.setattr(runner, "measure_crossover", lambda *measured: 10)
    yield hollow
    hollow.capacity.value, hollow.spoils_captures.value = 24 << 30, False


def calls_of(gpu, work, *arguments):
    before = gpu.counts()
    work(*arguments)
    return gpu.counts() - before


def rows_for(model, count):
    return list(itertools.islice(itertools.cycle(model.graph.input.load_test_instances()), count))


def assert_answers_as_the_cpu(model, counts=(1, 3, 17, 600, 2)):
    cpu = demur.Model(model.graph.runner.content, "cpu", "cpu")
    for count in counts:
        rows = rows_for(model, 2 * count)[count:]
        assert_same_answers(model.predict(rows), cpu.predict(rows))


def held_bytes(gpu):
    gc.collect()
    return gpu_thread.call(gpu.counts)["bytes"]


@pytest.mark.parametrize("path", [TABLE, POSE, *EXPORTED], ids=os.path.basename)
def test_any_batch_is_one_upload_one_replay_and_one_download(gpu, path):
    moved = demur.load(path, "cuda").graph.runner
    assert moved.placement() == "cuda" and len(moved.gpu.sizes) <= 8
    cpu = devices.cpu_session(moved.content)
    for rows in (1, 2, 3, 5, 9, 17, 33, 65, 100, 127, 128, 1):
        rows = min(rows, moved.gpu.sizes[-1])
        inputs, before = moved.probe(rows + 1), gpu.counts()
        inputs = {name: values[1:] for name, values in inputs.items()}
        outputs = moved.run(inputs, moved.served)
        # One wait is for the upload: a replay must not start before that has arrived.
        assert gpu.counts() - before == {"uploads": 1, "replays": 1, "downloads": 1, "waits": 2}
        for got, want in zip(outputs, cpu.run(moved.served, inputs), strict=True):
            np.testing.assert_allclose(got, want, 1e-3, 1e-4)


def test_answers_survive_later_batches_and_other_threads(gpu):
    model = demur.load(TABLE, "cuda")
    first = model.graph.runner.run(model.graph.runner.probe(4), model.graph.output_names)
    kept, before = [output.copy() for output in first], gpu.counts()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: assert_answers_as_the_cpu(model, [n]), [4, 3, 700, 4, 2, 50] * 3))
    assert (gpu.counts() - before).keys() == {"uploads", "replays", "downloads", "waits"}
    np.testing.assert_equal(first, kept)
    assert len(model.predict([])) == 0 and model.head(rows_for(model, 2))


def test_auto_keeps_small_batches_on_the_cpu(gpu):
    model = demur.load(TABLE)
    assert model.graph.runner.placement() == "cuda, and cpu below 10 rows"
    assert not calls_of(gpu, model.predict, rows_for(model, 9))
    assert calls_of(gpu, model.predict, rows_for(model, 10))["replays"] == 1


def test_a_gpu_that_never_wins_is_given_back(gpu, monkeypatch):
    monkeypatch.setattr(runner, "measure_crossover", lambda *measured: math.inf)
    before, model = held_bytes(gpu), demur.load(TABLE)
    assert model.device == "cpu" and "CPU is quicker" in model.graph.runner.why_not_cuda
    assert held_bytes(gpu) == before


def stale():
    """A replay that gives what it gave when it was captured."""
    captured = {}

    def fault(outputs):
        outputs[:] = captured.setdefault(len(outputs[0]), list(outputs))

    return fault


def spoiled_by_a_smaller_size():
    sizes = []

    def fault(outputs):
        outputs[0] += 0.01 * (len(outputs[0]) == 32 and min(sizes, default=32) < 32)
        sizes.append(len(outputs[0]))

    return fault


def not_finite_in_one_row():
    return lambda outputs: outputs[-1][200:201].fill(np.nan)


@pytest.mark.parametrize("make", [stale, spoiled_by_a_smaller_size, not_finite_in_one_row])
def test_faulty_replays_give_way_to_plain_runs(gpu, make):
    fault = make()
    gpu.fault = lambda inputs, outputs, replayed: replayed and fault(outputs)
    model = demur.load(TABLE, "cuda")
    assert "cuda (without CUDA graphs: the output" in model.graph.runner.placement()
    calls = calls_of(gpu, assert_answers_as_the_cpu, model)
    assert calls["kernels"] and not calls["replays"]


def test_after_a_failed_capture_plain_runs_plan_nothing_and_take_no_memory(gpu):
    gpu.spoils_captures.value = True
    moved = demur.load(POSE, "cuda").graph.runner
    assert "CUDA failure 901" in moved.placement() and gpu.counts()["plans"]
    for rows in (*range(1, 20), 70, 130):
        calls = calls_of(gpu, moved.run, moved.probe(rows), moved.served)
        assert calls["kernels"] and not calls["plans"] and not calls["bytes"]


def test_a_gpu_that_disagrees_is_not_used(gpu):
    gpu.fault = lambda inputs, outputs, replayed: np.add(outputs[0], 1e-3, out=outputs[0])
    before, model = held_bytes(gpu), demur.load(TABLE)
    assert model.device == "cpu" and "differs from the CPU's" in model.graph.runner.why_not_cuda
    assert not calls_of(gpu, assert_answers_as_the_cpu, model) and held_bytes(gpu) == before
    with pytest.raises(demur.DemurError, match="CUDA was asked for, but the output location"):
        demur.load(TABLE, "cuda")


def test_when_the_gpu_dies_auto_moves_to_the_cpu_and_cuda_fails(gpu, caplog):
    auto, insisting = demur.load(TABLE), demur.load(TABLE, "cuda")

    def dead(inputs, outputs, replayed):
        raise RuntimeError("template<T> void Call() CUDA failure 719: launch failure ; GPU=0")

    gpu.fault = dead
    assert_answers_as_the_cpu(auto)
    assert auto.device == "cpu" and "(not CUDA: CUDA failure 719: launch failure)" in caplog.text
    with pytest.raises(RuntimeError, match="719"):
        insisting.predict(rows_for(insisting, 1))


def test_memory_is_bounded_and_returned(gpu, monkeypatch):
    before, model = held_bytes(gpu), demur.load(POSE, "cuda")
    taken, most = held_bytes(gpu) - before, model.graph.runner.gpu.sizes[-1]
    assert 0 < taken < 2 * gpu_module.LAYER_BYTES
    del model
    assert held_bytes(gpu) == before
    gpu.capacity.value = before + taken // 2
    assert demur.load(POSE, "cuda").graph.runner.gpu.sizes[-1] == most // 4
    gpu.capacity.value = 24 << 30
    monkeypatch.setattr(gpu_module, "ARENA_LAYERS", 0)
    assert demur.load(POSE, "cuda").graph.runner.gpu.sizes[-1] < most // 4


def test_loading_and_dropping_models_spoils_no_capture(gpu):
    serving, before, done = demur.load(TABLE, "cuda"), gpu.counts(), threading.Event()

    def serve():
        while not done.is_set():
            assert_answers_as_the_cpu(serving, [5])

    with ThreadPoolExecutor(3) as pool:
        served = pool.submit(serve)
        try:
            placed = set(pool.map(lambda _: demur.load(TABLE).graph.runner.placement(), range(4)))
        finally:
            done.set()
        served.result()
    assert placed == {"cuda, and cpu below 10 rows"} and not (gpu.counts() - before)["forbidden"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_answers_on_the_cpu(gpu):
    model = demur.load(TABLE)
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=assert_answers_as_the_cpu, args=[model], daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_an_old_runtime_is_not_used(gpu, monkeypatch):
    monkeypatch.setattr(devices.onnxruntime(), "__version__", "1.31.2")
    assert "1.31.2 is too old" in demur.load(TABLE).graph.runner.why_not_cuda


TYPED = """typed (float[n, 2] x, int64[n, 3] ids, bool[n] on) => (float[n, 2] y, float[2, n, 3] z)
    <float[2, 5] table = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10}, int64[1] last = {1}> {
    z = Gather <axis = 1> (table, ids)
    logarithm = Log (x)
    chosen = Unsqueeze (on, last)
    y = Where (chosen, logarithm, x) }"""
LINEAR = "ai.onnx.ml.LinearRegressor <coefficients = [1.0, 2.0], intercepts = [0.5]>"
# CUDA has no such operator: once amid the graph, and once on a branch of its own.
MIXED = f"mixed (float[n, 2] x) => (float[n, 1] y) {{ a = Exp (x) b = {LINEAR} (a) y = Exp (b) }}"
BRANCH = f"""branch (float[n, 2] x, float[n, 2] w) => (float[n, 1] y, float[n, 2] v) {{
    y = {LINEAR} (x)
    v = Exp (w) }}"""


@pytest.mark.parametrize(
    ("text", "replays"),
    [(TYPED, True), (MIXED, False), (BRANCH, False)],
    ids=["typed", "mixed", "branch"],
)
def test_any_named_tensors_run_and_only_what_is_all_on_the_gpu_replays(gpu, text, replays):
    header = '<ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 3]>'
    graph = onnx.parser.parse_model(header + text).SerializeToString()
    cpu, floats = devices.cpu_session(graph), np.float32([[1e-3, 2]])
    example = {"x": floats, "w": floats, "ids": np.int64([[4, 0, 2]]), "on": np.array([True])}
    axes = {output.name: int(output.name == "z") for output in cpu.get_outputs()}
    probe = Probe(
        {i.name: example[i.name] for i in cpu.get_inputs()}, lambda x: cpu.run([], x), axes
    )
    opened, inputs = open_on_gpu(graph, probe, 64), probe.inputs(21, turn=5)
    assert bool(calls_of(gpu, opened.run, inputs)["replays"]) == replays, opened.why_no_replay
    for got, want in zip(opened.run(inputs), cpu.run([], inputs), strict=True):
        np.testing.assert_allclose(got, want, 1e-6)


def test_the_service_answers_from_the_gpu(tmp_path):
    cpu, command = demur.load(TABLE, "cpu"), [sys.executable, "-c", SERVE]
    rows = rows_for(cpu, 7)
    shutil.copy(TABLE, tmp_path)
    with local_server([tmp_path, "--device", "cuda"], command=command) as server:
        answers = call(server, "/predict", {"instances": rows}).json()["predictions"]
        assert metric(server, "demur_model_info", device="cuda") == 1
    assert server.process.returncode == 0
    assert any(json.loads(line)["message"].endswith("on cuda") for line in server.log)
    np.testing.assert_allclose([a["upper"] for a in answers], cpu.predict(rows).upper, 1e-4)
