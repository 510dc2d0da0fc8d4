"""Trunks for images, on a pretrained backbone. Inputs are bytes: [rows, height, width, 3]."""

from collections.abc import Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from demur.models.layers import ChannelDropout
from demur.models.trunks import Features, Neck, NeckSize, Trunk

FINEST_STRIDE = 4
PYRAMID_WIDTHS = (48, 64, 96, 128)
# A joint is at the mean of this power of its heatmap, which never jumps as an argmax does.
# A higher power hits more joints, but by luck, so its errors are harder to foresee.
SHARPNESS = 1.2
# Of a label's blur, in heatmap cells.
LABEL_SPREAD = 0.8
HEATMAP_WEIGHT = 4.0
USUAL_ENTROPY = 4.0
# The window spans this many standard units on either side, so a usual error is under 1.
REACH = 4.0
# As Pillow turns a colour into grey.
LUMA = 0.299, 0.587, 0.114


class Pixels(nn.Module):
    """Bytes to what a network takes: [rows, channels, height, width], less the mean, over std."""

    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        grey: bool = False,
        size: tuple[int, int] | None = None,
    ) -> None:
        super().__init__()
        self.gain = nn.Buffer(1 / (255 * torch.tensor(std)))
        self.offset = nn.Buffer(-torch.tensor(mean) / torch.tensor(std))
        self.luma, self.size = nn.Buffer(torch.tensor(LUMA)[:, None]) if grey else None, size

    def forward(self, images: Tensor) -> Tensor:
        values = images.float() if self.luma is None else (images.float() @ self.luma).round()
        pixels = (values * self.gain + self.offset).permute(0, 3, 1, 2)
        return pixels if self.size is None else resized(pixels, self.size)


