"""Heads: features to a distribution over each group of targets, with its loss.

Locations are [members, rows, groups, n], matrices [members, rows, groups, n, n], and the
scalars and losses [members, rows, groups]. Equation numbers are Meinert et al.'s.
"""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from demur.models.layers import MemberLinear
from demur.models.losses import (
    evidential_factor,
    evidential_gaussian_loss,
    evidential_loss,
    gaussian_nll,
    student_nll,
    whiten,
)

Parameters = dict[str, Tensor]

SMALLEST_WIDTH = 1e-4
SMALLEST = 1e-8
LEAST_DOF = 2.0


class Shape(NamedTuple):
    members: int
    features: int
    groups: int
    dims: int


class Spreads(NamedTuple):
    """Covariance matrices, or None for a part that the head does not estimate."""

    aleatoric: Tensor | None
    epistemic: Tensor | None


class Head(nn.Module):
    scalars: ClassVar[int] = 0
    has_width: ClassVar[bool] = True
    lower: Tensor

    def __init__(self, shape: Shape, more: int = 0) -> None:
        """`more` is the length of a further vector of parameters for each group."""
        super().__init__()
        self.shape = shape
        dims = shape.dims
        sizes = [dims, *[dims * dims] * self.has_width, *[1] * self.scalars, *[more] * bool(more)]
        self.sizes = [size * shape.groups for size in sizes]
        self.linear = MemberLinear(shape.members, shape.features, sum(self.sizes))
        self.register_buffer("lower", torch.ones(dims, dims).tril(-1))

    def forward(self, features: Tensor) -> Parameters:
        location, *rest = self.linear(features).split(self.sizes, dim=-1)
        groups, dims = self.shape.groups, self.shape.dims
        if self.has_width:
            rest[0] = rest[0].unflatten(-1, (groups, dims, dims))
        return {"gamma": location.unflatten(-1, (groups, dims))} | self.constrain(*rest)

    def constrain(self, *raw: Tensor) -> Parameters:
        raise NotImplementedError

    def loss(self, parameters: Parameters, residual: Tensor, mask: Tensor) -> Tensor:
        raise NotImplementedError

    def spreads(self, parameters: Parameters) -> Spreads:
        raise NotImplementedError

    def limit_tails(self, least_dof: Tensor) -> None:
        """For a head that learns its tails: the fewest degrees of freedom for each target."""

    def cholesky(self, raw: Tensor) -> Tensor:
        return cholesky_factor(raw, self.lower)


class PointHead(Head):
    """Squared error."""

    has_width = False

    def constrain(self, *raw: Tensor) -> Parameters:
        return {}

    def loss(self, parameters: Parameters, residual: Tensor, mask: Tensor) -> Tensor:
        return (residual * mask).square().sum(-1)

    def spreads(self, parameters: Parameters) -> Spreads:
        return Spreads(None, None)


class GaussianHead(Head):
    def constrain(self, *raw: Tensor) -> Parameters:
        return {"width": self.cholesky(raw[0])}

    def loss(self, parameters: Parameters, residual: Tensor, mask: Tensor) -> Tensor:
        width = parameters["width"]
        return gaussian_nll(whiten(residual, width, mask)) * _balance(width)

    def spreads(self, parameters: Parameters) -> Spreads:
        return Spreads(gram(parameters["width"]), None)


class StudentHead(Head):
    """Learns only what the evidential likelihood determines: location, width and tail."""

    scalars = 1
    least_dof: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.register_buffer("least_dof", torch.full([shape.groups], LEAST_DOF))

    def limit_tails(self, least_dof: Tensor) -> None:
        self.least_dof.clamp_(min=least_dof.view(self.shape.groups, -1).amax(1))

    def constrain(self, *raw: Tensor) -> Parameters:
        return {"width": self.cholesky(raw[0]), "dof": softplus(3 * raw[1] + 3) + self.least_dof}

    def loss(self, parameters: Parameters, residual: Tensor, mask: Tensor) -> Tensor:
        width = parameters["width"]
        return student_nll(whiten(residual, width, mask), parameters["dof"]) * _balance(width)

    def spreads(self, parameters: Parameters) -> Spreads:
        # A Gaussian this much wider has about the t's 90% interval. The t's own standard
        # deviation is no use here: it grows without bound near two degrees of freedom.
        wider = 1 + (parameters["dof"] - 0.7).reciprocal()
        return Spreads(gram(parameters["width"] * wider[..., None, None]), None)


