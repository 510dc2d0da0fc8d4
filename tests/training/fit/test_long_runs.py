"""Interrupts, checkpoints and torchrun."""

import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset

import demur
from demur.training.fit import checkpoints
from demur.training.tasks.module import ModuleTask
from demur.training.tasks.table import TableTask
from tests.helpers import plane

ROWS = plane(600).to_numpy()


class Counted(Dataset):
    reads = 0

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, at):
        self.reads += 1
        return ROWS[at, :3], ROWS[at, 3]


@contextlib.contextmanager
def stopped(kind, at_epoch, error=KeyboardInterrupt):
    """A fit of this kind of task must end there."""

    def interrupt(task, rows, rng, epoch):
        if epoch == at_epoch:
            raise error
        return augmented(task, rows, rng, epoch)

    augmented = kind.augmented
    with pytest.MonkeyPatch.context() as patch, pytest.raises(error):
        patch.setattr(kind, "augmented", interrupt)
        yield


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError], ids=["interrupt", "crash"])
def test_a_resumed_fit_ends_where_an_unbroken_one_does(tmp_path, monkeypatch, capsys, error):
    out, options = tmp_path / "model.onnx", {"epochs": 20, "method": "map", "samples": 4}
    options["trunk"] = torch.nn.Linear(3, 8)
    if error is MemoryError:
        monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN", 0)
    with stopped(ModuleTask, 13, error):
        demur.train(Counted(), out, **options)
    (checkpoint,) = tmp_path.iterdir()
    with stopped(ModuleTask, 0, error):
        demur.train(Counted(), out, seed=1, **options)
    assert "Starting afresh" in capsys.readouterr().err
    resumed = demur.train(data := Counted(), out, **options)
    assert "Resuming from step" in capsys.readouterr().err and not checkpoint.exists()
    unbroken = demur.train(whole := Counted(), quiet=True, **options)
    assert data.reads < whole.reads - 4_000
    np.testing.assert_array_equal(*(m.predict(ROWS[:, :3]).upper for m in (resumed, unbroken)))


def test_a_resumed_table_ends_where_an_unbroken_one_does(tmp_path, capsys):
    out = tmp_path / "model.onnx"
    with stopped(TableTask, 3):
        demur.train(plane(500), out, epochs=6)
    resumed = demur.train(plane(500), out, epochs=6)
    assert "Resuming from step" in capsys.readouterr().err
    assert resumed.version == demur.train(plane(500), epochs=6, quiet=True).version


@pytest.mark.slow
def test_torchrun_stops_on_sigterm_and_resumes_within_its_budget(tmp_path):
    plane(1_000).write_csv(tmp_path / "data.csv")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    train = ["-m", "demur", "train", "data.csv", "--out", "model.onnx", "--members", "2"]
    command = [*launch, "--local-addr=127.0.0.1", *train, "--epochs", "100000", "--minutes", "0.12"]
    place = {"cwd": tmp_path, "text": True, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    with subprocess.Popen(command, stderr=subprocess.PIPE, **place) as process:
        next(line for line in process.stderr if line.startswith("Training"))
        process.send_signal(signal.SIGTERM)
        process.communicate()
    (checkpoint,) = tmp_path.glob("*.checkpoint")
    assert 0.3 < torch.load(checkpoint)["progress"]["done"] < 1
    done = subprocess.run(command, capture_output=True, timeout=200, **place)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Resuming") == done.stdout.count("Wrote model.onnx") == 1
    assert not checkpoint.exists()
    assert demur.evaluate(tmp_path / "model.onnx", plane(500, seed=1))["rmse"] < 0.4


def test_another_modules_checkpoint_is_not_resumed(tmp_path):
    first, second = torch.nn.Linear(3, 1), torch.nn.Linear(3, 1)
    with stopped(ModuleTask, 3):
        demur.wrap(first, Counted(), tmp_path / "model.onnx", epochs=9, quiet=True)
    assert list(tmp_path.glob("*.checkpoint"))
    model = demur.wrap(second, Counted(), tmp_path / "model.onnx", epochs=9, quiet=True)
    assert model.predict([0, 0, 0]).prediction[0] == second.bias.item()
