"""Evidence that is measured from the training rows, since the likelihood cannot learn it."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from demur.models.heads import Shape, mean_variance
from demur.models.losses import student_nll, whiten

# Epistemic standard deviation, in typical errors, per unit of novelty score above 1.
EPISTEMIC_PER_NOVELTY = 3.0
FLOOR_SHARES = [10 ** (-step / 8) for step in range(33)]
FLOOR_DOF = 4.0


class Evidence(nn.Module):
    """The variance of each member's last layer under a Gaussian posterior, at a row's features.

    That says little about directions that the network learnt to ignore, so the variance also
    grows once the inputs leave the training data.
    """

    roots: Tensor
    novelty_gain: Tensor
    floor: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.leverage = 0.0
        """What a fitted backbone adds at a novelty score of 1, as a share of the noise."""
        members, features, groups, dims = shape
        self.register_buffer("roots", torch.zeros(members, features, groups * features))
        self.register_buffer("floor", torch.zeros(groups, dims, dims))
        self.register_buffer("novelty_gain", torch.zeros(groups))

    def learn_from_left_out(self, errors: Tensor, noise: Tensor, counted: Tensor) -> None:
        """Sets `novelty_gain`, and the noise `floor` that a network misses where it memorised rows.

        `errors` and `counted` are [members, rows, groups, n], and `noise` has another n.
        """
        count = counted.sum((0, 1)).clamp(min=1)
        typical = (errors.square() * counted).sum((0, 1)) / count
        self.novelty_gain.copy_(EPISTEMIC_PER_NOVELTY**2 * typical.mean(-1))

        def misfit(share: float) -> Tensor:
            width = (noise.diagonal(0, -2, -1) + share * typical).sqrt()[..., None, None]
            white = whiten(errors[..., None], width, counted[..., None])
            return student_nll(white, torch.full_like(errors, FLOOR_DOF)).sum((0, 1))

        best = torch.stack([misfit(share) for share in FLOOR_SHARES]).argmin(0)
        # About half is one member's own wobble, which the members' spread already counts.
        self.floor.copy_(torch.diag_embed(typical.new_tensor(FLOOR_SHARES)[best] * typical / 2))

    def measure(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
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

    def forward(self, features: Tensor, novelty: Tensor, noise: Tensor) -> Tensor:
        """Epistemic covariance [rows, groups, n, n], in the shape of the noise's."""
        _, _, groups, dims = self.shape
        projected = features @ self.roots
        if groups > 1:
            projected = torch.unflatten(projected, -1, (groups, -1))
        by_member = (projected * projected).sum(-1, keepdim=groups == 1)
        excess = (novelty[:, None] - 1).relu()
        variance = by_member.mean(0) + excess * excess * self.novelty_gain
        if self.leverage:
            share = self.leverage * (novelty * novelty)[:, None]
            variance = variance + share * mean_variance(noise)
        if dims == 1:
            return variance[..., None, None]
        return noise * (variance / mean_variance(noise))[..., None, None]
