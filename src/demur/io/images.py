"""An image or a depth map's file to its pixels. Training and serving both come through here."""

import base64
import contextlib
import functools
import io
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, UnidentifiedImageError

from demur.arrays import Floats
from demur.errors import DemurError
from demur.inputs.columns import NumberColumn
from demur.io.image_formats import FORMAT_NAMES, IN_ROWS, MAP, decoder_of, open_still, too_large
from demur.io.orientation import MIRRORED, TO_UPRIGHT, TURNED, orientation_of
from demur.runtime.budget import Budget

_READ_SUFFIXES = ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff"
# Other formats too, so that a file in one is refused and not passed over.
SUFFIXES = (*_READ_SUFFIXES, ".gif", ".heic", ".heif")
LONGEST_SIDE = 65_535
# Shared by all the images that a process is decoding at one time.
_DECODING = Budget(300_000_000)
# Converting an image takes several copies of it, so a larger one goes in strips.
MOST_CONVERTED, STRIP_PIXELS, REDUCING_GAP = 1_000_000, 250_000, 3
_DAMAGED = (
    *(OSError, ValueError, TypeError, SyntaxError, EOFError, struct.error),
    *(RuntimeError, LookupError, ArithmeticError),
)
_PNG_METADATA = b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp"
# Fills what a window takes from beyond the image: the usual mean colour of photographs.
PADDING = 124, 116, 104

Pixels = NDArray[np.uint8]
Size = tuple[int, int]
Box = tuple[float, float, float, float]
Source = bytes | os.PathLike[str] | Image.Image | np.ndarray
MAP_SUFFIXES = ".png", ".npy"


class _Span(NamedTuple):
    """The part of a window's side that is inside the image: in pixels given, and the image's."""

    first: int
    length: int
    start: float
    end: float


class Window(NamedTuple):
    """A part of the upright image, in its pixels. It may reach beyond the edges."""

    x: float
    y: float
    half_width: float
    half_height: float

    def widened(self, factor: float) -> "Window":
        return Window(self.x, self.y, self.half_width * factor, self.half_height * factor)

    def within(self, size: Size) -> "Window":
        """Without what is beyond the edges."""
        centre, halves = np.array(self[:2]), np.array(self[2:])
        low, high = np.maximum(centre - halves, 0), np.minimum(centre + halves, size)
        return Window(*((low + high) / 2).tolist(), *((high - low) / 2).tolist())


class Photo:
    """An image whose header has been read and checked. Its pixels wait for `pixels`."""

    def __init__(self, source: Source) -> None:
        with readable():
            self._source = Path(source).read_bytes() if isinstance(source, os.PathLike) else source
            self._image = image = _open(self._source)
            self.format = str(image.format).lower().replace("mpo", "jpeg")
            self.area = image.width * image.height
            self._decoder = decoder_of(image) if isinstance(self._source, bytes) else IN_ROWS
        size = f"{image.width:,} x {image.height:,} pixels"
        if not 0 < self.area <= self._decoder.most_pixels:
            raise DemurError(too_large(size, self._decoder))
        if max(image.size) > LONGEST_SIDE:
            raise DemurError(f"the image has {size}, and a side's limit is {LONGEST_SIDE:,}")

    @functools.cached_property
    def _orientation(self) -> int:
        with readable():
            content = self._source
            if self.format == "tiff":
                # Pillow turns it upright by itself.
                return 1
            if self.format != "png" or not isinstance(content, bytes) or "exif" in self._image.info:
                return orientation_of(self._image)
            # A PNG may keep its orientation after its pixels, where only decoding reaches it.
            if not any(mark in content for mark in _PNG_METADATA):
                return 1
            with self._decoded(_open(content)) as image:
                return orientation_of(image)

    def upright_size(self) -> Size:
        width, height = self._image.size
        return (height, width) if self._orientation in TURNED else (width, height)

    def whole(self, width: int, height: int) -> Pixels:
        across, down = self.upright_size()
        return self.pixels(Window(across / 2, down / 2, across / 2, down / 2), height, width)

    def picture(self, window: Window, side: float) -> Pixels:
        """In the window's shape, with this many pixels on the longer side."""
        width, height = (max(1, round(side * half / max(window[2:]))) for half in window[2:])
        return self.pixels(window, height, width)

    def pixels(self, window: Window, height: int, width: int, exact: bool = False) -> Pixels:
        """[height, width, 3]. Call it once. If `exact`, a large image is shrunk by no shortcut."""
        size, image, shrunk = self.upright_size(), self._image, 1.0
        across, down = map(_span, window[:2], window[2:], size, (width, height))
        # The window is turned to the stored image, since a turned copy would double the memory.
        x, y = (down, across) if self._orientation in TURNED else (across, down)
        (left, right), (top, bottom) = (
            (extent - span.end, extent - span.start) if self._orientation in mirrored else span[2:]
            for span, extent, mirrored in zip((x, y), image.size, MIRRORED, strict=True)
        )
        needed = max(width / window.half_width, height / window.half_height)
        canvas = Image.new("RGB", (width, height), PADDING)
        with readable():
            # JPEG can decode at a half to an eighth of its size. This keeps twice what is needed.
            if isinstance(self._source, bytes) and needed <= 0.5 and not exact:
                stored_width = image.width
                least = math.ceil(image.width * needed), math.ceil(image.height * needed)
                if drafted := image.draft(None, least):
                    shrunk = drafted[1][2] / stored_width
            with self._decoded(image):
                if min(x.length, y.length) <= 0:
                    return np.asarray(canvas)
                box = left * shrunk, top * shrunk, right * shrunk, bottom * shrunk
                part = _resized(image, box, (x.length, y.length), exact)
        if self._orientation != 1:
            part = part.transpose(TO_UPRIGHT[self._orientation])
        canvas.paste(part, (across.first, down.first))
        return np.asarray(canvas)

    @contextlib.contextmanager
    def _decoded(self, image: Image.Image) -> Iterator[Image.Image]:
        with _DECODING.share(4 * image.width * image.height + self._decoder.bytes_for(self.area)):
            try:
                image.load()
                yield image
            finally:
                if image is not self._source:
                    image.close()
                    # The decoders of WebP and AVIF keep copies of the pixels.
                    vars(image).pop("_decoder", None)


