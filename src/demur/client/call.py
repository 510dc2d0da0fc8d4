"""The requests of one call, which one version of the model must answer."""

import hashlib
import re
import uuid
from collections.abc import Iterable

import msgspec

from demur.client import packed
from demur.client.chunks import Chunk
from demur.client.described import Described, gathered, unanswered
from demur.client.transport import Connection, Refused, model_path
from demur.errors import DemurError, Unreachable
from demur.predictions import Predictions, PredictReply
from demur.query import Query
from demur.runtime.threads import ahead

# During a rollout, the next request may reach a replica that still has the call's version.
TRIES_FOR_A_VERSION = 8
_POSITION = re.compile(r"(?<=: instance )\d+")


class Swapped(Exception):
    """The service has another version than the one that it described."""


class Call:
    def __init__(
        self,
        connection: Connection,
        model: Described,
        query: Query | None,
        idempotency_key: str | None,
        part: str,
        defers: bool,
    ) -> None:
        """`part` tells apart the calls that share an idempotency key.

        If it `defers`, the rows that get no answer are deferred and nothing is raised.
        """
        self._connection, self._model, self._query, self._defers = connection, model, query, defers
        self._stem = hashlib.sha256((idempotency_key or uuid.uuid4().hex).encode()).hexdigest()[:32]
        self._part = part
        self._failure: Exception | None = None
        self.has_begun = False
        """Some rows have been answered."""

    def answers(self, chunks: Iterable[Chunk], count: int) -> Predictions:
        """The first request goes alone, and finds a swap or a wrong key before more is sent."""
        remaining = iter(chunks)
        if (first := next(remaining, None)) is None:
            return gathered([], self._model, self._query, self._model.version, False)
        parts = [self._answer(first)]
        if len(first.rows) < count:
            parts += ahead(self._answer, remaining)
        result = Predictions.join(parts)
        answered = [part.certified for part in parts if part.version]
        result.version = self._model.version if answered else None
        result.adjustment = parts[-1].adjustment
        result.certified = bool(answered) and all(answered)
        return result

    def _answer(self, chunk: Chunk) -> Predictions:
        if self._failure is None:
            try:
                return self._ask(chunk)
            except (DemurError, Swapped) as error:
                self._failure = error
        if not (self._defers and isinstance(self._failure, Unreachable)):
            raise self._failure
        return unanswered(str(self._failure), len(chunk.rows), self._model, self._query)

    def _ask(self, chunk: Chunk) -> Predictions:
        path = f"{model_path(self._model.name)}:predict"
        # Equal rows without keys, in two requests of one run, are two cases.
        offset = f"{self._part}+{chunk.rows.start}"
        headers = {"Idempotency-Key": self._stem, "Idempotency-Offset": offset}
        headers |= {"Content-Type": packed.MEDIA_TYPE} if self._model.packed else {}
        for _ in range(TRIES_FOR_A_VERSION if self.has_begun else 1):
            try:
                result: Predictions = self._connection.ask(path, chunk.body, headers, self._read)
            except Refused as error:
                if error.status == packed.OTHER_VERSION:
                    continue
                # The service counts from the start of the request.
                message = _POSITION.sub(lambda at: str(chunk.rows[int(at[0])]), str(error), 1)
                raise DemurError(message) from None
            if len(result) != len(chunk.rows):
                raise Unreachable(f"{self._connection.base} did not answer every instance")
            self.has_begun = True
            return result
        raise Swapped

    def _read(self, content: bytes) -> Predictions:
        model = self._model
        if model.packed:
            return packed.unpack(content, model.target_names, model.layout)
        reply = msgspec.json.decode(content, type=PredictReply)
        if reply.version != model.version:
            raise Swapped
        return gathered(reply.predictions, model, self._query, reply.version, bool(reply.certified))
