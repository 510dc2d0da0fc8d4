"""Random changes to a batch of images: float tensors of [rows, height, width, 3], from 0 to 255."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate

from demur.arrays import Floats
from demur.io.images import PADDING
from demur.models.vision import cell_centres

TURN_RADIANS, ZOOM, SHIFT = 0.35, 0.13, 0.06
BLURRED_SHARE, COVERED_SHARE, EMPTIED_SHARE = 0.15, 0.4, 0.04
# A standard deviation, as a share of the image's side.
WIDEST_BLUR = 0.025
# Scenery is a collage of this many images, from where they are this far from any limb.
COLLAGE_IMAGES, CLEAR, COLLAGE_GRID = 6, 0.3, 24


def colour_jitter(images: Tensor, rng: np.random.Generator) -> Tensor:
    def draw(spread: float, channels: int = 1) -> Tensor:
        return torch.from_numpy(rng.normal(0, spread, (len(images), 1, 1, channels))).float()

    images = images.float()
    grey = images.mean(-1, keepdim=True)
    saturation = (1 + draw(0.3)).relu() * (draw(1) < 1.6)
    gain = (draw(0.2) + draw(0.05, 3)).exp()
    return torch.addcmul(draw(12), torch.lerp(grey, images, saturation), gain).clamp_(0, 255)


def random_affine(
    images: Tensor,
    joints: Floats,
    side: int,
    mirror: list[int] | None,
    strength: float,
    rng: np.random.Generator,
) -> tuple[Tensor, Floats]:
    """Turned, zoomed, shifted and mirrored. `joints` run from -1 to 1 over the central `side`."""
    count, joints = len(images), joints.copy()
    turn = rng.normal(0, TURN_RADIANS * strength, count)
    zoom = np.exp(strength * rng.normal(0.02, ZOOM, count))
    hand = rng.choice([1] if mirror is None else [1, -1], count)
    cos, sin, shift = np.cos(turn), np.sin(turn), rng.normal(0, SHIFT, (count, 2))
    # From a place in the new image to one in the old.
    back = np.moveaxis(np.array([[cos * hand, -sin], [sin * hand, cos]]) * zoom, -1, 0)
    joints[..., :2] = (joints[..., :2] - shift[:, None]) @ np.linalg.inv(back).swapaxes(1, 2)
    joints[..., 2:] /= zoom[:, None, None]
    if mirror is not None:
        joints[hand < 0] = joints[hand < 0][:, mirror]
    affine = torch.from_numpy(np.dstack([back, shift]) * side / images.shape[1]).float()
    grid = affine_grid(affine, [count, 3, side, side], align_corners=False)
    sampled = grid_sample(images.permute(0, 3, 1, 2), grid, "bilinear", "border", False)
    return sampled.permute(0, 2, 3, 1).contiguous(), joints


def degrade(images: Tensor, strength: float, rng: np.random.Generator) -> None:
    """Blurs some and partly covers some. Labels stay, so the model learns these as noise."""
    for image in images:
        if rng.random() < BLURRED_SHARE * strength:
            spread = rng.uniform(0, WIDEST_BLUR * len(image))
            image.copy_(torch.from_numpy(gaussian_filter(image.numpy(), (spread, spread, 0))))
        if rng.random() < COVERED_SHARE * strength:
            height, width = (rng.uniform(0.1, 0.35, 2) * len(image)).astype(int)
            top, left = rng.integers(len(image) - height), rng.integers(len(image) - width)
            image[top : top + height, left : left + width] = torch.tensor(rng.uniform(0, 255, 3))


def erase_people(
    images: Tensor, joints: Floats, limbs: Sequence[tuple[int, int]], rng: np.random.Generator
) -> Floats:
    """Paints a few people out with scenery, and returns the joints with theirs at random.

    A model that has only ever seen people finds one in any picture. As many others get the
    scenery behind them, so that it is not the painting that tells the two apart.
    """
    clear, draws = _clearance(joints, limbs, images.shape[1]), rng.random(len(images))
    padding = (images - torch.tensor(PADDING)).abs().amax(-1, keepdim=True) < 1
    scenery = torch.cat([images, clear - 0.5 * padding], dim=-1)
    joints = joints.copy()
    for row in np.flatnonzero(draws < 2 * EMPTIED_SHARE).tolist():
        others = rng.integers(len(images), size=COLLAGE_IMAGES)
        layers = np.where(rng.random(COLLAGE_IMAGES) < rng.random(), others, row)
        collage = _collage(scenery[layers], rng)
        painted = (5 * clear[row] - 4).clamp(0, 1)
        if draws[row] < EMPTIED_SHARE:
            painted, joints[row] = 1 - painted, rng.uniform(-0.95, 0.95, joints.shape[1:])
        images[row].lerp_(collage, painted * ~padding[row])
    return joints


def _clearance(joints: Floats, limbs: Sequence[tuple[int, int]], side: int) -> Tensor:
    """[rows, side, side, 1]: from 0 on a limb to 1 where a pixel is clear of the body."""
    ends = joints[:, np.array(limbs, int).reshape(-1, 2), :2]
    along = [ends[:, :, 0] * share + ends[:, :, 1] * (1 - share) for share in (0.33, 0.67)]
    body = torch.tensor(np.hstack([joints[..., :2], *along])).float().nan_to_num(9)
    distance = torch.cdist(cell_centres((COLLAGE_GRID, COLLAGE_GRID))[None], body).amin(-1)
    clear = (distance / CLEAR).clamp(max=1).view(-1, 1, COLLAGE_GRID, COLLAGE_GRID)
    return interpolate(clear, side, mode="bilinear").permute(0, 2, 3, 1)


def _collage(layers: Tensor, rng: np.random.Generator) -> Tensor:
    """Shifts each layer, and takes each pixel from the one whose fourth channel is highest."""
    for layer in layers:
        layer.copy_(layer.roll(rng.integers(len(layer), size=2).tolist(), (0, 1)))
        layer[..., 3] += rng.uniform(0, 0.3)
    return (layers[..., :3] * (rng.uniform(10, 60) * layers[..., 3:]).softmax(0)).sum(0)
