"""3D poses without images. A virtual camera makes the 2D joints that the model lifts to 3D."""

import os
from typing import Any

import numpy as np
import torch
from scipy import special
from scipy.spatial.transform import Rotation
from torch import Tensor

from demur.arrays import Floats, Indices
from demur.errors import DemurError, quoted, suggestion
from demur.inputs.columns import Rows
from demur.inputs.tensors import TensorInput, read_archive
from demur.manifest import Manifest, Target
from demur.models.bodies import PoseBody
from demur.outputs.joints import Joints
from demur.outputs.units import Units
from demur.training.data.loader import Say
from demur.training.data.skeletons import in_model_order, mirror_order
from demur.training.data.splitting import Groups
from demur.training.options import FitOptions
from demur.training.tasks.base import Architecture, Recipe, groups_of, row_hash
from demur.training.tasks.keypoints import AXES
from demur.training.tasks.tensors import TensorTask

# The camera's range: degrees above the horizon, degrees of roll, and distance in body sizes.
ELEVATION, ROLL, DISTANCE = (-10, 35), (-8, 8), (6, 16)
# Of each 2D joint, in body sizes: about 6 mm for a person. Real 2D joints are never exact.
JITTER = 0.012
# A body's size is the RMS distance of its joints from their centre.


class LiftingTask(TensorTask):
    """The targets are in the camera's axes and the file's unit, from the joints' centre."""

    layout: Joints
    rows_at_once = 512

    def __init__(self, path: Any, manifest: Manifest | None, say: Say) -> None:
        self.label, self.target_names = os.fspath(path), list(AXES)
        arrays = read_archive(self.label)
        joints = arrays.get("joints", np.zeros(0))
        if joints.shape[2:] != (3,) or joints.dtype.kind not in "fiu" or not joints.size:
            raise DemurError(f"{self.label} needs `joints`: [poses, joints, 3], with y up")
        count = joints.shape[1]
        names = tuple(map(str, arrays.get("joint_names", [f"joint_{at}" for at in range(count)])))
        if len(names) != count:
            raise DemurError(f"{self.label}: joint_names must name each of {count} joints")
        keep, marked = np.ones(len(joints), bool), arrays.get("is_val")
        if marked is not None and marked.shape == keep.shape and 0 < marked.sum() < len(keep):
            keep = marked.astype(bool) == (manifest is not None)
            say(f"Using the {keep.sum():,} poses that is_val {'marks' if manifest else 'leaves'}.")
        self.numbers, self.fit_only = np.flatnonzero(keep), np.zeros(keep.sum(), bool)
        self._by_pose = {n: a[keep] for n, a in arrays.items() if a.shape == keep.shape}

        parents = enumerate(arrays.get("parents", ()))
        limbs = tuple((int(parent), at) for at, parent in parents if 0 <= parent < count)
        self.layout = Joints(names=names, skeleton=limbs)
        if manifest is not None and isinstance(manifest.layout, Joints):
            self.layout = manifest.layout
            joints = joints[:, in_model_order(self.layout.names, names, self.label)]
        joints = joints[keep].astype(np.float64)
        self._joints = joints - joints.mean(axis=1, keepdims=True)
        self._sizes = np.sqrt(np.square(self._joints).sum(axis=2).mean(axis=1))[:, None, None]
        for row in np.flatnonzero(~(np.isfinite(self._sizes) & (self._sizes > 0)))[:1]:
            raise DemurError(f"{self.label}, pose {self.numbers[row]}: it needs all its joints")
        self.row_hashes = np.array([row_hash(p.astype("<f4").tobytes()) for p in joints], np.uint64)
        self._mirror = mirror_order(self.layout.names)
        upright = self._joints[len(joints) // 2, :, :2] / self._sizes[len(joints) // 2, 0] * [1, -1]
        typical = tuple((upright.ravel() * 5).round() * 10 + 200)
        self.input = TensorInput(name="joints", shape=(self.layout.count, 2), typical=typical)
        if "subject" in self._by_pose:
            self.groups = self.grouped_by("subject", "--split-by")

    def read(self, rows: Indices) -> tuple[Rows, Floats]:
        """Each pose has its own fixed camera."""
        count = 4 + 2 * self.layout.count
        draws = [np.random.default_rng(seed).random(count) for seed in self.row_hashes[rows]]
        joints_2d, joints_3d = _projected(self._joints[rows], self._sizes[rows], np.array(draws))
        return Rows(joints_2d), joints_3d

    def augmented(
        self, rows: Indices, rng: np.random.Generator, epoch: int
    ) -> tuple[Tensor, Floats]:
        joints = self._joints[rows]
        if self._mirror is not None:
            swapped = rng.random(len(rows)) < 0.5
            joints[swapped] = joints[swapped][:, self._mirror] * [-1, 1, 1]
        draws = rng.random((len(rows), 4 + 2 * self.layout.count))
        joints_2d, joints_3d = _projected(joints, self._sizes[rows], draws)
        return torch.from_numpy(joints_2d), Units(self.targets).standardise(joints_3d)

    def prepare(self, rows: Indices, groups: Indices, options: FitOptions) -> None:
        scale = self._sizes[rows].mean() / 3
        self.targets = [Target(name=axis, center=0, scale=scale) for axis in AXES]

    def build(self, rows: Indices, options: FitOptions) -> Architecture:
        return self.build_around(PoseBody(), rows, options, 256, 4)

    def recipe(self, rows: int, options: FitOptions) -> Recipe:
        return Recipe(min(rows, 256), int(np.clip(rows / 3, 1_000, 10_000)), 6e-3)

    def grouped_by(self, name: str, option: str) -> Groups:
        if name not in self._by_pose:
            hint = suggestion(name, self._by_pose)
            raise DemurError(f"{option}: {self.label} has no {quoted(name)} for each pose; {hint}")
        # With a handful of subjects, the fit cannot spare another.
        return groups_of(name, self._by_pose[name].tolist(), few=True)._replace(extra_share=0)


def _projected(joints: Floats, sizes: Floats, draws: Floats) -> tuple[np.ndarray, Floats]:
    """The joints in the picture and in the camera's axes. `draws` are uniform from 0 to 1."""
    ranges = np.array([(0, 360), ELEVATION, ROLL, DISTANCE]).T
    camera = ranges[0] + draws[:, :4] * (ranges[1] - ranges[0])
    turned = joints @ Rotation.from_euler("yxz", camera[:, :3], True).as_matrix().swapaxes(1, 2)
    joints_3d, distance = turned * [1, -1, -1], camera[:, 3, None, None]
    joints_2d = joints_3d[..., :2] / sizes * distance / (distance + joints_3d[..., 2:] / sizes)
    noise = special.ndtri(draws[:, 4:].clip(1e-9)).reshape(joints_2d.shape)
    return (joints_2d + JITTER * noise).astype(np.float32), joints_3d
