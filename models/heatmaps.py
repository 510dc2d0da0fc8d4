"""The heatmaps of a user's trained model, [rows, joints, height, width], as places and features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from demur.models.vision import cell_centres, resized

# A heatmap may hold logits, chances or Gaussian peaks, so it is read as a distribution in
# several ways. These multiply a cell's distance below the peak, as a share of a usual peak.
SHARPNESS = 24.0, 12.0, 6.0, 3.0
# So many of a joint's features describe its heatmap, and any others what lies under its peak.
SHAPE_FEATURES = 7 * (len(SHARPNESS) + 2) + 4
TINY = 1e-9


def decoded(heatmaps: Tensor, size: Sequence[int], logits: bool) -> Tensor:
    """x and y in an image of this size: the highest cell's centre, or the mean of the softmax."""
    places = (cell_centres(heatmaps.shape[2:]) + 1) * torch.tensor([size[1] / 2, size[0] / 2])
    flat, places = heatmaps.flatten(2), places.to(heatmaps.device)
    return flat.softmax(-1) @ places if logits else places[flat.argmax(-1)]


class HeatmapReader(nn.Module):
    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        self.grid, flat = tuple(sample.shape[2:]), sample.flatten(2)
        self.gain = 1 / max(float((flat.amax(-1) - flat.mean(-1)).mean()), TINY)
        self.sharpness = nn.Buffer(torch.tensor([*(s * self.gain for s in SHARPNESS), 1])[:, None])
        self.down, self.across = (nn.Buffer(torch.arange(float(cells))) for cells in self.grid)

    def forward(self, heatmaps: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Each joint's features, and the row's. `hidden` is what the heatmaps were made from."""
        flat = heatmaps.flatten(2)[:, :, None]
        positive = (flat * self.gain).clamp(min=TINY)
        softened = (self.sharpness * flat).softmax(-1)
        chances = torch.cat([softened, positive / positive.sum(-1, keepdim=True)], dim=2)
        grid = torch.unflatten(chances, -1, self.grid)
        peak, level = flat.amax(-1) * self.gain, flat.mean(-1) * self.gain
        shape = torch.cat(
            [
                _shape_along(grid.sum(-2), self.across),
                _shape_along(grid.sum(-1), self.down),
                (chances * chances.clamp(min=TINY).log()).sum(-1),
                peak,
                (peak - level + 0.01).log(),
            ],
            dim=-1,
        )
        if hidden.ndim != 4:
            return shape, shape.mean(1)
        cells = resized(hidden, self.grid).flatten(2)
        at_peak = chances[:, :, 1] @ cells.mT
        return torch.cat([shape, at_peak], -1), torch.cat([shape.mean(1), cells.mean(-1)], -1)


def _shape_along(chances: Tensor, cells: Tensor) -> Tensor:
    """Logarithms of spreads on one axis, from [rows, joints, readings, cells]."""
    mean = (chances * cells).sum(-1, keepdim=True)
    peak = mean[:, :, :1]
    variance = (chances * (cells - mean) * (cells - mean)).sum(-1)
    typical = (chances * ((cells - peak).abs() + 0.3).log()).sum(-1)
    apart = (mean - peak).abs()[..., 0]
    return torch.cat([(variance + 0.1).log(), typical, (apart + 0.3).log(), peak[..., 0]], dim=-1)
