"""Tensors of the Open Inference Protocol, as JSON or as little-endian bytes."""

import itertools
import math
import struct
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from demur.errors import listed, quoted
from demur.service.errors import HttpError

Size = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
DTYPES = {
    "BOOL": np.dtype("?"),
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
_LENGTH = struct.Struct("<I")


class TensorParameters(msgspec.Struct, omit_defaults=True, gc=False):
    binary_data_size: Size | None = None
    binary_data: bool | None = None


class Tensor(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    shape: Annotated[list[Size], msgspec.Meta(min_length=1, max_length=8)]
    datatype: str
    data: list[Any] | None = None
    parameters: TensorParameters | None = None

    @property
    def binary_size(self) -> int | None:
        return self.parameters.binary_data_size if self.parameters else None

    def refusal(self, why: str) -> HttpError:
        return HttpError(422, f"input {quoted(self.name)}: {why}")

    def cells(self, binary: memoryview, as_text: bool = True) -> np.ndarray | list[Any]:
        """The elements in row-major order: an array for binary numbers, and otherwise a list."""
        count = math.prod(self.shape)
        if self.datatype != "BYTES" and self.datatype not in DTYPES:
            raise self.refusal(f"the datatype must be one of {listed([*DTYPES, 'BYTES'], 20)}")
        if self.binary_size is None:
            cells = self._json_cells()
        elif self.datatype == "BYTES":
            cells = self._strings(binary, count, as_text)
        elif len(binary) == count * DTYPES[self.datatype].itemsize:
            return np.frombuffer(binary, DTYPES[self.datatype])
        else:
            raise self.refusal(f"{len(binary)} bytes do not make {self.datatype} {self.shape}")
        if len(cells) != count:
            raise self.refusal(f"its data does not have the shape {self.shape}")
        return cells

    def _json_cells(self) -> list[Any]:
        if self.data is None:
            raise self.refusal("it has neither data nor parameters.binary_data_size")
        cells = self.data
        for size in self.shape[1:]:
            if cells and isinstance(cells[0], list):
                if any(not isinstance(row, list) or len(row) != size for row in cells):
                    raise self.refusal(f"its data does not have the shape {self.shape}")
                cells = list(itertools.chain.from_iterable(cells))
        return cells

    def _strings(self, binary: memoryview, count: int, as_text: bool) -> list[Any]:
        strings: list[Any] = []
        at = 0
        try:
            while at < len(binary) and len(strings) <= count:
                start = at + _LENGTH.size
                at = start + _LENGTH.unpack_from(binary, at)[0]
                strings.append(
                    str(binary[start:at], "utf-8") if as_text else bytes(binary[start:at])
                )
        except (struct.error, UnicodeError):
            at = -1
        if at != len(binary):
            raise self.refusal(f"its bytes are not {count} length-prefixed UTF-8 strings")
        return strings


def pack_string(text: str) -> bytes:
    content = text.encode(errors="replace")
    return _LENGTH.pack(len(content)) + content


def pack_strings(count: int, texts: Mapping[int, str]) -> bytes:
    """`count` strings, all empty but for those given by position."""
    parts = [pack_string("")] * count
    packed = {text: pack_string(text) for text in set(texts.values())}
    for at, text in texts.items():
        parts[at] = packed[text]
    return b"".join(parts)
