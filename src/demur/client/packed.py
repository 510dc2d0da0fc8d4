"""What a `Client` and the service exchange: arrays as bytes, so that no row is an object."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from demur.outputs.layouts import Layout
from demur.policy import INVALID, REASONS
from demur.predictions import COVARIANCES, NUMBERS, PER_TARGET, QUERIED, Predictions

MEDIA_TYPE = "application/vnd.demur.packed"
"""The request's Content-Type. The request is JSON, and the reply is MessagePack."""
OTHER_VERSION = 412
"""The status when the request is for another version than the one that is served."""


class PackedRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    version: str
    instances: list[Any]
    matrix: bytes | None = None
    """A table's rows as that version reads them, in little-endian float64."""
    positions: list[int] = msgspec.field(default_factory=list)
    """With a matrix: the rows that it cannot hold, which `instances` gives instead."""
    keys: list[str | None] | None = None
    parameters: dict[str, Any] | None = None


class PackedReply(msgspec.Struct, omit_defaults=True, gc=False):
    version: str
    certified: bool
    reasons: Sequence[str | None]
    codes: bytes
    """A position in `reasons` for each row."""
    arrays: dict[str, tuple[tuple[int, ...], memoryview]]
    """The shape and the little-endian float64 values of each field."""
    causes: dict[int, list[str]]
    details: dict[int, str]
    review_ids: dict[int, str]
    adjustment: str | None = None
    doubtful: bytes | None = None
    """A byte for each joint of each row."""


def pack(result: Predictions, version: str, certified: bool, review_ids: dict[int, str]) -> bytes:
    arrays = {
        name: (values.shape, np.ascontiguousarray(values, "<f8").data)
        for name in (*NUMBERS, "mean", *QUERIED)
        if (values := getattr(result, name)) is not None
    }
    by_row = result.causes, result.details, review_ids, result.adjustment
    reply = PackedReply(version, certified, REASONS, result.codes.tobytes(), arrays, *by_row)
    if result.doubtful is not None:
        reply.doubtful = result.doubtful.tobytes()
    return msgspec.msgpack.encode(reply)


def unpack(content: bytes, targets: Sequence[str], layout: Layout) -> Predictions:
    """Its arrays are read-only views of `content`."""
    reply = msgspec.msgpack.decode(content, type=PackedReply)
    numbers: dict[str, Any] = dict.fromkeys((*PER_TARGET, *COVARIANCES))
    for name, (shape, values) in reply.arrays.items():
        numbers[name] = np.frombuffer(values, "<f8").reshape(shape)
    if reply.doubtful is not None:
        numbers["doubtful"] = np.frombuffer(reply.doubtful, bool).reshape(-1, layout.count)
    # A reason that only a newer service knows is still a deferral.
    known = [REASONS.index(reason) if reason in REASONS else INVALID for reason in reply.reasons]
    return Predictions(
        targets,
        codes=np.array(known, np.uint8)[np.frombuffer(reply.codes, np.uint8)],
        causes=reply.causes,
        details=reply.details,
        certified=reply.certified,
        layout=layout,
        review_ids=reply.review_ids,
        version=reply.version,
        adjustment=reply.adjustment,
        **numbers,
    )
