"""Evidence that is measured from the training rows, since the likelihood cannot learn it."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from demur.models.heads import Shape, mean_variance

# Epistemic standard deviation, in typical errors, per unit of novelty score above 1.
DOUBT_PER_NOVELTY = 3.0


class Evidence(nn.Module):
    """The variance of each member's last layer under a Gaussian posterior, at a row's features.

    That says little about directions that the network learnt to ignore, so the variance also
    grows once the inputs leave the training data.
    """

    roots: Tensor
    doubt: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        members, features, groups, _ = shape
        self.register_buffer("roots", torch.zeros(members, features, groups * features))
        self.register_buffer("doubt", torch.zeros(groups))

    def measure(self, batches: Iterable[tuple[Tensor, Tensor]], typical_error: Tensor) -> None:
        """Batches hold features [members, rows, features] and precisions [members, rows, groups].

        A precision is one over the noise variance, or zero for a row that a member did not fit.
        """
        members, features, groups, _ = self.shape
        identity = torch.eye(features, dtype=torch.float64, device=self.roots.device)
        precision = identity.repeat(members, groups, 1, 1)
        for phi, weights in batches:
            phi = phi.double()
            for group in range(groups):
                precision[:, group] += (phi * weights[..., group, None]).mT @ phi
        # The inverse of the Cholesky factor makes the variance a sum of squares, never negative.
        factor = torch.linalg.cholesky(precision)
        roots = torch.linalg.solve_triangular(factor, identity, upper=False).mT
        self.roots.copy_(roots.transpose(1, 2).flatten(2))
        self.doubt.copy_((DOUBT_PER_NOVELTY * typical_error).square())

    def forward(self, features: Tensor, novelty: Tensor, noise: Tensor) -> Tensor:
        """Epistemic covariance [rows, groups, n, n], in the shape of the noise's."""
        _, width, groups, dims = self.shape
        projected = (features @ self.roots).unflatten(-1, (groups, width))
        excess = (novelty[:, None] - 1).relu()
        variance = (projected * projected).sum(-1).mean(0) + excess * excess * self.doubt
        if dims == 1:
            return variance[..., None, None]
        return noise * (variance / mean_variance(noise))[..., None, None]
