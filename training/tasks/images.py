"""Labelled images on disk: what keypoints, depth maps and plain targets share."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from demur.arrays import Floats, Indices
from demur.errors import DemurError, one_line, quoted
from demur.inputs.columns import Rows
from demur.inputs.image import Box, ImageInput
from demur.io.images import Photo, readable
from demur.models.trunks import NeckSize
from demur.models.vision import Backbone, ImageTrunk
from demur.runtime.environment import require_extra
from demur.runtime.threads import in_parallel
from demur.training.options import FitOptions
from demur.training.tasks.base import Architecture, Recipe, Task, groups_of, row_hash
from demur.training.tasks.tensors import neck_size

DEFAULT_BACKBONE = "convnext_atto.d2_in1k"
LARGEST_DEFAULT_SIDE, SMALLEST_SIDE = 256, 32
# Sides are multiples of the first of these that the backbone takes. Pose starts at the second.
SIZE_STEPS = 8, 32, 64, 28
EPOCHS, FEWEST_STEPS = 20, 600
# Of the widest layer, for each pixel of the input.
BYTES_PER_PIXEL = 48


class ImageTask(Task):
    input: ImageInput
    neck_width = 64

    def __init__(
        self, label: str, paths: Sequence[Path], boxes: Sequence[Box | None], places: Sequence[str]
    ) -> None:
        """Reads every file now, so that a bad one is not found an hour into the fit."""
        self.label, self.paths, self.boxes, self.places = label, paths, boxes, places
        first = {path: row for row, path in reversed(list(enumerate(paths)))}
        found = dict(zip(first, in_parallel(self._survey, list(first.values())), strict=True))
        self.sizes = np.array([found[path][0] for path in paths])
        files = [found[path][1] for path in paths]
        self.row_hashes = np.array(files, np.uint64)
        # One image, under any name and with all its people, stays on one side of each split.
        self.groups = groups_of("", files) if len(set(files)) < len(files) else None

    def read(self, rows: Indices) -> tuple[Rows, Floats]:
        instances = [{"image": self.paths[row], "box": self.boxes[row]} for row in rows]
        read = self.input.rows(instances)
        for at, problem in read.problems.items():
            raise DemurError(f"{self.places[rows[at]]}: {problem}")
        return read, self.truth(rows)

    def truth(self, rows: Indices) -> Floats:
        raise NotImplementedError

    def trunk(self, backbone: Backbone, neck: NeckSize) -> ImageTrunk:
        raise NotImplementedError

    def build(self, rows: Indices, options: FitOptions) -> Architecture:
        height, width, masks = self.input.height, self.input.width, options.masks or 1
        throughout = options.dropout_rate if options.dropout_at != "head" else 0
        backbone = options.backbone or DEFAULT_BACKBONE
        stages = _pretrained(backbone, (height, width), options.pretrained)
        neck = neck_size(options, self.neck_width)
        try:
            trunk = self.trunk(Backbone(stages, options.pretrained, throughout, masks), neck)
            with torch.no_grad():
                trunk.eval()(torch.zeros(1, height, width, 3))
        except (RuntimeError, AssertionError, KeyError, ValueError) as error:
            advice = "--dropout-at head, " * bool(throughout)
            raise DemurError(
                f"the backbone fails at {width} x {height} ({one_line(error, 200)}); "
                f"try {advice}another --image-size or another --backbone"
            ) from error
        trunk.foreign = options.backbone not in (None, DEFAULT_BACKBONE)
        trunk.to(memory_format=torch.channels_last)
        in_head = 4 * neck.width * neck.members * masks * self.layout.count
        in_trunk = BYTES_PER_PIXEL * height * width * (masks if throughout else 1)
        return Architecture(trunk, neck.members, trunk.width, max(in_head, in_trunk))

    def recipe(self, rows: int, options: FitOptions) -> Recipe:
        batch = min(rows, 32 if rows > 2_000 else 16)
        return Recipe(batch, max(FEWEST_STEPS, EPOCHS * rows // batch), 4e-3, 6e-4, prefetch=True)

    def case(self, row: int) -> str:
        return self.paths[row].name

    def choose_input(self, options: FitOptions, boxed: bool, sizes: Floats) -> None:
        """`sizes` holds each window's width and height. Enlarging them would add nothing."""
        usual = np.median(sizes, axis=0)
        longest = options.image_size or np.clip(usual.max(), SMALLEST_SIDE, LARGEST_DEFAULT_SIDE)
        backbone = options.backbone or DEFAULT_BACKBONE
        sides = usual[::-1] * longest / usual.max()
        rounded = [
            tuple(step * max(math.ceil(SMALLEST_SIDE / step), round(side / step)) for side in sides)
            for step in SIZE_STEPS[boxed:]
        ]
        height, width = next((size for size in rounded if _takes(backbone, size)), rounded[0])
        shapes = sizes[:, 0] / sizes[:, 1]
        self.input = ImageInput(
            height=height,
            width=width,
            boxed=boxed,
            narrowest=shapes.min(),
            widest=shapes.max(),
            # The file holds no paths.
            backbone=Path(backbone.rpartition(":")[2]).name,
        )

    def _survey(self, row: int) -> tuple[tuple[int, int], int]:
        try:
            with readable():
                content = self.paths[row].read_bytes()
            photo = Photo(content)
            size = photo.upright_size()
            photo.whole(8, 8)
        except DemurError as error:
            name = "" if str(self.paths[row]) in str(error) else f"{self.paths[row]}: "
            raise DemurError(f"{self.places[row]}: {name}{error}") from None
        return size, row_hash(content)


def _takes(backbone: str, size: tuple[int, ...]) -> bool:
    if backbone == DEFAULT_BACKBONE:
        return True
    with torch.random.fork_rng([]), torch.no_grad():
        stages = _pretrained(backbone, size, False).eval()
        try:
            stages(torch.zeros(1, 3, *size))
        except (RuntimeError, AssertionError):
            return False
    return True


def _pretrained(name: str, size: tuple[int, ...], pretrained: bool) -> Any:
    require_extra("vision")
    import timm

    if Path(name).is_dir():
        name = f"local-dir:{name}"
    elif ":" not in name and not timm.is_model(name):
        raise DemurError(f"--backbone: timm has no model {quoted(name)}; see timm.list_models()")
    try:
        fixed = ":" not in name and timm.get_pretrained_cfg_value(name, "fixed_input_size")
        sized: dict[str, Any] = {"img_size": size} if fixed else {}
        return timm.create_model(name, pretrained=pretrained, features_only=True, **sized)
    except Exception as error:
        raise DemurError(
            f"--backbone: cannot load {quoted(name)} ({one_line(error, 200)}); "
            "without a network, name a folder that holds the model, or use --no-pretrained"
        ) from error
