"""Picks the instances that go to the review queue, and names them. It needs no database."""

import hashlib
import random
import time
from collections.abc import Sequence

import msgspec
import numpy as np

from demur.model import Model
from demur.policy import INVALID
from demur.service.jobs import Decoded, Job, NewCase, Results

IDEMPOTENCY_KEY = b"idempotency-key"
_encode = msgspec.json.Encoder().encode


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