class AminiHead(Head):
    """Eq. 4 with Eq. 3's uncertainties, and the Normal-Inverse-Wishart form (S5) for n > 1."""

    scalars = 2
    power: int | None = None

    def __init__(self, shape: Shape, lambda_: float, evidence: str = "amini") -> None:
        super().__init__(shape)
        self.lambda_, self.evidence = lambda_, evidence

    def constrain(self, *raw: Tensor) -> Parameters:
        # Kept apart from alpha, because in float32 adding 1 would round it away.
        excess = softplus(raw[2]) + SMALLEST
        shared = {"nu": softplus(raw[1]) + SMALLEST, "alpha": excess + 1, "alpha_excess": excess}
        if self.shape.dims > 1:
            return shared | {"psi_factor": self.cholesky(raw[0])}
        beta = softplus(raw[0]) + SMALLEST
        return shared | {"beta": beta[..., 0, 0], "psi_factor": (2 * beta).sqrt()}

    def width(self, parameters: Parameters) -> Tensor:
        return evidential_factor(parameters["psi_factor"], parameters["nu"], parameters["alpha"])

    def loss(self, parameters: Parameters, residual: Tensor, mask: Tensor) -> Tensor:
        return evidential_loss(residual, mask, parameters, self.lambda_, self.evidence, self.power)

    def spreads(self, parameters: Parameters) -> Spreads:
        excess = parameters["alpha_excess"][..., None, None]
        aleatoric = gram(parameters["psi_factor"]) / (2 * excess)
        return Spreads(aleatoric, aleatoric / parameters["nu"][..., None, None])


class MeinertHead(AminiHead):
    """Eq. 11 with Eq. 10's uncertainties, the epistemic one put in the target's units."""

    def __init__(
        self, shape: Shape, lambda_: float, evidence: str = "amini", power: int = 2
    ) -> None:
        super().__init__(shape, lambda_, evidence)
        self.power = power

    def spreads(self, parameters: Parameters) -> Spreads:
        aleatoric = gram(self.width(parameters))
        return Spreads(aleatoric, aleatoric / parameters["nu"][..., None, None])


class EvidentialGaussianHead(Head):
    """A Gaussian of variance beta / nu, with its error weighted by the evidence (Eq. 12)."""

    scalars = 1

    def __init__(self, shape: Shape, lambda_: float) -> None:
        super().__init__(shape)
        self.lambda_ = lambda_

    def constrain(self, *raw: Tensor) -> Parameters:
        beta, nu = softplus(raw[0]) + SMALLEST, softplus(raw[1]) + SMALLEST
        return {"beta": beta[..., 0, 0], "nu": nu, "width": (beta / nu[..., None, None]).sqrt()}

    def loss(self, parameters: Parameters, residual: Tensor, mask: Tensor) -> Tensor:
        white = whiten(residual, parameters["width"], mask)
        return evidential_gaussian_loss(white, parameters["nu"], self.lambda_)

    def spreads(self, parameters: Parameters) -> Spreads:
        aleatoric = gram(parameters["width"])
        return Spreads(aleatoric, aleatoric / parameters["nu"][..., None, None])


def cholesky_factor(raw: Tensor, lower: Tensor) -> Tensor:
    """Of any [..., n, n]. `lower` is 1 below the diagonal and 0 elsewhere."""
    positive = softplus(raw) + SMALLEST_WIDTH
    return positive if len(lower) == 1 else raw * lower + positive * (1 - lower - lower.T)


def gram(factor: Tensor) -> Tensor:
    """factor @ factor.T, without a matrix product for each of many 1 x 1 matrices."""
    return factor * factor if factor.shape[-1] == 1 else factor @ factor.mT


def mean_variance(covariance: Tensor) -> Tensor:
    return covariance.diagonal(dim1=-2, dim2=-1).mean(-1)


def _balance(width: Tensor) -> Tensor:
    """Beta-NLL: stops the likelihood from giving up on rows that it now fits badly."""
    weights = mean_variance(width.detach())
    return weights / weights.mean(dim=1, keepdim=True)
