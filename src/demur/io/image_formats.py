"""The image formats that demur reads, and how much memory each takes to decode."""

import io
import os
import re
import struct
from typing import Any, NamedTuple

from PIL import Image
from PIL import TiffImagePlugin as tags

from demur.errors import DemurError
from demur.io import avif, tiff

FORMAT_NAMES = "JPEG, PNG, WebP, AVIF, BMP or TIFF"
SEND_FRAMES = "send its frames as separate JPEG or PNG images"
_AVIF = re.compile(rb".{4}ftyp(avi[fs]|m[is]f1)", re.DOTALL)
# MP4 and QuickTime, Matroska and WebM, and AVI.
_VIDEO = re.compile(rb".{4}ftyp(iso|mp4|qt|M4V|3g|avc1)|\x1aE\xdf\xa3|RIFF.{4}AVI ", re.DOTALL)
# A compressed TIFF is decoded a strip or a tile at a time.
SMALL_STRIP_PIXELS = 2_000_000
# Of colour and transparency together. Some headers give sides only as powers of two.
MOST_AVIF_FRAME_PIXELS = 4_096**2
_CODED = "demur.coded_pixels"


class Decoder(NamedTuple):
    """Each limit keeps one image within the memory, or the time, for decoding."""

    most_pixels: int
    spare: int
    """Bytes that it needs for each pixel, beside the image's own four."""
    words: str = ""
    least_bytes: int = 0
    """What it needs beside the image, however small that is."""

    def bytes_for(self, pixels: int) -> int:
        return max(self.spare * pixels, self.least_bytes)


IN_ROWS = Decoder(64_000_000, 0)
IN_PASSES = Decoder(25_000_000, 8, " for a progressive JPEG")
WEBP = Decoder(17_000_000, 16, " for WebP")
AVIF = Decoder(13_000_000, 24, " for AVIF")
TIFF = Decoder(25_000_000, 8, " for TIFF")
TIFF_AT_ONCE = Decoder(13_000_000, 20, " for a TIFF that is compressed in large strips or tiles")
RUN_LENGTH = Decoder(4_000_000, 0, " for a compressed BMP")
MAP = Decoder(25_000_000, 10, " for a depth map")


def open_still(content: bytes) -> Image.Image:
    """Reads only the header. Of several frames, the first alone would be a misleading answer."""
    if content.startswith(b"GIF8"):
        raise DemurError(f"it is a GIF; {SEND_FRAMES}")
    if _VIDEO.match(content):
        raise DemurError(f"it is a video; {SEND_FRAMES}")
    # Pillow takes more files for these two formats than the checks here understand.
    formats, coded = ["JPEG", "PNG", "WEBP", "BMP"], 0
    if content.startswith(tiff.PREFIXES):
        if tiff.Directories(content).has_more_pages():
            raise DemurError(f"it is a TIFF of several pages; {SEND_FRAMES}")
        formats = ["TIFF"]
    elif _AVIF.match(content):
        if (frames := avif.Frames(content)).is_animation:
            raise DemurError(f"it is an animation; {SEND_FRAMES}")
        formats, coded = ["AVIF"], frames.pixels()
    image = Image.open(io.BytesIO(content), formats=formats)
    # A phone's JPEG may hold more pictures, such as a depth map, and the first is the photo.
    if image.format in ("PNG", "WEBP") and getattr(image, "is_animated", False):
        raise DemurError(f"it is an animation; {SEND_FRAMES}")
    image.info[_CODED] = coded
    return image


def decoder_of(image: Any) -> Decoder:
    """Of a file that `open_still` has just opened."""
    match image.format:
        case "PNG":
            return IN_ROWS
        case "WEBP":
            return WEBP
        case "BMP":
            return RUN_LENGTH if image.tile[0].codec_name == "bmp_rle" else IN_ROWS
        case "AVIF":
            return _at_size_of(image, image.info[_CODED], MOST_AVIF_FRAME_PIXELS, AVIF)
        case "TIFF":
            return _tiff_decoder(image)
    # Opening stops after the first scan's header. With a scan for each colour, all are kept too.
    header = b"\xff\xda" + struct.pack(">HB", 6 + 2 * image.layers, image.layers)
    image.fp.seek(-8 - 2 * image.layers, os.SEEK_CUR)
    in_one_scan = image.fp.read(len(header)) == header and not image.info.get("progressive")
    return IN_ROWS if in_one_scan else IN_PASSES


def too_large(size: str, decoder: Decoder = IN_ROWS) -> str:
    limit = f"{decoder.most_pixels:,}{decoder.words}"
    return f"the image has {size}, and the limit is {limit}; scale it down"


def _tiff_decoder(image: tags.TiffImageFile) -> Decoder:
    tag: Any = image.tag_v2
    if image.mode in ("I", "F") or 12 in tag.get(tags.BITSPERSAMPLE, ()):
        raise DemurError("its pixels have no known brightness; save it with 8 or 16 unsigned bits")
    if image.info["compression"] == "raw":
        # Pillow would decode surplus strips over the earlier ones.
        if len({(tile.extents, tile.args) for tile in image.tile}) < len(image.tile):
            raise ValueError("it has more strips than its size takes")
        return TIFF
    width, height = tag[tags.IMAGEWIDTH], tag[tags.IMAGELENGTH]
    rows = min(int(tag.get(tags.ROWSPERSTRIP) or height), height)
    if tags.TILEWIDTH in tag or tags.TILELENGTH in tag:
        # Some colour spaces are read a whole row of tiles at once.
        width, rows = max(width, int(tag[tags.TILEWIDTH])), int(tag[tags.TILELENGTH])
    decoder = TIFF if width * rows <= SMALL_STRIP_PIXELS else TIFF_AT_ONCE
    return _at_size_of(image, width * rows, decoder.most_pixels, decoder)


def _at_size_of(image: Image.Image, pixels: int, most: int, decoder: Decoder) -> Decoder:
    """For a file whose decoder works on this many pixels, which may be more than the image's."""
    if pixels > most and (area := image.width * image.height) <= decoder.most_pixels:
        size = f"{pixels:,} pixels as it is stored, though it shows {area:,}"
        raise DemurError(f"the image has up to {size}; save it again, as JPEG or PNG")
    return decoder._replace(least_bytes=decoder.spare * pixels)
