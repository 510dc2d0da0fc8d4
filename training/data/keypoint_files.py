"""Labelled joints from the files that tools write: COCO, a YOLO folder, or a table of x and y."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from demur.errors import DemurError, errors_at, one_line, quoted
from demur.inputs.base import cell_numbers
from demur.inputs.columns import NumberColumn
from demur.inputs.image import BOX_NAMES, Box, read_box
from demur.io.coco import SOURCE, People, is_coco, read_people
from demur.io.files import PathLike, listed_path, natural_order
from demur.io.images import SUFFIXES, Photo
from demur.io.tables.cells import fold
from demur.runtime.environment import require_extra
from demur.training.data.loader import LoadedTable

_AXIS = re.compile(r"([xy])[ _.-]?(\d+)|([xy])[ _.-](.+)|(.*?(?:[ _.-]|\d))([xy])")


def yolo_settings(data: Any) -> Any:
    """A YOLO folder stands for its data.yaml. Other data stays as it is."""
    if isinstance(data, str | os.PathLike) and (path := Path(data, "data.yaml")).is_file():
        return path if b"kpt_shape" in path.read_bytes() else data
    return data


def is_keypoint_file(data: object) -> bool:
    return is_coco(data) or _suffix(data) in (".yaml", ".yml")


def read_keypoint_file(data: Any, images: PathLike | None, training: bool) -> People:
    """A faulty label is noted in `faults`, so that one run can list them all."""
    if is_coco(data):
        return read_people(data, images, strict=False)
    with errors_at(data):
        return _read_yolo(Path(data), images, "train" if training else "val")


def joint_columns(names: Sequence[str]) -> dict[str, tuple[str, str]]:
    """The x and y columns of each joint: nose_x, x_nose, x1 or p1x, with their y."""
    axes: dict[str, dict[str, str]] = {}
    for name in names:
        if match := _AXIS.fullmatch(name.strip().lower()):
            axis = match[1] or match[3] or match[6]
            axes.setdefault((match[2] or match[4] or match[5]).strip(" _.-"), {})[axis] = name
    return {joint: (pair["x"], pair["y"]) for joint, pair in axes.items() if len(pair) == 2}


def people_in_table(loaded: LoadedTable, files: str) -> People:
    """`files` is the column that names the images. An empty cell, or -1 twice, is not labelled."""
    frame, pairs = loaded.batch.frame, joint_columns(loaded.table.names)
    markers = loaded.options.markers
    columns = [
        NumberColumn(name=n.strip(), missing=markers) for pair in pairs.values() for n in pair
    ]
    joints = loaded.read(columns)[0].reshape(len(frame), -1, 2)
    joints[np.isnan(joints).any(axis=-1) | (joints == -1).all(axis=-1)] = np.nan
    places = [loaded.table.place(loaded.batch, row) for row in range(len(frame))]
    boxed = next((name for name in frame.columns if fold(name) in BOX_NAMES), None)
    boxes: list[Box | None] = [None] * len(frame)
    for row, cell in enumerate(frame[boxed].to_list() if boxed else ()):
        with errors_at(places[row]):
            boxes[row] = read_box(cell_numbers(cell))
    paths = [listed_path(loaded.folder, name or "") for name in loaded.cells(files)]
    records = frame.drop(c for pair in pairs.values() for c in pair).to_dicts()
    for record, is_correction in zip(records, loaded.fit_only, strict=True):
        # Here these may as well be the box's sides as the image's.
        record |= {"width": None, "height": None, SOURCE: "review" * int(is_correction)}
    rows = records, loaded.batch.numbers.tolist(), places, paths, boxes
    return People(loaded.table.label, tuple(pairs), (), *rows, joints, None).with_boxes()


def _suffix(data: object) -> str:
    return Path(data).suffix.lower() if isinstance(data, str | os.PathLike) else ""


def _read_yolo(path: Path, root: PathLike | None, part: str) -> People:
    require_extra("vision")
    import yaml

    try:
        settings = dict(yaml.safe_load(path.read_bytes()))
        count, width = map(int, settings["kpt_shape"])
        listed = settings[part] if isinstance(settings[part], list) else [settings[part]]
        flips = [int(at) for at in settings.get("flip_idx") or ()]
        names = settings.get("kpt_names") or range(count)
        names = tuple(map(str, next(iter(names.values())) if isinstance(names, dict) else names))
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise DemurError(
            f"a YOLO pose file has `{part}` and `kpt_shape` ({one_line(repr(error), 100)}); "
            "from another tool, export COCO keypoints"
        ) from None
    if width not in (2, 3) or len(set(names)) != count:
        raise DemurError("kpt_shape must be [joints, 2 or 3], and kpt_names must name each once")
    if flips and sorted(flips) != list(range(count)):
        raise DemurError(f"flip_idx must list each of 0 to {count - 1} once")
    roots = [Path(root)] if root else [path.parent / str(settings.get("path") or ""), path.parent]
    people = People(str(path), names, (), [], [], [], [], [], np.zeros(0), None)
    # A flip index that moves nothing is the exporters' default, and not a claim of symmetry.
    people.mirror, joints = flips if flips != sorted(flips) else None, []
    for image in (image for entry in listed for image in _images(roots, str(entry))):
        folder, found, rest = image.as_posix().rpartition("/images/")
        labels = Path(f"{folder}/labels/{rest}" if found else image).with_suffix(".txt")
        lines = labels.read_text(errors="replace").splitlines() if labels.exists() else []
        size = np.ones(2)
        # An image that cannot be read is listed later, with the other faults.
        with contextlib.suppress(DemurError):
            size = np.array(Photo(image).upright_size()) if lines else size
        for number, line in enumerate(lines, 1):
            try:
                cells = np.array(line.split(), float)
                points = cells[5:].reshape(count, width)
            except ValueError:
                why = f"it must have a class, a box and {count} x {width} numbers"
                people.faults += [f"{labels}, line {number}: {why}"] * bool(line.strip())
                continue
            unknown = ~points[:, :2].any(axis=1) | (points[:, 2:] == 0).any(axis=1)
            joints.append(np.where(unknown[:, None], np.nan, points[:, :2] * size))
            corner, sides = (cells[1:3] - cells[3:5] / 2) * size, cells[3:5] * size
            people.boxes.append((corner[0], corner[1], sides[0], sides[1]))
            people.records.append({"class": int(cells[0]), "folder": image.parent.name})
            people.places.append(f"{labels}, line {number}")
            people.paths.append(image)
    if not joints:
        raise DemurError(people.faults[0] if people.faults else f"no image of `{part}` has labels")
    people.numbers, people.joints = list(range(1, len(joints) + 1)), np.array(joints)
    return people


def _images(roots: Sequence[Path], entry: str) -> list[Path]:
    """Of a folder, or of a text file that lists them. Roboflow puts a spare ../ in front."""
    tried = (root / name for root in roots for name in (entry, entry.removeprefix("../")))
    if (place := next((each.absolute() for each in tried if each.exists()), None)) is None:
        raise DemurError(f"there is no {quoted(entry)}; give its parent folder with --images")
    if place.is_file():
        return [listed_path(place.parent, n) for n in place.read_text().splitlines() if n.strip()]
    found = (file for file in place.rglob("[!.]*") if file.suffix.lower() in SUFFIXES)
    return sorted(found, key=natural_order)