@contextlib.contextmanager
def readable() -> Iterator[None]:
    """Pillow's many exceptions for a bad file, as one that says what to do."""
    try:
        yield
    except DemurError:
        raise
    except UnidentifiedImageError:
        raise DemurError(f"it is not a whole {FORMAT_NAMES} image") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise DemurError(too_large("too many pixels")) from None
    except _DAMAGED as error:
        if isinstance(error, OSError) and error.filename:
            raise DemurError(f"cannot open {error.filename}: {error.strerror}") from None
        raise DemurError(f"the image is damaged or cut short ({error})") from None


def data_uri(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "JPEG", quality=92)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def _open(source: bytes | Image.Image | np.ndarray) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray):
        if source.dtype not in (np.uint8, np.uint16) or source.shape[2:] not in [(), (3,), (4,)]:
            raise DemurError(
                f"an image array must be uint8 [height, width, 3], not {source.dtype} "
                f"{list(source.shape)}"
            )
        return Image.fromarray(source)
    return open_still(source)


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


def _span(centre: float, half: float, extent: int, count: int) -> _Span:
    start, step = centre - half, 2 * half / count
    first = max(0, math.ceil(-start / step - 1e-6))
    stop = min(count, math.floor((extent - start) / step + 1e-6))
    ends = max(0, start + first * step), min(extent, start + stop * step)
    return _Span(first, stop - first, *ends)


def _resized(image: Image.Image, box: Box, size: Size, exact: bool) -> Image.Image:
    is_plain = image.mode == "RGB" and not image.has_transparency_data
    if not is_plain and image.width * image.height > MOST_CONVERTED:
        image, box = _converted_in_strips(image, box, size)
    gap = None if exact else REDUCING_GAP
    return _as_rgb(image).resize(size, Image.Resampling.BILINEAR, box, reducing_gap=gap)


def _converted_in_strips(image: Image.Image, box: Box, size: Size) -> tuple[Image.Image, Box]:
    """What lies in and around the box, reduced as it is converted, and where the box is in that."""
    steps = (box[2] - box[0]) / size[0], (box[3] - box[1]) / size[1]
    x_by, y_by = (max(1, int(step / REDUCING_GAP)) for step in steps)
    left, top = (max(0, int(box[at] - steps[at] - 1)) for at in (0, 1))
    right, bottom = (min(image.size[at], int(box[at + 2] + steps[at] + 2)) for at in (0, 1))
    reduced = Image.new("RGB", (math.ceil((right - left) / x_by), math.ceil((bottom - top) / y_by)))
    rows = y_by * math.ceil(STRIP_PIXELS / (right - left) / y_by)
    for start in range(top, bottom, rows):
        strip = _as_rgb(image.crop((left, start, right, min(start + rows, bottom))))
        reduced.paste(strip.reduce((x_by, y_by)), (0, (start - top) // y_by))
    x0, y0, x1, y1 = box
    return reduced, ((x0 - left) / x_by, (y0 - top) / y_by, (x1 - left) / x_by, (y1 - top) / y_by)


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
    if (area := image.width * image.height) > MAP.most_pixels or max(image.size) > LONGEST_SIDE:
        raise DemurError(too_large(f"{image.width:,} x {image.height:,} pixels", MAP))
    with _DECODING.share((4 + MAP.spare) * area):
        image.load()
        if (orientation := orientation_of(image)) != 1:
            image = image.transpose(TO_UPRIGHT[orientation])
        image = image.convert("RGB") if image.mode in ("P", "LA", "RGBA") else image
        stored = np.asarray(image)
        is_grey = stored.ndim == 3 and not np.ptp(stored, axis=2).any()
        return stored[..., 0].copy() if is_grey else stored
