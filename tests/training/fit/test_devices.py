"""torch's view of the GPU is replaced, since none is here. `make gpu-check` fits on a real one."""

import numpy as np
import pytest
import torch
from torch import nn

import demur
from demur.training import api
from demur.training.fit import devices, driver
from demur.training.tasks import encoded, pilot, unaided
from tests.figures import TINY, write_people, write_rooms
from tests.helpers import ROOT, plane
from tests.training.fit.other_device import DEVICE as ELSEWHERE
from tests.training.fit.other_device import OtherDevice

GPU = torch.device("cuda", 0)


def old_driver(device):
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12080). Please")


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_100", "compute_120"])
    devices._fault_of.cache_clear()
    yield lambda capability: monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
    devices._fault_of.cache_clear()


def test_under_an_old_driver_a_fit_takes_the_cpu_and_says_why(card, capsys):
    card(old_driver)
    demur.train(plane(200), epochs=1, batch_size=64, members=1, transform="none")
    assert "on cpu (not CUDA: the NVIDIA driver is too old" in capsys.readouterr().err
    with pytest.raises(demur.DemurError, match=r"CUDA was asked for, but .* 580 or later"):
        demur.train("not even read.csv", device="cuda")


def test_a_card_that_torch_has_no_kernels_for_is_not_chosen(card):
    card(lambda device: (7, 0))
    why = "the GPU has compute capability 7.0, and this torch needs 7.5"
    assert devices.choose("auto") == (devices.CPU, why)
    assert devices.choose("cpu") == (devices.CPU, None)


@pytest.mark.parametrize("command", [demur.calibrate, demur.evaluate])
def test_calibrate_and_evaluate_insist_on_the_device(command, monkeypatch):
    def no_gpu():
        raise demur.DemurError("there is none")

    monkeypatch.setattr("demur.runtime.devices.load_cuda", no_gpu)
    with pytest.raises(demur.DemurError, match="CUDA was asked for, but there is none"):
        command(ROOT / "tests/stored/format-2/days.onnx", plane(10), device="cuda")


class Plain(nn.Module):
    def __init__(self, more):
        super().__init__()
        self.scale, self.shifts, self.more = torch.ones(3), {"a": [torch.zeros(3)]}, more

    def forward(self, inputs):
        return inputs * self.scale + self.shifts["a"][0] + self.more()


def test_plain_tensors_move_with_a_module_and_one_that_cannot_move_stays(monkeypatch):
    monkeypatch.setattr(devices, "choose", lambda asked: (ELSEWHERE, None))
    movable, fixed = nn.Sequential(Plain(lambda: 1)), Plain(lambda: torch.ones(3))
    assert devices.choose_for(movable, lambda: torch.ones(2, 3), "cuda") == (ELSEWHERE, None)
    assert movable[0].scale.device == devices.CPU
    device, why = devices.choose_for(fixed, lambda: torch.ones(2, 3), "auto")
    assert device == devices.CPU and "does not run on it" in why
    with pytest.raises(demur.DemurError, match="CUDA was asked for, but the network does not"):
        devices.choose_for(fixed, lambda: torch.ones(2, 3), "cuda")


class Fitted(Exception):
    pass


def lopsided():
    rng = np.random.default_rng(0)
    return dict(plane(1_500).to_dict(), y=rng.lognormal(0, 1.5, 1_500) * (rng.random(1_500) > 0.7))


FITS = {
    "der": lambda _, **more: demur.train(plane(300), **more),
    "dropout": lambda _, **more: demur.train(plane(300), method="mc-dropout", **more),
    "several": lambda _, **more: demur.train(plane(300), target="c,y", multivariate=True, **more),
    "lopsided": lambda _, **more: demur.train(lopsided(), **more),
    "wrap": lambda _, **more: demur.wrap(Plain(lambda: 1), tuple(torch.rand(2, 300, 3)), **more),
    "pose": lambda at, **more: demur.train(write_people(at, "p", 100, 0), **TINY | SMALL | more),
    "depth": lambda at, **more: demur.train(write_rooms(at, "r", 100, 0), **TINY | SMALL | more),
}
SMALL = {"image_size": 32}


@pytest.mark.parametrize("name", FITS)
def test_a_fit_keeps_its_tensors_on_its_device_and_exports_from_the_cpu(
    name, tmp_path, monkeypatch
):
    def export(network, inputs):
        network(inputs)
        raise Fitted

    adam, clip = torch.optim.AdamW, nn.utils.clip_grad_norm_
    chosen = {"cuda": (ELSEWHERE, None), "cpu": (devices.CPU, None)}
    monkeypatch.setattr(devices, "choose", chosen.get)
    monkeypatch.setattr(api, "export", export)
    monkeypatch.setattr(pilot, "STEPS", 3)
    monkeypatch.setattr(encoded, "FEWEST_STEPS", 2)
    monkeypatch.setattr(unaided, "STEPS_SHARE", 0.005)
    # torch has these three only for devices that it knows.
    monkeypatch.setattr(torch.optim, "AdamW", lambda groups, **_: adam(groups))
    monkeypatch.setattr(nn.utils, "clip_grad_norm_", lambda weights, most, **_: clip(weights, most))
    monkeypatch.setattr(driver, "half_precision", lambda device: None)
    with OtherDevice():
        with pytest.raises(RuntimeError, match="two devices"):
            torch.ones(2, device=ELSEWHERE) + torch.ones(2)
        with pytest.raises(Fitted):
            FITS[name](tmp_path, epochs=1, device="cuda", quiet=True)


def test_a_checkpoints_random_state_has_the_gpus_generator(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: generator.get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, _: generator.set_state(state))
    state, drawn = devices.random_state(GPU), torch.rand(3, generator=generator)
    devices.set_random_state(state, GPU)
    assert torch.equal(torch.rand(3, generator=generator), drawn)
    devices.set_random_state(state, devices.CPU)
    devices.set_random_state(devices.random_state(devices.CPU), GPU)


def test_no_product_on_cuda_needs_a_c_compiler():
    with devices.without_triton():
        assert "torch/_native" not in torch._C._dispatch_dump("aten::bmm")
