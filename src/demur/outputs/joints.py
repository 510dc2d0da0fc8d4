"""The layout of a pose: the same two or three axes at each joint."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image
from pydantic import Field, PositiveFloat

from demur.arrays import Flags, Floats
from demur.errors import DemurError, listed
from demur.inputs.base import Json, Save
from demur.inputs.columns import NumberColumn
from demur.inputs.image import BOX_MARGIN
from demur.io.files import PathLike, atomic_write
from demur.outputs.drawing import with_joints
from demur.outputs.layouts import Causes, Layout, ShownCase

if TYPE_CHECKING:
    from demur.manifest import Tolerance

PARTS = "aleatoric", "epistemic"


class Joints(Layout):
    """The targets are the axes: x to the right, y down, and any z away from the camera."""

    kind: Literal["joints"] = "joints"
    names: tuple[str, ...] = Field(min_length=1)
    skeleton: tuple[tuple[int, int], ...] = Field(default=(), description="Limbs, from 0.")
    in_pixels: bool = Field(default=False, description="Of the image that was sent.")
    box_margin: PositiveFloat = Field(default=BOX_MARGIN, description="As the input's.")

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.names),)

    def windows(self, of_inputs: Floats | None) -> Floats | None:
        return of_inputs if self.in_pixels else None

    def magnitude(self, values: Floats, windows: Floats | None) -> Floats:
        """In an image, that is the longer side of the person's box."""
        if windows is None:
            return np.abs(values)
        return np.asarray(windows[:, None, 2:].max(axis=-1, keepdims=True) * (2 / self.box_margin))

    def covariance(self, variances: Floats) -> Floats | None:
        return variances[..., None] * np.eye(variances.shape[-1])

    def size(self, values: Floats) -> Floats:
        return np.asarray(np.linalg.norm(values, axis=-1, keepdims=True))

    def causes(self, spreads: Any, targets: Sequence[str], over: Flags, rows: Flags) -> Causes:
        causes = {}
        for row in np.flatnonzero(rows).tolist():
            sizes = self.size(spreads.uncertainty[row])[:, 0]
            stands_out = sizes >= max(0.6 * sizes.max(), 1.3 * np.median(sizes))
            if names := list(itertools.compress(self.names, stands_out)):
                causes[row] = names
        return causes

    def check_tolerances(self, tolerances: Sequence["Tolerance"]) -> None:
        if len(set(tolerances)) > 1:
            raise DemurError("the tolerance for joints is one distance, for all axes together")
        if tolerances[0].relative and not self.in_pixels:
            raise DemurError("the tolerance for these joints is a distance, not a percentage")

    def column_prefixes(self) -> dict[str, tuple[slice | int, ...]]:
        return {f"{name}_": (slice(None), at) for at, name in enumerate(self.names)}

    def words(self) -> str:
        return f" of {self.count} joints" + ", in pixels," * self.in_pixels

    def tolerance_words(self, tolerances: Sequence["Tolerance"], targets: Sequence[str]) -> str:
        of_box = " of the person's box" * tolerances[0].relative
        return f"{tolerances[0]}{of_box}, on average over the joints"

    def interface(self) -> object:
        return self.names

    def draw(self, picture: Image.Image, scale: float, answer: Mapping[str, Floats]) -> Image.Image:
        ellipses = {
            part: axes_of(answer[part], answer.get(f"{part}_covariance")) * (scale, scale, 1)
            for part in PARTS
            if part in answer
        }
        return with_joints(picture, answer["prediction"][:, :2] * scale, self.skeleton, ellipses)

    def review_view(self, case: ShownCase) -> Json:
        answer, (left, top, side, _), radius = case.answer, case.box, case.radius
        if answer:
            spread = np.hypot.reduce([answer[part] for part in PARTS if part in answer])
            matrices = [answer[n] for part in PARTS if (n := f"{part}_covariance") in answer]
            shapes = axes_of(spread, np.sum(matrices, axis=0) if matrices else None)
            places = answer["prediction"].tolist()
            ellipses = (shapes * (radius, radius, 1)).tolist()
        else:
            # They wait along the top edge until they are placed.
            count = self.count
            places = [(left + side * (at + 0.5) / count, top + side / 30) for at in range(count)]
            ellipses = [None] * count
        rows = zip(self.names, places, ellipses, strict=True)
        joints = [{"name": name, "place": place, "ellipse": e} for name, place, e in rows]
        return {"joints": joints, "limbs": self.skeleton}

    def read_label(self, value: Any, targets: Sequence[NumberColumn], complete: bool) -> Floats:
        label = super().read_label(value, targets, complete)
        if (np.isnan(label[:, :2]).any(axis=1) & ~np.isnan(label).all(axis=1)).any():
            raise DemurError("a joint needs both its x and its y")
        return label

    def check_fits_image(self, value: Any, size: tuple[int, int]) -> None:
        places = np.array(value, float)[:, :2]
        outside = np.ravel(((places < -1) | (places > np.add(size, 1))).any(axis=1))
        if self.in_pixels and outside.any():
            names = listed(itertools.compress(self.names, outside))
            raise DemurError(
                f"{names} would be outside the image of {size[0]} x {size[1]}; "
                "leave out a joint that cannot be seen"
            )

    def export(self, label: Floats, targets: Sequence[str], save: Save) -> Json:
        return {"joints": label} if self.in_pixels else super().export(label, targets, save)

    def export_writer(self, out: PathLike) -> Callable[[list[Json]], None]:
        from demur.io.coco import as_coco

        if not self.in_pixels:
            return super().export_writer(out)
        if Path(out).suffix.lower() != ".json":
            raise DemurError("joints are written as COCO keypoints, so --out must end in .json")

        def write_coco(records: list[Json]) -> None:
            with atomic_write(out) as file:
                file.write(json.dumps(as_coco(records, self.names, self.skeleton)).encode())

        return write_coco


def axes_of(deviation: Floats | None, covariance: Floats | None) -> Floats:
    """[..., 3]: the standard deviations along the ellipse's two axes, and its angle in degrees."""
    if covariance is None:
        deviation = np.asarray(deviation)
        return np.concatenate([deviation[..., :2], np.zeros_like(deviation[..., :1])], axis=-1)
    variances, directions = np.linalg.eigh(covariance[..., :2, :2])
    angle = np.degrees(np.arctan2(directions[..., 1, :1], directions[..., 0, :1]))
    return np.concatenate([np.sqrt(variances.clip(0)), angle], axis=-1)
