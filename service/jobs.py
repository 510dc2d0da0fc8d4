"""A predict request on its way through the service, whatever route or protocol it came by."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Protocol

import msgspec
import numpy as np

from demur.arrays import Floats
from demur.inputs.columns import Problem, Rows
from demur.policy import Limits
from demur.predictions import Answer, Predictions
from demur.query import HIGHEST_LEVEL, HIGHEST_QUANTILE, LOWEST_QUANTILE, MOST_QUANTILES, Query
from demur.service.errors import RequestError, status_of

Headers = Mapping[bytes, bytes]
"""Names are in lower case."""
LONGEST_KEY = 200


class Reply(msgspec.Struct, gc=False):
    status: int
    body: bytes
    headers: tuple[tuple[bytes, bytes], ...] = ((b"content-type", b"application/json"),)


def error_reply(error: RequestError) -> Reply:
    # A lone surrogate from a request's JSON has no UTF-8 form.
    message = str(error).encode(errors="replace").decode()
    reply = Reply(status_of(error), msgspec.json.encode({"error": message}))
    if reply.status in (429, 503):
        reply.headers += ((b"retry-after", b"1"),)
    elif reply.status == 401:
        reply.headers += ((b"www-authenticate", b"Bearer"),)
    return reply


class Caller(Protocol):
    request_id: bytes

    def has_left(self) -> bool: ...

    def reply(self, reply: Reply) -> None: ...


_LEVEL = msgspec.Meta(description=f"Coverage of `lower` and `upper`: above 0, to {HIGHEST_LEVEL}.")
_QUANTILES = msgspec.Meta(
    description=f"Up to {MOST_QUANTILES} levels, from {LOWEST_QUANTILE} to {HIGHEST_QUANTILE}."
)
_ABOVE = msgspec.Meta(description="Adds `probability_above`: one value, or values by target.")


class Parameters(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """The three limits can only defer more than the model's policy does."""

    max_aleatoric: float | dict[str, float] | None = None
    max_epistemic: float | dict[str, float] | None = None
    max_uncertainty: float | dict[str, float] | None = None
    on_invalid: Literal["error", "defer"] = "error"
    dry_run: bool = False
    level: Annotated[float | None, _LEVEL] = None
    quantiles: Annotated[list[float] | float | None, _QUANTILES] = None
    above: Annotated[float | dict[str, float] | None, _ABOVE] = None


class Decoded(msgspec.Struct, gc=False):
    rows: int
    values: list[float] | np.ndarray
    """One row after another, or as in `Rows`."""
    problems: dict[int, Problem]
    parameters: Parameters | None
    context: Any = None
    """Whatever else the codec needs to write the reply."""
    windows: Floats | None = None
    limits: Limits | None = None
    review_ids: dict[int, str] | None = None
    query: Query | None = None
    keys: list[str | None] | None = None
    """The caller's names for the rows."""
    content: bytes | None = None
    """Stands for the body in telling a retry, where the body alone would not."""

    @classmethod
    def of(
        cls,
        rows: Rows,
        parameters: Parameters | None,
        context: Any = None,
        keys: list[str | None] | None = None,
    ) -> "Decoded":
        read = len(rows.values), rows.values, rows.problems
        return cls(*read, parameters, context, rows.windows, keys=keys)


def key_text(key: object) -> str | None:
    """7, 7.0 and "7" are one key. One that a database could not hold or index becomes its hash."""
    if key is None:
        return None
    key = int(key) if isinstance(key, float) and key.is_integer() else key
    text = str(key) if type(key) in (str, int) else json.dumps(key, sort_keys=True)
    if len(text) <= LONGEST_KEY and text.isprintable():
        return text
    return "sha256:" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


class StoredInstance(msgspec.Struct, gc=False):
    instance: str
    """JSON, without the image."""
    image: bytes | None = None


class Codec(Protocol):
    """One wire format, for one model."""

    def decode(self, headers: Headers, body: bytes) -> Decoded: ...

    def encode(self, request: Decoded, result: "Results", start: int, stop: int) -> Reply: ...

    def stored(self, headers: Headers, body: bytes, rows: Sequence[int]) -> list[StoredInstance]:
        """Some instances of a request that has been decoded before."""
        ...


class Results:
    """A batch's predictions. Their answers are built once, and only if a codec wants them."""

    __slots__ = ("_answers", "predictions")

    def __init__(self, predictions: Predictions) -> None:
        self.predictions = predictions
        self._answers: list[Answer] | None = None

    def answers(self) -> list[Answer]:
        if self._answers is None:
            self._answers = self.predictions.answers()
        return self._answers


class NewCase(msgspec.Struct, array_like=True, gc=False):
    """For the review queue. `instance` and `answer` are JSON."""

    id: str
    model: str
    version: str
    created: float
    key: str | None
    deferred: bool
    audit: bool
    instance: str
    answer: str
    uncertainty: float = 0
    """Of a deferred case: half its interval, as a geometric mean if it has several."""


class NewPrediction(msgspec.Struct, array_like=True, gc=False):
    """For its outcome to find. Until it is stored, `number` and `audit` are steps in the counts."""

    number: int
    audit: int | None
    key: str
    created: float
    reason: str | None
    adjustment: str | None
    numbers: msgspec.Raw | None


class Job(msgspec.Struct, gc=False):
    codec: Codec
    headers: Headers
    body: bytes
    caller: Caller
    arrived: float
    request: Decoded | None = None
    reply: Reply | None = None
    cases: list[NewCase] | None = None
    """If any is deferred, these must be committed before the reply is sent."""
    images: dict[str, bytes] | None = None
    kept: list[NewPrediction] | None = None
