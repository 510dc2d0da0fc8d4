"""One served model: the way in for every predict request, its queue and its thread."""

import asyncio
import collections
import functools
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from demur.inputs.columns import Rows
from demur.model import Model
from demur.runtime.environment import cpu_limit
from demur.service import batches
from demur.service.auth import Access
from demur.service.errors import HttpError, Overloaded, RequestError, status_of
from demur.service.jobs import Caller, Codec, Headers, Job, Reply, error_reply
from demur.service.limits import most_instances, too_large
from demur.service.metrics import ModelMetrics
from demur.service.protocols.instances import InstancesCodec
from demur.service.protocols.open_inference import InferenceCodec
from demur.service.protocols.packed import MEDIA_TYPE, PackedCodec
from demur.service.reviews.capture import Capture
from demur.service.settings import Settings

if TYPE_CHECKING:
    from demur.service.reviews.writer import ReviewWriter

# Work up to this long runs on the event loop, where it costs no hand-over between threads.
INLINE_SECONDS = 0.001
INLINE_BODY_BYTES, INLINE_TURN_BYTES = 16 << 10, 64 << 10
# A body up to this size costs no more than its connection's own buffers.
SMALL_UPLOAD_BYTES = 256 << 10
# The thread takes this much of the queue at a time, so that replies keep flowing.
BATCH_BYTES, BATCH_SECONDS = 256 << 10, 0.1
# What a waiting request costs beyond its body, which also bounds how many can wait.
REQUEST_BYTES = 2 << 10
WARM_UP_ROWS = 128


