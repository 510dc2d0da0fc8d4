"""Processes under torchrun. Each fits a share of every batch, and the first does the rest."""

import contextlib
import datetime
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

Value = TypeVar("Value")
# The others wait this long while the first one exports and calibrates.
PATIENCE = datetime.timedelta(hours=6)


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if distributed.is_torchelastic_launched() else 1


@contextlib.contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if world_size() == 1 or distributed.is_initialized():
        yield
        return
    if on_gpu := device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if on_gpu else "gloo", timeout=PATIENCE)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def shard(rows: Any) -> Any:
    """This process's part of a batch. With fewer rows than processes, some are repeated."""
    return rows[rank() % len(rows) :: world_size()]


def average_gradients(weights: Sequence[Tensor], done: float) -> float:
    """Averages the gradients in place, and the share done, since the clocks differ."""
    if world_size() == 1:
        return done
    for weight in weights:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    gradients: list[Any] = [weight.grad for weight in weights]
    flat = torch.cat([*(g.flatten() for g in gradients), gradients[0].new_tensor([done])])
    # A fit may be on the CPU, as a pilot is, while the processes talk through their GPUs.
    flat = flat.cuda() if distributed.get_backend() == "nccl" else flat
    distributed.all_reduce(flat)
    *parts, agreed = torch.split(flat / world_size(), [*(g.numel() for g in gradients), 1])
    for gradient, part in zip(gradients, parts, strict=True):
        gradient.copy_(part.view(gradient.shape))
    return float(agreed)


def broadcast(value: Value) -> Value:
    """The first process's value, in all of them."""
    box = [value]
    if world_size() > 1:
        distributed.broadcast_object_list(box)
    return box[0]
