"""How many pixels an AVIF file really holds.

The decoder takes each frame at the size that the frame itself states, and only then scales it to
the size in the file's header. So the header does not bound its memory.
"""

from collections.abc import Iterator

from demur.errors import DemurError

_SEQUENCE_HEADER, _FRAMES = 1, (3, 6)
# Boxes, items, extents and units of all kinds, so that reading them is quick.
MOST_PARTS = 20_000


class _Bits:
    def __init__(self, content: memoryview) -> None:
        self.content, self.at = content, 0

    def take(self, count: int) -> int:
        first, self.at = self.at // 8, self.at + count
        if (stop := -(-self.at // 8)) > len(self.content):
            raise EOFError("it ends inside a header")
        return int.from_bytes(self.content[first:stop]) >> (-self.at % 8) & ((1 << count) - 1)

    def part(self, size: int) -> memoryview:
        """The next `size` bytes."""
        first, self.at = self.at // 8, self.at + 8 * size
        return self.content[first : first + size]

    @property
    def bytes_left(self) -> int:
        return len(self.content) - self.at // 8


class Frames:
    def __init__(self, content: bytes) -> None:
        self._content, self._parts, self._bytes = memoryview(content), 0, 0
        self._top = self._boxes(self._content)
        self.is_animation = b"moov" in self._top

    def pixels(self) -> int:
        """Of all its AV1 frames together: colour, transparency, tiles and previews."""
        meta = self._boxes(self._top[b"meta"][4:])
        items = self._av1_items(_Bits(meta[b"iinf"]))
        total = 0
        for coded in self._located(items, _Bits(meta[b"iloc"]), meta.get(b"idat")):
            area = 0
            for kind, unit in self._units(_Bits(coded)):
                if kind == _SEQUENCE_HEADER:
                    area = max(area, _largest_frame(_Bits(unit)))
                elif kind in _FRAMES:
                    if not area:
                        raise ValueError("a frame has no sequence header")
                    total += area
        return total

    def _count(self, parts: int = 1, size: int = 0) -> None:
        self._parts, self._bytes = self._parts + parts, self._bytes + size
        if self._parts > MOST_PARTS or self._bytes > 4 * len(self._content):
            raise DemurError("this AVIF has too many parts; save it again")

    def _each_box(self, bits: _Bits) -> Iterator[tuple[bytes, memoryview]]:
        while bits.bytes_left >= 8:
            self._count()
            size, name = bits.take(32), bytes(bits.part(4))
            size = bits.take(64) - 16 if size == 1 else size - 8 if size else bits.bytes_left
            if size < 0:
                raise ValueError("a box is smaller than its header")
            yield name, bits.part(size)

    def _boxes(self, content: memoryview) -> dict[bytes, memoryview]:
        return dict(reversed(list(self._each_box(_Bits(content)))))

    def _av1_items(self, bits: _Bits) -> set[int]:
        bits.take(32 if bits.take(32) >> 24 else 16)
        items = set()
        for entry in (_Bits(box) for _, box in self._each_box(bits)):
            item, _ = entry.take(32 if entry.take(32) >> 24 > 2 else 16), entry.take(16)
            items |= {item} if bytes(entry.part(4)) == b"av01" else set()
        return items

    def _located(
        self, items: set[int], bits: _Bits, inner: memoryview | None
    ) -> Iterator[memoryview]:
        version = bits.take(32) >> 24
        offset_bits, length_bits, base_bits, index_bits = (8 * bits.take(4) for _ in range(4))
        id_bits = 32 if version > 1 else 16
        for _ in range(bits.take(id_bits)):
            item, method = bits.take(id_bits), bits.take(16 * bool(version)) & 15
            _, base, count = bits.take(16), bits.take(base_bits), bits.take(16)
            self._count(1 + count)
            source, extents = inner if method and inner else self._content, []
            for _ in range(count):
                bits.take(index_bits * bool(version))
                start, length = base + bits.take(offset_bits), bits.take(length_bits)
                extents.append(source[start : start + length if length else None])
            # The decoder copies the extents of any item, and many may cover the same bytes.
            self._count(0, sum(map(len, extents)))
            if item in items:
                yield memoryview(b"".join(extents))

    def _units(self, bits: _Bits) -> Iterator[tuple[int, memoryview]]:
        while bits.bytes_left > 0:
            self._count()
            kind, is_extended, has_size, _ = bits.take(5) & 15, *map(bits.take, (1, 1, 1))
            bits.take(8 * is_extended)
            size = 0 if has_size else bits.bytes_left
            for shift in range(0, 56 * has_size, 7):
                goes_on, size = bits.take(1), size | bits.take(7) << shift
                if not goes_on:
                    break
            yield kind, bits.part(size)


def _largest_frame(bits: _Bits) -> int:
    """From a sequence header, as section 5.5 of the AV1 specification lays it out."""
    is_reduced = bits.take(5) & 1
    if is_reduced:
        bits.take(5)
    else:
        if bits.take(1):
            raise DemurError("this AVIF is timed as a video is; save it again as a still image")
        has_delays = bits.take(1)
        for _ in range(bits.take(5) + 1):
            bits.take(12)
            bits.take(int(bits.take(5) > 7))
            bits.take(4 * bits.take(has_delays))
    width_bits, height_bits = bits.take(4) + 1, bits.take(4) + 1
    if is_reduced:
        return (bits.take(width_bits) + 1) * (bits.take(height_bits) + 1)
    # Here a frame may state any size that these bits hold.
    return 1 << (width_bits + height_bits)
