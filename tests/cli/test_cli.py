import json
import os
import socket
import subprocess
import sys

import polars as pl
import pytest

from demur.local_server import local_server
from tests.helpers import ORDINARY, assert_one_line_failure, call, plane, run_demur


def test_train_inspect_evaluate_calibrate_predict(tmp_path):
    plane(600).write_csv(tmp_path / "old.csv", separator=";", decimal_comma=True)
    plane(600, seed=1).write_csv(tmp_path / "new.csv")

    def demur(line):
        done = run_demur(*line.split(), cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done

    trained = demur("train old.csv --out m.onnx --target Y --ignore c --epochs 40 --seed 0")
    assert all(word in trained.stdout for word in ("RMSE", "coverage", "deferred"))
    assert "a  number from" in trained.stderr
    assert "Warning" not in trained.stderr
    described = json.loads(demur("inspect m.onnx --json").stdout)
    assert [column["name"] for column in described["columns"]] == ["a", "b"]
    assert json.loads(demur("evaluate m.onnx new.csv --json").stdout)["rmse"] < 0.4
    assert "CRPS" in demur("evaluate m.onnx old.csv --ood new.csv").stdout
    demur("calibrate m.onnx new.csv --out n.onnx --tolerance y=1.2 --risk 0.1")
    assert "at most 10% of the accepted" in demur("inspect n.onnx").stdout
    demur("predict n.onnx new.csv --out scored.csv")
    assert len(pl.read_csv(tmp_path / "scored.csv")) == 600


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train absent.csv --out m.onnx", "absent.csv: No such file"),
        ("train braking.csv", "--out"),
        ("train braking.csv --out braking.csv", "also an input"),
        ("train braking.csv --out nowhere/m.onnx", "no folder"),
        ("train braking.csv --out m.onnx --target distanse_m", "did you mean 'distance_m'"),
        ("inspect braking.csv", "not a whole ONNX file"),
        ("predict plane.onnx braking.csv", "no column 'a'"),
        ("predict plane.onnx braking.csv --out out.xlsx", "csv, parquet or jsonl"),
        ("predict plane.onnx braking.csv --out plane.onnx", "also an input"),
        ("serve absent.onnx", "absent.onnx"),
        ("serve plane.onnx --port 99999", "--port"),
        ("serve plane.onnx --device cuda", "CUDA was asked for"),
        ("bench plane.onnx --seconds nan", "--seconds"),
        ("bench absent.onnx", "absent.onnx"),
        ("frobnicate", "No such command"),
    ],
)
def test_bad_input_gets_one_line(folder, line, words):
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert_one_line_failure(run_demur(*line.split(), cwd=folder, env=no_gpu), words)


def test_a_port_in_use_is_named(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run_demur("serve", folder / "plane.onnx", env=os.environ | {"DEMUR_PORT": str(port)})
    assert done.returncode != 0
    assert f"cannot listen on 127.0.0.1, port {port}" in done.stderr.splitlines()[-1]


def test_serve_takes_its_models_from_the_environment(folder):
    command = ["env", f"DEMUR_MODELS={folder / 'braking.onnx'}", sys.executable, "-m", "demur"]
    with local_server([], command=command) as server:
        assert call(server, "/predict", {"instances": [ORDINARY]}).json()["model"] == "braking"


@pytest.mark.parametrize(
    ("module", "spared"),
    [("demur.cli", "numpy pydantic"), ("demur.service.server", "torch polars pyarrow scipy")],
)
def test_start_up_imports_only_what_it_needs(module, spared):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not set(loaded) & set(spared.split())
