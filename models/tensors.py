"""The trunk for plain tensors: a user's own module, one that is trained already, or none."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from demur.models.layers import MemberLinear
from demur.models.trunks import Features, Neck, NeckSize, Trunk
from demur.models.vision import spread_over_pixels

# An input up to this size is scored number by number, and a larger one by its moments.
SMALL_INPUT = 256
MOST_FEATURES = 2_048
SITE_WIDTH = 32


class BodyOutput(NamedTuple):
    features: Tensor
    """[rows, ...]"""
    prediction: Tensor | None = None


class Body(nn.Module):
    """Without a module, the inputs are the features."""

    def __init__(self, module: nn.Module | None = None) -> None:
        super().__init__()
        self.module = module

    def prepare(self, inputs: Tensor) -> Tensor:
        return inputs

    def forward(self, inputs: Tensor) -> BodyOutput:
        # A module may change its input in place.
        return BodyOutput(inputs.flatten(1) if self.module is None else self.module(inputs.clone()))


class PoseBody(Body):
    """2D joints, wherever in the picture they are and however large."""

    def prepare(self, inputs: Tensor) -> Tensor:
        centred = inputs - inputs.mean(1, keepdim=True)
        return centred / (centred * centred).mean((1, 2), keepdim=True).sqrt()


class FrozenBody(Body):
    """A trained module: its output is the prediction, and its last layer's input the features."""

    def __init__(self, module: nn.Module, example: Tensor) -> None:
        super().__init__(module.eval().requires_grad_(False))
        called: list[nn.Module] = []
        layers = [m for m in module.modules() if isinstance(m, nn.Linear | nn.Conv1d | nn.Conv2d)]
        with _hooked(layers, lambda layer, inputs: called.append(layer)):
            module(example.clone())
        self._last = called[-1:]

    def train(self, mode: bool = True) -> "FrozenBody":
        return self

    def forward(self, inputs: Tensor) -> BodyOutput:
        taken: list[Tensor] = []
        with _hooked(self._last, lambda layer, inputs: taken.append(inputs[0])):
            prediction = super().forward(inputs).features
        by_row = taken and taken[-1].shape[0] == inputs.shape[0]
        return BodyOutput(taken[-1] if by_row else prediction, prediction)


class Standardiser(nn.Module):
    """On the last axis."""

    def __init__(self, sample: Tensor, shared_gain: bool = False) -> None:
        """A `shared_gain` does not blow up a feature that happens to be quiet in the sample."""
        super().__init__()
        sample = sample.flatten(0, -2).double()
        spread = sample.std(0)
        spread = spread.square().mean().sqrt().expand_as(spread) if shared_gain else spread
        self.centre = nn.Buffer(sample.mean(0).float())
        self.gain = nn.Buffer(torch.where(spread > 0, 1 / spread, 1).float())

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.centre) * self.gain


class TensorTrunk(Trunk):
    def __init__(
        self, body: Body, sample: Tensor, neck: NeckSize, sites: tuple[int, ...], unit: Tensor
    ) -> None:
        """`sample` holds inputs. A frozen body's predictions are divided by `unit`."""
        super().__init__()
        self.body, self.sites = body, sites
        self.foreign, self.fixed_predictions = body.module is not None, isinstance(body, FrozenBody)
        self.small = math.prod(sample.shape[1:]) <= SMALL_INPUT
        self.unit = nn.Buffer(unit)
        with torch.no_grad():
            sample = body.prepare(sample)
            first = body.eval()(sample[:2]).features
            self.dense = len(sites) == 2 and first.ndim == 4
            parts = torch.split(sample[: 32 if self.dense else None], 32)
            features = torch.cat([self._flat(body(part).features) for part in parts])
        self.inputs = Standardiser(self._summary(sample))
        self.features = Standardiser(features, shared_gain=body.module is not None)
        # A trained module may have dropped the very inputs that the noise depends on.
        self.sees_inputs = self.fixed_predictions and not self.dense
        self.neck = Neck(features.shape[-1] + self.sees_inputs * len(self.inputs.centre), neck)
        self.width, self.by_site = neck.width, None
        if sites and not self.dense:
            self.width = SITE_WIDTH
            self.by_site = MemberLinear(neck.members, neck.width, math.prod(sites) * SITE_WIDTH)

    def forward(self, inputs: Tensor) -> Features:
        inputs = self.body.prepare(inputs)
        output, summary = self.body(inputs), self.inputs(self._summary(inputs))
        features = self.features(self._flat(output.features))
        pooled = summary
        if not self.small:
            pooled = torch.cat([summary, features.mean(1) if self.dense else features], dim=1)
        joined = torch.cat([features, summary], 1) if self.sees_inputs else features
        values = self.neck(joined[None])
        if self.dense:
            values = spread_over_pixels(values, output.features.shape[2:], self.sites)
        elif self.by_site is not None:
            values = torch.unflatten(nn.functional.silu(self.by_site(values)), -1, (-1, SITE_WIDTH))
        if output.prediction is None:
            return Features(values, pooled)
        anchor = output.prediction.reshape(1, *values.shape[1:-1], -1) / self.unit
        return Features(values, pooled, anchor)

    def pretrained_weights(self) -> list[nn.Parameter]:
        return [weight for weight in self.body.parameters() if weight.requires_grad]

    def _flat(self, features: Tensor) -> Tensor:
        """[rows, features], or [rows, cells, features] for a dense map."""
        if self.dense:
            return features.flatten(2).mT
        if features.ndim > 2 and math.prod(features.shape[1:]) > MOST_FEATURES:
            # Channels come first in a convolution's output, and last in a sequence's.
            first, last = features.flatten(2).mean(2), features.flatten(1, -2).mean(1)
            return torch.cat([first, last], dim=1) if features.ndim == 3 else first
        return features.flatten(1) if features.ndim > 1 else features[:, None]

    def _summary(self, inputs: Tensor) -> Tensor:
        if self.small:
            return inputs.flatten(1)
        by_channel = inputs.ndim > 2 and inputs.shape[1] <= SMALL_INPUT
        values = inputs.flatten(2) if by_channel else inputs.flatten(1)[:, None]
        apart = values - values.mean(-1, keepdim=True)
        moments = values.mean(-1), (apart * apart).mean(-1).sqrt(), values.amax(-1), values.amin(-1)
        return torch.cat(moments, dim=1)


@contextlib.contextmanager
def _hooked(layers: list[Any], note: Callable[[nn.Module, Any], None]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        yield