class Backbone(nn.Module):
    """The stages of a feature extractor, from the finest to the coarsest."""

    def __init__(
        self,
        stages: nn.Module,
        described: Sequence[dict[str, Any]],
        pixels: Pixels,
        frozen: nn.Module | None,
        dropout: float = 0.0,
        samples: int = 1,
    ) -> None:
        """Each stage is `described` as timm does it, by `num_chs`, `reduction` and `module`.

        Novelty comes from the stages of `frozen`, if there is one. Fitting erases what the task
        does not need, such as what tells a street from a room.
        """
        super().__init__()
        self.stages, self.pixels = stages, pixels
        self.frozen = None if frozen is None else frozen.requires_grad_(False)
        coarse = [stage for stage in described if stage["reduction"] >= FINEST_STRIDE]
        described = coarse[-len(PYRAMID_WIDTHS) :] or described[-1:]
        self.channels: list[int] = [stage["num_chs"] for stage in described]
        self.channels_last = getattr(stages, "output_fmt", None) == "NHWC"
        self.dropouts = nn.ModuleList()
        modules = {_plain(name): module for name, module in stages.named_modules()}
        for at, stage in enumerate(described if dropout else ()):
            layer = ChannelDropout(stage["num_chs"], dropout, samples, not at, self.channels_last)
            self.dropouts.append(layer)
            modules[_plain(stage["module"])].register_forward_hook(layer.after)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen is not None:
            self.frozen.eval()
        return self

    def forward(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """The stages, and the direction of each one's mean, from which novelty is scored."""
        pixels = self.pixels(images)
        scored = stages = self._run(self.stages, pixels)
        passes = self.passes
        if self.frozen is not None and not self.training:
            scored, passes = self._run(self.frozen, pixels), 1
        means = [torch.unflatten(s.mean((2, 3)).float(), 0, (passes, -1)).mean(0) for s in scored]
        return stages, torch.cat([nn.functional.normalize(mean, dim=1) for mean in means], dim=1)

    def _run(self, network: nn.Module, pixels: Tensor) -> list[Tensor]:
        return [
            stage.permute(0, 3, 1, 2) if self.channels_last else stage
            for stage in network(pixels)[-len(self.channels) :]
        ]

    @property
    def passes(self) -> int:
        """Rows that come out for each that goes in."""
        first: Any = next(iter(self.dropouts), None)
        return len(first.masks) if first is not None and first.sampling and not self.training else 1


class Pyramid(nn.Module):
    """Merges the stages from coarse to fine, into one map of the given size."""

    def __init__(self, channels: Sequence[int], size: tuple[int, int]) -> None:
        super().__init__()
        self.size, widths = size, PYRAMID_WIDTHS[: len(channels)]
        self.width = widths[0]
        self.lateral = nn.ModuleList(map(_block, channels, widths))
        below = (widths[0], *widths[:-1])
        self.merge = nn.ModuleList(_block(w, b, 3) for w, b in zip(widths, below, strict=True))
        self.context = nn.Conv2d(channels[-1], widths[-1], 1)

    def forward(self, stages: list[Tensor]) -> Tensor:
        merged: Tensor = self.context(stages[-1].mean((2, 3), keepdim=True))
        for at in reversed(range(len(stages))):
            lateral = self.lateral[at](stages[at])
            if not at:
                lateral = resized(lateral, self.size)
            if at < len(stages) - 1:
                merged = resized(merged, lateral.shape[2:])
            merged = self.merge[at](merged + lateral)
        return merged


class ImageTrunk(Trunk):
    """A backbone and a pyramid. A subclass reads the pyramid's map for its task."""

    width: int
    """Of the features."""
    takes_half_precision = has_fitted_backbone = True

    def __init__(self, backbone: Backbone, size: tuple[int, int]) -> None:
        super().__init__()
        self.backbone, self.size = backbone, size
        grid = -(-size[0] // FINEST_STRIDE), -(-size[1] // FINEST_STRIDE)
        self.pyramid = Pyramid(backbone.channels, grid)
        self.places = nn.Buffer(cell_centres(grid))

    def forward(self, images: Tensor) -> Features:
        with self.precision(images):
            stages, pooled = self.backbone(images)
            maps = self.pyramid(stages)
        by_mask = self.backbone.passes, -1
        return self.read(torch.unflatten(maps.float().flatten(2), 0, by_mask), pooled)

    def pretrained_weights(self) -> list[nn.Parameter]:
        return list(self.backbone.stages.parameters())

    def read(self, cells: Tensor, pooled: Tensor) -> Features:
        """`cells` is [masks, rows, channels, the map's cells]."""
        raise NotImplementedError


class WholeImageTrunk(ImageTrunk):
    """Pools each channel's strength and where it is, so that a target may depend on either."""

    def __init__(self, backbone: Backbone, size: tuple[int, int], neck: NeckSize) -> None:
        super().__init__(backbone, size)
        self.neck = Neck(3 * self.pyramid.width, neck)
        self.width = neck.width

    def read(self, cells: Tensor, pooled: Tensor) -> Features:
        where = (cells @ self.places * (2 / len(self.places))).flatten(2)
        return Features(self.neck(torch.cat([cells.mean(-1), where], dim=-1)), pooled)


class PixelTrunk(ImageTrunk):
    # It cannot memorise each pixel, and one floor under them all would blur their ranking.
    takes_noise_floor = False

    def __init__(self, backbone: Backbone, size: tuple[int, int], neck: NeckSize) -> None:
        super().__init__(backbone, size)
        self.neck = Neck(self.pyramid.width + 2, neck)
        self.width = neck.width

    def read(self, cells: Tensor, pooled: Tensor) -> Features:
        placed = torch.cat([cells.mT, self.places.expand(*cells.shape[:2], -1, -1)], dim=-1)
        return Features(spread_over_pixels(self.neck(placed), self.pyramid.size, self.size), pooled)


class JointTrunk(ImageTrunk):
    """A heatmap gives each joint's place. The head reads the heatmap's shape and what is there."""

    def __init__(
        self, backbone: Backbone, size: tuple[int, int], neck: NeckSize, joints: int, axes: int
    ) -> None:
        super().__init__(backbone, size)
        width, places = self.pyramid.width, REACH * self.places
        self.neck, self.axes, self.places = Neck(width + 9, neck), axes, nn.Buffer(places)
        self.width = neck.width + 2
        self.cell = 2 * REACH / self.pyramid.size[0]
        self.filters = nn.Parameter(torch.randn(joints, width) / (2 * width**0.5))
        self.identity = nn.Parameter(0.5 * torch.randn(joints, width))
        # Left free, the head would pull x and y off the heatmap's peak, towards its mean.
        self.leeway = nn.Buffer(torch.tensor([self.cell / 4] * 2 + [2 * REACH] * (axes - 2)))
        self.powers = nn.Buffer(torch.cat([places, places**2, places.prod(1, True)], 1))

    def read(self, cells: Tensor, pooled: Tensor) -> Features:
        logs = (self.filters @ cells).log_softmax(-1)
        # Only their own loss shapes the heatmaps: the likelihood would give up on hard joints.
        settled = logs.detach()
        chances, focus = settled.exp(), (SHARPNESS * settled).softmax(-1)
        place = focus @ self.places
        mean, square, product = torch.split(chances @ self.powers, [2, 2, 1], dim=-1)
        apart = mean - place
        variance = (square - mean * mean + apart * apart).abs() + (self.cell / 2) ** 2
        covariance = product - mean[..., :1] * mean[..., 1:] + apart[..., :1] * apart[..., 1:]
        grid = torch.unflatten(chances, -1, self.pyramid.size)
        marginals = torch.stack([grid.sum(-2), grid.sum(-1)], dim=-2)
        distances = (self.places[: self.pyramid.size[1], 0] - place[..., None]).abs()
        # The mean logarithm of the error that the heatmap implies ranks errors best of all.
        typical = (marginals * (distances + self.cell / 3).log()).sum(-1)
        shape = [
            2 * typical + 1,
            variance.log(),
            covariance / (variance[..., :1] * variance[..., 1:]).sqrt(),
            (chances * settled).sum(-1, keepdim=True) + USUAL_ENTROPY,
            (focus * settled).sum(-1, keepdim=True) + USUAL_ENTROPY,
            apart,
        ]
        values = self.neck(torch.cat([focus @ cells.mT + self.identity, *shape], dim=-1))
        values = torch.cat([values, 3 * typical.exp().expand(len(values), -1, -1, -1)], dim=-1)
        anchor = nn.functional.pad(place, (0, self.axes - 2))
        return Features(values, pooled, anchor, self.leeway, logs)

    def penalty(self, features: Features, targets: Tensor, known: Tensor) -> Tensor:
        """The heatmaps' cross-entropy with the blurred labels."""
        gaps = (targets[..., None, :2] - self.places) / (LABEL_SPREAD * self.cell)
        wanted = (-gaps.square().sum(-1) / 2).softmax(-1)
        inside = known[..., 0] & (targets[..., :2].abs().amax(-1) < REACH)
        entropy = -(wanted * cast(Tensor, features.heatmaps)).sum(-1)
        return HEATMAP_WEIGHT * (entropy * inside).mean()


def resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(maps.shape[2:]) == tuple(size):
        return maps
    return interpolate(maps, tuple(size), mode="bilinear")


def spread_over_pixels(cells: Tensor, grid: Sequence[int], size: Sequence[int]) -> Tensor:
    """[members, rows, cells of the grid, features] to [members, rows, pixels, features]."""
    maps = torch.unflatten(cells.flatten(0, 1), 1, tuple(grid)).permute(0, 3, 1, 2)
    pixels = resized(maps, size).permute(0, 2, 3, 1).flatten(1, 2)
    return torch.unflatten(pixels, 0, (len(cells), -1))


def _block(inputs: int, outputs: int, kernel: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def cell_centres(grid: Sequence[int]) -> Tensor:
    """[cells, 2]: x and y, from -1 to 1 over the image."""
    down, across = ((2 * torch.arange(count) + 1) / count - 1 for count in grid)
    return torch.cartesian_prod(down, across).flip(1)


def _plain(name: str) -> str:
    """timm flattens some names, and wraps some models."""
    return name.removeprefix("model.").replace(".", "_")
