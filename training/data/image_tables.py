"""A table with a column of image files, and either numeric targets or a column of depth maps."""

from pathlib import Path

import numpy as np
import polars as pl
import torch
from PIL import Image, ImageOps
from torch import Tensor

from demur.arrays import Flags, Floats, Indices
from demur.cells import MISSING, fold
from demur.columns import NumberColumn
from demur.errors import DemurError, listed, quoted
from demur.files import listed_path
from demur.images import MOST_PIXELS, SUFFIXES, readable
from demur.manifest import Manifest, Target
from demur.models.trunks import NeckSize
from demur.models.vision import Backbone, ImageTrunk, PixelTrunk, WholeImageTrunk
from demur.sites import Pixels
from demur.threads import in_parallel
from demur.training import transform
from demur.training.data.augment import recoloured
from demur.training.data.pictures import Pictures
from demur.training.labelled import Loaded
from demur.training.options import FitOptions
from demur.training.splitting import Groups

MAP_SUFFIXES = ".png", ".npy"
SHAPE_TOLERANCE = 1.03
DESCRIBED_MAPS = 200


class ListedImages(Pictures):
    def __init__(
        self, loaded: Loaded, column: str, keep: Flags, using: FitOptions | Manifest
    ) -> None:
        self._loaded, self._keep = loaded, keep
        self.numbers = loaded.batch.numbers[keep]
        places = [f"{loaded.table.label}, row {number}" for number in self.numbers]
        self.places = places
        super().__init__(loaded.table.label, self.files(column), [None] * len(places), places)
        if isinstance(using, Manifest):
            self.input = using.input  # type: ignore[assignment]
        else:
            self.choose_input(using, False, self.sizes)

    def files(self, column: str) -> list[Path]:
        names = self._loaded.batch.frame[column].cast(pl.String).filter(self._keep).to_list()
        for name, place in zip(names, self.places, strict=True):
            if not (name or "").strip():
                raise DemurError(f"{place}: it names no {column.strip()} file")
        return [listed_path(self._loaded.folder, name) for name in names]

    def grouped_by(self, name: str, option: str) -> Groups:
        return self._loaded.groups(self._keep, name, option)


class ImageTargets(ListedImages):
    """Not augmented: a target may well depend on the light, the size or the side."""

    def __init__(
        self, loaded: Loaded, column: str, targets: list[NumberColumn], using: FitOptions | Manifest
    ) -> None:
        values, _ = loaded.read(targets)
        keep = loaded.labelled_rows(values)
        super().__init__(loaded, column, keep, using)
        self._columns, self._values = targets, values[keep]
        self.target_names = [target.name for target in targets]

    def truth(self, rows: Indices) -> Floats:
        return self._values.take(rows, axis=0)

    def varied(self, rows: Indices, rng: np.random.Generator) -> tuple[Tensor, Floats]:
        read, truth = self.read(rows)
        return torch.from_numpy(read.values), truth

    def describe_targets(self, rows: Indices, options: FitOptions) -> list[Target]:
        return [
            transform.candidates(column, values, options.transform)[0]
            for column, values in zip(self._columns, self._values[rows].T, strict=True)
        ]

    def trunk(self, backbone: Backbone, neck: NeckSize) -> ImageTrunk:
        return WholeImageTrunk(backbone, (self.input.height, self.input.width), neck)


