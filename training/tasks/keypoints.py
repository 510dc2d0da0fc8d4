"""People's joints in images."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from demur.arrays import Floats, Indices
from demur.errors import DemurError, listed, quoted, suggestion
from demur.inputs.image import ImageInput
from demur.io.coco import People
from demur.io.images import Photo
from demur.manifest import Manifest, Target
from demur.models.trunks import Inputs, NeckSize
from demur.models.vision import REACH, Backbone, ImageTrunk, JointTrunk
from demur.outputs.joints import Joints
from demur.outputs.units import Units
from demur.runtime.threads import in_parallel
from demur.training.data import augment
from demur.training.data.loader import Say
from demur.training.data.skeletons import in_model_order, mirror_order
from demur.training.data.splitting import Groups
from demur.training.options import FitOptions
from demur.training.tasks.base import groups_of, row_hash
from demur.training.tasks.images import ImageTask

AXES = "x", "y", "z"
# Augmentation draws from a window this much wider, so that turning it shows real surroundings.
SURROUNDINGS = 1.25
# Those windows are kept between epochs, since decoding is a fifth of a step even for small files.
KEPT_BYTES = 1 << 30


class KeypointTask(ImageTask):
    layout: Joints

    def __init__(self, people: People, using: FitOptions | Manifest, say: Say) -> None:
        """`using` is the options for a new model, or the manifest of an existing one."""
        people = people.labelled(say)
        people.check_units()
        super().__init__(people.label, people.paths, people.boxes, people.places)
        any_input = ImageInput(height=1, width=1, boxed=True)

        def check(row: int) -> None:
            people.check(row, size := self.sizes[row].tolist())
            any_input.window(size, self.boxes[row])

        self.tried(check, range(len(self.paths)))
        self.refuse_faults(people.faults)
        self.people, self.numbers, self.joints = people, np.array(people.numbers), people.joints
        if people.joints_3d is not None:
            depths = np.stack(list(map(_depths_in_pixels, people.joints, people.joints_3d)))
            self.joints = np.concatenate([people.joints, depths[..., None]], axis=-1)
        self.fit_only = people.from_review
        self.labels_hash = row_hash(self.joints.tobytes(), repr(people.boxes).encode())
        if isinstance(using, Manifest):
            self.input, self.layout = using.input, using.layout  # type: ignore[assignment]
            joints = self.joints[:, in_model_order(self.layout.names, people.names, self.label)]
            joints = np.pad(joints, ((0, 0), (0, 0), (0, 1)), constant_values=np.nan)
            self.joints = joints[..., : len(using.targets)]
        else:
            self.layout = Joints(names=people.names, skeleton=people.skeleton, in_pixels=True)
            windows = np.array(list(map(any_input.window, self.sizes.tolist(), self.boxes)))
            self.choose_input(using, True, 2 * windows[:, 2:])
            unlabelled = np.isnan(self.joints[..., 0]).all(axis=0)
            if never := np.array(people.names)[unlabelled].tolist():
                raise DemurError(f"{self.label}: {listed(never)} is never labelled; remove it")
        self.target_names = list(AXES[: self.joints.shape[-1]])
        self._mirror = people.mirror or mirror_order(self.layout.names)

    def truth(self, rows: Indices) -> Floats:
        return self.joints[rows]

    def augmented(
        self, rows: Indices, rng: np.random.Generator, epoch: int
    ) -> tuple[Inputs, Floats]:
        pixels, windows = map(np.array, zip(*in_parallel(self._view, rows.tolist()), strict=True))
        unit = [Target(name=name, center=0, scale=1) for name in self.target_names]
        joints = Units(unit).standardise(self.joints[rows], windows)
        # Variety only slows learning until the images have come round a few times.
        images, strength = torch.from_numpy(pixels).float(), min(1, 0.3 + 0.14 * epoch)
        images, joints = augment.random_affine(
            images, joints, self.input.height, self._mirror, strength, rng
        )
        joints = augment.erase_people(images, joints, self.layout.skeleton, rng)
        images = augment.colour_jitter(images, rng)
        augment.degrade(images, strength, rng)
        return images, Units(self.targets).standardise(joints)

    def familiar(self, rows: Indices, rng: np.random.Generator) -> tuple[Inputs, Floats]:
        """The fit has learnt what blur and cover do to an answer, so they are noise."""
        images, joints = cast(tuple[Tensor, Floats], self.batch(rows))
        augment.degrade(images := images.float(), 1, rng)
        return images, joints

    @functools.cached_property
    def _view(self) -> Callable[[int], tuple[np.ndarray, Sequence[float]]]:
        @functools.lru_cache(int(KEPT_BYTES / math.prod(self.input.shape) / SURROUNDINGS**2))
        def view(row: int) -> tuple[np.ndarray, Sequence[float]]:
            return self.input.view(Photo(self.paths[row]), self.boxes[row], SURROUNDINGS)

        return view

    def prepare(self, rows: Indices, groups: Indices, options: FitOptions) -> None:
        self.targets = [Target(name=name, center=0, scale=1 / REACH) for name in self.target_names]

    def trunk(self, backbone: Backbone, neck: NeckSize) -> ImageTrunk:
        size = self.input.height, self.input.width
        return JointTrunk(backbone, size, neck, self.layout.count, len(self.target_names))

    def grouped_by(self, name: str, option: str) -> Groups:
        keys = [record.get(name) for record in self.people.records]
        if all(key is None for key in keys):
            hint = suggestion(name, self.people.records[0])
            raise DemurError(f"{option}: no image or annotation has {quoted(name)}; {hint}")
        return groups_of(name, keys)


def _depths_in_pixels(joints_2d: Floats, joints_3d: Floats) -> Floats:
    """Each joint's distance behind the body's centre, whatever the frame and unit of `joints_3d`.

    The camera is the scaled orthographic one that best takes the 3D joints to the 2D ones.
    """
    both = ~np.isnan(joints_2d[:, 0] + joints_3d[:, 0])
    if both.sum() >= 4:
        centred = joints_3d - joints_3d[both].mean(axis=0)
        projected = joints_2d[both] - joints_2d[both].mean(axis=0)
        camera, _, rank, _ = np.linalg.lstsq(centred[both], projected, 0.01)
        forward = np.cross(*camera.T)
        if rank == 3 and forward.any():
            return np.asarray(centred @ forward / np.sqrt(np.linalg.norm(forward)))
    return np.full(len(joints_2d), np.nan)
