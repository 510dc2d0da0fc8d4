"""The device that torch fits on, and what a fit needs there."""

import contextlib
import copy
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_any_only, tree_map_only

from demur.errors import DemurError, one_line
from demur.options import Device
from demur.runtime.devices import OLDEST_DRIVER
from demur.runtime.environment import cpu_limit
from demur.training.fit.cores import yielding_when_crowded

CPU = torch.device("cpu")


def choose(asked: Device) -> tuple[torch.device, str | None]:
    """Also says why a GPU that the machine has is not used."""
    if asked == "cpu":
        return CPU, None
    with warnings.catch_warnings(action="ignore"):
        count = torch.cuda.device_count()
        if not count and asked == "auto":
            return CPU, None
        gpu = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % max(1, count))
        why = _fault_of(gpu)
    return (gpu, None) if why is None else _fall_back(asked, why)


def choose_for(
    trunk: nn.Module, example: Callable[[], Any], asked: Device
) -> tuple[torch.device, str | None]:
    """A user's module may make tensors on the CPU as it runs, which no move can reach."""
    device, why = choose(asked)
    if device != CPU:
        try:
            move(tried := copy.deepcopy(trunk).eval(), device)
            with torch.no_grad():
                tried(tree_map_only(Tensor, lambda tensor: tensor.to(device), example()))
        except (RuntimeError, TypeError) as error:
            return _fall_back(asked, f"the network does not run on it: {one_line(error)}")
    return device, why


def _fall_back(asked: Device, why: str) -> tuple[torch.device, str]:
    if asked == "cuda":
        raise DemurError(f"CUDA was asked for, but {why}; use --device cpu")
    return CPU, why


@functools.cache
def _fault_of(gpu: torch.device) -> str | None:
    """torch counts a GPU that it cannot use, so this tries one."""
    # cuBLAS repeats exactly only with a fixed workspace, which must be set before its first use.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    try:
        # This takes torch's own warning of an old driver, which it gives only once.
        torch.cuda.is_available()
        has = torch.cuda.get_device_capability(gpu)
        built = [int("".join(filter(str.isdigit, name))) for name in torch.cuda.get_arch_list()]
        if built and has < (needs := divmod(min(built), 10)):
            found, wanted = (".".join(map(str, version)) for version in (has, needs))
            return f"the GPU has compute capability {found}, and this torch needs {wanted}"
        ones = torch.ones(2, 2, device=gpu)
        (ones @ ones).sum().item()
    except (RuntimeError, AssertionError) as error:
        if "too old" in str(error):
            return f"the NVIDIA driver is too old; CUDA 13 needs {OLDEST_DRIVER} or later"
        return one_line(str(error).partition("\n")[0].partition(". ")[0])
    return None


def move(network: nn.Module, device: torch.device) -> None:
    """`Module.to` leaves behind the tensors that a module holds as plain attributes."""
    network.to(device)
    for layer in network.modules():
        for name, value in list(vars(layer).items()):
            if tree_any_only(Tensor, lambda tensor: tensor.device != device, value):
                vars(layer)[name] = tree_map_only(Tensor, lambda t: t.detach().to(device), value)


def random_state(device: torch.device) -> dict[str, Tensor]:
    """Dropout draws from the generator of the device that it runs on."""
    on_gpu = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state(), **on_gpu}


def set_random_state(state: dict[str, Tensor], device: torch.device) -> None:
    """The state may be from a fit on another device."""
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


@contextlib.contextmanager
def repeatable(seed: int, most_threads: int, device: torch.device = CPU) -> Iterator[None]:
    """Seeds torch, and leaves the caller's own random state and settings as they were."""
    with contextlib.ExitStack() as restore:
        restore.callback(set_random_state, random_state(device), device)
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.enter_context(torch.enable_grad())
        torch.set_num_threads(min(torch.get_num_threads(), cpu_limit(), most_threads))
        restore.enter_context(yielding_when_crowded())
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            restore.enter_context(torch.cuda.device(device))
            restore.enter_context(without_triton())
            torch.cuda.manual_seed(seed)
        yield


def without_triton() -> Any:
    """From 2.14, torch gives some products to Triton, which fails without a C compiler."""
    native: Any = getattr(torch.backends, "python_native", None)
    return native.triton.disabled() if hasattr(native, "triton") else contextlib.nullcontext()
