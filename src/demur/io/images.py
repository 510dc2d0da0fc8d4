"""An image or a depth map's file to its pixels. Training and serving both come through here."""

import base64
import contextlib
import io
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from demur.arrays import Floats
from demur.errors import DemurError
from demur.inputs.columns import NumberColumn

FORMATS = ("JPEG", "PNG", "WEBP")
_READ_SUFFIXES = ".jpg", ".jpeg", ".jfif", ".png", ".webp"
# Other formats too, so that a file in one is refused and not passed over.
SUFFIXES = (*_READ_SUFFIXES, ".avif", ".bmp", ".gif", ".heic", ".heif", ".tif", ".tiff")
MOST_PIXELS = 64_000_000
# Fills what a window takes from beyond the image: the usual mean colour of photographs.
PADDING = 124, 116, 104
TURNED_ORIENTATIONS = 5, 6, 7, 8
FLIPS = (2, 3, 6, 7), (3, 4, 7, 8)

Pixels = NDArray[np.uint8]
Size = tuple[int, int]
Source = bytes | os.PathLike[str] | Image.Image | np.ndarray
MAP_SUFFIXES = ".png", ".npy"


class Window(NamedTuple):
    """A part of the upright image, in its pixels. It may reach beyond the edges."""

    x: float
    y: float
    half_width: float
    half_height: float

    def widened(self, factor: float) -> "Window":
        return Window(self.x, self.y, self.half_width * factor, self.half_height * factor)


class Photo:
    """An image whose header has been read and checked. Its pixels wait for `pixels`."""

    def __init__(self, source: Source) -> None:
        self._opened_here = not isinstance(source, Image.Image)
        with readable():
            self._image = source if isinstance(source, Image.Image) else _open(source)
            width, height = self._image.size
            if not 0 < width * height <= MOST_PIXELS:
                raise DemurError(_too_large(f"{width:,} x {height:,} pixels"))
            self.area = width * height
            self.format = str(self._image.format).lower().replace("mpo", "jpeg")

    def upright_size(self) -> Size:
        """A PNG may keep its orientation after its pixels, so this can decode it."""
        with readable():
            turned = self._image.getexif().get(ExifTags.Base.Orientation) in TURNED_ORIENTATIONS
        width, height = self._image.size
        return (height, width) if turned else (width, height)

    def whole(self, width: int, height: int) -> Pixels:
        across, down = self.upright_size()
        return self.pixels(Window(across / 2, down / 2, across / 2, down / 2), height, width)

    def pixels(self, window: Window, height: int, width: int) -> Pixels:
        """[height, width, 3]. Call it once."""
        size, image, shrunk = self.upright_size(), self._image, 1.0
        needed = max(width / window.half_width, height / window.half_height)
        with readable():
            # JPEG can decode at a half to an eighth of its size. This keeps twice what is needed.
            if self._opened_here and needed <= 0.5:
                stored_width = image.width
                least = math.ceil(image.width * needed), math.ceil(image.height * needed)
                if drafted := image.draft(None, least):
                    shrunk = drafted[1][2] / stored_width
            image.load()
            if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) != 1:
                image = ImageOps.exif_transpose(image)
            # Shrinking rounds the size up, and a flip brings that spare edge to the front.
            start = [
                (rounded - exact * shrunk) * (orientation in flips)
                for rounded, exact, flips in zip(image.size, size, FLIPS, strict=True)
            ]
            return _resampled(_as_rgb(image), size, (shrunk, *start), window, (width, height))


@contextlib.contextmanager
def readable() -> Iterator[None]:
    """Pillow's many exceptions for a bad file, as one that says what to do."""
    try:
        yield
    except DemurError:
        raise
    except UnidentifiedImageError:
        raise DemurError("it is not a whole JPEG, PNG or WebP image") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise DemurError(_too_large("too many pixels")) from None
    except (OSError, ValueError, TypeError, SyntaxError, EOFError, struct.error) as error:
        if isinstance(error, OSError) and error.filename:
            raise DemurError(f"cannot open {error.filename}: {error.strerror}") from None
        raise DemurError(f"the image is damaged or cut short ({error})") from None


def data_uri(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "JPEG", quality=92)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def _too_large(size: str) -> str:
    return f"the image has {size}, and the limit is {MOST_PIXELS:,}; scale it down"


def _open(source: Any) -> Image.Image:
    if isinstance(source, np.ndarray):
        if source.dtype not in (np.uint8, np.uint16) or source.shape[2:] not in [(), (3,), (4,)]:
            raise DemurError(
                f"an image array must be uint8 [height, width, 3], not {source.dtype} "
                f"{list(source.shape)}"
            )
        return Image.fromarray(source)
    content = source if isinstance(source, bytes) else Path(source).read_bytes()
    return Image.open(io.BytesIO(content), formats=FORMATS)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow's own conversion would clip 16 bits at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):
            inks, screen = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    elif image.has_transparency_data:
        # As a viewer shows it. What lies under a clear pixel is arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _resampled(
    image: Image.Image, size: Size, decoded: tuple[float, ...], window: Window, wanted: Size
) -> Pixels:
    """`size` is the whole image's. `decoded` is the scale and the x and y that it starts at now."""

    def span(centre: float, half: float, extent: int, count: int) -> tuple[slice, float, float]:
        start, step = centre - half, 2 * half / count
        first = max(0, math.ceil(-start / step - 1e-6))
        stop = min(count, math.floor((extent - start) / step + 1e-6))
        return slice(first, stop), max(0, start + first * step), min(extent, start + stop * step)

    across, left, right = span(window.x, window.half_width, size[0], wanted[0])
    down, top, bottom = span(window.y, window.half_height, size[1], wanted[1])
    inside = across.stop - across.start, down.stop - down.start
    canvas = Image.new("RGB", wanted, PADDING)
    if min(inside) > 0:
        scale, x, y = decoded
        box = x + left * scale, y + top * scale, x + right * scale, y + bottom * scale
        part = image.resize(inside, Image.Resampling.BILINEAR, box, reducing_gap=3)
        canvas.paste(part, (across.start, down.start))
    return np.asarray(canvas)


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
