"""A user's own module inside a trunk: how it is called, and what is taken from it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from demur.models.heatmaps import HeatmapReader, decoded
from demur.models.trunks import Inputs
from demur.models.vision import Pixels

# An input up to this size is scored number by number, and a larger one by its moments.
SMALL_INPUT = 256
MOST_FEATURES = 2_048
LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d
HEATMAPS = "heatmaps", "heatmap_logits"

Extracted = dict[str, Tensor]
"""What a body finds in each row: `summary`, `features`, and a trained one's outputs by role."""


class Signature(NamedTuple):
    """How a module takes its inputs and gives its outputs."""

    keywords: tuple[str, ...] = ()
    """Without any, the inputs go by position."""
    packed: bool = False
    """They all go in one dict or tuple."""
    image: int | None = None
    """The position of an input that is an image's bytes."""
    stacked: bool = False
    """The inputs after the first are single numbers, and go as one [rows, columns]."""
    roles: tuple[str | None, ...] = ("features",)
    """What each output is."""


class Body(nn.Module):
    """Without a module, the inputs are the features."""

    def __init__(
        self,
        module: nn.Module | None = None,
        signature: Signature = Signature(),  # noqa: B008
        pixels: Pixels | None = None,
        dense: bool = False,
    ) -> None:
        """If `dense`, a map of features stays one."""
        super().__init__()
        self.module, self.signature, self.pixels, self.dense = module, signature, pixels, dense
        self.marker = nn.Buffer(torch.zeros(0), persistent=False)

    @property
    def device(self) -> torch.device:
        """A module may have no parameter to tell it by."""
        return self.marker.device

    def arguments(self, inputs: Inputs) -> list[Tensor]:
        arguments = [inputs] if isinstance(inputs, Tensor) else list(inputs.values())
        if self.pixels is not None and (at := self.signature.image) is not None:
            arguments[at] = self.pixels(arguments[at])
        return (
            [arguments[0], torch.stack(arguments[1:], 1)] if self.signature.stacked else arguments
        )

    def call(self, arguments: Sequence[Tensor]) -> Any:
        if self.module is None:
            return torch.cat([_by_row(argument) for argument in arguments], dim=1)
        # A module may change its input in place, or `view` it as only the usual strides allow.
        copies = [argument.clone(memory_format=torch.contiguous_format) for argument in arguments]
        named = dict(zip(self.signature.keywords, copies, strict=False))
        if self.signature.packed:
            return self.module(named or copies)
        return self.module(**named) if named else self.module(*copies)

    def outputs(self, arguments: Sequence[Tensor]) -> dict[str, Tensor]:
        roles, parts = self.signature.roles, parts_of(self.call(arguments))
        if len(parts) == 1 < len(roles):
            last = parts[0].shape[1] != len(roles) and parts[0].shape[-1] == len(roles)
            parts = list(parts[0].chunk(len(roles), -1 if last else 1))
        return {role: part for role, part in zip(roles, parts, strict=True) if role}

    def forward(self, inputs: Inputs) -> Extracted:
        arguments = self.arguments(inputs)
        # The numbers come first, so that novelty can score each of them.
        ordered = sorted(arguments, key=lambda argument: not is_numbers(argument))
        summary = torch.cat([_summary(argument) for argument in ordered], dim=1)
        return {"summary": summary} | self.extract(arguments)

    def extract(self, arguments: list[Tensor]) -> Extracted:
        features = self.outputs(arguments)["features"]
        return {"features": self.shaped(features)}

    def shaped(self, features: Tensor) -> Tensor:
        """[rows, features], or [rows, features, height, width] for a dense map."""
        if self.dense and features.ndim == 4:
            return features
        if self.module is not None and math.prod(features.shape[1:]) > MOST_FEATURES:
            # Channels come first in a convolution's output, and last in a sequence's.
            if features.ndim == 3:
                return torch.cat([features.mean(2), features.mean(1)], dim=1)
            if features.ndim > 3:
                return features.flatten(2).mean(2)
        return _by_row(features)