class Batcher:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        access: Access,
        writer: "ReviewWriter | None" = None,
        replaces: "Batcher | None" = None,
    ) -> None:
        self.model, self.works, self._access, self._writer = model, True, access, writer
        self.metrics: ModelMetrics = ModelMetrics([model.name, model.manifest.sampling])
        # A new version carries on its model's counts, unless its labels differ.
        if replaces is not None and replaces.metrics.labels == self.metrics.labels:
            self.metrics = replaces.metrics
        capture = None if writer is None else Capture(model, settings, writer.watch.follow(model))
        self._answer = functools.partial(batches.answer, model, capture)
        self.instances = InstancesCodec(model, writer is not None)
        self.inference = InferenceCodec(model, writer is not None)
        self._packed = PackedCodec(model)
        self._most_body = settings.max_body_bytes
        self._most_queued = int(settings.max_queue_mb * 2**20)
        self._most_uploading = max(self._most_queued, self._most_body)
        self._uploading = 0
        """Bytes received of large bodies that are not yet whole."""
        self._inline_rows, self._batch_jobs = _warm_up(model)
        self._inline_bytes = min(INLINE_BODY_BYTES, model.manifest.input.inline_bytes)
        self._arrivals: list[Job] = []
        self._queue: collections.deque[Job] = collections.deque()
        self.queued_bytes = 0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="demur-model")
        self._running = False

    def _admit(self, headers: Headers, size: int) -> RequestError | None:
        """Why a request with this many bytes would be refused."""
        if (error := self._access.to_predict(headers)) is not None:
            return error
        if size > self._most_body:
            return too_large(self._most_body)
        uploads_full = size > SMALL_UPLOAD_BYTES and self._uploading > self._most_uploading
        if self.queued_bytes >= self._most_queued or uploads_full:
            return Overloaded(f"the queue for {self.model.name} is full; retry shortly")
        if b"content-encoding" in headers and headers[b"content-encoding"] != b"identity":
            return HttpError(
                415, "compressed bodies are not read; send it without Content-Encoding"
            )
        return None

    async def receive(self, headers: Headers, stream: AsyncIterator[bytes]) -> bytes:
        """A request's body, unless a limit is passed before it starts or while it arrives."""
        body, declared = bytearray(), int(headers.get(b"content-length", 0))
        try:
            while (error := self._admit(headers, max(declared, len(body)))) is None:
                if not (chunk := await anext(stream)):
                    return bytes(body)
                body += chunk
                self._uploading += len(chunk)
            raise error
        finally:
            self._uploading -= len(body)
            body.clear()

    def reject(self, error: RequestError) -> Reply:
        self.metrics.errors[status_of(error)] += 1
        return error_reply(error)

    def predict(self, codec: Codec, headers: Headers, body: bytes, caller: Caller) -> None:
        """Replies to the caller once, unless it leaves first. Call it on the event loop."""
        if (error := self._admit(headers, len(body))) is not None:
            caller.reply(self.reject(error))
            return
        if headers.get(b"content-type") == MEDIA_TYPE:
            codec = self._packed
        if not self._arrivals:
            # This runs once the loop has read all that is ready, so nothing waits for company.
            asyncio.get_running_loop().call_soon(self._dispatch)
        self._arrivals.append(Job(codec, headers, body, caller, time.perf_counter()))

    def _dispatch(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        started, small, rows, budget = time.perf_counter(), [], 0, INLINE_TURN_BYTES
        for job in arrivals:
            if (size := len(job.body)) > self._inline_bytes or size > budget:
                self._enqueue(job)
                continue
            budget -= size
            batches.decode(self.model, job)
            if job.request is None:
                self._reply([job])
            else:
                small.append(job)
                rows += job.request.rows
        self.metrics.busy_seconds += time.perf_counter() - started
        if rows > self._inline_rows:
            for job in small:
                self._enqueue(job)
        elif small:
            self._finish(small, self._answer(small))
        if self._queue:
            self._run_queue()

    def _enqueue(self, job: Job) -> None:
        if (error := self._admit(job.headers, len(job.body))) is not None:
            job.caller.reply(self.reject(error))
        else:
            self._queue.append(job)
            self.queued_bytes += len(job.body) + REQUEST_BYTES

    def _run_queue(self) -> None:
        if self._running:
            return
        jobs: list[Job] = []
        taken = 0
        while self._queue and taken < BATCH_BYTES and len(jobs) < self._batch_jobs:
            job = self._queue.popleft()
            self.queued_bytes -= len(job.body) + REQUEST_BYTES
            if job.caller.has_left():
                self.metrics.abandoned_requests += 1
            else:
                jobs.append(job)
                taken += len(job.body)
        if jobs:
            self._running = True
            work = asyncio.get_running_loop().run_in_executor(self._thread, self._answer, jobs)
            work.add_done_callback(functools.partial(self._returned, jobs))

    def _returned(self, jobs: list[Job], work: asyncio.Future[batches.BatchStats]) -> None:
        self._running = False
        self._run_queue()
        self._finish(jobs, work.result())

    def _finish(self, jobs: list[Job], stats: batches.BatchStats) -> None:
        metrics, started = self.metrics, stats.started
        if self._writer is not None:
            jobs = self._writer.submit(self.model, jobs, lambda held: self._reply(held, started))
        self._reply(jobs, started)
        metrics.busy_seconds += stats.ended - started
        metrics.observe_novelty(stats.novelty)
        if stats.works is not None:
            self.works = stats.works
        if stats.rows:
            metrics.inference_duration_seconds.observe(stats.inference_seconds)
            metrics.batch_size.observe(stats.rows)
            metrics.predictions += stats.answered
            metrics.dry_run_predictions += stats.dry_run
            for code in set(stats.codes):
                metrics.by_code[code] += stats.codes.count(code)

    def _reply(self, jobs: list[Job], started: float = 0) -> None:
        """`started` is when their batch did."""
        arrivals = []
        for job in jobs:
            if (reply := job.reply) is None:
                raise RuntimeError("a job left its batch without a reply")
            job.caller.reply(reply)
            if reply.status == 200:
                arrivals.append(job.arrived)
            else:
                self.metrics.errors[reply.status] += 1
        if arrivals:
            arrivals.sort()
            self.metrics.request_duration_seconds.observe_since(time.perf_counter(), arrivals)
            self.metrics.queue_wait_seconds.observe_since(started, arrivals)


def _warm_up(model: Model) -> tuple[int, int]:
    """Runs the model. Returns the rows that it can answer on the event loop, and in one batch."""
    example = model.read(model.manifest.input.example_instance())

    def seconds(rows: int) -> float:
        windows = None if example.windows is None else example.windows.repeat(rows, axis=0)
        repeated = Rows(example.values.repeat(rows, axis=0), {}, windows)
        started = time.perf_counter()
        model.answer(repeated)
        return time.perf_counter() - started

    one = min(seconds(1) for _ in range(3))
    most = min(WARM_UP_ROWS, most_instances(model.manifest))
    count = max(2, min(int(BATCH_SECONDS / one), most))
    each = max(min(seconds(count) for _ in range(3)) - one, 1e-6) / (count - 1)
    in_batch = max(cpu_limit(), int(BATCH_SECONDS / each))
    if model.device != "cpu" or one > INLINE_SECONDS:
        return 0, in_batch
    return 1 + int((INLINE_SECONDS - one) / each), in_batch
