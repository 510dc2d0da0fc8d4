"""Reads a COCO keypoints file: one row for each annotated person."""

import collections
import contextlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from demur.arrays import Flags, Floats, Indices
from demur.errors import DemurError, listed, quoted, refuse
from demur.inputs.image import BOX_MARGIN, SMALLEST_BOX, Box
from demur.io.files import listed_path

SOURCE = "demur_source"
"""A column or key. Where it is "review", the label is from a deferred case: a biased sample."""
EXPORTED = tuple(
    f"demur_{name}"
    for name in ("key", "created_at", "decided_at", "version", "reviewer", "prediction")
)
"""What else an export says of each case. None of it is an input."""
Id = int | str
_NO = None, 0, "", "0", "false", "False"
_LISTS = "records", "numbers", "places", "paths", "boxes"
KEYS_3D = "keypoints_3d", "joints_3d", "keypoints3d"
# A joint may be guessed beyond the edge, by up to this share of the image's longer side.
FURTHEST_OUTSIDE = 0.5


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
    mirror: list[int] | None = None
    """Each joint's counterpart in a mirrored image, if the file says."""
    faults: list[str] = field(default_factory=list)
    """Of the labels that could not be read, and are left out."""

    def with_boxes(self) -> Self:
        """One of several people in an image needs a box to be told from the others."""
        people_in = collections.Counter(self.paths)
        for row, path in enumerate(self.paths):
            if self.boxes[row] is None and people_in[path] > 1:
                self.boxes[row] = _box_around(self.joints[row], row)
        return self

    def labelled(self, say: Callable[[str], None]) -> Self:
        crowds = np.array([record.get("iscrowd") not in _NO for record in self.records], bool)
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
        faults = [fault for part in every for fault in part.faults]
        return replace(self, joints=joints, joints_3d=joints_3d, faults=faults, **lists)

    def check(self, row: int, size: list[int]) -> None:
        """Labels made on a turned or resized copy of an image would all be in the wrong place."""
        stated, upright = [], f"{self.paths[row]} has {size[0]} x {size[1]} when upright"
        with contextlib.suppress(KeyError, TypeError, ValueError):
            stated = [float(self.records[row][side]) for side in ("width", "height")]
        if stated and all(stated) and stated != size:
            raise DemurError(
                f"it is labelled on {stated[0]:g} x {stated[1]:g} pixels, and {upright}"
            )
        beyond = np.maximum(-self.joints[row], self.joints[row] - size).max(axis=1)
        for at in np.flatnonzero(beyond > FURTHEST_OUTSIDE * max(size))[:1]:
            x, y = self.joints[row, at]
            raise DemurError(
                f"{quoted(self.names[at])} is at {x:g}, {y:g}, far outside the image: {upright}"
            )

    def check_units(self) -> None:
        """Faults of the whole file, which no one label shows."""
        if np.nanmax(self.joints) <= 1:
            raise DemurError(f"{self.label}: its keypoints must be in pixels, not from 0 to 1")
        boxes = np.array([box or [np.nan] * 4 for box in self.boxes])
        start, rest = boxes[:, :2], boxes[:, 2:]
        low, high = np.fmin.reduce(self.joints, axis=1), np.fmax.reduce(self.joints, axis=1)
        # Near the image's corner, both readings are one box.
        telling = (start > 0.15 * rest).any(axis=1)
        off_as_corners, off_as_sides = (
            np.abs(low + high - start - end).sum(axis=1) for end in (rest, start + rest)
        )
        corners = (high <= 1.05 * rest).all(axis=1) & (off_as_corners < off_as_sides / 2)
        if telling.sum() >= 5 and corners[telling].mean() > 0.8:
            raise DemurError(
                f"{self.label}: its boxes fit their joints as two corners, [x1, y1, x2, y2]; "
                "write them as [x, y, width, height]"
            )


def is_coco(data: object) -> bool:
    """A table in JSON is an array, or has an object on each line."""
    if not isinstance(data, str | os.PathLike) or Path(data).suffix.lower() != ".json":
        return False
    try:
        content = Path(data).read_bytes().replace(b"\0", b"")
    except OSError:
        return False
    return b'"images"' in content and (b'"file_name"' in content or b'"annotations"' in content)


