"""Layers with an axis for ensemble members or dropout masks."""

import contextlib
from collections.abc import Iterator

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
        product = features @ (weight[0] if len(weight) == 1 else weight)
        if self.bias is None:  # It has been folded into the weights, which have the members' axis.
            return product if product.ndim == 3 else product[None]
        return product + self.bias


class FixedMaskDropout(nn.Module):
    """Ordinary dropout in training. Afterwards, the same masks on every call.

    ONNX Runtime deletes its own Dropout operator, and an answer must not vary between calls.
    """

    def __init__(self, features: int, rate: float, samples: int) -> None:
        super().__init__()
        self.rate = rate
        self.sampling = True
        # Stratified, so that every unit is dropped from its fair share of the masks.
        strata = torch.rand(samples, 1, features).argsort(dim=0)
        kept = (strata + torch.rand(1, 1, features)) / samples >= rate
        self.masks = nn.Buffer(kept / (1 - rate))

    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            return nn.functional.dropout(features, self.rate)
        return features * self.masks if self.sampling else features


class ChannelDropout(FixedMaskDropout):
    """Drops whole channels of an image trunk's stage. Masks are folded into the batch axis."""

    def __init__(
        self, channels: int, rate: float, samples: int, first: bool, channels_last: bool
    ) -> None:
        """The `first` of a network's turns each row into one row for each mask."""
        super().__init__(channels, rate, samples)
        self.first, self.channels_last = first, channels_last

    def forward(self, features: Tensor) -> Tensor:
        channels = self.masks.shape[-1]
        shape = [1] * (features.ndim - 1)
        shape[0 if features.ndim == 4 and not self.channels_last else -1] = channels
        if self.training:
            kept = features.new_ones(len(features), *shape)
            return features * nn.functional.dropout(kept, self.rate)
        if not self.sampling:
            return features
        by_mask = (
            features[None] if self.first else torch.unflatten(features, 0, (len(self.masks), -1))
        )
        return (by_mask * self.masks.view(-1, 1, *shape)).flatten(0, 1)

    def after(self, module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        """As a forward hook."""
        return self.forward(output)


@contextlib.contextmanager
def without_masks(network: nn.Module) -> Iterator[None]:
    """One pass in place of one for each mask, where the mean is all that is wanted."""
    dropouts = [module for module in network.modules() if isinstance(module, FixedMaskDropout)]
    for dropout in dropouts:
        dropout.sampling = False
    try:
        yield
    finally:
        for dropout in dropouts:
            dropout.sampling = True
