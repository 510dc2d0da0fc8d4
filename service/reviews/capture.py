"""Picks what the store keeps of a batch: cases to review, and predictions that await outcomes.

It needs no database.
"""

import hashlib
import json
import random
import time
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from demur.inputs.base import Input
from demur.inputs.columns import Rows
from demur.model import Model
from demur.policy import INVALID, REASONS
from demur.predictions import Answer, Predictions
from demur.service.jobs import Decoded, Job, NewCase, NewPrediction, Results, StoredInstance
from demur.service.outcomes.adjustment import Adjuster
from demur.service.outcomes.kept import KeptNumbers
from demur.service.outcomes.monitor import Live
from demur.service.settings import Settings

IDEMPOTENCY_KEY, IDEMPOTENCY_OFFSET = b"idempotency-key", b"idempotency-offset"
_encode = msgspec.json.Encoder().encode


class CapturedBatch(msgspec.Struct, gc=False):
    rows: Rows
    predictions: Predictions
    """With any adjustment."""
    numbers: KeptNumbers
    audits: bytes
    time: float


class Capture:
    def __init__(self, model: Model, settings: Settings, live: Live) -> None:
        self._model, self._identity, self._live = model, (model.name, model.version), live
        self._share, self._adapts = settings.audit_share, settings.on_drift == "adapt"
        self._adjuster = Adjuster(model.manifest, model.calibration.level)
        self._rng, self._bits = np.random.default_rng(), random.Random().getrandbits
        self._passed = 0
        """Predictions since the last one that was kept."""

    def begin(self, rows: Rows, predictions: Predictions) -> CapturedBatch:
        served, aims = predictions, None
        if (monitor := self._live.monitor).alarm:
            served.certified = False
            if self._adapts and (adjustment := monitor.adjustment) is not None:
                served, aims = self._adjuster.apply(predictions, adjustment), adjustment.aims
        audits = (self._rng.random(len(predictions)) < self._share).tobytes()
        numbers = KeptNumbers(predictions, served, rows.windows, aims)
        return CapturedBatch(rows, served, numbers, audits, time.time())

    def take(
        self,
        batch: CapturedBatch,
        first: int,
        job: Job,
        request: Decoded,
        result: Results,
        at: int,
        codes: bytes,
    ) -> None:
        """Gives the job what is to be stored, and the request its review ids.

        The request starts at `first` in the batch, and at `at` in `result`.
        """
        count, keys = request.rows, request.keys
        audits, stem = batch.audits[first : first + count], None
        if run := job.headers.get(IDEMPOTENCY_KEY):
            audits, stem = self._repeatable(run, job, request)
        rows: Sequence[int] = [0] * (codes != b"\0" or audits != b"\0")
        if count > 1:
            picked = np.frombuffer(codes, np.uint8) | np.frombuffer(audits, np.uint8)
            rows = np.flatnonzero(picked).tolist()
        names = keys
        if rows:
            stem = stem or f"{int(batch.time * 1_000):011x}{self._bits(60):015x}"
            job.cases, request.review_ids, answers = [], {}, result.answers()
            names = list(keys or [None] * count)
            instances = job.codec.stored(job.headers, job.body, rows)
            for row, stored in zip(rows, instances, strict=True):
                deferred, audit = codes[row] > 0, bool(audits[row]) and codes[row] != INVALID
                # A retry that is deferred must not take the id of the first try's audit.
                identifier = f"{stem}{2 * row + deferred:06x}"
                if (key := names[row]) is None and audit:
                    names[row] = audit_key(identifier)
                elif key is not None and run:
                    identifier = self._keyed_id(run, key, batch.rows, first + row) + f"{deferred:d}"
                answer, origin = answers[at + row], (*self._identity, batch.time)
                about = stored.instance, _encode(answer).decode(), deferred * _half_width(answer)
                job.cases.append(NewCase(identifier, *origin, key, deferred, audit, *about))
                if stored.image is not None:
                    job.images = (job.images or {}) | {identifier: stored.image}
                if deferred:
                    request.review_ids[row] = identifier
        if names is None:
            self._passed += count
        else:
            job.kept = self._kept(batch, first, names, codes, audits)

    def count(self, batch: CapturedBatch, codes: bytes) -> None:
        """`codes` are the decisions of all that it took of the batch."""
        self._live.predictions += len(codes)
        self._live.deferred += len(codes) - codes.count(0)
        self._live.adjusted += len(codes) * (batch.predictions.adjustment is not None)

    def _kept(
        self, batch: CapturedBatch, first: int, keys: list[str | None], codes: bytes, audits: bytes
    ) -> list[NewPrediction]:
        kept, step, adjustment = [], self._passed, batch.predictions.adjustment
        for row, key in enumerate(keys):
            if (code := codes[row]) != INVALID:
                step += 1
                if key is not None:
                    audit, reason = audits[row], REASONS[code]
                    numbers = batch.numbers.of(first + row, code + audit > 0)
                    kept.append(
                        NewPrediction(step, audit, key, batch.time, reason, adjustment, numbers)
                    )
                    step = 0
        self._passed = step
        return kept

    def _repeatable(self, run: bytes, job: Job, request: Decoded) -> tuple[bytes, str]:
        """A retry draws the same audits and the same ids, on whichever replica it lands."""
        name, offset = self._model.name.encode(), job.headers.get(IDEMPOTENCY_OFFSET, b"")
        seed = _digest(name, run, offset, request.content or job.body)
        draws = bytearray(hashlib.shake_128(seed).digest(4 * request.rows))
        for row, key in enumerate(request.keys or ()):
            if key is not None:
                draws[4 * row : 4 * row + 4] = _digest(name, run, key.encode())[:4]
        audits = np.frombuffer(draws, "<u4") < self._share * 2**32
        return audits.tobytes(), _digest(seed, self._model.version.encode()).hex()[:26]

    def _keyed_id(self, run: bytes, key: str, rows: Rows, row: int) -> str:
        """From the values as the model reads them, so neither format nor neighbours matter."""
        stem = _digest(*(part.encode() for part in self._identity), run)
        window = b"" if rows.windows is None else rows.windows[row].tobytes()
        # The common start keeps one run's cases together in the index.
        return (stem[:6] + _digest(stem, key.encode(), window, rows.content(row))).hex()[:31]


def audit_key(identifier: str) -> str:
    """For an audit that has no key. No caller's key has a tab."""
    return f"\t{identifier}"


def to_stored(model_input: Input, instance: Any) -> StoredInstance:
    stored, file = model_input.to_store(instance)
    return StoredInstance(json.dumps(stored, default=_plain), file)


def _half_width(answer: Answer) -> float:
    lower, upper = answer.lower, answer.upper
    if isinstance(lower, float) and isinstance(upper, float):
        return (upper - lower) / 2 if upper > lower else 0
    halves = (np.array(upper, float) - np.array(lower, float)) / 2
    return float(np.exp(np.log(halves).mean())) if (halves > 0).all() else 0


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"\0".join(parts)).digest()


def _plain(value: np.ndarray | np.generic) -> Any:
    return value.tolist()
