"""Trunks around a body: a user's own module, one that is trained already, or none."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from demur.models.bodies import Body, Extracted, FrozenBody
from demur.models.heatmaps import SHAPE_FEATURES
from demur.models.layers import MemberLinear
from demur.models.trunks import Features, Inputs, Neck, NeckSize, Trunk
from demur.models.vision import spread_over_pixels

SITE_WIDTH = 32
# Of alpha above 1: float32 can hold no less.
LEAST_EXCESS = 1e-7
# All the features under a peak together have this standard deviation.
HIDDEN_GAIN = 3.0
DEVIATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "std": torch.abs,
    "variance": torch.sqrt,
    "log_variance": lambda values: (values / 2).exp(),
}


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


class BodyTrunk(Trunk):
    """It takes the graph's inputs, or what its body has already extracted from them."""

    width = 1

    def __init__(
        self, body: Body, sample: Extracted, sites: tuple[int, ...], units: Tensor, small: bool
    ) -> None:
        """A frozen body's predictions are measured from `units[0]`, in steps of `units[1]`.

        Inputs that are `small` are all that novelty looks at.
        """
        super().__init__()
        self.body, self.sites, self.small = body, sites, small
        self.foreign, self.fixed_predictions = body.module is not None, isinstance(body, FrozenBody)
        self.origin, self.unit = nn.Buffer(units[0].clone()), nn.Buffer(units[1].clone())
        self.dense = sample["features"].ndim == 4
        self.inputs = Standardiser(sample["summary"])
        self.features = Standardiser(self._flat(sample), shared_gain=self.foreign)

    def forward(self, inputs: Inputs) -> Features:
        is_extracted = isinstance(inputs, dict) and "summary" in inputs
        found: Extracted = inputs if is_extracted else self.body(inputs)  # type: ignore[assignment]
        summary, features = self.inputs(found["summary"]), self.features(self._flat(found))
        pooled, anchor = summary, None
        if not self.small:
            pooled = torch.cat([summary, features.mean(1) if self.dense else features], dim=1)
        if self.fixed_predictions:
            sites = [math.prod(self.sites)] * bool(self.sites)
            prediction = found["prediction"].reshape(1, summary.shape[0], *sites, len(self.unit))
            anchor = (prediction - self.origin) / self.unit
        return self.read(found, summary, features)._replace(pooled=pooled, anchor=anchor)

    def add_neck(self, sample: Extracted, neck: NeckSize) -> None:
        """Makes the layers that are fitted."""

    def read(self, found: Extracted, summary: Tensor, features: Tensor) -> Features:
        raise NotImplementedError

    def pretrained_weights(self) -> list[nn.Parameter]:
        return [weight for weight in self.body.parameters() if weight.requires_grad]

    def _flat(self, found: Extracted) -> Tensor:
        """[rows, features], or [rows, cells, features] for a dense map."""
        return found["features"].flatten(2).mT if self.dense else found["features"]


class TensorTrunk(BodyTrunk):
    def add_neck(self, sample: Extracted, neck: NeckSize) -> None:
        # A trained module may have dropped the very inputs that the noise depends on.
        self.sees_inputs = self.fixed_predictions and not self.dense
        self.neck = Neck(len(self.features.gain) + self.sees_inputs * len(self.inputs.gain), neck)
        self.width, self.by_site = neck.width, None
        if self.sites and not self.dense:
            self.width = SITE_WIDTH
            self.by_site = MemberLinear(
                neck.members, neck.width, math.prod(self.sites) * SITE_WIDTH
            )

    def read(self, found: Extracted, summary: Tensor, features: Tensor) -> Features:
        joined = torch.cat([features, summary], 1) if self.sees_inputs else features
        values = self.neck(joined[None])
        if self.dense:
            values = spread_over_pixels(values, found["features"].shape[2:], self.sites)
        elif self.by_site is not None:
            values = torch.unflatten(nn.functional.silu(self.by_site(values)), -1, (-1, SITE_WIDTH))
        return Features(values, summary)


class HeatmapTrunk(BodyTrunk):
    """Each joint's noise comes from its heatmap's shape, and from the features under its peak."""

    def add_neck(self, sample: Extracted, neck: NeckSize) -> None:
        by_joint, self.split = sample["by_joint"], SHAPE_FEATURES
        self.by_joint = Standardiser(by_joint)
        if by_joint.shape[-1] > self.split:
            # They are many, and the heatmap has already drawn from them most of what they say.
            hidden = Standardiser(by_joint[..., self.split :], shared_gain=True).gain
            self.by_joint.gain[self.split :] = hidden * HIDDEN_GAIN / math.sqrt(len(hidden))
        self.identity = nn.Buffer(torch.eye(by_joint.shape[1]))
        self.neck = Neck(by_joint.shape[-1] + self.split + len(self.identity), neck)
        self.width = neck.width

    def read(self, found: Extracted, summary: Tensor, features: Tensor) -> Features:
        own = self.by_joint(found["by_joint"])
        others = own[..., : self.split].mean(1, keepdim=True).expand(-1, own.shape[1], -1)
        joined = torch.cat([own, others, self.identity.expand(own.shape[0], -1, -1)], dim=-1)
        return Features(self.neck(joined[None]), summary)


class GivenTrunk(BodyTrunk):
    """The module gives its own distribution, which takes the place of the head's."""

    fixed_spreads = True

    def read(self, found: Extracted, summary: Tensor, features: Tensor) -> Features:
        rows, count, unit = summary.shape[0], math.prod(self.sites), self.unit

        def by_group(values: Tensor, *axes: int) -> Tensor:
            return values.reshape(1, rows, count, -1, *axes)

        def factor(deviation: Tensor) -> Tensor:
            return (by_group(deviation) / unit)[..., None, None]

        given: Extracted = {
            name: by_group(found[name]) for name in ("nu", "alpha") if name in found
        }
        for role, name in (("scale_tril", "width"), ("psi_factor", "psi_factor")):
            if role in found:
                given[name] = by_group(found[role], len(unit), len(unit)) / unit[:, None]
        for role, deviation in DEVIATIONS.items():
            if role in found:
                given["width"] = factor(deviation(found[role]))
        if "beta" in found:
            given["beta"] = by_group(found["beta"]) / (unit * unit)
            if "alpha" in found:
                given["psi_factor"] = factor((2 * found["beta"]).sqrt())
            else:
                given["width"] = factor((found["beta"] / found["nu"]).sqrt())
        if "alpha" in found:
            given["alpha_excess"] = (given["alpha"] - 1).clamp(min=LEAST_EXCESS)
        values = summary.new_zeros(1, rows, *[count] * bool(self.sites), 1)
        return Features(values, summary, given=given)


class LargerNovelty(nn.Module):
    """The first `count` inputs are also scored as a table's, since features would dilute them."""

    def __init__(self, of_features: nn.Module, of_numbers: nn.Module, count: int) -> None:
        super().__init__()
        self.of_features, self.of_numbers, self.count = of_features, of_numbers, count

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor | None]:
        score, by_input = self.of_numbers(pooled[:, : self.count])
        return torch.maximum(score, self.of_features(pooled)[0]), by_input