def read_people(
    path: Any, images: str | os.PathLike[str] | None = None, strict: bool = True
) -> People:
    """`file_name` is relative to `images`, or else to the file's own folder.

    Unless `strict`, an annotation that cannot be read is only noted in `faults`.
    """
    label = os.fspath(path)
    try:
        file = msgspec.convert(json.loads(Path(path).read_bytes()), _File, strict=False)
    except (ValueError, RecursionError) as error:
        raise DemurError(f"{label} is not a whole COCO keypoints file: {error}") from None
    posed = [category for category in file.categories if category.keypoints]
    if len({category.keypoints for category in posed}) != 1:
        found = f"{listed(c.name for c in posed)} differ" if posed else "no category has one"
        raise DemurError(f"{label}: a model takes one list of keypoints, and {found}")
    names, kinds = posed[0].keypoints, {str(category.id): category.id for category in posed}
    if len(set(names)) < len(names):
        raise DemurError(f"{label}: two keypoints have the same name")
    by_id = {str(image.get("id")): image for image in file.images}
    if len(by_id) < len(file.images):
        raise DemurError(f"{label}: two images have the same id")

    folder, rows, faults = Path(path).parent if images is None else Path(images), [], []
    for number, annotation in enumerate(file.annotations, 1):
        if (kind := str(annotation.get("category_id", posed[0].id))) in kinds:
            annotation["category_id"] = kinds[kind]
            try:
                rows.append((number, *_person(annotation, by_id, len(names))))
            except DemurError as error:
                faults.append(f"{_place(label, number, annotation)}: {error}")
    refuse(label, faults * (strict or not rows))
    if not rows:
        raise DemurError(f"{label} has no annotation with keypoints")
    numbers, records, boxes, joints, joints_3d = map(list, zip(*rows, strict=True))
    paths = _located([record["file_name"] for record in records], folder, images is not None)
    known_3d = None if np.isnan(joints_3d).all() else np.array(joints_3d)
    limbs = _limbs(posed[0].skeleton, len(names))
    places = [_place(label, *pair) for pair in zip(numbers, records, strict=True)]
    lists = records, numbers, places, paths, boxes
    return People(
        label, names, limbs, *lists, np.array(joints), known_3d, None, faults
    ).with_boxes()


def _located(names: list[str], folder: Path, is_given: bool) -> list[Path]:
    """A labelling tool writes its own machine's paths. In a given folder, their ends are used."""
    if not is_given:
        return [listed_path(folder, name) for name in names]
    split = [listed_path(Path("/"), name).parts[1:] for name in names]
    # The same number of folders goes from every path, so two of one name are not mixed up.
    depths = range(max(map(len, split)))
    found = [sum(folder.joinpath(*parts[d:]).is_file() for parts in split[:200]) for d in depths]
    depth = int(np.argmax(found))
    paths = [folder.joinpath(*parts[depth:]) for parts in split]
    if len(set(paths)) < len(set(split)):
        raise DemurError(
            f"images of different folders have one name; give their parent, not {folder}"
        )
    return paths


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
    annotation: dict[str, Any], images: dict[str, dict[str, Any]], count: int
) -> tuple[dict[str, Any], Box | None, Floats, Floats]:
    image = images.get(str(image_id := annotation.get("image_id")), {})
    if not isinstance(image.get("file_name"), str):
        raise DemurError(f"no image with a file_name has the id {quoted(image_id)}")
    joints = _points(annotation.get("keypoints"), count, 2, "keypoints")
    key = next((key for key in KEYS_3D if annotation.get(key)), KEYS_3D[0])
    box = _box(annotation["bbox"]) if annotation.get("bbox") else None
    joints_3d = _points(annotation.get(key), count, 3, key)
    joints_3d[np.isnan(joints[:, 0]) & ~joints_3d.any(axis=1)] = np.nan
    identity = {"file_name": image["file_name"], "image_id": image.get("id")}
    return image | annotation | identity, box, joints, joints_3d


def _box(given: Any) -> Box:
    """COCO itself has empty boxes. They are skipped, or answered as invalid."""
    try:
        return msgspec.convert(given, Box, strict=False)  # type: ignore[no-any-return]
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
