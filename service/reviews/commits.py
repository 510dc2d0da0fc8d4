"""Commits what predict requests leave for the store, many requests at a time.

A deferral is answered after its commit. An accepted row is answered first, so that a slow or
locked store does not hold it up.
"""

import asyncio
import collections
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from demur.errors import DemurError
from demur.model import Model
from demur.service.errors import Overloaded, StoreUnavailable
from demur.service.jobs import Job, NewCase, NewPrediction, error_reply
from demur.service.logs import log, with_fields
from demur.service.reviews.database import CHUNK, SERVICE_SECONDS
from demur.service.reviews.health import UNAVAILABLE, Health
from demur.service.reviews.store import Store

Reply = Callable[[list[Job]], None]
BEHIND = "the review store is behind; retry shortly"
# Larger writes have a limit of their own, so that they cannot use up the room of the rest.
LARGE_BYTES = 1 << 20
# In memory: one kept prediction, and each of its sites' targets.
PREDICTION_BYTES, VALUE_BYTES = 400, 100
FLUSH_SECONDS, RETRY_SECONDS = 0.1, 1.0
# Accepted rows wait only while this much is unwritten, and only this long for a store that stalls.
UNWRITTEN_BYTES, HOLD_SECONDS, HOLD_SECONDS_PER_BYTE = 4 << 20, 0.25, 1e-7


@dataclass(slots=True)
class Write:
    model: Model
    cases: list[NewCase]
    images: dict[str, bytes]
    kept: list[NewPrediction]
    size: int
    held: list[Job] = field(default_factory=list)
    reply: Reply | None = None
    queued: float = field(default_factory=time.monotonic)

    def release(self, error: DemurError | None = None) -> None:
        held, self.held = self.held, []
        if error is not None:
            for job in held:
                job.reply = error_reply(error)
        if held and self.reply is not None:
            self.reply(held)


class GroupCommits:
    """One transaction at a time, with all that has gathered during the last."""

    def __init__(self, store: Store, health: Health, most_bytes: float) -> None:
        self._store, self._health, self._most_bytes = store, health, most_bytes
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="demur-commit")
        self._waiting: list[Write] = []
        self._running: asyncio.Future[None] | None = None
        self._bytes: collections.Counter[bool] = collections.Counter()
        self.cases = 0

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _has_room(self, write: Write) -> bool:
        return self._bytes[write.size > LARGE_BYTES] <= self._most_bytes

    def _add(self, write: Write) -> None:
        self._bytes[write.size > LARGE_BYTES] += write.size
        self._waiting.append(write)

    def _take(self) -> list[Write]:
        group, self._waiting = self._waiting, []
        return group

    def _remove(self, group: list[Write]) -> None:
        for write in group:
            self._bytes[write.size > LARGE_BYTES] -= write.size

    def _commit(self) -> None:
        if self._running is None and self._waiting:
            loop, group = asyncio.get_running_loop(), self._take()
            self._running = loop.run_in_executor(self._thread, self._write, group)
            self._running.add_done_callback(functools.partial(self._returned, group))

    def _write(self, group: list[Write]) -> None:
        kept: dict[Model, list[NewPrediction]] = {write.model: [] for write in group}
        for write in group:
            kept[write.model] += write.kept
        for model in kept:
            self._store.register(model.name, model.version, model.manifest)
        cases = [case for write in group for case in write.cases]
        images = {name: file for write in group for name, file in write.images.items()}
        is_one_statement = len(cases) <= CHUNK and not images and not any(kept.values())
        with self._store.database.writing(is_one_statement) as connection:
            self._store.add(connection, cases, images)
            # In one order on every replica, so that their locks cannot cross.
            for model in sorted(kept, key=lambda model: (model.name, model.version)):
                if rows := kept[model]:
                    self._store.outcomes.add_predictions(
                        connection, model.name, model.version, rows
                    )

    def _returned(self, group: list[Write], work: asyncio.Future[None]) -> None:
        self._running = None
        self._remove(group)
        if (error := work.exception()) is None:
            self._health.worked()
            self.cases += sum(len(write.cases) for write in group)
        self._ended(group, error)

    def _ended(self, group: list[Write], error: BaseException | None) -> None:
        raise NotImplementedError


