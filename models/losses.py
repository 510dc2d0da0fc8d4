"""Negative log-likelihoods for a group of n targets. One target is n = 1 of the same code.

`residual` and `mask` are [..., n]. `factor` is [..., n, n], the lower Cholesky factor of the
scale matrix. Targets that the mask leaves out are integrated out. Results are [...].
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Whitened(NamedTuple):
    distance: Tensor
    """Squared Mahalanobis distance."""
    log_volume: Tensor
    """Half the log-determinant of the scale matrix."""
    dims: Tensor


def whiten(residual: Tensor, factor: Tensor, mask: Tensor) -> Whitened:
    known = mask.to(residual.dtype)
    residual = residual * known
    if residual.shape[-1] == 1:
        width, known = factor[..., 0, 0], known[..., 0]
        return Whitened((residual[..., 0] / width).square(), width.log() * known, known)
    if not mask.all():
        rows = factor.double() * known[..., None]
        factor = torch.linalg.cholesky(rows @ rows.mT + torch.diag_embed(1 - known))
    solved = torch.linalg.solve_triangular(factor, residual[..., None].to(factor), upper=False)
    log_volume = factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    distance = solved.square().sum((-2, -1))
    return Whitened(distance.to(residual), log_volume.to(residual), known.sum(-1))


def gaussian_nll(white: Whitened) -> Tensor:
    return (white.distance + white.dims * math.log(2 * math.pi)) / 2 + white.log_volume


def student_nll(white: Whitened, dof: Tensor) -> Tensor:
    """S1 and S3, arranged so that a large `dof` loses no precision."""
    half, half_dims = dof.double() / 2, white.dims.double() / 2
    constant = half.lgamma() - (half + half_dims).lgamma() + half_dims * (2 * math.pi * half).log()
    tail = (dof + white.dims) / 2 * (white.distance / dof).log1p()
    return constant.to(tail.dtype) + white.log_volume + tail


def evidential_factor(psi_factor: Tensor, nu: Tensor, alpha: Tensor) -> Tensor:
    """The scale of the t, with 2 alpha degrees of freedom, that a Normal-Inverse-Wishart implies.

    In the Wishart's terms, kappa is nu and nu0 is 2 alpha + n - 1. At n = 1, Psi is 2 beta
    and the result is w_St (Eq. 9).
    """
    return psi_factor * ((1 + nu) / (2 * nu * alpha)).sqrt()[..., None, None]


def evidential_loss(
    residual: Tensor,
    mask: Tensor,
    parameters: Mapping[str, Tensor],
    lambda_: float,
    evidence: str,
    power: int | None = None,
) -> Tensor:
    """Eq. 4 or, with the `power` of the residual over the t's width, Eq. 11."""
    nu, alpha = parameters["nu"], parameters["alpha"]
    white = whiten(residual, evidential_factor(parameters["psi_factor"], nu, alpha), mask)
    if power is None:
        misfit = (residual * mask).abs().sum(-1)
    else:
        misfit = white.distance if power == 2 else white.distance.clamp(min=1e-30).sqrt()
    total = 2 * nu + alpha if evidence == "amini" else nu + 2 * alpha
    return student_nll(white, 2 * alpha) + lambda_ * misfit * total


def evidential_gaussian_loss(white: Whitened, nu: Tensor, lambda_: float) -> Tensor:
    """Eq. 12."""
    return 2 * white.log_volume + (1 + lambda_ * nu) * white.distance
