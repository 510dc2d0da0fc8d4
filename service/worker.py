"""What a model's thread does with a part of its queue."""

import threading
import time
from collections.abc import Callable

from demur.inputs.instances import as_matrix
from demur.model import Model
from demur.service import batches
from demur.service.errors import Overloaded
from demur.service.jobs import Job, error_reply
from demur.service.limits import numbers_in_answer
from demur.service.memory import Memory
from demur.service.reviews.capture import Capture

# A batch takes this much of the queue at most. Files are large beside the rows that they give.
BATCH_BYTES, FILE_BATCH_BYTES = 256 << 10, 16 << 20
# Bodies or replies with more numbers than this are large, and a batch is then full.
LARGE_NUMBERS = 250_000
# A reply up to this size is given even while others lie unread.
SMALL_NUMBERS = 10_000
_UNREAD = "too many large replies have not been read yet; retry shortly"


class Worker:
    def __init__(self, model: Model, capture: Capture | None, memory: Memory, rows: int) -> None:
        """A batch is full with this many `rows`."""
        self._model, self._capture, self._memory, self._rows = model, capture, memory, rows
        self._has_files = bool(model.manifest.input.media_types)
        self.most_bytes = FILE_BATCH_BYTES if self._has_files else BATCH_BYTES
        self.batches_at_once = 2 if self._has_files else 1
        """Files are decoded without the interpreter's lock, so while the batch before runs."""
        self._running = threading.Lock()
        self._busy_until = 0.0

    def work(self, jobs: list[Job], decoded: Callable[[list[Job]], object]) -> batches.BatchStats:
        """Answers as many as fill a batch. It moves the rest from `jobs` to `decoded`.

        That call also says that the next batch may start, and is left out if it has no news.
        """
        started, large_turn = time.perf_counter(), self._memory.large_turn
        # Beside a file, a comma stands for a number. Otherwise a number may be a few bytes.
        size = sum(job.body.count(b",") if self._has_files else len(job.body) / 4 for job in jobs)
        with large_turn if size > LARGE_NUMBERS else batches.AT_ONCE:
            count = self._decode(jobs)
        left_over, jobs[count:] = jobs[count:], []
        if left_over or self.batches_at_once > 1:
            decoded(left_over)
        with self._running:
            if self._memory.replies_are_unread:
                for job in (job for job in jobs if self._numbers(job) > SMALL_NUMBERS):
                    job.request, job.reply = None, error_reply(Overloaded(_UNREAD))
            is_large = sum(map(self._numbers, jobs)) > LARGE_NUMBERS
            turn = large_turn if is_large else batches.AT_ONCE
            stats = batches.answer(self._model, self._capture, jobs, turn)
            # Where two batches overlap, that time counts once.
            stats.started, stats.busy_from = started, max(started, self._busy_until)
            self._busy_until = stats.ended
        return stats

    def _decode(self, jobs: list[Job]) -> int:
        """Until the batch is full. Returns how many jobs are in it."""
        rows = numbers = 0

        def has_room_for(job: Job) -> bool:
            return job is jobs[0] or (rows < self._rows and numbers < LARGE_NUMBERS)

        def add(job: Job) -> None:
            nonlocal rows, numbers
            if job.request is not None:
                more_rows, more_numbers = job.request.rows, self._numbers(job)
                rows, numbers = rows + more_rows, numbers + more_numbers

        def decode(job: Job) -> None:
            if has_room_for(job):
                if job.request is None and job.reply is None:
                    self._decode_one(job)
                add(job)

        self._model.graph.input.read_each(decode, jobs)
        # Threads that decode side by side may pass over a job, or go beyond a full batch.
        rows = numbers = 0
        for count, job in enumerate(jobs):
            if not has_room_for(job) or (job.request is None and job.reply is None):
                return count
            add(job)
        return len(jobs)

    def _decode_one(self, job: Job) -> None:
        batches.decode(self._model, job)
        # As an array, it takes a quarter of the memory while the model runs.
        if (request := job.request) and isinstance(request.values, list) and request.rows > 100:
            request.values = as_matrix(request.values, len(self._model.columns))

    def _numbers(self, job: Job) -> int:
        """In its reply."""
        if (request := job.request) is None:
            return 0
        return request.rows * numbers_in_answer(self._model.manifest, request.query)