class PoseBody(Body):
    """2D joints, wherever in the picture they are and however large."""

    def arguments(self, inputs: Inputs) -> list[Tensor]:
        (joints,) = super().arguments(inputs)
        centred = joints - joints.mean(1, keepdim=True)
        return [centred / (centred * centred).mean((1, 2), keepdim=True).sqrt()]


class FrozenBody(Body):
    """A trained module: its output is the prediction, and its last layer's input the features."""

    def __init__(self, body: Body, example: Inputs, joints: int = 0) -> None:
        """With `joints`, a last layer that gives a map for each is taken to give heatmaps."""
        super().__init__(body.module, body.signature, body.pixels, body.dense)
        super().train(False).requires_grad_(False)
        calls: list[tuple[nn.Module, Tensor]] = []
        layers = [layer for layer in self.modules() if isinstance(layer, LAYERS)]
        with _hooked(layers, lambda layer, _, output: calls.append((layer, output))):
            outputs = self.outputs(self.arguments(example))
        self._last = [layer for layer, _ in calls[-1:]]
        heatmaps = next((outputs[role] for role in HEATMAPS if role in outputs), None)
        if heatmaps is None and calls and outputs.keys() == {"prediction"}:
            last = calls[-1][1]
            is_maps = last.ndim == 4 and last.shape[1] == joints and min(last.shape[2:]) > 1
            heatmaps = last if is_maps else None
        self.reader = None if heatmaps is None else HeatmapReader(heatmaps)

    def train(self, mode: bool = True) -> "FrozenBody":
        return self

    def extract(self, arguments: list[Tensor]) -> Extracted:
        taken: list[Tensor] = []
        with _hooked(self._last, lambda _, inputs, output: taken.extend([*inputs[:1], output])):
            outputs = self.outputs(arguments)
        heatmaps = None
        for role in outputs.keys() & HEATMAPS:
            heatmaps = outputs.pop(role)
            if "prediction" not in outputs:
                size = next((a for a in arguments if a.ndim == 4), heatmaps).shape[2:]
                outputs["prediction"] = decoded(heatmaps, size, role == "heatmap_logits")
        by_row = len(taken) > 1 and taken[-2].shape[0] == arguments[0].shape[0]
        features = taken[-2] if by_row else outputs["prediction"]
        if self.reader is None:
            return outputs | {"features": self.shaped(features)}
        by_joint, pooled = self.reader(taken[-1] if heatmaps is None else heatmaps, features)
        return outputs | {"features": pooled, "by_joint": by_joint}


def parts_of(output: Any) -> list[Any]:
    if isinstance(output, Mapping):
        return list(output.values())
    return list(output) if isinstance(output, tuple | list) else [output]


def is_numbers(argument: Tensor) -> bool:
    """A few measurements, as against a signal, an image or a sequence of ids."""
    return math.prod(argument.shape[1:]) <= (SMALL_INPUT if argument.is_floating_point() else 1)


def _by_row(values: Tensor) -> Tensor:
    return (values.flatten(1) if values.ndim > 1 else values[:, None]).float()


def _summary(argument: Tensor) -> Tensor:
    if is_numbers(argument):
        return _by_row(argument)
    by_channel = argument.ndim > 2 and argument.shape[1] <= SMALL_INPUT
    values = (argument.flatten(2) if by_channel else argument.flatten(1)[:, None]).float()
    apart = values - values.mean(-1, keepdim=True)
    moments = values.mean(-1), (apart * apart).mean(-1).sqrt(), values.amax(-1), values.amin(-1)
    return torch.cat(moments, dim=1)


@contextlib.contextmanager
def _hooked(layers: Sequence[Any], note: Callable[[nn.Module, Any, Any], None]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        yield
