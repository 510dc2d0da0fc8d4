"""A table with a column of image files, and either numeric targets or a column of depth maps."""

from pathlib import Path

import numpy as np
import polars as pl
from torch import Tensor

from demur.arrays import Flags, Floats, Indices
from demur.errors import DemurError, errors_at, listed, quoted
from demur.inputs.columns import NumberColumn
from demur.inputs.image import IMAGE
from demur.io.files import listed_path
from demur.io.images import MAP_SUFFIXES, SUFFIXES, at_size, read_map, readable
from demur.io.tables.cells import MISSING, fold
from demur.manifest import Manifest
from demur.models.trunks import NeckSize
from demur.models.vision import Backbone, ImageTrunk, PixelTrunk, WholeImageTrunk
from demur.outputs.maps import Map
from demur.runtime.threads import in_parallel
from demur.training.data.augment import colour_jitter
from demur.training.data.loader import LoadedTable
from demur.training.data.splitting import Groups
from demur.training.options import FitOptions
from demur.training.tasks import transforms
from demur.training.tasks.base import row_hash
from demur.training.tasks.images import ImageTask

SHAPE_TOLERANCE = 1.03
DESCRIBED_MAPS = 200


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
        self.layout = Map(height=self.input.height, width=self.input.width, depth=True)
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
    ) -> tuple[Tensor, Floats]:
        """No zoom, which would change how far things seem."""
        images, truth = self.batch(rows)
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
