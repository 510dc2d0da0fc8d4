"""Which way up an image is stored."""

import struct

from PIL import ExifTags, Image

from demur.errors import DemurError

_TAG, _ENTRY_BYTES = ExifTags.Base.Orientation, 12
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_INTEGER_TYPES, _KNOWN_TYPES = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}, {*range(1, 14), 129}
_DAMAGED = "its EXIF data is damaged, so which way is up is unknown; save it again, upright"

TURNED = 5, 6, 7, 8
"""These are stored with their width and height swapped."""
MIRRORED = (2, 3, 7, 8), (3, 4, 6, 7)
"""For the stored x and y axes: the orientations in which it runs backwards."""
TO_UPRIGHT = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), start=2))


def orientation_of(image: Image.Image) -> int:
    """From 1 to 8, as EXIF numbers them."""
    exif = bytes(image.info.get("exif") or b"").replace(b"Exif\0\0", b"", 2)
    # Without an entry in EXIF, Pillow also looks in XMP.
    found = _entry(exif) if exif else None
    orientation = image.getexif().get(_TAG, 1) if found is None else found
    if orientation not in range(9):
        raise DemurError(_DAMAGED)
    # Many phones write 0 for a picture that needs no turning.
    return int(orientation) or 1


def _entry(exif: bytes) -> int | None:
    """Pillow stops at the first damaged entry, and then says that there is no orientation."""
    try:
        order = _BYTE_ORDERS[exif[:2]]
        (start,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, start)
        is_whole = start >= 8 and (count > 0 or len(exif) <= start + 8)
        for at in range(start + 2, start + 2 + count * _ENTRY_BYTES, _ENTRY_BYTES):
            tag, kind, _, value = struct.unpack_from(order + "HHI4s", exif, at)
            if tag == _TAG:
                return int(struct.unpack_from(order + _INTEGER_TYPES[kind], value)[0])
            is_whole &= kind in _KNOWN_TYPES
    except (KeyError, struct.error):
        is_whole = False
    if not is_whole:
        raise DemurError(_DAMAGED)
    return None
