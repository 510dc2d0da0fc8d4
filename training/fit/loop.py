"""The fit loop, for any network and any source of batches."""

import copy
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from demur.errors import DemurError
from demur.models.layers import MemberLinear
from demur.models.network import Network
from demur.models.trunks import Inputs
from demur.text.progress import Advance
from demur.training.fit import devices, distributed
from demur.training.fit.checkpoints import Checkpoint, State
from demur.training.fit.optimiser import MemberMuon

WARM_UP = 0.1
AVERAGE_OVER = 100
MUON_DECAY, PRETRAINED_DECAY = 0.1, 0.05


class Batch(NamedTuple):
    inputs: Inputs
    targets: Tensor
    """[rows, any sites, targets]"""
    mask: Tensor
    """The same with a first axis of members, or of 1."""
    every: int = 1


@dataclass(frozen=True)
class Schedule:
    steps: int
    seconds: float
    rate: float
    pretrained_rate: float
    """For a pretrained backbone or a user's own module."""
    checks: int
    slack: float
    """The latest weights are kept whose error is within this share of the best."""


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    done: float = 0.0
    checks: int = 0
    best: float = math.inf
    kept_step: int = 0


class Fit:
    """Leaves a moving average of the weights in the network."""

    def __init__(self, network: Network, schedule: Schedule) -> None:
        self._network, self._schedule, self.progress = network, schedule, Progress()
        self._weights: list[Tensor] = [p for p in network.parameters() if p.requires_grad]
        matrices = [m.weight for m in network.trunk.modules() if isinstance(m, MemberLinear)]
        pretrained = [p for p in network.trunk.pretrained_weights() if p.requires_grad]
        taken = set(map(id, matrices + pretrained))
        groups = [
            {"params": [p for p in self._weights if id(p) not in taken], "weight_decay": 0.0},
            {"params": [p for p in pretrained if p.ndim > 1], "weight_decay": PRETRAINED_DECAY},
            {"params": [p for p in pretrained if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self._rates = schedule.rate, schedule.pretrained_rate, schedule.pretrained_rate
        self._muon = MemberMuon(matrices, MUON_DECAY)
        self._adam = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
        self._average = copy.deepcopy(network).eval()
        self._averaged = _changing(self._average), _changing(network)
        self._kept: State | None = None

    def run(
        self,
        batches_from: Callable[[int], Iterable[Batch]],
        error_of: Callable[[Network], float],
        advance: Advance,
        checkpoint: Checkpoint | None = None,
    ) -> Progress:
        if checkpoint is not None and (state := checkpoint.load()) is not None:
            self._restore(state)
        progress, schedule = self.progress, self._schedule
        started, first = time.monotonic() - progress.seconds, progress.step
        self._network.train()
        try:
            for batch in batches_from(first) if progress.done < 1 else ():
                progress.seconds = time.monotonic() - started
                due = max((progress.step + 1) / schedule.steps, progress.seconds / schedule.seconds)
                self._step(batch, min(1.0, due), error_of)
                advance(progress.done)
                if checkpoint is not None and checkpoint.is_due:
                    checkpoint.save(self._state())
                if progress.done == 1:
                    break
        except (KeyboardInterrupt, SystemExit):
            if checkpoint is not None and progress.step > first:
                checkpoint.save(self._state())
            raise
        if self._kept is None:
            raise DemurError("the fit diverged; look for extreme values, or try another --method")
        if checkpoint is not None and checkpoint.path.exists():
            checkpoint.save(self._state())
        self._network.load_state_dict(self._kept)
        self._network.eval()
        return progress

    def _step(self, batch: Batch, due: float, error_of: Callable[[Network], float]) -> None:
        progress, schedule = self.progress, self._schedule
        for weight in self._weights:
            weight.grad = None
        torch.autograd.backward(self._network.loss(*batch))
        done = distributed.average_gradients(self._weights, due)
        for group, rate in zip(self._adam.param_groups, self._rates, strict=True):
            group["lr"] = rate * _one_cycle(done)
        if torch.nn.utils.clip_grad_norm_(self._weights, 1.0, foreach=True).isfinite():
            self._adam.step()
            self._muon.step(schedule.rate * _one_cycle(done))
        progress.step += 1
        with torch.no_grad():
            torch._foreach_lerp_(*self._averaged, max(1 / AVERAGE_OVER, 10 / (10 + progress.step)))
            if int(done * schedule.checks) > progress.checks:
                buffers = zip(self._average.buffers(), self._network.buffers(), strict=True)
                for kept, buffer in buffers:
                    if not any(kept is averaged for averaged in self._averaged[0]):
                        kept.copy_(buffer)
                error = error_of(self._average)
                progress.checks = int(done * schedule.checks)
                progress.best = min(progress.best, error)
                if error <= progress.best * (1 + schedule.slack):
                    self._kept = copy.deepcopy(self._average.state_dict())
                    progress.kept_step = progress.step
        progress.done = done

    def _parts(self) -> dict[str, Any]:
        parts = self._network, self._average, self._adam, self._muon
        return dict(zip(("network", "average", "adam", "muon"), parts, strict=True))

    def _state(self) -> State:
        state = {name: part.state_dict() for name, part in self._parts().items()}
        rest = {"kept": self._kept, "random": devices.random_state(self._weights[0].device)}
        return state | rest | {"progress": asdict(self.progress)}

    def _restore(self, state: State) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self._kept, self.progress = state["kept"], Progress(**state["progress"])
        devices.set_random_state(state["random"], self._weights[0].device)


def _changing(network: Network) -> list[Tensor]:
    """The weights that are fitted, and the statistics of any batch normalisation."""
    statistics = [buffer for name, buffer in network.named_buffers() if ".running_" in name]
    return [*(p for p in network.parameters() if p.requires_grad), *statistics]


def _one_cycle(done: float) -> float:
    if done < WARM_UP:
        return done / WARM_UP
    return (1 + math.cos(math.pi * (done - WARM_UP) / (1 - WARM_UP))) / 2
