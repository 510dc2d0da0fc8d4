"""Picks the instances for the review queue, and makes cases of them. It needs no database."""

import hashlib
import json
import random
import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from demur.inputs.base import Input
from demur.inputs.instances import KEY
from demur.model import Model
from demur.policy import INVALID
from demur.service.jobs import Decoded, Job, NewCase, Results, StoredInstance

IDEMPOTENCY_KEY = b"idempotency-key"
_encode = msgspec.json.Encoder().encode
LONGEST_KEY = 200


class Capture:
    def __init__(self, model: Model, audit_share: float) -> None:
        self._model, self._share = model, audit_share
        self._rng, self._bits = np.random.default_rng(), random.Random().getrandbits

    def audits(self, rows: int) -> bytes:
        """A draw for a whole batch."""
        return (self._rng.random(rows) < self._share).tobytes()

    def take(
        self, job: Job, request: Decoded, result: Results, first: int, codes: bytes, audits: bytes
    ) -> None:
        """Gives the job its cases and the request its ids. `first` is its row in `result`."""
        now = time.time()
        if key := job.headers.get(IDEMPOTENCY_KEY):
            # A retry must draw the same audits and the same ids, on whichever replica it lands.
            seed = hashlib.sha256(b"\0".join([self._model.name.encode(), key, job.body])).digest()
            draws = np.frombuffer(hashlib.shake_128(seed).digest(4 * request.rows), "<u4")
            audits, stem = (draws < self._share * 2**32).tobytes(), seed.hex()[:26]
        else:
            stem = f"{int(now * 1_000):011x}{self._bits(60):015x}"
        rows: Sequence[int] = [0] * (codes != b"\0" or audits != b"\0")
        if request.rows > 1:
            picked = np.frombuffer(codes, np.uint8) | np.frombuffer(audits, np.uint8)
            rows = np.flatnonzero(picked).tolist()
        if not rows:
            return
        origin, answers = (self._model.name, self._model.version, now), result.answers()
        job.cases, request.review_ids = [], {}
        for row, stored in zip(rows, job.codec.stored(job.headers, job.body, rows), strict=True):
            # A retry that a newer model defers must not take the id of the first try's audit.
            identifier = f"{stem}{2 * row + ((code := codes[row]) > 0):06x}"
            answer = _encode(answers[first + row]).decode()
            deferred, audit = code > 0, bool(audits[row]) and code != INVALID
            case = NewCase(
                identifier, *origin, stored.key, deferred, audit, stored.instance, answer
            )
            job.cases.append(case)
            if stored.image is not None:
                job.images = (job.images or {}) | {identifier: stored.image}
            if code:
                request.review_ids[row] = identifier


def key_text(key: object) -> str | None:
    """7, 7.0 and "7" are one key. One that a database could not hold or index becomes its hash."""
    if key is None:
        return None
    key = int(key) if isinstance(key, float) and key.is_integer() else key
    text = key if isinstance(key, str) else json.dumps(key, sort_keys=True)
    if len(text) <= LONGEST_KEY and text.isprintable():
        return text
    return "sha256:" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def to_stored(model_input: Input, instance: Any, key: object = None) -> StoredInstance:
    key = instance.get(KEY, key) if isinstance(instance, Mapping) else key
    stored, file = model_input.to_store(instance)
    return StoredInstance(json.dumps(stored, default=_plain), key_text(key), file)


def _plain(value: np.ndarray | np.generic) -> Any:
    return value.tolist()
