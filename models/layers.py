"""Layers with an axis for ensemble members or dropout masks."""

import torch
from torch import Tensor, nn


class MemberLinear(nn.Module):
    """One linear layer per member: [members or 1, rows, inputs] to [members, rows, outputs]."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, features: Tensor, gates: Tensor | None = None) -> Tensor:
        weight = self.weight if gates is None else self.weight * gates
        if self.training:
            return torch.baddbmm(self.bias, features.expand(len(weight), -1, -1), weight)
        # With one matrix, all dropout masks go through a single product.
        return features @ (weight[0] if len(weight) == 1 else weight) + self.bias


class FixedMaskDropout(nn.Module):
    """Ordinary dropout in training. Afterwards, the same masks on every call.

    ONNX Runtime deletes its own Dropout operator, and an answer must not vary between calls.
    """

    masks: Tensor

    def __init__(self, features: int, rate: float, samples: int) -> None:
        super().__init__()
        self.rate = rate
        # Stratified, so that every unit is dropped from its fair share of the masks.
        strata = torch.rand(samples, 1, features).argsort(dim=0)
        kept = (strata + torch.rand(1, 1, features)) / samples >= rate
        self.register_buffer("masks", kept / (1 - rate))

    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            return nn.functional.dropout(features, self.rate)
        return features * self.masks
