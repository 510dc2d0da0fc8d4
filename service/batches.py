"""Answers a batch of jobs with one run of the model. Safe on any thread."""

import functools
import logging
import time
from collections.abc import Sequence

import msgspec
import numpy as np

from demur.columns import Rows
from demur.errors import DemurError
from demur.image_input import ImageInput
from demur.instances import as_matrix
from demur.model import Model
from demur.service.jobs import Decoded, Job, Refusal, Results
from demur.threads import in_parallel

log = logging.getLogger("demur")


class Tally(msgspec.Struct, gc=False):
    """What a batch adds to the metrics."""

    started: float
    ended: float = 0.0
    inference_seconds: float = 0.0
    rows: int = 0
    answered: int = 0
    dry_run: int = 0
    codes: bytes = b""
    """The decisions that count towards deferrals, as positions in REASONS."""


def decode(model: Model, job: Job) -> None:
    """Gives the job its request or, if it is at fault, its reply."""
    try:
        request = job.codec.decode(job.headers, job.body)
        if (asked := request.parameters) is not None:
            request.limits = model.limits(
                asked.max_aleatoric, asked.max_epistemic, asked.max_uncertainty
            )
        if request.problems and not _defers_invalid(request):
            row, problem = min(request.problems.items())
            raise DemurError(problem.at(f"instance {row}"))
        job.request = request
    except Refusal as refusal:
        job.reply = refusal.reply()
    except DemurError as error:
        job.reply = Refusal(422, str(error)).reply()
    except Exception:
        _fail(model, job)


def answer(model: Model, jobs: Sequence[Job]) -> Tally:
    """Gives every job its reply."""
    tally = Tally(time.perf_counter())
    waiting = [job for job in jobs if job.request is None]
    if isinstance(model.manifest.input, ImageInput):
        in_parallel(functools.partial(decode, model), waiting)
    else:
        for job in waiting:
            decode(model, job)
    ready = [(job, job.request) for job in jobs if job.request is not None]
    if ready:
        _answer_or_isolate(model, ready, tally)
    tally.ended = time.perf_counter()
    return tally


def _answer_or_isolate(model: Model, ready: list[tuple[Job, Decoded]], tally: Tally) -> None:
    try:
        _answer(model, ready, tally)
    except Exception:
        if len(ready) == 1:
            _fail(model, ready[0][0])
        else:
            for pair in ready:
                _answer_or_isolate(model, [pair], tally)


def _answer(model: Model, ready: list[tuple[Job, Decoded]], tally: Tally) -> None:
    rows = _gather([request for _, request in ready], len(model.columns))
    before = time.perf_counter()
    predictions = model.answer(rows)
    seconds = time.perf_counter() - before
    shared, decisions, details = (
        Results(predictions),
        predictions.codes.tobytes(),
        predictions.details,
    )
    start, answered, dry_run, counted = 0, 0, 0, []
    for job, request in ready:
        first, start = start, start + request.rows
        if details and not _defers_invalid(request):
            invalid = next((row for row in range(first, start) if row in details), None)
            if invalid is not None:
                job.reply = Refusal(422, f"instance {invalid - first}, {details[invalid]}").reply()
                continue
        if request.limits:
            own = predictions.between(first, start).tightened(request.limits)
            job.reply = job.codec.encode(request, Results(own), 0, request.rows)
            codes = own.codes.tobytes()
        else:
            job.reply = job.codec.encode(request, shared, first, start)
            codes = decisions[first:start]
        answered += request.rows
        if request.parameters is not None and request.parameters.dry_run:
            dry_run += request.rows
        else:
            counted.append(codes)
    tally.inference_seconds += seconds
    tally.rows += start
    tally.answered += answered
    tally.dry_run += dry_run
    tally.codes += b"".join(counted)


def _gather(requests: list[Decoded], width: int) -> Rows:
    blocks, loose, problems, start = [], [], {}, 0
    for request in requests:
        if isinstance(request.values, list):
            loose += request.values
        else:
            blocks += [as_matrix(loose, width), request.values] if loose else [request.values]
            loose = []
        if request.problems:
            problems.update({start + row: why for row, why in request.problems.items()})
        start += request.rows
    if loose:
        blocks.append(as_matrix(loose, width))
    rows = Rows(blocks[0] if len(blocks) == 1 else np.concatenate(blocks), problems)
    if requests[0].windows is not None:
        rows.windows = np.concatenate([r.windows for r in requests if r.windows is not None])
    return rows


def _defers_invalid(request: Decoded) -> bool:
    return request.parameters is not None and request.parameters.on_invalid == "defer"


def _fail(model: Model, job: Job) -> None:
    log.exception("A request to %s failed", model.name)
    job.reply = Refusal(500, "the service failed on this request; its log has the cause").reply()
