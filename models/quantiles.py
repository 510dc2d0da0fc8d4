"""A head for lopsided targets, which one Student-t cannot describe: a ladder of quantiles."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from demur.models.heads import Head, Parameters, Shape, Spreads

SMALLEST_GAP, LARGEST_GROWTH = 1e-3, 6.0


class QuantileHead(Head):
    """Learns the median, and the gaps between quantiles on either side, by the pinball loss.

    The gaps are positive, so quantiles never cross. Members are averaged quantile by quantile.
    """

    has_width = False

    def __init__(self, shape: Shape, levels: Sequence[float]) -> None:
        """`levels` ascend, with 0.5 in the middle."""
        super().__init__(shape, len(levels) - 1)
        shares, middle = torch.tensor(levels), len(levels) // 2
        self.levels = nn.Buffer(shares)
        # Each level's gradient then has the same variance.
        self.weights = nn.Buffer((shares * (1 - shares)).rsqrt() / len(levels))
        edges = torch.cat([torch.zeros(1), (shares[1:] + shares[:-1]) / 2, torch.ones(1)])
        self.masses = nn.Buffer(edges.diff())
        below = torch.ones(len(levels) - 1, len(levels)).triu(1)
        self.ladder = nn.Buffer(below - below[:, middle : middle + 1])

    @torch.no_grad()
    def start_at(self, targets: Tensor) -> None:
        """Begins at the targets' own quantiles, since a few rows could not teach the tails."""
        quantiles = targets.nanquantile(self.levels, dim=0).T
        gaps = quantiles.diff().clamp(min=SMALLEST_GAP).log()
        self.linear.weight.mul_(0.1)
        self.linear.bias.copy_(torch.cat([quantiles[:, len(self.levels) // 2], gaps.flatten()]))

    def constrain(self, *raw: Tensor) -> Parameters:
        gaps = torch.unflatten(raw[0], -1, (self.shape.groups, -1)).clamp(max=LARGEST_GROWTH).exp()
        return {"offsets": gaps @ self.ladder}

    def loss(self, parameters: Parameters, residual: Tensor, mask: Tensor) -> Tensor:
        above = (residual - parameters["offsets"]) * mask
        return (above * self.levels - above.clamp(max=0)) @ self.weights

    def spreads(self, parameters: Parameters) -> Spreads:
        offsets = parameters["offsets"]
        apart = offsets - (offsets @ self.masses[:, None])
        return Spreads(((apart * apart) @ self.masses[:, None])[..., None], None)
