"""Labelled images on disk, with numbers or depth maps as their targets. Keypoints build on this."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
import polars as pl
import torch
from torch import Tensor

from demur.arrays import Flags, Floats, Indices
from demur.errors import DemurError, errors_at, listed, one_line, quoted, refuse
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
from demur.runtime.threads import in_parallel
from demur.training.data.augment import colour_jitter
from demur.training.data.loader import LoadedTable
from demur.training.data.near_duplicates import THUMBNAIL_SIDE, near_duplicates
from demur.training.data.partition import Dependence
from demur.training.data.splitting import Groups
from demur.training.options import FitOptions, SplitOptions
from demur.training.tasks import transforms
from demur.training.tasks.backbones import DEFAULT_BACKBONE, fitted_and_frozen, takes_size
from demur.training.tasks.base import Architecture, Recipe, Task, groups_of, row_hash
from demur.training.tasks.tensors import neck_size

LARGEST_DEFAULT_SIDE, SMALLEST_SIDE = 256, 32
# Sides are multiples of the first of these that the backbone takes. Pose starts at the second.
SIZE_STEPS = 8, 32, 64, 28
EPOCHS, FEWEST_STEPS = 20, 600
# Of the widest layer, for each pixel of the input.
BYTES_PER_PIXEL = 48
SHAPE_TOLERANCE = 1.03
DESCRIBED_MAPS = 200
# A smaller share of near-duplicates cannot move a figure, so the split takes no notice.
NEGLIGIBLE_DUPLICATES = 0.02
Result = TypeVar("Result")


class ImageTask(Task):
    input: ImageInput
    neck_width = 64

    def __init__(
        self, label: str, paths: Sequence[Path], boxes: Sequence[Box | None], places: Sequence[str]
    ) -> None:
        """Reads every file now, so that a bad one is not found an hour into the fit.

        A subclass adds its own checks by `tried`, and then calls `refuse_faults`.
        """
        self._faults: dict[int, str] = {}
        self.label, self.paths, self.boxes, self.places = label, paths, boxes, places
        first = {path: row for row, path in reversed(list(enumerate(paths)))}
        found = self.tried(self._survey, first.values())
        if not found:
            every = "; no image can be read, and --images names their folder" * (len(first) > 1)
            raise DemurError(self._faults[0] + every)
        # Until the faults are refused, any image stands in for one that cannot be read.
        self._faults |= {row: "" for row, p in enumerate(paths) if row != first[p] not in found}
        surveys = [found.get(first[path]) or next(iter(found.values())) for path in paths]
        sizes, files, self._thumbnails = zip(*surveys, strict=True)
        self.sizes, self.row_hashes = np.array(sizes), np.array(files, np.uint64)
        # One image, under any name and with all its people, stays on one side of each split.
        self.groups = groups_of("", files) if len(set(files)) < len(files) else None

    def tried(self, work: Callable[[int], Result], rows: Iterable[int]) -> dict[int, Result]:
        """The result for each row that has no fault. One that `work` finds is noted."""
        found = {}

        def attempt(row: int) -> None:
            try:
                found[row] = work(row)
            except DemurError as error:
                self._faults[row] = f"{self.places[row]}: {error}"

        in_parallel(attempt, [row for row in rows if row not in self._faults])
        return found

    def refuse_faults(self, more: Sequence[str] = ()) -> None:
        refuse(self.label, [*more, *(why for _, why in sorted(self._faults.items()) if why)])

    def dependence(self, asked: SplitOptions, seed: int, training: bool) -> Dependence:
        if asked.split_by:
            return super().dependence(asked, seed, training)
        images = np.unique(self.row_hashes, return_inverse=True)[1]
        scenes = near_duplicates(np.stack(self._thumbnails), self.paths, images)
        counts = [len(set(numbers.tolist())) for numbers in (images, scenes)]
        if counts[1] > (1 - NEGLIGIBLE_DUPLICATES) * counts[0]:
            return Dependence(self.groups)
        words = "the {:,} images show {:,} scenes, and each one's near-duplicates stay together"
        return Dependence(groups_of("", scenes.tolist(), few=True), words=words.format(*counts))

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
        stages, frozen = fitted_and_frozen(name, size, options.pretrained)
        described = stages.feature_info.get_dicts(["module", "num_chs", "reduction"])
        if options.dropout_at is None and len({stage["reduction"] for stage in described}) == 1:
            # A plain transformer reshapes by its input's batch, which the masks would multiply.
            dropout = 0
        pixels = Pixels(stages.pretrained_cfg["mean"], stages.pretrained_cfg["std"])
        return Backbone(stages, described, pixels, frozen, dropout, options.masks or 1)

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
        height, width = next((size for size in rounded if takes_size(backbone, size)), rounded[0])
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

    def _survey(self, row: int) -> tuple[tuple[int, int], int, np.ndarray]:
        try:
            with readable():
                content = self.paths[row].read_bytes()
            photo = Photo(content)
            size = photo.upright_size()
            thumbnail = photo.whole(THUMBNAIL_SIDE, THUMBNAIL_SIDE)
        except DemurError as error:
            name = "" if str(self.paths[row]) in str(error) else f"{self.paths[row]}: "
            raise DemurError(f"{name}{error}") from None
        return size, row_hash(content), thumbnail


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
        self.refuse_faults()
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
        found = self.tried(self._kind, range(len(self)))
        self.refuse_faults()
        kinds = {found[row]: self._maps[row] for row in np.flatnonzero(~self.fit_only).tolist()}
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
                f"the map is {width} x {height} and the image "
                f"{across} x {down}; they must show the same view"
            )
        return "floating-point" if stored.dtype.kind == "f" else "whole-number"

    def _stored(self, row: int) -> np.ndarray:
        path = self._maps[row]
        with errors_at(quoted(path.name)), readable():
            return read_map(path.read_bytes())


def names_maps(cells: pl.Series) -> bool:
    first = cells.drop_nulls().cast(pl.String, strict=False).head(20).to_list()
    return any(name.strip().lower().endswith((*MAP_SUFFIXES, *SUFFIXES)) for name in first)
