"""Answers a batch of jobs with one run of the model. Safe on any thread."""

import contextlib
import time
from collections.abc import Sequence

import msgspec
import numpy as np

from demur.arrays import Floats
from demur.errors import DemurError
from demur.inputs.columns import Rows
from demur.inputs.instances import as_matrix
from demur.model import Model
from demur.predictions import Predictions
from demur.service.errors import FAILED, HttpError
from demur.service.jobs import Decoded, Job, Results, error_reply
from demur.service.limits import check_quantile_count
from demur.service.logs import log, with_fields
from demur.service.reviews.capture import Capture

Ready = list[tuple[Job, Decoded]]
Turn = contextlib.AbstractContextManager[object]
AT_ONCE: Turn = contextlib.nullcontext()


class BatchStats(msgspec.Struct, gc=False):
    """What a batch adds to the metrics."""

    started: float
    busy_from: float
    ended: float = 0.0
    inference_seconds: float = 0.0
    rows: int = 0
    answered: int = 0
    dry_run: int = 0
    codes: bytes = b""
    """The decisions that count towards deferrals, as positions in REASONS."""
    novelty: list[Floats] = msgspec.field(default_factory=list)
    works: bool | None = None
    """Whether the model can run at all, if this batch has shown it."""


def decode(model: Model, job: Job) -> None:
    """Gives the job its request or, if it is at fault, its reply."""
    try:
        request = job.codec.decode(job.headers, job.body)
        if (asked := request.parameters) is not None:
            request.limits = model.limits(
                asked.max_aleatoric, asked.max_epistemic, asked.max_uncertainty
            )
            request.query = model.query(asked.level, asked.quantiles, asked.above)
            if request.query is not None:
                check_quantile_count(request.rows, request.query, model.manifest)
        if request.problems and not _defers_invalid(request):
            row, problem = min(request.problems.items())
            raise DemurError(problem.at(f"instance {row}"))
        job.request = request
    except (HttpError, DemurError) as error:
        job.reply = error_reply(error)
    except Exception:
        _fail(model, job)


def answer(
    model: Model, capture: Capture | None, jobs: Sequence[Job], turn: Turn = AT_ONCE
) -> BatchStats:
    """Gives every decoded job its reply. The replies are written within `turn`."""
    stats = BatchStats(now := time.perf_counter(), now)
    ready = [(job, job.request) for job in jobs if job.request is not None]
    if ready:
        _answer_or_isolate(model, capture, ready, stats, turn)
    stats.ended = time.perf_counter()
    return stats


def _answer_or_isolate(
    model: Model, capture: Capture | None, ready: Ready, stats: BatchStats, turn: Turn
) -> None:
    try:
        rows, has_query = _gather([request for _, request in ready], len(model.columns))
        before = time.perf_counter()
        predictions = model.answer(rows, has_query)
        seconds = time.perf_counter() - before
        with turn:
            _give_replies(capture, ready, rows, predictions, stats)
        stats.inference_seconds += seconds
    except Exception:
        if len(ready) == 1:
            _fail(model, ready[0][0])
            stats.works = _still_works(model)
        else:
            for pair in ready:
                _answer_or_isolate(model, capture, [pair], stats, turn)


def _give_replies(
    capture: Capture | None, ready: Ready, rows: Rows, predictions: Predictions, stats: BatchStats
) -> None:
    if capture is not None:
        captured = capture.begin(rows, predictions)
        predictions = captured.predictions
    shared, details = Results(predictions), predictions.details
    decisions = predictions.codes.tobytes()
    start, answered, dry_run, counted, spans = 0, 0, 0, [], []
    for job, request in ready:
        first, start = start, start + request.rows
        if details and not _defers_invalid(request):
            bad = next((row for row in range(first, start) if row in details), None)
            if bad is not None:
                job.reply = error_reply(DemurError(f"instance {bad - first}, {details[bad]}"))
                continue
        result, at, codes = shared, first, decisions[first:start]
        if request.limits:
            tightened = predictions.between(first, start).tightened(request.limits)
            result, at, codes = Results(tightened), 0, tightened.codes.tobytes()
        answered += request.rows
        if request.parameters is not None and request.parameters.dry_run:
            dry_run += request.rows
        else:
            counted.append(codes)
            spans.append((first, start))
            if capture is not None:
                capture.take(captured, first, job, request, result, at, codes)
        if request.query is not None:
            # After the capture: audits measure coverage at the model's level.
            queried = result.predictions.between(at, at + request.rows).queried(request.query)
            result, at = Results(queried), 0
        job.reply = job.codec.encode(request, result, at, at + request.rows)
    novelty = predictions.novelty
    stats.novelty += [novelty] if len(spans) == len(ready) else [novelty[a:b] for a, b in spans]
    stats.works = True
    stats.rows += start
    stats.answered += answered
    stats.dry_run += dry_run
    stats.codes += (taken := b"".join(counted))
    if capture is not None:
        capture.count(captured, taken)


def _gather(requests: list[Decoded], width: int) -> tuple[Rows, bool]:
    """All their rows, and whether any request has a query."""
    blocks, loose, problems, start, has_query = [], [], {}, 0, False
    for request in requests:
        if isinstance(request.values, list):
            loose += request.values
        else:
            blocks += [as_matrix(loose, width), request.values] if loose else [request.values]
            loose = []
        if request.problems:
            problems.update({start + row: why for row, why in request.problems.items()})
        if request.query is not None:
            has_query = True
        start += request.rows
    if loose:
        blocks.append(as_matrix(loose, width))
    rows = Rows(blocks[0] if len(blocks) == 1 else np.concatenate(blocks), problems)
    if requests[0].windows is not None:
        rows.windows = np.concatenate([r.windows for r in requests if r.windows is not None])
    return rows, has_query


def _defers_invalid(request: Decoded) -> bool:
    return request.parameters is not None and request.parameters.on_invalid == "defer"


def _still_works(model: Model) -> bool:
    """Tells a dead device from a request that upset the graph."""
    try:
        model.predict(model.manifest.input.example_instance())
    except Exception as error:
        fields = with_fields(model=model.name, why=str(error)[:500])
        log.critical("A model no longer runs", extra=fields)
        return False
    return True


def _fail(model: Model, job: Job) -> None:
    request_id, job.cases, job.kept = job.caller.request_id.decode(), None, None
    log.exception("A request failed", extra=with_fields(model=model.name, request_id=request_id))
    job.reply = error_reply(HttpError(500, FAILED))
