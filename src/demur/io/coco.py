"""Reads a COCO keypoints file: one row for each annotated person."""

import collections
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from demur.arrays import Flags, Floats, Indices
from demur.errors import DemurError, errors_at, listed, quoted
from demur.inputs.image import BOX_MARGIN, SMALLEST_BOX, Box
from demur.io.files import listed_path

SOURCE = "demur_source"
EXPORTED = tuple(
    f"demur_{name}"
    for name in ("key", "created_at", "decided_at", "version", "reviewer", "prediction")
)
"""What else an export says of each case. None of it is an input."""
"""A column or key. Where it is "review", the label is from a deferred case: a biased sample."""
Id = int | str
_LISTS = "records", "numbers", "places", "paths", "boxes"
KEYS_3D = "keypoints_3d", "joints_3d", "keypoints3d"


class _Category(msgspec.Struct):
    id: Id = 1
    name: str = ""
    keypoints: tuple[str, ...] = ()
    skeleton: tuple[tuple[int, int], ...] = ()


class _File(msgspec.Struct):
    images: list[dict[str, Any]]
    annotations: list[dict[str, Any]]
    categories: list[_Category]


@dataclass
class People:
    label: str
    names: tuple[str, ...]
    skeleton: tuple[tuple[int, int], ...]
    records: list[dict[str, Any]]
    """Each annotation, over its image's own fields."""
    numbers: list[int]
    places: list[str]
    paths: list[Path]
    boxes: list[Box | None]
    joints: Floats
    """[people, joints, 2], with NaN where a joint is not labelled."""
    joints_3d: Floats | None
    """The same in 3D."""

    def labelled(self, say: Callable[[str], None]) -> Self:
        crowds = np.array([bool(record.get("iscrowd")) for record in self.records], bool)
        specks = np.array(
            [b is not None and (min(b[2:]) <= 0 or max(b[2:]) < SMALLEST_BOX) for b in self.boxes]
        )
        if specks.mean() > 0.5:
            raise DemurError(f"{self.label}: its boxes must be [x, y, width, height] in pixels")
        keep = np.flatnonzero(~np.isnan(self.joints).all(axis=(1, 2)) & ~crowds & ~specks)
        if not len(keep):
            raise DemurError(f"{self.label}: no annotation has a labelled joint")
        if skipped := len(self.records) - len(keep):
            say(f"Skipped {skipped:,} annotations: crowds, specks, or without a labelled joint.")
        return self.take(keep)

    def take(self, rows: Indices) -> Self:
        lists: Any = {name: [getattr(self, name)[row] for row in rows] for name in _LISTS}
        joints_3d = None if self.joints_3d is None else self.joints_3d[rows]
        return replace(self, joints=self.joints[rows], joints_3d=joints_3d, **lists)

    @property
    def from_review(self) -> Flags:
        return np.array([record.get(SOURCE) == "review" for record in self.records], bool)

    def as_corrections(self) -> Self:
        return replace(self, records=[record | {SOURCE: "review"} for record in self.records])

    def joined(self, others: Sequence[Self]) -> Self:
        for other in others:
            if other.joints_3d is None:
                other.joints_3d = np.full((*other.joints.shape[:2], 3), np.nan)
            if other.names != self.names:
                raise DemurError(f"{other.label} must have the keypoints of {self.label}")
        every = [self, *others]
        lists: Any = {name: [x for part in every for x in getattr(part, name)] for name in _LISTS}
        joints_3d = None if self.joints_3d is None else np.concatenate([p.joints_3d for p in every])
        joints = np.concatenate([part.joints for part in every])
        return replace(self, joints=joints, joints_3d=joints_3d, **lists)

    def check_sizes(self, sizes: np.ndarray) -> None:
        """Labels made on a turned or resized copy of an image would all be in the wrong place."""
        for row, (record, size) in enumerate(zip(self.records, sizes.tolist(), strict=True)):
            stated = [record.get("width"), record.get("height")]
            if all(isinstance(side, int | float) and side for side in stated) and stated != size:
                raise DemurError(
                    f"{self.places[row]}: it is labelled on {stated[0]} x {stated[1]} pixels, and "
                    f"{self.paths[row]} has {size[0]} x {size[1]} when upright"
                )
        if np.nanmax(self.joints) <= 1 < sizes.min():
            raise DemurError(f"{self.label}: its keypoints must be in pixels, not from 0 to 1")


def is_coco(data: object) -> bool:
    """A table in JSON is an array, or has an object on each line."""
    if not isinstance(data, str | os.PathLike) or Path(data).suffix.lower() != ".json":
        return False
    try:
        content = Path(data).read_bytes().replace(b"\0", b"")
    except OSError:
        return False
    return b'"images"' in content and (b'"file_name"' in content or b'"annotations"' in content)


