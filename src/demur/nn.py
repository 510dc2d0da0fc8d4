"""The papers' heads and losses as plain torch modules, for a training loop of your own.

A head takes [..., features] and gives a named tuple of [..., targets] tensors, which its loss
takes with the true values. A true value that is NaN adds nothing to the loss. `demur.wrap` keeps
the uncertainty that a model with such a head gives. Equation numbers are those of Meinert et al.,
"The Unreasonable Effectiveness of Deep Evidential Regression".
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from demur.errors import DemurError, listed, quoted
from demur.models import losses
from demur.models.heads import cholesky_factor, gram

__all__ = [
    "AminiLoss",
    "EvidentialGaussian",
    "EvidentialGaussianHead",
    "EvidentialGaussianLoss",
    "EvidentialHead",
    "Gaussian",
    "GaussianHead",
    "GaussianLoss",
    "MeinertLoss",
    "MultivariateEvidentialHead",
    "MultivariateGaussian",
    "MultivariateGaussianHead",
    "NormalInverseGamma",
    "NormalInverseWishart",
]

Reduction = Literal["mean", "sum", "none"]
Evidence = Literal["amini", "meinert"]
# Large enough that alpha stays above 1 in float32.
_SMALLEST = 1e-6


class NormalInverseGamma(NamedTuple):
    """What `EvidentialHead` gives. `gamma` is the prediction."""

    gamma: Tensor
    nu: Tensor
    alpha: Tensor
    beta: Tensor

    @property
    def aleatoric_variance(self) -> Tensor:
        """The variance of the noise: beta / (alpha - 1), as in Eq. 3."""
        return self.beta / (self.alpha - 1)

    @property
    def epistemic_variance(self) -> Tensor:
        """The variance of the prediction: the aleatoric variance / nu, as in Eq. 3."""
        return self.aleatoric_variance / self.nu


class NormalInverseWishart(NamedTuple):
    """What `MultivariateEvidentialHead` gives for n targets. `gamma` is the prediction.

    `nu` and `alpha` are [...]. `psi_factor` is the Cholesky factor of Psi, and is [..., n, n].
    """

    gamma: Tensor
    nu: Tensor
    alpha: Tensor
    psi_factor: Tensor

    @property
    def aleatoric_covariance(self) -> Tensor:
        """The covariance of the noise: Psi / (2 (alpha - 1))."""
        return gram(self.psi_factor) / (2 * (self.alpha - 1))[..., None, None]

    @property
    def epistemic_covariance(self) -> Tensor:
        """The covariance of the prediction: the aleatoric covariance / nu."""
        return self.aleatoric_covariance / self.nu[..., None, None]


class EvidentialGaussian(NamedTuple):
    """What `EvidentialGaussianHead` gives: a Gaussian of mean gamma and variance beta / nu."""

    gamma: Tensor
    nu: Tensor
    beta: Tensor


class Gaussian(NamedTuple):
    """What `GaussianHead` gives."""

    mean: Tensor
    variance: Tensor


class MultivariateGaussian(NamedTuple):
    """What `MultivariateGaussianHead` gives for n targets.

    `scale_tril` is the Cholesky factor of the covariance, and is [..., n, n].
    """

    mean: Tensor
    scale_tril: Tensor


class _Head(nn.Module):
    def __init__(self, features: int, sizes: list[int]) -> None:
        super().__init__()
        self.sizes, self.linear = sizes, nn.Linear(features, sum(sizes))

    def _raw(self, features: Tensor) -> Sequence[Tensor]:
        raw = self.linear(features)
        # Half precision would round alpha to 1.
        return torch.split(raw.to(torch.promote_types(raw.dtype, torch.float32)), self.sizes, -1)


class EvidentialHead(_Head):
    """Amini et al.'s evidential head, for `AminiLoss` or `MeinertLoss`."""

    def __init__(self, features: int, targets: int = 1) -> None:
        super().__init__(features, [targets] * 4)

    def forward(self, features: Tensor) -> NormalInverseGamma:
        gamma, *rest = self._raw(features)
        nu, excess, beta = map(_positive, rest)
        return NormalInverseGamma(gamma, nu, 1 + excess, beta)


class MultivariateEvidentialHead(_Head):
    """An evidential head with a full covariance over the targets, for `AminiLoss`."""

    def __init__(self, features: int, targets: int) -> None:
        super().__init__(features, [targets, 1, 1, targets**2])

    def forward(self, features: Tensor) -> NormalInverseWishart:
        gamma, nu, excess, factor = self._raw(features)
        nu, alpha = _positive(nu[..., 0]), 1 + _positive(excess[..., 0])
        return NormalInverseWishart(gamma, nu, alpha, _factor(factor, self.sizes[0]))


class EvidentialGaussianHead(_Head):
    """Meinert et al.'s Gaussian evidential head, for `EvidentialGaussianLoss`."""

    def __init__(self, features: int, targets: int = 1) -> None:
        super().__init__(features, [targets] * 3)

    def forward(self, features: Tensor) -> EvidentialGaussian:
        gamma, nu, beta = self._raw(features)
        return EvidentialGaussian(gamma, _positive(nu), _positive(beta))


