"""Run by `make gpu-check`. These fail, and do not skip, where CUDA does not work."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import demur
from demur.local_server import local_server
from demur.runtime import devices
from demur.training.fit import loop
from tests.helpers import ORDINARY, call, metric, plane

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["braking", "sampled"])
def test_replayed_graphs_agree_with_the_cpu(folder, fresh, name):
    cpu, cuda = (demur.load(folder / f"{name}.onnx", device) for device in ("cpu", "cuda"))
    assert cuda.graph.runner.placement() == "cuda"
    for rows in (1, 3_000, 33, 2, 700, 1):
        expected, actual = cpu.predict(fresh.tail(rows)), cuda.predict(fresh.tail(rows))
        for field in ("prediction", "aleatoric", "epistemic"):
            np.testing.assert_allclose(getattr(actual, field), getattr(expected, field), 1e-4, 1e-3)


def test_models_answer_rightly_from_many_threads_while_others_load(folder, pictures):
    paths = folder / "braking.onnx", folder / "sampled.onnx", pictures / "pose.onnx"
    runners = [demur.load(path, "cuda").graph.runner for path in paths]

    def check(turn):
        runner = runners[turn % 3]
        if turn % 200 == 0:
            assert demur.load(paths[turn % 3], "cuda").graph.runner.placement() == "cuda"
        runner._probe.check(runner.gpu.run, 1 + turn * 37 % runner.gpu.sizes[-2], turn)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(1_000)))


def test_auto_takes_the_cpu_for_a_row_and_the_gpu_for_many(folder):
    runner = demur.load(folder / "sampled.onnx").graph.runner
    assert runner.device == "cuda" and 1 < runner.crossover < 10_000, runner.placement()


def test_tf32_is_off(folder):
    devices.load_cuda()
    session = devices.cuda_session((folder / "braking.onnx").read_bytes(), 1 << 30, replays=False)
    assert session.get_provider_options()[devices.CUDA]["use_tf32"] == "0"


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_the_service_runs_on_cuda(folder, device):
    with local_server([folder / "sampled.onnx", "--device", device]) as server:
        (answer,) = call(server, "/predict", {"instances": [ORDINARY]}).json()["predictions"]
        assert not answer["defer"] and metric(server, "demur_model_info", device="cuda") == 1


def test_a_table_fit_repeats_and_is_measured_on_cuda():
    first, second = (demur.train(plane(1_000), epochs=30, device="cuda") for _ in range(2))
    assert first.version == second.version
    assert demur.evaluate(first, plane(500, seed=1))["rmse"] < 0.4


def test_a_resumed_dropout_fit_is_the_same_and_needs_no_c_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    options = {"method": "mc-dropout", "epochs": 10, "transform": "none", "device": "cuda"}
    whole, step = demur.train(plane(500), **options), loop.Fit._step

    def interrupted(fit, *arguments):
        if fit.progress.step == 100 and fit._weights[0].is_cuda:
            raise KeyboardInterrupt
        step(fit, *arguments)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(loop.Fit, "_step", interrupted)
        demur.train(plane(500), tmp_path / "resumed.onnx", **options)
    resumed = demur.train(plane(500), tmp_path / "resumed.onnx", **options)
    rows = plane(50, seed=1)
    np.testing.assert_allclose(resumed.predict(rows).upper, whole.predict(rows).upper, atol=1e-4)


class Logarithmic(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.linear = torch.full([3], 0.5), nn.Linear(3, 1)

    def forward(self, inputs):
        return self.linear(inputs.log() * self.scale)


def test_a_module_with_a_plain_tensor_and_a_logarithm_is_wrapped_and_served(tmp_path):
    torch.manual_seed(0)
    module, inputs = Logarithmic(), 1 + torch.rand(500, 3)
    truth = module(inputs).detach() + 0.1 * torch.randn(500, 1)
    demur.wrap(module, (inputs, truth), tmp_path / "wrapped.onnx", epochs=5, device="cuda")
    predicted = demur.load(tmp_path / "wrapped.onnx", "cuda").predict(inputs).prediction
    np.testing.assert_allclose(predicted, module(inputs).detach()[:, 0], atol=1e-4)


def test_pose_and_depth_run_on_cuda(pictures):
    for name, images, tolerance in ("pose", "new-people", 0.05), ("depth", "new-rooms", 5):
        cpu, cuda = (demur.load(pictures / f"{name}.onnx", device) for device in ("cpu", "cuda"))
        assert cuda.graph.runner.placement() == "cuda"
        some = sorted((pictures / images).glob("[0-9].png"))[:9]
        np.testing.assert_allclose(
            cuda.predict(some).upper, cpu.predict(some).upper, atol=tolerance
        )
