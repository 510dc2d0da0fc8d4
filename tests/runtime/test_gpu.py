"""Run by `make gpu-check`. These fail, and do not skip, where CUDA does not work."""

import numpy as np
import pytest
import torch

import demur
from demur.local_server import local_server
from demur.runtime import devices
from tests.helpers import ORDINARY, call, metric, plane

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["braking", "sampled"])
@pytest.mark.parametrize("rows", [1, 33, 3_000])
def test_cuda_agrees_with_the_cpu(folder, fresh, name, rows):
    cpu, cuda = (demur.load(folder / f"{name}.onnx", device) for device in ("cpu", "cuda"))
    expected, actual = cpu.predict(fresh.head(rows)), cuda.predict(fresh.head(rows))
    assert cuda.device == "cuda"
    for field in ("prediction", "aleatoric", "epistemic"):
        np.testing.assert_allclose(getattr(actual, field), getattr(expected, field), 1e-4, 1e-3)


def test_tf32_is_off(folder):
    devices.load_cuda()
    content = (folder / "braking.onnx").read_bytes()
    session = devices.cuda_session(content, 1 << 30, replays=False)
    assert session.get_provider_options()[devices.CUDA]["use_tf32"] == "0"


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_the_service_runs_on_cuda(folder, device):
    with local_server([folder / "braking.onnx", "--device", device]) as server:
        assert not call(server, "/predict", {"instances": [ORDINARY]}).json()["predictions"][0][
            "defer"
        ]
        assert metric(server, "demur_model_info", device="cuda") == 1


def test_training_uses_cuda_and_repeats(capsys):
    assert torch.cuda.is_available()
    first, second = (demur.train(plane(1_000), epochs=30) for _ in range(2))
    assert "on cuda" in capsys.readouterr().err
    assert first.version == second.version
    assert demur.evaluate(first, plane(500, seed=1))["rmse"] < 0.4


def test_a_pose_model_trains_and_runs_on_cuda(pictures):
    cpu, cuda = (demur.load(pictures / "pose.onnx", device) for device in ("cpu", "cuda"))
    images = sorted((pictures / "new-people").iterdir())[:9]
    np.testing.assert_allclose(cuda.predict(images).upper, cpu.predict(images).upper, atol=0.05)
