"""One served model: the way in for every predict request, its queue and its thread."""

import asyncio
import collections
import functools
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from demur.model import Model
from demur.service import batches
from demur.service.auth import Access
from demur.service.errors import HttpError, Overloaded, RequestError, status_of
from demur.service.jobs import Caller, Codec, Headers, Job, Reply, error_reply
from demur.service.limits import too_large
from demur.service.memory import SMALL_UPLOAD_BYTES, Memory
from demur.service.metrics import ModelMetrics
from demur.service.protocols.instances import InstancesCodec
from demur.service.protocols.open_inference import InferenceCodec
from demur.service.protocols.packed import MEDIA_TYPE, PackedCodec
from demur.service.protocols.uploads import with_query
from demur.service.reviews.capture import Capture
from demur.service.settings import Settings
from demur.service.warm_up import warm_up
from demur.service.worker import Worker

if TYPE_CHECKING:
    from demur.service.reviews.writer import ReviewWriter

# The most that the event loop decodes itself in one turn.
INLINE_BYTES = 64 << 10
# Behind a longer queue, a request waits as its body, since its rows take many times as much.
DECODED_QUEUE_BYTES = 1 << 20
# What a waiting request costs beyond its body, which also bounds how many can wait.
REQUEST_BYTES = 2 << 10


class Batcher:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        access: Access,
        memory: Memory,
        writer: "ReviewWriter | None" = None,
        replaces: "Batcher | None" = None,
    ) -> None:
        self.model, self.works, self._access, self._writer = model, True, access, writer
        self.metrics: ModelMetrics = ModelMetrics([model.name, model.manifest.sampling])
        # A new version carries on its model's counts, unless its labels differ.
        if replaces is not None and replaces.metrics.labels == self.metrics.labels:
            self.metrics = replaces.metrics
        capture = None if writer is None else Capture(model, settings, writer.watch.follow(model))
        self._capture, self._name = capture, model.name
        self.instances = InstancesCodec(model, writer is not None)
        self.inference = InferenceCodec(model, writer is not None)
        self._packed = PackedCodec(model)
        self._most_body, self._memory = settings.max_body_bytes, memory
        self._rows = warm_up(model)
        self._inline_bytes = model.manifest.input.inline_bytes
        self._arrivals: list[Job] = []
        self._queue: collections.deque[Job] = collections.deque()
        self._worker = Worker(model, capture, memory, self._rows.queued)
        self._threads = ThreadPoolExecutor(self._worker.batches_at_once, "demur-model")
        self._decoding: list[Job] | None = None
        self._batches = 0
        """Those that are being decoded or run."""

    @property
    def queued_bytes(self) -> int:
        """With what still waits for an older version of the model."""
        return self._memory.queued[self._name]

    def _admit(self, headers: Headers, size: int) -> RequestError | None:
        """Why a request with this many bytes would be refused."""
        if (error := self._access.to_predict(headers)) is not None:
            return error
        if size > self._most_body:
            return too_large(self._most_body)
        memory = self._memory
        queued = memory.queued[self._name]
        if queued >= memory.most_queued or (
            queued + size > SMALL_UPLOAD_BYTES and memory.has_no_room_for(size)
        ):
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
                self._memory.uploading += len(chunk)
            raise error
        finally:
            self._memory.uploading -= len(body)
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

    def predict_with_query(
        self, codec: Codec, headers: Headers, query: bytes, body: bytes, caller: Caller
    ) -> None:
        """`query` is the URL's. The fast path takes no request that has one."""
        if query:
            headers = with_query(headers, query, self.model.manifest.input, body)
        self.predict(codec, headers, body, caller)

    def _dispatch(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        started, small, rows, budget = time.perf_counter(), [], 0, INLINE_BYTES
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
        if rows > self._rows.inline:
            for job in small:
                self._enqueue(job)
        elif small:
            self._finish(small, batches.answer(self.model, self._capture, small))
        if self._queue:
            self._run_queue()

    def _enqueue(self, job: Job) -> None:
        if (error := self._admit(job.headers, len(job.body))) is not None:
            job.caller.reply(self.reject(error))
            return
        # Invalid rows can take a thousand times their body, so those never wait decoded.
        if job.request and (job.request.problems or self.queued_bytes > DECODED_QUEUE_BYTES):
            job.request = None
        self._queue.append(job)
        self._memory.queued[self._name] += _size(job)
        self._memory.in_hand += _size(job)

    def _run_queue(self) -> None:
        """One batch is decoded at a time, and one runs."""
        if self._decoding is not None or self._batches >= self._worker.batches_at_once:
            return
        jobs: list[Job] = []
        taken, memory = 0, self._memory
        while self._queue and taken < self._worker.most_bytes and len(jobs) < self._rows.queued:
            job = self._queue.popleft()
            memory.queued[self._name] -= _size(job)
            if job.caller.has_left():
                self.metrics.abandoned_requests += 1
                memory.in_hand -= _size(job)
            else:
                jobs.append(job)
                taken += len(job.body)
        if jobs:
            memory.evict_slow_readers()
            self._decoding, loop = jobs, asyncio.get_running_loop()
            self._batches += 1

            def tell(left_over: list[Job]) -> None:
                loop.call_soon_threadsafe(self._decoded, left_over)

            work = loop.run_in_executor(self._threads, self._worker.work, jobs, tell)
            work.add_done_callback(functools.partial(self._returned, jobs))

    def _decoded(self, left_over: list[Job]) -> None:
        self._decoding = None
        self._queue.extendleft(reversed(left_over))
        self._memory.queued[self._name] += sum(map(_size, left_over))
        self._run_queue()

    def _returned(self, jobs: list[Job], work: asyncio.Future[batches.BatchStats]) -> None:
        self._batches -= 1
        self._memory.in_hand -= sum(map(_size, jobs))
        if self._decoding is jobs:
            self._decoding = None
        try:
            # First, so that the next batch knows whether these replies are being read.
            self._finish(jobs, work.result())
        finally:
            self._run_queue()

    def _finish(self, jobs: list[Job], stats: batches.BatchStats) -> None:
        metrics, started = self.metrics, stats.started
        if self._writer is not None:
            jobs = self._writer.submit(self.model, jobs, lambda held: self._reply(held, started))
        self._reply(jobs, started)
        metrics.busy_seconds += stats.ended - stats.busy_from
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


def _size(job: Job) -> int:
    return len(job.body) + REQUEST_BYTES
