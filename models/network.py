"""A trunk and a head, with what is measured after the fit: the graph that is exported."""

import torch
from torch import Tensor, nn

from demur.models.evidence import Evidence
from demur.models.heads import Head, Parameters


class Network(nn.Module):
    """The trunk gives [members, rows, features]. Targets are [rows, groups, n]."""

    def __init__(self, trunk: nn.Module, head: Head, novelty: nn.Module, measured: bool) -> None:
        super().__init__()
        self.trunk, self.head, self.novelty = trunk, head, novelty
        self.evidence = Evidence(head.shape) if measured else None

    def distribution(self, inputs: Tensor) -> Parameters:
        parameters: Parameters = self.head(self.trunk(inputs))
        return parameters

    def loss(self, inputs: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        """`mask` is [members, rows, groups, n], and says which targets each member fits."""
        parameters = self.distribution(inputs)
        return self.head.loss(parameters, targets - parameters["gamma"], mask).mean()

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        features = self.trunk(inputs)
        parameters = self.head(features)
        novelty, input_novelty = self.novelty(inputs)
        locations = parameters["gamma"]
        location = _average(locations)
        aleatoric, learnt = (
            None if part is None else _average(part) for part in self.head.spreads(parameters)
        )
        doubts = [] if learnt is None else [learnt]
        if len(locations) > 1:
            apart = locations - location
            doubts.append(_average(apart[..., :, None] * apart[..., None, :]))
        if self.evidence is not None and aleatoric is not None:
            aleatoric = aleatoric + self.evidence.floor
            doubts.append(self.evidence(features, novelty, aleatoric))
        outputs = {
            "location": location.flatten(1),
            "aleatoric": _by_target(aleatoric),
            "epistemic": _by_target(sum(doubts[1:], doubts[0]) if doubts else None),
            "novelty": novelty,
            "input_novelty": input_novelty,
        } | {f"head_{name}": value for name, value in parameters.items()}
        return {name: value for name, value in outputs.items() if value is not None}


def _average(by_member: Tensor) -> Tensor:
    return by_member[0] if len(by_member) == 1 else torch.mean(by_member, dim=0)


def _by_target(covariance: Tensor | None) -> Tensor | None:
    """Variances [rows, targets] when n is 1, and otherwise [rows, targets, targets]."""
    if covariance is None:
        return None
    return covariance.flatten(1) if covariance.shape[-1] == 1 else covariance.flatten(1, 2)
