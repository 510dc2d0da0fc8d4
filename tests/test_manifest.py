import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import demur
from demur.io.files import atomic_write
from demur.runtime import devices
from demur.training.sealing import with_manifest
from tests.helpers import ORDINARY, ROOT


def rewritten(folder, tmp_path, change):
    graph = onnx.load(folder / "braking.onnx")
    manifest = json.loads(graph.metadata_props[0].value)
    change(graph, manifest)
    graph.metadata_props[0].value = json.dumps(manifest)
    onnx.save(graph, tmp_path / "changed.onnx")
    return tmp_path / "changed.onnx"


def test_the_file_is_valid_onnx_without_paths(folder):
    onnx.checker.check_model(folder / "braking.onnx")
    content = (folder / "braking.onnx").read_bytes()
    for private in (str(ROOT), str(folder), "site-packages"):
        assert private.encode() not in content


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda graph, manifest: manifest.update(format=3), "upgrade demur"),
        (lambda graph, manifest: manifest.pop("input"), "damaged"),
        (lambda graph, manifest: manifest["calibration"]["quantile"].append(1), "damaged"),
        (lambda graph, manifest: manifest["input"]["columns"].pop(), "does not match"),
        (lambda graph, manifest: setattr(graph.metadata_props[0], "key", "x"), "did not write"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused(folder, tmp_path, change, words):
    with pytest.raises(demur.DemurError, match=words):
        demur.load(rewritten(folder, tmp_path, change))


def test_a_half_copied_file_is_refused(folder, tmp_path):
    (tmp_path / "half.onnx").write_bytes((folder / "braking.onnx").read_bytes()[:50_000])
    with pytest.raises(demur.DemurError, match=r"half\.onnx.*not a whole ONNX file"):
        demur.load(tmp_path / "half.onnx")


def test_a_non_finite_output_is_invalid(folder, tmp_path):
    def poison(graph, manifest):
        weights = max(graph.graph.initializer, key=lambda tensor: len(tensor.raw_data))
        weights.raw_data = np.full(len(weights.raw_data) // 4, np.nan, np.float32).tobytes()

    poisoned = onnx.load(rewritten(folder, tmp_path, poison))
    content = with_manifest(poisoned, demur.load(folder / "braking.onnx").manifest)
    (answer,) = demur.Model(content, "poisoned").predict(ORDINARY).to_dicts()
    assert (answer["reason"], answer["prediction"]) == ("invalid", None)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "file") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("gap", [1e-3, np.nan])
def test_outputs_that_disagree_fail_the_parity_check(gap):
    expected = [np.ones((3, 1), np.float32)]
    devices.check_parity(np.ones((1, 1)), ["location"], expected, [expected[0] + 1e-6], "the CPU's")
    with pytest.raises(demur.DemurError, match="location differs"):
        devices.check_parity(
            np.ones((1, 1)), ["location"], expected, [expected[0] + gap], "the CPU's"
        )


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_one_core_limit_starts_no_threads_and_no_telemetry(folder):
    script = f"""
import os, numpy, psutil, demur
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
os.environ.pop("ORT_DISABLE_TELEMETRY")
demur.load({str(folder / "plane.onnx")!r}, "cpu")
before = psutil.Process().num_threads()
model = demur.load({str(folder / "plane.onnx")!r}, "cpu")
model.predict(numpy.zeros((20_000, 3)))
print(psutil.Process().num_threads() - before, os.environ["ORT_DISABLE_TELEMETRY"])
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"0", b"1"]


@pytest.mark.parametrize("as_node", [False, True])
def test_a_graph_cannot_read_another_file(folder, tmp_path, monkeypatch, as_node):
    graph = onnx.load(folder / "braking.onnx")
    largest = max(graph.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    (tmp_path / "private.bin").write_bytes(largest.raw_data)
    onnx.external_data_helper.set_external_data(largest, "private.bin")
    largest.ClearField("raw_data")
    if as_node:
        graph.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], [largest.name], value=largest)
        )
        graph.graph.initializer.remove(largest)
    content = with_manifest(graph, demur.load(folder / "braking.onnx").manifest)
    (tmp_path / "prying.onnx").write_bytes(content)
    monkeypatch.chdir(tmp_path)
    devices.onnxruntime().InferenceSession("prying.onnx", providers=["CPUExecutionProvider"])
    with pytest.raises(demur.DemurError, match="not a whole ONNX file"):
        demur.load("prying.onnx")
