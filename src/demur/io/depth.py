"""A depth map's file to numbers, with NaN where a pixel has no reading."""

import io

import numpy as np
from PIL import Image, ImageOps

from demur.arrays import Floats
from demur.errors import DemurError
from demur.inputs.columns import NumberColumn
from demur.io.images import MOST_PIXELS, readable

SUFFIXES = ".png", ".npy"


def read_map(content: bytes) -> np.ndarray:
    """[height, width], in the type that the file has."""
    with readable():
        if content.startswith(b"\x93NUMPY"):
            stored = _array(io.BytesIO(content))
        elif content.startswith(b"\x89PNG"):
            stored = _grey(Image.open(io.BytesIO(content), formats=["PNG"]))
        else:
            raise DemurError("a depth map must be a PNG or a .npy file")
    if stored.ndim != 2 or stored.dtype.kind not in "fiu" or not stored.size:
        raise DemurError("a depth map has one number for each pixel, and no colours")
    return stored


def at_size(stored: np.ndarray, shape: tuple[int, ...], column: NumberColumn) -> Floats:
    """The nearest stored pixel: a blend across an edge would be a depth that nothing has."""
    down, across = (
        ((np.arange(count) + 0.5) * have / count).astype(int)
        for count, have in zip(shape, stored.shape, strict=True)
    )
    depths = column.read_numbers(stored[down][:, across].astype(np.float64))
    saturated = 65_535 if stored.dtype == np.uint16 else np.inf
    return np.where((depths > 0) & (depths < saturated), depths, np.nan)


def _array(file: io.BytesIO) -> np.ndarray:
    try:
        return np.asarray(np.load(file)).squeeze()
    except MemoryError:
        raise DemurError("the .npy file claims more numbers than it has") from None


def _grey(image: Image.Image) -> np.ndarray:
    if image.width * image.height > MOST_PIXELS:
        raise DemurError(f"the map has over {MOST_PIXELS:,} pixels")
    upright = ImageOps.exif_transpose(image)
    stored = np.asarray(upright.convert("RGB") if image.mode in ("P", "LA", "RGBA") else upright)
    return stored[..., 0] if stored.ndim == 3 and not np.ptp(stored, axis=2).any() else stored
