"""The fit loop, for any network and any source of batches."""

import copy
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from demur.errors import DemurError
from demur.models.network import Network
from demur.progress import Advance
from demur.training.optimiser import MemberMuon

CHECKS = 25
WARM_UP = 0.1
AVERAGE_OVER = 100


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    """[rows, groups, n]"""
    mask: Tensor
    """[members, rows, groups, n]"""


@dataclass(frozen=True)
class Schedule:
    steps: int
    seconds: float = math.inf
    rate: float = 6e-3
    weight_decay: float = 0.1
    slack: float = 0.0
    """The latest weights are kept whose error is within this share of the best."""


def fit(
    network: Network,
    batches: Iterable[Batch],
    schedule: Schedule,
    error_of: Callable[[Network], float],
    penalty: Callable[[], Tensor],
    advance: Advance,
) -> int:
    """Leaves a moving average of the weights in `network`, and returns the step it is from."""
    named = dict(network.named_parameters())
    matrices = [p for n, p in named.items() if n.startswith("trunk") and n.endswith(".weight")]
    rest = [p for p in named.values() if not any(p is matrix for matrix in matrices)]
    muon = MemberMuon(matrices, schedule.weight_decay)
    adam = torch.optim.Adam(rest, betas=(0.9, 0.99), fused=True)
    average = copy.deepcopy(network).eval().requires_grad_(False)
    weights: list[Tensor] = list(named.values())
    averages: list[Tensor] = list(average.parameters())
    best, kept, kept_step, checks = math.inf, None, 0, 0
    started = time.monotonic()

    network.train()
    for step, batch in enumerate(batches, 1):
        done = min(1.0, max(step / schedule.steps, (time.monotonic() - started) / schedule.seconds))
        rate = adam.param_groups[0]["lr"] = schedule.rate * _one_cycle(done)
        for weight in weights:
            weight.grad = None
        torch.autograd.backward(network.loss(*batch) + penalty())
        if torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True).isfinite():
            adam.step()
            muon.step(rate)
        with torch.no_grad():
            torch._foreach_lerp_(averages, weights, max(1 / AVERAGE_OVER, 10 / (10 + step)))
            if int(done * CHECKS) > checks:
                checks, error = int(done * CHECKS), error_of(average)
                best = min(best, error)
                if error <= best * (1 + schedule.slack):
                    kept, kept_step = copy.deepcopy(average.state_dict()), step
        advance(done)
        if done == 1:
            break
    if kept is None:
        raise DemurError("the fit diverged; look for extreme values, or try another --method")
    network.load_state_dict(kept)
    network.eval()
    return kept_step


def _one_cycle(done: float) -> float:
    if done < WARM_UP:
        return done / WARM_UP
    return (1 + math.cos(math.pi * (done - WARM_UP) / (1 - WARM_UP))) / 2
