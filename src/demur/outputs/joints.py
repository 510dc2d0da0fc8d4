"""The layout of a pose: the same two or three axes at each joint."""

import itertools
import json
from collections.abc import Callable, Sequence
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
from demur.io.images import Window
from demur.outputs.drawing import COLOURS, DOUBTFUL, Ellipses, captioned, joint_marks, with_marks
from demur.outputs.layouts import Arrays, Causes, Layout, ShownCase

if TYPE_CHECKING:
    from demur.manifest import Tolerance

PARTS = "aleatoric", "epistemic"
# Of each part's ellipse, in standard deviations.
DRAWN_RADIUS = 2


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

    def site_scores(self, spreads: Floats) -> Floats | None:
        # Calibration sees only some of thousands of joints.
        return self.size(spreads)[..., 0] if self.stride == 1 else None

    @property
    def named_sites(self) -> Sequence[str]:
        return self.names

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

    @property
    def is_drawn(self) -> bool:
        return self.in_pixels

    def draw(self, picture: Image.Image, window: Window, answer: Arrays) -> Image.Image:
        parts, doubtful = [part for part in PARTS if part in answer], answer.get("doubtful")
        ellipses = [
            Ellipses(axes_of(answer[p], answer.get(f"{p}_covariance"), DRAWN_RADIUS), COLOURS[p])
            for p in parts
        ]
        places, side = answer["prediction"][:, :2], 2 * max(window[2:])
        marks = joint_marks(places, self.skeleton, ellipses, doubtful, side)
        key = {f"{part}, {DRAWN_RADIUS} sd": COLOURS[part] for part in parts}
        if doubtful is not None and doubtful.any():
            key[f"doubtful: {listed(self.names_of(doubtful[None])[0], 4)}"] = DOUBTFUL
        return captioned(with_marks(picture, window, marks), key)

    def review_view(self, case: ShownCase) -> Json:
        answer, (left, top, side, _), ellipses = case.answer, case.box, []
        if answer:
            spread = np.hypot.reduce([answer[part] for part in PARTS if part in answer])
            matrices = [answer[n] for part in PARTS if (n := f"{part}_covariance") in answer]
            shapes = axes_of(spread, np.sum(matrices, axis=0) if matrices else None, case.radius)
            places, ellipses = answer["prediction"], [Ellipses(shapes, COLOURS["uncertainty"])]
        else:
            # They wait along the top edge until they are placed.
            across = left + side * (np.arange(self.count) + 0.5) / self.count
            places = np.c_[across, np.full(self.count, top + side / 30)]
        doubtful = answer.get("doubtful", np.zeros(self.count, bool))
        rows = zip(self.names, places.tolist(), doubtful.tolist(), strict=True)
        return {
            "joints": [{"name": name, "place": place, "doubtful": d} for name, place, d in rows],
            "marks": joint_marks(places[:, :2], self.skeleton, ellipses, doubtful, side),
        }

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


def axes_of(deviation: Floats | None, covariance: Floats | None, radius: float) -> Floats:
    """[..., 3]: the half-axes of an ellipse of that many deviations, and its angle in degrees."""
    if covariance is None:
        halves = radius * np.asarray(deviation)[..., :2]
        return np.concatenate([halves, np.zeros_like(halves[..., :1])], axis=-1)
    variances, directions = np.linalg.eigh(covariance[..., :2, :2])
    angle = np.degrees(np.arctan2(directions[..., 1, :1], directions[..., 0, :1]))
    return np.concatenate([radius * np.sqrt(variances.clip(0)), angle], axis=-1)
