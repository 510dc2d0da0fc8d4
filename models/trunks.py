"""Trunks: inputs to the features that a head reads."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from demur.models.layers import FixedMaskDropout, MemberLinear

TABLE_DEPTH, FREQUENCIES = 3, 6
# In radians per standard deviation.
LOWEST_FREQUENCY, HIGHEST_FREQUENCY = 0.5, 40.0
MOST_WAVES = 512
# From the first member's penalty on waves to the last's: members disagree about fine detail.
PENALTIES = (0.01, 3.0)

Inputs = Tensor | dict[str, Tensor]
"""A graph's one input, or its several by name."""


def each(inputs: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
    return (
        change(inputs) if isinstance(inputs, Tensor) else {n: change(t) for n, t in inputs.items()}
    )


class Features(NamedTuple):
    values: Tensor
    """[members or masks, rows, features], or [.., rows, sites, features] for joints and pixels."""
    pooled: Tensor
    """[rows, numbers]: what novelty is scored from."""
    anchor: Tensor | None = None
    """A first estimate, with targets in place of features."""
    leeway: Tensor | None = None
    """How far the head may move the anchor, for each target. With none, it is the prediction."""
    heatmaps: Tensor | None = None
    given: dict[str, Tensor] | None = None
    """A trained module's own parameters, in place of the head's: [1, rows, sites, groups, ...]."""

    def at(self, sites: slice) -> "Features":
        anchor = None if self.anchor is None else self.anchor[:, :, sites]
        given = self.given and {name: part[:, :, sites] for name, part in self.given.items()}
        return self._replace(values=self.values[:, :, sites], anchor=anchor, given=given)


class NeckSize(NamedTuple):
    members: int
    width: int
    dropout: float = 0.0
    samples: int = 1
    depth: int = 2


class Trunk(nn.Module):
    half_precision: torch.dtype | None = None
    """For the heavy layers, while fitting on hardware that has it."""
    takes_half_precision = fixed_predictions = False
    fixed_spreads = False
    """It gives the whole distribution, so there is nothing to fit."""
    has_fitted_backbone = False
    """Nearly all that it learns lies before the last layer."""
    takes_noise_floor = True
    foreign = False
    """It has layers that demur did not write, so it may not export."""

    def precision(self, inputs: Tensor) -> contextlib.AbstractContextManager[object]:
        if self.half_precision is None:
            return contextlib.nullcontext()
        return torch.autocast(inputs.device.type, self.half_precision)

    def pretrained_weights(self) -> list[nn.Parameter]:
        """The weights of a pretrained backbone or of a user's module."""
        return []

    def penalty(self, features: Features, targets: Tensor, known: Tensor) -> Tensor | float:
        """What this trunk adds to the head's mean loss."""
        return 0.0


class TableTrunk(Trunk):
    """Small networks side by side, on the inputs and on waves of the leading numeric ones.

    Each wave has a learnt frequency, and a penalised gate in each member, so a column gets
    fine detail only where the data asks for it. Gates fold into the weights at export.
    """

    fixed_waves: Tensor | None

    def __init__(
        self,
        inputs: int,
        numbers: int,
        members: int,
        width: int,
        rows: int,
        dropout: float = 0.0,
        samples: int = 1,
    ) -> None:
        super().__init__()
        count = min(FREQUENCIES, MOST_WAVES // max(numbers, 1))
        self.numbers = numbers if count else 0
        ladder = _geometric(LOWEST_FREQUENCY, HIGHEST_FREQUENCY, FREQUENCIES)[:count]
        frequencies = ladder * (0.1 * torch.randn(self.numbers, count)).exp()
        self.frequencies = nn.Parameter(frequencies)
        self.selector = nn.Buffer(torch.eye(inputs, self.numbers)[..., None])
        wave_gates = (1 / (1 + frequencies)).flatten().repeat(2)
        gates = torch.cat([torch.ones(inputs), wave_gates])
        self.gates = nn.Parameter(gates.repeat(members, 1)[..., None])
        strengths = _geometric(*PENALTIES, members) if members > 1 else torch.tensor([0.1])
        is_wave = torch.arange(len(gates)) >= inputs
        costs = strengths[:, None] * is_wave / (2 * members * math.sqrt(rows))
        self.gate_costs = nn.Buffer(costs[..., None])
        self.first = MemberLinear(members, len(gates), width)
        self.hidden = nn.ModuleList(
            MemberLinear(members, width, width) for _ in range(TABLE_DEPTH - 1)
        )
        self.dropouts = _dropouts(TABLE_DEPTH, width, dropout, samples)
        self.has_dropout = dropout > 0
        self.register_buffer("fixed_waves", None)

    def wave_matrix(self) -> Tensor:
        """Inputs to angles. At run time, a product is quicker than broadcasting a short axis."""
        if self.fixed_waves is not None:
            return self.fixed_waves
        return (self.selector * self.frequencies).flatten(1)

    def forward(self, inputs: Tensor) -> Features:
        waved, waves = inputs, self.wave_matrix()
        if waves.numel():
            angles = inputs @ waves
            waved = torch.cat([inputs, angles.sin(), angles.cos()], dim=1)
        features: Tensor = self.dropouts[0](nn.functional.silu(self.first(waved, self.gates)))
        for layer, dropout in zip(self.hidden, self.dropouts[1:], strict=True):
            features = dropout(nn.functional.silu(layer(features)))
        return Features(features, inputs)

    def penalty(self, features: Features, targets: Tensor, known: Tensor) -> Tensor:
        return (self.gates.abs() * self.gate_costs).sum()


class Neck(nn.Module):
    """A small network for each member, between a shared trunk and the head."""

    def __init__(self, inputs: int, size: NeckSize) -> None:
        super().__init__()
        members, width, dropout, samples, depth = size
        widths = [inputs, *[width] * (depth - 1)]
        self.layers = nn.ModuleList(MemberLinear(members, n, width) for n in widths)
        self.dropouts = _dropouts(depth, width, dropout, samples)

    def forward(self, features: Tensor) -> Tensor:
        """From [masks or 1, ..., inputs] to [members or masks, ..., width]."""
        flat = features.flatten(1, -2)
        for layer, dropout in zip(self.layers, self.dropouts, strict=True):
            flat = dropout(nn.functional.silu(layer(flat)))
        return torch.unflatten(flat, 1, features.shape[1:-1])


def _dropouts(count: int, width: int, rate: float, samples: int) -> nn.ModuleList:
    layer = functools.partial(FixedMaskDropout, width, rate, samples) if rate else nn.Identity
    return nn.ModuleList(layer() for _ in range(count))


def _geometric(first: float, last: float, count: int) -> Tensor:
    return torch.logspace(math.log10(first), math.log10(last), count)
