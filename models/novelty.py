"""How unlike the training rows an input is. Ordinary rows score up to about 1."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor


class NoNovelty(nn.Module):
    """Stands in until the fit is over."""

    def forward(self, pooled: Tensor) -> tuple[Tensor, None]:
        return pooled.mean(1), None


class TableNovelty(nn.Module):
    """The largest of three kinds of score, so that one wild input is not diluted by the rest.

    Each number is scored by itself and against what the other inputs imply. The whole row is
    scored by its distance to the nearest cluster of training rows, which finds gaps.
    """

    def __init__(
        self,
        checks: Affine,
        whitening: Tensor,
        centres: Tensor,
        floor: float,
        missing: Tensor | None = None,
        imputation: Tensor | None = None,
    ) -> None:
        """`missing` copies each flag to its number's place, and `imputation` fills that place."""
        super().__init__()
        self.checks = nn.Buffer(checks.weight)
        self.check_bias = nn.Buffer(checks.bias)
        self.whitening = nn.Buffer(whitening)
        self.clusters = nn.Buffer(-2 * whitening @ centres.T)
        self.cluster_bias = nn.Buffer(centres.square().sum(1) + floor)
        self.missing = None if missing is None else nn.Buffer(missing)
        self.imputation = None if imputation is None else nn.Buffer(imputation)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The row's score [rows], and each number's two scores [rows, 2 x numbers]."""
        if self.missing is not None and self.imputation is not None:
            inputs = inputs + (inputs @ self.missing) * (inputs @ self.imputation)
        white = inputs @ self.whitening
        nearest = torch.addmm(self.cluster_bias, inputs, self.clusters).amin(1)
        distance = ((white * white).sum(1) + nearest).abs().sqrt()
        if not len(self.check_bias):
            return distance, None
        by_input = torch.addmm(self.check_bias, inputs, self.checks).abs()
        return torch.maximum(distance, by_input.amax(1)), by_input


class SampledNovelty(nn.Module):
    """A table's novelty from the inputs at `places`. The other numbers score zero."""

    def __init__(self, novelty: TableNovelty, places: Tensor, scores: Tensor) -> None:
        """`scores` has the position of each number's two scores, or one past the last."""
        super().__init__()
        self.novelty = novelty
        self.places, self.scores = nn.Buffer(places), nn.Buffer(scores)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        score, by_input = self.novelty(inputs.index_select(1, self.places))
        if by_input is None:
            return score, None
        return score, nn.functional.pad(by_input, (0, 1)).index_select(1, self.scores)


class FeatureNovelty(nn.Module):
    """The Mahalanobis distance of a trunk's pooled features."""

    def __init__(self, centre: Tensor, whitening: Tensor, leverage: float) -> None:
        """`leverage` is that of a row with a score of 1, in a linear model of the features."""
        super().__init__()
        self.leverage = leverage
        self.centre = nn.Buffer(centre)
        self.whitening = nn.Buffer(whitening)

    def forward(self, pooled: Tensor) -> tuple[Tensor, None]:
        white = (pooled - self.centre) @ self.whitening
        return (white * white).sum(1).sqrt(), None