class GaussianHead(_Head):
    """Gives a mean and a variance for each target, for `GaussianLoss`."""

    def __init__(self, features: int, targets: int = 1) -> None:
        super().__init__(features, [targets] * 2)

    def forward(self, features: Tensor) -> Gaussian:
        mean, width = self._raw(features)
        return Gaussian(mean, _positive(width).square())


class MultivariateGaussianHead(_Head):
    """Gives means and a full covariance over the targets, for `GaussianLoss`."""

    def __init__(self, features: int, targets: int) -> None:
        super().__init__(features, [targets, targets**2])

    def forward(self, features: Tensor) -> MultivariateGaussian:
        mean, factor = self._raw(features)
        return MultivariateGaussian(mean, _factor(factor, self.sizes[0]))


class _Loss(nn.Module):
    def __init__(self, reduction: Reduction = "mean") -> None:
        super().__init__()
        self.reduction = _one_of("reduction", reduction, "mean", "sum", "none")

    def forward(self, output: Sequence[Tensor], target: Tensor) -> Tensor:
        """`output` is what the head gave. A target that is NaN adds nothing."""
        location, *rest = output
        if target.shape != location.shape and (*target.shape, 1) != location.shape:
            raise DemurError(
                f"the head gives {list(location.shape)}, and the target is {list(target.shape)}"
            )
        known = ~target.isnan().reshape(location.shape)
        residual = torch.where(known, target.reshape(location.shape) - location, 0)
        if rest[-1].ndim == location.ndim:
            # Each target is a group of one.
            residual, known, rest[-1] = residual[..., None], known[..., None], self._width(*rest)
        each: Tensor = self._each(residual, known, *rest)
        if self.reduction == "none":
            return each
        return each.sum() / (known.any(-1).sum().clamp(min=1) if self.reduction == "mean" else 1)

    def _width(self, *parameters: Tensor) -> Tensor:
        """The last parameter of one target, as a Cholesky factor: [..., 1, 1]."""
        raise NotImplementedError

    def _each(self, residual: Tensor, known: Tensor, *parameters: Tensor) -> Tensor:
        raise NotImplementedError


class AminiLoss(_Loss):
    """The Student-t negative log-likelihood, plus `lambda_` x the error x the evidence (Eq. 4).

    The evidence is 2 nu + alpha, or nu + 2 alpha if `evidence` is "meinert".
    """

    power: int | None = None

    def __init__(
        self, lambda_: float = 0.01, evidence: Evidence = "amini", reduction: Reduction = "mean"
    ) -> None:
        super().__init__(reduction)
        self.lambda_, self.evidence = lambda_, _one_of("evidence", evidence, "amini", "meinert")

    def _width(self, *parameters: Tensor) -> Tensor:
        return (2 * parameters[-1]).sqrt()[..., None, None]

    def _each(self, residual: Tensor, known: Tensor, *parameters: Tensor) -> Tensor:
        named = dict(zip(("nu", "alpha", "psi_factor"), parameters, strict=True))
        return losses.evidential_loss(
            residual, known, named, self.lambda_, self.evidence, self.power
        )


class MeinertLoss(AminiLoss):
    """`AminiLoss`, with the error divided by the t's width and raised to `power` (Eq. 11)."""

    def __init__(
        self,
        lambda_: float = 0.01,
        evidence: Evidence = "amini",
        power: Literal[1, 2] = 2,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(lambda_, evidence, reduction)
        self.power = int(_one_of("power", str(power), "1", "2"))


class EvidentialGaussianLoss(_Loss):
    """The loss log(variance) + (1 + `lambda_` x nu) x error^2 / variance (Eq. 12)."""

    def __init__(self, lambda_: float = 2.0, reduction: Reduction = "mean") -> None:
        super().__init__(reduction)
        self.lambda_ = lambda_

    def _width(self, *parameters: Tensor) -> Tensor:
        nu, beta = parameters
        return (beta / nu).sqrt()[..., None, None]

    def _each(self, residual: Tensor, known: Tensor, *parameters: Tensor) -> Tensor:
        nu, width = parameters
        white = losses.whiten(residual, width, known)
        return losses.evidential_gaussian_loss(white, nu, self.lambda_)


class GaussianLoss(_Loss):
    """The negative log-likelihood of a `Gaussian` or a `MultivariateGaussian`."""

    def _width(self, *parameters: Tensor) -> Tensor:
        (variance,) = parameters
        return variance.sqrt()[..., None, None]

    def _each(self, residual: Tensor, known: Tensor, *parameters: Tensor) -> Tensor:
        return losses.gaussian_nll(losses.whiten(residual, parameters[0], known))


def _positive(raw: Tensor) -> Tensor:
    return softplus(raw) + _SMALLEST


def _factor(raw: Tensor, targets: int) -> Tensor:
    lower = raw.new_ones(targets, targets).tril(-1)
    return cholesky_factor(torch.unflatten(raw, -1, (targets, targets)), lower)


def _one_of(name: str, value: str, *choices: str) -> str:
    if value not in choices:
        raise DemurError(f"{name} must be one of {listed(choices)}, not {quoted(value)}")
    return value