class KeptCommits(GroupCommits):
    """Keyed predictions, and the audits of requests that have no deferral."""

    def __init__(self, store: Store, health: Health, most_bytes: float) -> None:
        super().__init__(store, health, most_bytes)
        self._timer: asyncio.TimerHandle | None = None
        self._stalled = False
        self.lost_audits = self.lost_predictions = 0

    def close(self) -> None:
        """The event loop has stopped, so the last write happens here."""
        try:
            if self._waiting:
                self._thread.submit(self._write, self._waiting).result()
        except StoreUnavailable as error:
            log.error(
                "The last keyed predictions were not stored", extra=with_fields(why=str(error))
            )
        super().close()

    def submit(self, model: Model, jobs: list[Job], reply: Reply) -> list[Job]:
        """Returns the jobs, unless it holds them back until the store has caught up."""
        write = _gathered(model, jobs, with_cases=True, with_kept=True)
        is_working = self._health.is_up and not self._stalled
        if not self._has_room(write) and self._health.is_up:
            write.held, write.reply = jobs, reply
            write.release(Overloaded(BEHIND))
            return []
        self.add(write)
        if self._bytes.total() <= UNWRITTEN_BYTES or not is_working:
            return jobs
        write.held, write.reply = jobs, reply
        patience = HOLD_SECONDS + HOLD_SECONDS_PER_BYTE * self._bytes.total()
        asyncio.get_running_loop().call_later(patience, self._stop_holding, write)
        self._commit()
        return []

    def add(self, write: Write) -> None:
        if self._health.is_up or self._has_room(write):
            self._add(write)
            self._commit_in(FLUSH_SECONDS)
        else:
            self.lost_audits += len(write.cases)
            self.lost_predictions += len(write.kept)

    async def flushed(self) -> bool:
        """Whether all that had been answered is now stored."""
        for is_last in (False, True):
            if is_last:
                self._commit()
            if self._running is not None:
                await asyncio.wait([work := self._running])
                if work.exception() is not None:
                    return False
        return True

    def _stop_holding(self, write: Write) -> None:
        self._stalled |= bool(write.held)
        write.release()

    def _commit_in(self, seconds: float) -> None:
        def commit() -> None:
            self._timer = None
            self._commit()

        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(seconds, commit)

    def _ended(self, group: list[Write], error: BaseException | None) -> None:
        self._stalled = False
        if error is not None:
            self._health.failed(error)
            for write in group + self._take_all():
                write.release()
                self._keep_for_later(write, error)
        for write in group:
            write.release()
        if any(write.held for write in self._waiting):
            self._commit()
        elif self._waiting:
            self._commit_in(FLUSH_SECONDS if error is None else RETRY_SECONDS)

    def _take_all(self) -> list[Write]:
        self._remove(waiting := self._take())
        return waiting

    def _keep_for_later(self, write: Write, error: BaseException) -> None:
        """No caller was promised an audit, and its image may be large."""
        self.lost_audits += len(write.cases)
        if not isinstance(error, StoreUnavailable):
            self.lost_predictions += len(write.kept)
        elif write.kept:
            self._add(Write(write.model, [], {}, write.kept, _size(write.model, write.kept)))


class DeferralCommits(GroupCommits):
    def __init__(self, store: Store, health: Health, most_bytes: float, kept: KeptCommits) -> None:
        super().__init__(store, health, most_bytes)
        self._kept = kept

    def submit(self, model: Model, jobs: list[Job], reply: Reply) -> None:
        """Calls `reply` once the jobs' cases are committed, or once they have an error instead."""
        write = _gathered(model, jobs, with_cases=True, with_kept=False)
        write.held, write.reply = jobs, reply
        if self._has_room(write):
            self._add(write)
            self._commit()
        else:
            write.release(Overloaded(BEHIND))

    def _ended(self, group: list[Write], error: BaseException | None) -> None:
        refusal = None if error is None else self._health.failed(error)
        if refusal is not None:
            # Those that have waited out one failure do not wait out another.
            since = time.monotonic() - SERVICE_SECONDS / 2
            late = [write for write in self._waiting if write.queued < since]
            self._remove(late)
            del self._waiting[: len(late)]
            for write in late:
                write.release(StoreUnavailable(UNAVAILABLE))
        self._commit()
        for write in group:
            if refusal is None and any(job.kept for job in write.held):
                self._kept.add(_gathered(write.model, write.held, with_cases=False, with_kept=True))
            write.release(refusal)


def _gathered(model: Model, jobs: list[Job], with_cases: bool, with_kept: bool) -> Write:
    write = Write(model, [], {}, [], 0)
    for job in jobs:
        if with_kept and job.kept:
            write.kept += job.kept
        if with_cases and job.cases:
            write.cases += job.cases
            write.images |= job.images or {}
            write.size += len(job.body) + len(job.reply.body if job.reply else b"")
    write.size += _size(model, write.kept)
    return write


def _size(model: Model, kept: list[NewPrediction]) -> int:
    layout = model.graph.layout
    values = layout.count * len(model.targets) * layout.is_always_kept
    return len(kept) * (PREDICTION_BYTES + VALUE_BYTES * values)
