"""Splits a call's rows into request bodies, each within all the service's limits."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from demur.client.described import Described
from demur.client.packed import PackedRequest
from demur.errors import DemurError
from demur.inputs.base import Json, Matrix, Outgoing
from demur.inputs.columns import Problem
from demur.inputs.instances import KEY, sendable
from demur.query import Query

# Room in a body for what surrounds the instances, and for a row's position or its lack of a key.
ENVELOPE_BYTES, POSITION_BYTES = 4_096, 16
# A matrix is cheap to read, so its requests after the first are this much larger.
MATRIX_GROWTH = 10
encode = msgspec.json.Encoder(enc_hook=lambda value: value.tolist()).encode


class Chunk(NamedTuple):
    rows: range
    body: bytes


class Chunker:
    def __init__(
        self, model: Described, outgoing: Outgoing, parameters: Json, query: Query | None
    ) -> None:
        self._model, self._outgoing, self._parameters = model, outgoing, parameters
        self._room, self._most = model.max_body_bytes - ENVELOPE_BYTES, model.max_instances
        if query is not None:
            self._parameters = parameters | {k: v for k, v in vars(query).items() if v is not None}
            values = model.layout.count * len(model.targets)
            self._most = min(self._most, max(1, query.most_instances(values)))
        self._usual = min(self._most, model.input.instances_per_request)
        keys = list(outgoing.keys)
        self._keys = None if keys.count(None) == len(keys) else list(map(plain_key, keys))

    def __iter__(self) -> Iterator[Chunk]:
        matrix = self._outgoing.matrix if self._model.packed else None
        for chunk in self._of_instances() if matrix is None else self._of_matrix(matrix):
            # A file's fault shows only once the file has been opened.
            if self._parameters["on_invalid"] == "error" and self._outgoing.problems:
                row, problem = min(self._outgoing.problems.items())
                raise DemurError(problem.at(f"instance {row}"))
            yield chunk

    def _of_instances(self) -> Iterator[Chunk]:
        instances: list[Any] = []
        start, size, share = 0, 0, 0.0
        for row, instance in enumerate(self._outgoing.instances):
            if not self._model.packed and self._keys and self._keys[row] is not None:
                instance.setdefault(KEY, self._keys[row])
            key_size = len(encode(self._keys[row])) if self._keys else 0
            encoded = self._encoded(row, instance, key_size)
            its_size = len(encoded) + key_size + 2
            its_share = self._model.input.share_of_request(instance)
            is_full = len(instances) == self._usual or size + its_size > self._room
            if instances and (is_full or share + its_share > 1):
                yield self._chunk(range(start, row), instances)
                instances, start, size, share = [], row, 0, 0.0
            instances.append(encoded)
            size, share = size + its_size, share + its_share
        if instances:
            yield self._chunk(range(start, start + len(instances)), instances)

    def _of_matrix(self, matrix: Matrix) -> Iterator[Chunk]:
        values, count = matrix.values, len(matrix.values)
        # In base64, three bytes take four.
        sizes = np.full(count, math.ceil(values[:1].nbytes * 4 / 3))
        if self._keys:
            sizes += np.fromiter((len(encode(key)) + 1 for key in self._keys), int, count)
        odd = {row: self._encoded(row, each, sizes[row]) for row, each in matrix.odd.items()}
        odd_rows = np.array(sorted(odd), int)
        sizes[odd_rows] += np.array([len(odd[row]) + POSITION_BYTES for row in sorted(odd)], int)
        ends, start, most = sizes.cumsum(), 0, self._usual
        while start < count:
            fitting = int(ends.searchsorted(ends[start] - sizes[start] + self._room, "right"))
            stop = max(start + 1, min(fitting, start + most))
            inside = odd_rows[slice(*odd_rows.searchsorted([start, stop]))].tolist()
            yield self._chunk(
                range(start, stop),
                [odd[row] for row in inside],
                values[start:stop].astype("<f8", copy=False).tobytes(),
                [row - start for row in inside],
            )
            start, most = stop, min(self._most, MATRIX_GROWTH * self._usual)

    def _encoded(self, row: int, instance: Json, other_bytes: int) -> msgspec.Raw:
        if len(encoded := encode(instance)) + other_bytes > self._room:
            problem = Problem(None, f"it is over the service's limit of {self._room:,} bytes")
            self._outgoing.problems[row], encoded = problem, encode({"unreadable": str(problem)})
        return msgspec.Raw(encoded)

    def _chunk(
        self,
        rows: range,
        instances: list[Any],
        matrix: bytes | None = None,
        positions: Sequence[int] = (),
    ) -> Chunk:
        if not self._model.packed:
            return Chunk(rows, encode({"instances": instances, "parameters": self._parameters}))
        version, keys = self._model.version, self._keys and self._keys[rows.start : rows.stop]
        request = PackedRequest(version, instances, matrix, list(positions), keys, self._parameters)
        return Chunk(rows, encode(request))


def plain_key(key: Any) -> str | None:
    """A whole number is the same key in a column of floats."""
    if key is None or (isinstance(key, float) and math.isnan(key)):
        return None
    return sendable(str(int(key) if isinstance(key, float) and key.is_integer() else key))
