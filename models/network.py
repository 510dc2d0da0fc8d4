"""A trunk and a head, with what is measured after the fit: the graph that is exported."""

import torch
from torch import Tensor, nn

from demur.models.evidence import Evidence
from demur.models.heads import Head, Parameters
from demur.models.novelty import NoNovelty
from demur.models.trunks import Features, Inputs, Trunk


class Network(nn.Module):
    """The head sees each joint or pixel as a row, so all of them share its weights."""

    def __init__(self, trunk: Trunk, head: Head, measured: bool) -> None:
        super().__init__()
        self.trunk, self.head = trunk, head
        self.novelty: nn.Module = NoNovelty()
        self.evidence = Evidence(head.shape) if measured else None

    def read(self, features: Features) -> Parameters:
        if features.given is None:
            parameters: Parameters = self.head(features.values.flatten(1, -2))
        else:
            parameters = {name: part.flatten(1, 2) for name, part in features.given.items()}
        if features.anchor is not None:
            anchor = self.grouped(features.anchor)
            if features.leeway is not None:
                leeway = features.leeway.view(anchor.shape[2:])
                anchor = anchor + leeway * (parameters["gamma"] / leeway.clamp(min=1)).tanh()
            parameters["gamma"] = anchor
        return parameters

    def grouped(self, values: Tensor) -> Tensor:
        """[members, rows, any sites, targets] to [members, rows x sites, groups, n]."""
        return values.reshape(len(values), -1, self.head.shape.groups, self.head.shape.dims)

    def loss(self, inputs: Inputs, targets: Tensor, mask: Tensor, every: int = 1) -> Tensor:
        """`mask` is `targets` with a first axis, and says which of them each member fits.

        Neighbouring pixels teach much the same, so one in `every` will do.
        """
        features = self.trunk(inputs)
        penalty = self.trunk.penalty(features, targets, mask[0])
        if every > 1:
            some = slice(int(torch.randint(every, ())), None, every)
            features, targets, mask = features.at(some), targets[:, some], mask[:, :, some]
        parameters = self.read(features)
        residual = self.grouped(targets[None]) - parameters["gamma"]
        return self.head.loss(parameters, residual, self.grouped(mask)).mean() + penalty

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        features = self.trunk(inputs)
        parameters, places = self.read(features), features.values.shape[1:-1]
        novelty, input_novelty = self.novelty(features.pooled)
        locations = parameters["gamma"]
        location = _average(locations)
        aleatoric, learnt = (
            None if part is None else _average(part) for part in self.head.spreads(parameters)
        )
        epistemic = [] if learnt is None else [learnt]
        if len(locations) > 1:
            apart = locations - location
            epistemic.append(_average(apart[..., :, None] * apart[..., None, :]))
        if self.evidence is not None and aleatoric is not None:
            aleatoric = aleatoric + self.evidence.floor
            by_site = novelty if len(places) == 1 else novelty[:, None].expand(places).flatten()
            epistemic.append(self.evidence(features.values.flatten(1, -2), by_site, aleatoric))
        outputs = {
            "location": location.flatten(1),
            "aleatoric": _by_target(aleatoric),
            "epistemic": _by_target(sum(epistemic[1:], epistemic[0]) if epistemic else None),
        }
        named = {name: _by_row(v, 0, places) for name, v in outputs.items() if v is not None}
        if "offsets" in parameters:
            named["ladder"] = _average(parameters["offsets"])
        named["novelty"] = novelty
        if input_novelty is not None:
            named["input_novelty"] = input_novelty
        return named | {f"head_{name}": _by_row(v, 1, places) for name, v in parameters.items()}


def _average(by_member: Tensor) -> Tensor:
    return by_member[0] if len(by_member) == 1 else torch.mean(by_member, dim=0)


def _by_row(values: Tensor, axis: int, places: torch.Size) -> Tensor:
    return values if len(places) == 1 else torch.unflatten(values, axis, places)


def _by_target(covariance: Tensor | None) -> Tensor | None:
    """Variances [rows, targets] when n is 1, and otherwise [rows, targets, targets]."""
    if covariance is None:
        return None
    return covariance.flatten(1) if covariance.shape[-1] == 1 else covariance.flatten(1, 2)
