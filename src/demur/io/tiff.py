"""Checks a TIFF file's directories before Pillow turns their numbers into Python objects."""

import struct
from typing import Any

from demur.errors import DemurError

PREFIXES = b"II*\0", b"MM\0*", b"II+\0"
# Enough for the place and the size of each strip, with a strip for each row of the tallest image.
MOST_NUMBERS, MOST_ENTRIES = 150_000, 2_000
_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101
_SUBDIRECTORIES = 34_665, 34_853, 40_965
# These types stay bytes, unless the tag is a baseline one, which may describe the pixels.
_BYTE_TYPES, _DESCRIPTION, _LAST_BASELINE = (1, 2, 7), 270, 532
_KNOWN_TYPES = *range(1, 14), 16
_INTEGERS = {1: "B", 3: "H", 4: "I", 13: "I", 16: "Q"}


class Directories:
    def __init__(self, content: bytes) -> None:
        self._content, self._order = content, "<" if content.startswith(b"II") else ">"
        self._word, self._count = ("Q", "Q") if b"+" in content[2:4] else ("I", "H")
        self._numbers = self._entries = self._bytes = 0

    def has_more_pages(self) -> bool:
        """Previews and masks are no pages. Raises if the first cannot be read safely."""
        (start,) = self._unpack(self._word, struct.calcsize(self._word))
        values, following = self._read(start)
        if values.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:
            raise DemurError(
                "its first image is only a preview, as in a raw photo; save it as JPEG"
            )
        if not following:
            return False
        return not self._read(following)[0].get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK

    def _read(self, start: int, depth: int = 0) -> tuple[dict[int, int], int]:
        """The tags that hold one integer, and where the next directory is."""
        (count,) = self._unpack(self._count, start)
        entry = f"HH{self._word}{struct.calcsize(self._word)}s"
        first, size = start + struct.calcsize(self._count), struct.calcsize("<" + entry)
        self._entries += count
        self._check()
        values, seen = {}, set()
        for at in range(first, first + count * size, size):
            tag, kind, length, value = self._unpack(entry, at)
            if tag <= _LAST_BASELINE and not depth and (tag in seen or kind not in _KNOWN_TYPES):
                # Pillow would skip it, and libtiff might decode by it.
                raise ValueError(f"its tag {tag} is repeated, or of an unknown type")
            seen.add(tag)
            if kind not in _BYTE_TYPES or _DESCRIPTION != tag <= _LAST_BASELINE:
                self._numbers += length
            else:
                self._bytes += length
            if length == 1 and kind in _INTEGERS:
                (values[tag],) = struct.unpack_from(self._order + _INTEGERS[kind], value)
            if tag in _SUBDIRECTORIES and depth < 2:
                self._read(values.get(tag, len(self._content)), depth + 1)
        self._check()
        return values, 0 if depth else self._unpack(self._word, first + count * size)[0]

    def _check(self) -> None:
        if self._entries > MOST_ENTRIES or self._numbers > MOST_NUMBERS:
            raise DemurError("this TIFF has too many tags, strips or tiles; save it again")
        if self._bytes > len(self._content):
            raise ValueError("its tags are larger than the file")

    def _unpack(self, form: str, at: int) -> tuple[Any, ...]:
        return struct.unpack_from(self._order + form, self._content, at)
