"""Trunks: inputs to features [members or masks, rows, features]."""

import math

import torch
from torch import Tensor, nn

from demur.models.layers import FixedMaskDropout, MemberLinear

FREQUENCIES = 6
# In radians per standard deviation.
LOWEST_FREQUENCY, HIGHEST_FREQUENCY = 0.5, 40.0
MOST_WAVES = 512
# From the first member's penalty on waves to the last's: members disagree about fine detail.
PENALTIES = (0.01, 3.0)


class TableTrunk(nn.Module):
    """Small networks side by side, on the inputs and on waves of the leading numeric ones.

    Each wave has a learnt frequency, and a penalised gate in each member, so a column gets
    fine detail only where the data asks for it. Gates fold into the weights at export.
    """

    penalty: Tensor
    selector: Tensor

    def __init__(
        self,
        inputs: int,
        numbers: int,
        members: int,
        width: int,
        depth: int = 3,
        dropout: float = 0.0,
        samples: int = 1,
    ) -> None:
        super().__init__()
        count = min(FREQUENCIES, MOST_WAVES // max(numbers, 1))
        self.numbers = numbers if count else 0
        ladder = _geometric(LOWEST_FREQUENCY, HIGHEST_FREQUENCY, FREQUENCIES)[:count]
        frequencies = ladder * (0.1 * torch.randn(self.numbers, count)).exp()
        self.frequencies = nn.Parameter(frequencies)
        self.register_buffer("selector", torch.eye(inputs)[:, : self.numbers, None])
        wave_gates = (1 / (1 + frequencies)).flatten().repeat(2)
        gates = torch.cat([torch.ones(inputs), wave_gates])
        self.gates = nn.Parameter(gates.repeat(members, 1)[..., None])
        strengths = _geometric(*PENALTIES, members) if members > 1 else torch.tensor([0.1])
        is_wave = torch.arange(len(gates)) >= inputs
        self.register_buffer("penalty", (strengths[:, None] * is_wave)[..., None] / (2 * members))
        self.first = MemberLinear(members, len(gates), width)
        self.hidden = nn.ModuleList(MemberLinear(members, width, width) for _ in range(depth - 1))
        self.dropouts = nn.ModuleList(
            FixedMaskDropout(width, dropout, samples) if dropout else nn.Identity()
            for _ in range(depth)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        if self.numbers:
            # A matrix product is quicker at run time than broadcasting over a short axis.
            angles = inputs @ (self.selector * self.frequencies).flatten(1)
            inputs = torch.cat([inputs, angles.sin(), angles.cos()], dim=1)
        features: Tensor = self.dropouts[0](nn.functional.silu(self.first(inputs, self.gates)))
        for layer, dropout in zip(self.hidden, self.dropouts[1:], strict=True):
            features = dropout(nn.functional.silu(layer(features)))
        return features

    def roughness(self, rows: int) -> Tensor:
        """The penalty to add to the mean loss when fitting this many rows."""
        return (self.gates.abs() * self.penalty).sum() / math.sqrt(rows)


def _geometric(first: float, last: float, count: int) -> Tensor:
    return torch.logspace(math.log10(first), math.log10(last), count)