class DepthMaps(ListedImages):
    sites: Pixels
    neck_width = 32
    rows_at_once = 16

    def __init__(
        self, loaded: Loaded, column: str, maps: str, using: FitOptions | Manifest
    ) -> None:
        named = loaded.batch.frame[maps].cast(pl.String).to_list()
        labelled = np.array([[np.nan if fold(name or "") in MISSING else 0] for name in named])
        super().__init__(loaded, column, loaded.labelled_rows(labelled), using)
        self.sites = Pixels(height=self.input.height, width=self.input.width)
        self.target_names, self._maps = [maps.strip()], self.files(maps)
        remembered = using.targets[0].missing if isinstance(using, Manifest) else ()
        self._column = NumberColumn(name=maps.strip(), missing=remembered + loaded.options.markers)
        kinds = dict(zip(in_parallel(self._kind, range(len(self))), self._maps, strict=True))
        if len(kinds) > 1:
            raise DemurError(
                f"{self.label}: {listed(map(str, kinds.values()))} are {' and '.join(kinds)} maps, "
                "which usually differ in unit; save all in one format"
            )

    def truth(self, rows: Indices) -> Floats:
        return np.stack(in_parallel(self._depths, rows.tolist())).reshape(len(rows), -1, 1)

    def varied(self, rows: Indices, rng: np.random.Generator) -> tuple[Tensor, Floats]:
        """No zoom, which would change how far things seem."""
        read, truth = self.read(rows)
        maps, swapped = truth.reshape(len(rows), *self.sites.shape), rng.random(len(rows)) < 0.5
        for array in (read.values, maps):
            array[swapped] = array[swapped, :, ::-1]
        return recoloured(torch.from_numpy(read.values), rng), truth

    def describe_targets(self, rows: Indices, options: FitOptions) -> list[Target]:
        values = self.sites.judged(self.truth(rows[:DESCRIBED_MAPS])).ravel()
        curve = "log" if options.transform == "auto" else options.transform
        target = transform.candidates(self._column, values, curve)[0]
        return [target.model_copy(update={"piled": False, "floor": 0.0, "cap": None})]

    def trunk(self, backbone: Backbone, neck: NeckSize) -> ImageTrunk:
        return PixelTrunk(backbone, (self.sites.height, self.sites.width), neck)

    def _kind(self, row: int) -> str:
        stored = self._stored(row)
        (height, width), (across, down) = stored.shape, self.sizes[row]
        if not 1 / SHAPE_TOLERANCE < width / height * down / across < SHAPE_TOLERANCE:
            raise DemurError(
                f"{self.places[row]}: the map is {width} x {height} and the image "
                f"{across} x {down}; they must show the same view"
            )
        return "floating-point" if stored.dtype.kind == "f" else "whole-number"

    def _depths(self, row: int) -> Floats:
        """The nearest stored pixel: a blend across an edge would be a depth that nothing has."""
        stored = self._stored(row)
        down, across = (
            ((np.arange(count) + 0.5) * have / count).astype(int)
            for count, have in zip(self.sites.shape, stored.shape, strict=True)
        )
        depths = self._column.read_numbers(stored[down][:, across].astype(np.float64))
        saturated = 65_535 if stored.dtype == np.uint16 else np.inf
        return np.where((depths > 0) & (depths < saturated), depths, np.nan)

    def _stored(self, row: int) -> np.ndarray:
        path = self._maps[row]
        try:
            with readable():
                return _read_map(path)
        except DemurError as error:
            raise DemurError(f"{self.places[row]}, {quoted(path.name)}: {error}") from None


def names_maps(cells: pl.Series) -> bool:
    first = cells.drop_nulls().cast(pl.String, strict=False).head(20).to_list()
    return any(name.strip().lower().endswith((*MAP_SUFFIXES, *SUFFIXES)) for name in first)


def _read_map(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        stored = np.load(path, mmap_mode="r").squeeze()
    elif path.suffix.lower() == ".png":
        with Image.open(path, formats=["PNG"]) as image:
            if image.width * image.height > MOST_PIXELS:
                raise DemurError(f"it has over {MOST_PIXELS:,} pixels")
            upright = ImageOps.exif_transpose(image)
            stored = np.asarray(
                upright.convert("RGB") if image.mode in ("P", "LA", "RGBA") else upright
            )
        if stored.ndim == 3 and not np.ptp(stored, axis=2).any():
            stored = stored[..., 0]
    else:
        raise DemurError("a depth map must be a PNG or a .npy file")
    if stored.ndim != 2 or stored.dtype.kind not in "fiu":
        raise DemurError("a depth map has one number for each pixel, and no colours")
    return np.asarray(stored)