def read_people(path: Any, images: str | os.PathLike[str] | None = None) -> People:
    """`file_name` is relative to `images`, or else to the file's own folder."""
    label = os.fspath(path)
    try:
        file = msgspec.convert(json.loads(Path(path).read_bytes()), _File)
    except (ValueError, RecursionError) as error:
        raise DemurError(f"{label} is not a whole COCO keypoints file: {error}") from None
    posed = [category for category in file.categories if category.keypoints]
    if len({category.keypoints for category in posed}) != 1:
        found = f"{listed(c.name for c in posed)} differ" if posed else "no category has one"
        raise DemurError(f"{label}: a model takes one list of keypoints, and {found}")
    names, kinds = posed[0].keypoints, {str(category.id) for category in posed}
    if len(set(names)) < len(names):
        raise DemurError(f"{label}: two keypoints have the same name")
    by_id = {str(image.get("id")): image for image in file.images}
    if len(by_id) < len(file.images):
        raise DemurError(f"{label}: two images have the same id")

    folder, rows = Path(path).parent if images is None else Path(images), []
    for number, annotation in enumerate(file.annotations, 1):
        if str(annotation.get("category_id", posed[0].id)) in kinds:
            with errors_at(_place(label, number, annotation)):
                rows.append((number, *_person(annotation, by_id, folder, len(names))))
    if not rows:
        raise DemurError(f"{label} has no annotation with keypoints")
    numbers, records, paths, boxes, joints, joints_3d = map(list, zip(*rows, strict=True))
    people_in = collections.Counter(paths)
    for row, path in enumerate(paths):
        if boxes[row] is None and people_in[path] > 1:
            boxes[row] = _box_around(joints[row], row)
    known_3d = None if np.isnan(joints_3d).all() else np.array(joints_3d)
    limbs = _limbs(posed[0].skeleton, len(names))
    places = [_place(label, *pair) for pair in zip(numbers, records, strict=True)]
    return People(
        label, names, limbs, records, numbers, places, paths, boxes, np.array(joints), known_3d
    )


def as_coco(
    people: Sequence[dict[str, Any]], names: Sequence[str], limbs: Sequence[tuple[int, int]]
) -> dict[str, Any]:
    """Each person has an `image`, its `size`, a `box` or None, and `joints`, NaN if unknown."""
    images, annotations = [], []
    for number, person in enumerate(people, 1):
        rest = dict(person)
        (width, height), joints, box = rest.pop("size"), rest.pop("joints"), rest.pop("box")
        name = rest.pop("image")
        images.append({"id": number, "file_name": name, "width": width, "height": height})
        if box is None:
            # The box whose window is the one that the model took of the whole image.
            side = max(width, height) / BOX_MARGIN
            across, down = min(side, width), min(side, height)
            box = (width - across) / 2, (height - down) / 2, across, down
        keys = {"keypoints": joints[:, :2]}
        if joints.shape[1] > 2:
            keys[KEYS_3D[0]] = joints
        for key, points in keys.items():
            known = ~np.isnan(points).any(axis=1, keepdims=True)
            rest[key] = np.where(known, np.c_[points, 2 * known], 0).ravel().tolist()
        annotations.append({"id": number, "image_id": number, "category_id": 1, "bbox": box} | rest)
    skeleton = [[one + 1, other + 1] for one, other in limbs]
    category = {"id": 1, "name": "person", "keypoints": names, "skeleton": skeleton}
    return {"images": images, "annotations": annotations, "categories": [category]}


def _person(
    annotation: dict[str, Any], images: dict[str, dict[str, Any]], folder: Path, count: int
) -> tuple[dict[str, Any], Path, Box | None, Floats, Floats]:
    image = images.get(str(image_id := annotation.get("image_id")), {})
    if not isinstance(name := image.get("file_name"), str):
        raise DemurError(f"no image with a file_name has the id {quoted(image_id)}")
    joints = _points(annotation.get("keypoints"), count, 2, "keypoints")
    key = next((key for key in KEYS_3D if annotation.get(key)), KEYS_3D[0])
    box = _box(annotation["bbox"]) if annotation.get("bbox") else None
    joints_3d = _points(annotation.get(key), count, 3, key)
    joints_3d[np.isnan(joints[:, 0]) & ~joints_3d.any(axis=1)] = np.nan
    return image | annotation, listed_path(folder, name), box, joints, joints_3d


def _box(given: Any) -> Box:
    """COCO itself has empty boxes. They are skipped, or answered as invalid."""
    try:
        return msgspec.convert(given, Box)  # type: ignore[no-any-return]
    except ValueError:
        raise DemurError(f"the bbox {quoted(given)} is not [x, y, width, height]") from None


def _box_around(joints: Floats, seed: int) -> Box | None:
    """Off by a little, as a detector's is: an exact one would give the outer joints away."""
    labelled = joints[~np.isnan(joints[:, 0])]
    if len(labelled) < 2:
        return 0, 0, 0, 0
    low, extent = labelled.min(axis=0), np.maximum(np.ptp(labelled, axis=0), 2)
    before, after = np.random.default_rng(seed).uniform(0, 0.16, (2, 2)) * extent
    return _box([*(low - before).tolist(), *(extent + before + after).tolist()])


def _points(given: Any, count: int, axes: int, key: str) -> Floats:
    """Flat or nested, with or without a visibility after each point."""
    if not given:
        return np.full((count, axes), np.nan)
    try:
        points = np.array(given, float).reshape(count, -1)
    except (ValueError, TypeError, OverflowError):
        points = np.zeros((count, 0))
    if points.shape[1] not in (axes, axes + 1):
        raise DemurError(f"{key} must hold {axes + 1} numbers for each of {count} joints")
    known = np.isfinite(points).all(axis=1)
    if points.shape[1] > axes:
        known &= points[:, axes] > 0
    elif axes == 2:
        known &= ~(np.isin(points[:, 0], (0, -1)) & (points[:, 0] == points[:, 1]))
    return np.where(known[:, None], points[:, :axes], np.nan)


def _limbs(skeleton: tuple[tuple[int, int], ...], count: int) -> tuple[tuple[int, int], ...]:
    """COCO counts from 1, and some tools from 0."""
    first = int(all(min(limb) > 0 for limb in skeleton))
    limbs = ((a - first, b - first) for a, b in skeleton)
    return tuple(limb for limb in limbs if min(limb) >= 0 and max(limb) < count)


def _place(label: str, number: int, annotation: dict[str, Any]) -> str:
    identified = f" (id {quoted(annotation['id'])})" if "id" in annotation else ""
    return f"{label}, annotation {number}{identified}"
