"""Labelled images on disk, with numbers or depth maps as their targets. Keypoints build on this."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import polars as pl
import torch
from torch import Tensor

from demur.arrays import Flags, Floats, Indices
from demur.errors import DemurError, errors_at, listed, one_line, quoted
from demur.inputs.base import Json
from demur.inputs.columns import NumberColumn, Rows
from demur.inputs.image import IMAGE, Box, ImageInput
from demur.io.files import listed_path
from demur.io.images import MAP_SUFFIXES, SUFFIXES, Photo, at_size, read_map, readable
from demur.io.tables.cells import MISSING, fold
from demur.manifest import Manifest
from demur.models.trunks import Inputs, NeckSize
from demur.models.vision import Backbone, ImageTrunk, Pixels, PixelTrunk, WholeImageTrunk
from demur.outputs.maps import Map
from demur.runtime.environment import require_extra
from demur.runtime.threads import in_parallel
from demur.training.data.augment import colour_jitter
from demur.training.data.loader import LoadedTable
from demur.training.data.splitting import Groups
from demur.training.options import FitOptions
from demur.training.tasks import transforms
from demur.training.tasks.base import Architecture, Recipe, Task, groups_of, row_hash
from demur.training.tasks.tensors import neck_size

DEFAULT_BACKBONE = "convnext_atto.d2_in1k"
LARGEST_DEFAULT_SIDE, SMALLEST_SIDE = 256, 32
# Sides are multiples of the first of these that the backbone takes. Pose starts at the second.
SIZE_STEPS = 8, 32, 64, 28
EPOCHS, FEWEST_STEPS = 20, 600
# Of the widest layer, for each pixel of the input.
BYTES_PER_PIXEL = 48
SHAPE_TOLERANCE = 1.03
DESCRIBED_MAPS = 200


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
        read = self.input.rows(list(map(self.instance, rows.tolist())))
        for at, problem in read.problems.items():
            raise DemurError(f"{self.places[rows[at]]}: {problem}")
        return read, self.truth(rows)

    def instance(self, row: int) -> Json:
        return {IMAGE: self.paths[row], "box": self.boxes[row]}

    def truth(self, rows: Indices) -> Floats:
        raise NotImplementedError

    def trunk(self, backbone: Backbone, neck: NeckSize) -> ImageTrunk:
        raise NotImplementedError

    def build(self, rows: Indices, options: FitOptions) -> Architecture:
        height, width, masks = self.input.height, self.input.width, options.masks or 1
        throughout = options.dropout_rate if options.dropout_at != "head" else 0
        neck = neck_size(options, self.neck_width)
        try:
            trunk = self.trunk(self.backbone(options, throughout), neck)
            with torch.no_grad():
                trunk.eval()(torch.zeros(1, height, width, 3))
        except DemurError:
            raise
        except (RuntimeError, AssertionError, KeyError, ValueError) as error:
            advice = "--dropout-at head, " * bool(throughout)
            raise DemurError(
                f"the backbone fails at {width} x {height} ({one_line(error, 200)}); "
                f"try {advice}another --image-size or another --backbone"
            ) from error
        trunk.foreign = self.input.backbone != DEFAULT_BACKBONE
        trunk.pyramid.to(memory_format=torch.channels_last)
        in_head = 4 * neck.width * neck.members * masks * self.layout.count
        in_trunk = BYTES_PER_PIXEL * height * width * trunk.backbone.passes
        return Architecture(trunk, neck.members, trunk.width, max(in_head, in_trunk))

    def backbone(self, options: FitOptions, dropout: float) -> Backbone:
        name, size = options.backbone or DEFAULT_BACKBONE, self.input.shape[:2]
        stages = _pretrained(name, size, options.pretrained).to(memory_format=torch.channels_last)
        described = stages.feature_info.get_dicts(["module", "num_chs", "reduction"])
        if options.dropout_at is None and len({stage["reduction"] for stage in described}) == 1:
            # A plain transformer reshapes by its input's batch, which the masks would multiply.
            dropout = 0
        pixels = Pixels(stages.pretrained_cfg["mean"], stages.pretrained_cfg["std"])
        return Backbone(stages, described, pixels, options.pretrained, dropout, options.masks or 1)

    def recipe(self, rows: int, options: FitOptions) -> Recipe:
        batch = min(rows, 32 if rows > 2_000 else 16)
        return Recipe(batch, max(FEWEST_STEPS, EPOCHS * rows // batch), 4e-3, 6e-4, prefetch=True)

    def case(self, row: int) -> str:
        return self.paths[row].name

    def choose_input(self, options: FitOptions, boxed: bool, sizes: Floats) -> None:
        """`sizes` holds each window's width and height. Enlarging them would add nothing."""
        if np.ndim(asked := options.image_size or SMALLEST_SIDE) or np.min(asked) < SMALLEST_SIDE:
            raise DemurError(f"--image-size is the longer side, and at least {SMALLEST_SIDE}")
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
    # A transformer silently drops the pixels that do not fill a patch.
    return not any(side % stages.feature_info.reduction(0) for side in size)


def _pretrained(name: str, size: tuple[int, ...], pretrained: bool) -> Any:
    require_extra("vision")
    import timm

    if Path(name).is_dir():
        name = f"local-dir:{name}"
    elif ":" not in name and not timm.is_model(name):
        raise DemurError(f"--backbone: timm has no model {quoted(name)}; see timm.list_models()")
    try:
        # A transformer is built for one size. A folder's settings show only once it is built.
        if ":" in name:
            fixed = cast(Any, timm.create_model(name)).pretrained_cfg.get("fixed_input_size")
        else:
            fixed = timm.get_pretrained_cfg_value(name, "fixed_input_size")
        sized: dict[str, Any] = {"img_size": size} if fixed else {}
        return timm.create_model(name, pretrained=pretrained, features_only=True, **sized)
    except Exception as error:
        raise DemurError(
            f"--backbone: cannot load {quoted(name)} ({one_line(error, 200)}); "
            "without a network, name a folder that holds the model, or use --no-pretrained"
        ) from error


class ListedImages(ImageTask):
    """The first table is the data, and any others hold corrections."""

    def __init__(
        self, tables: list[LoadedTable], keeps: list[Flags], using: FitOptions | Manifest
    ) -> None:
        self._tables = list(zip(tables, keeps, strict=True))
        self.numbers = np.concatenate([table.batch.numbers[keep] for table, keep in self._tables])
        self.fit_only = np.concatenate([table.fit_only[keep] for table, keep in self._tables])
        self.places = [
            table.table.place(table.batch, row)
            for table, keep in self._tables
            for row in keep.nonzero()[0].tolist()
        ]
        paths = self.files(IMAGE)
        super().__init__(tables[0].table.label, paths, [None] * len(paths), self.places)
        if isinstance(using, Manifest):
            self.input = using.input  # type: ignore[assignment]
        else:
            self.choose_input(using, False, self.sizes)

    def files(self, column: str) -> list[Path]:
        named = [
            (table.folder, n)
            for table, keep in self._tables
            for n in table.cells(column).filter(keep)
        ]
        for (_, name), place in zip(named, self.places, strict=True):
            if not (name or "").strip():
                raise DemurError(f"{place}: it names no {column.strip()} file")
        return [listed_path(*pair) for pair in named]

    def grouped_by(self, name: str, option: str) -> Groups:
        first, keep = self._tables[0]
        return first.groups(keep, name, option)


class ImageRegressionTask(ListedImages):
    """Not augmented: a target may well depend on the light, the size or the side."""

    def __init__(
        self, tables: list[LoadedTable], targets: list[NumberColumn], using: FitOptions | Manifest
    ) -> None:
        values = [table.read(targets)[0] for table in tables]
        keeps = list(map(LoadedTable.labelled_rows, tables, values))
        super().__init__(tables, keeps, using)
        self._columns, self._values = targets, np.concatenate(values)[np.concatenate(keeps)]
        self.target_names = [target.name for target in targets]
        self.labels_hash = row_hash(self._values.tobytes())

    def truth(self, rows: Indices) -> Floats:
        return np.asarray(self._values[rows])

    def prepare(self, rows: Indices, groups: Indices, options: FitOptions) -> None:
        self.targets = [
            transforms.candidates(column, values, options.transform)[0]
            for column, values in zip(self._columns, self._values[rows].T, strict=True)
        ]

    def trunk(self, backbone: Backbone, neck: NeckSize) -> ImageTrunk:
        return WholeImageTrunk(backbone, (self.input.height, self.input.width), neck)


class DepthTask(ListedImages):
    layout: Map
    neck_width = 32
    rows_at_once = 16

    def __init__(self, tables: list[LoadedTable], maps: str, using: FitOptions | Manifest) -> None:
        def labelled(table: LoadedTable) -> Flags:
            named = [[np.nan if fold(name or "") in MISSING else 0] for name in table.cells(maps)]
            return table.labelled_rows(np.array(named))

        super().__init__(tables, list(map(labelled, tables)), using)
        own = Map(height=self.input.height, width=self.input.width, depth=True)
        self.layout = using.layout if isinstance(using, Manifest) else own  # type: ignore[assignment]
        self.target_names, self._maps = [maps.strip()], self.files(maps)
        markers = using.targets[0].missing if isinstance(using, Manifest) else ()
        markers += tables[0].options.markers
        self._column = NumberColumn(name=maps.strip(), missing=markers)
        found = in_parallel(self._kind, range(len(self)))
        kinds = {found[row]: self._maps[row] for row in np.flatnonzero(~self.fit_only)}
        self.labels_hash = row_hash(repr([path.stat().st_mtime_ns for path in self._maps]).encode())
        if len(kinds) > 1:
            raise DemurError(
                f"{self.label}: {listed(map(str, kinds.values()))} are {' and '.join(kinds)} maps, "
                "which usually differ in unit; save all in one format"
            )

    def truth(self, rows: Indices) -> Floats:
        def depths(row: int) -> Floats:
            return at_size(self._stored(row), self.layout.shape, self._column)

        return np.stack(in_parallel(depths, rows.tolist())).reshape(len(rows), -1, 1)

    def augmented(
        self, rows: Indices, rng: np.random.Generator, epoch: int
    ) -> tuple[Inputs, Floats]:
        """No zoom, which would change how far things seem."""
        images, truth = cast(tuple[Tensor, Floats], self.batch(rows))
        maps, swapped = truth.reshape(len(rows), *self.layout.shape), rng.random(len(rows)) < 0.5
        for array in (images.numpy(), maps):
            array[swapped] = array[swapped, :, ::-1]
        return colour_jitter(images, rng), truth

    def prepare(self, rows: Indices, groups: Indices, options: FitOptions) -> None:
        values = self.layout.subsample(self.truth(rows[:DESCRIBED_MAPS])).ravel()
        curve = "log" if options.transform == "auto" else options.transform
        target = transforms.candidates(self._column, values, curve)[0]
        self.targets = [target.model_copy(update={"piled": False, "floor": 0.0, "cap": None})]

    def trunk(self, backbone: Backbone, neck: NeckSize) -> ImageTrunk:
        return PixelTrunk(backbone, (self.layout.height, self.layout.width), neck)

    def _kind(self, row: int) -> str:
        stored = self._stored(row)
        (height, width), (across, down) = stored.shape, self.sizes[row]
        same_view = 1 / SHAPE_TOLERANCE < width / height * down / across < SHAPE_TOLERANCE
        if not (same_view or stored.shape == self.layout.shape):
            raise DemurError(
                f"{self.places[row]}: the map is {width} x {height} and the image "
                f"{across} x {down}; they must show the same view"
            )
        return "floating-point" if stored.dtype.kind == "f" else "whole-number"

    def _stored(self, row: int) -> np.ndarray:
        path = self._maps[row]
        with errors_at(f"{self.places[row]}, {quoted(path.name)}"), readable():
            return read_map(path.read_bytes())


def names_maps(cells: pl.Series) -> bool:
    first = cells.drop_nulls().cast(pl.String, strict=False).head(20).to_list()
    return any(name.strip().lower().endswith((*MAP_SUFFIXES, *SUFFIXES)) for name in first)
