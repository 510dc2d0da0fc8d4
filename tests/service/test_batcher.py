"""Batching, the bounded queue, and who waits for whom."""

import asyncio
import contextlib
import json
import math
import select
import signal
import sys
import time

import numpy as np
import psutil
import pytest
from PIL import Image

import demur
from demur.local_server import local_server
from demur.service import warm_up
from demur.service.auth import Access
from demur.service.batcher import REQUEST_BYTES, Batcher
from demur.service.memory import Memory
from demur.service.settings import Settings
from tests.figures import instance, saved
from tests.helpers import ORDINARY, ROOT, call, metric
from tests.service.raw import Wire, body, request, rows_in, wait_until

LONG = 12_000
QUEUED_BYTES = len(body(LONG)) + REQUEST_BYTES
# Holds the sampled model's batch for as long as a file exists, so that no test races with it.
GATED = """
import pathlib, sys, time
from demur import cli
from demur.service import batches
answer, gate = batches.answer, pathlib.Path(sys.argv.pop(1))
def gated(model, *rest):
    while model.name == "sampled" and gate.exists():
        gate.with_name("held").touch()
        time.sleep(0.01)
    return answer(model, *rest)
batches.answer = gated
cli.main()
"""


@pytest.fixture
def busy(folder, tmp_path, route):
    """Starts a server whose sampled model is stuck in a batch until `release` is called."""
    (gate := tmp_path / "gate").touch()
    with contextlib.ExitStack() as stack:

        def start(*options):
            command = [sys.executable, "-c", GATED, str(gate)]
            server = stack.enter_context(local_server([folder, *options], command=command))
            stack.callback(gate.unlink, missing_ok=True)
            stack.enter_context(Wire(server)).send(request(route("sampled"), LONG))
            wait_until((tmp_path / "held").exists)
            return server, gate.unlink

        yield start


def wires(stack, server, count):
    return [stack.enter_context(Wire(server)) for _ in range(count)]


def test_requests_that_arrive_together_are_one_batch(server, route):
    with contextlib.ExitStack() as stack:
        opened = wires(stack, server, 20)
        before = metric(server, "demur_batch_size_count", model="braking")
        server.process.send_signal(signal.SIGSTOP)
        try:
            for wire in opened:
                wire.send(request(route()))
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert [rows_in(wire.read()) for wire in opened] == [1] * 20
    assert metric(server, "demur_batch_size_count", model="braking") == before + 1


def test_a_crowd_that_connects_at_once_is_all_served(server, route):
    with contextlib.ExitStack() as stack:
        server.process.send_signal(signal.SIGSTOP)
        try:
            crowd = wires(stack, server, 300)
            for wire in crowd:
                wire.send(request(route("sampled"), 20))
            # Past the server's next tick, so that it finds the crowd waiting.
            time.sleep(0.15)
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert [rows_in(wire.read()) for wire in crowd] == [20] * 300


def test_long_batches_hold_up_neither_health_nor_another_model(busy, route):
    server, release = busy()
    with Wire(server) as slow:
        slow.send(request(route("sampled"), LONG))
        wait_until(lambda: metric(server, "demur_queue_bytes", model="sampled") == QUEUED_BYTES)
        assert call(server, "/health/ready").status == 200
        assert rows_in(call(server, route(), body(2_000))) == 2_000
        assert not select.select([slow.socket], [], [], 0)[0]
        release()
        assert rows_in(slow.read()) == LONG


def test_a_full_queue_refuses_and_recovers(busy, route):
    (server, release), room = busy("--max-queue-mb", 0.5), math.ceil(2**19 / QUEUED_BYTES)
    with contextlib.ExitStack() as stack:
        flood = wires(stack, server, 30)
        for wire in flood:
            wire.send(request(route("sampled"), LONG))
        wait_until(lambda: metric(server, "demur_errors_total", status="429") == 30 - room)
        assert call(server, "/health/live").status == 200
        assert metric(server, "demur_queue_bytes") == room * QUEUED_BYTES
        release()
        refused = [reply for wire in flood if (reply := wire.read()).status != 200]
        assert [(r.status, r.headers["retry-after"]) for r in refused] == [(429, "1")] * (30 - room)
        for wire in flood:
            wire.send(request(route("sampled")))
            assert rows_in(wire.read()) == 1


def test_unfinished_uploads_are_bounded_and_spare_small_requests(folder, route):
    arguments = [folder / "braking.onnx", "--max-queue-mb", 1, "--max-body-mb", 1]
    with local_server(arguments) as server:
        with contextlib.ExitStack() as stack:
            for wire in wires(stack, server, 10):
                wire.send(request(route(), 40_000)[:-5])
            wait_until(lambda: metric(server, "demur_errors_total", status="429") >= 9)
            assert rows_in(call(server, route(), body())) == 1
        wait_until(lambda: call(server, route(), body(40_000)).status == 200)


def test_requests_whose_caller_left_are_not_run(busy, route):
    server, release = busy()
    with contextlib.ExitStack() as stack:
        for wire in wires(stack, server, 20):
            wire.send(request(route("sampled"), LONG))
        wait_until(lambda: metric(server, "demur_queue_bytes") == 20 * QUEUED_BYTES)
    wait_until(lambda: len(psutil.Process(server.process.pid).net_connections()) == 2)
    release()
    wait_until(lambda: metric(server, "demur_queue_bytes") == 0)
    assert metric(server, "demur_abandoned_requests_total") == 20
    assert metric(server, "demur_predictions_total") == LONG


class Recorder(list):
    reply, request_id = list.append, b""

    def has_left(self):
        return False


def batcher_of(path, replaces=None, memory=None):
    settings, memory = Settings(), memory or Memory(Settings())
    return Batcher(demur.load(path, "cpu"), settings, Access(settings), memory, None, replaces)


def answered(ask, replies, count):
    async def run():
        await ask()
        await asyncio.to_thread(wait_until, lambda: len(replies) == count)

    asyncio.run(run())
    return [reply.status for reply in replies]


def test_versions_of_a_model_share_its_queue_limit(folder):
    memory, replies = Memory(Settings(max_queue_mb=0.5)), Recorder()
    old = batcher_of(folder / "braking.onnx", memory=memory)
    new = batcher_of(folder / "braking.onnx", old, memory)
    room = math.ceil(2**19 / QUEUED_BYTES)

    async def ask():
        # The first batch leaves the queue at once, so it is filled twice.
        for _ in range(2):
            for _ in range(room):
                old.predict(old.instances, {}, body(LONG), replies)
            old._dispatch()
        replies.clear()
        assert new.queued_bytes == room * QUEUED_BYTES
        new.predict(new.instances, {}, body(LONG), replies)
        assert [reply.status for reply in replies] == [429]
        await asyncio.to_thread(wait_until, lambda: not memory.in_hand)

    asyncio.run(ask())
    assert new.queued_bytes == 0


@pytest.mark.parametrize(("each", "sizes"), [(1, [8, 8, 4]), (4, [8] * 10)])
def test_a_batch_of_images_is_bounded_by_rows_and_decoded_early(monkeypatch, each, sizes):
    monkeypatch.setattr("demur.service.batcher.warm_up", lambda _: warm_up.BatchRows(0, 8))
    batcher, replies = batcher_of(ROOT / "tests/stored/format-1/pose.onnx"), Recorder()
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (200, 250, 3), np.uint8))
    content = json.dumps({"instances": [instance(saved(noise))] * each}).encode()
    assert len(content) > 200_000
    answer, decode, ran, decoded = batcher.model.answer, batcher.instances.decode, [], []

    def run(rows, *more):
        ran.append(len(rows.values))
        # Without a second batch under way, this would never end.
        wait_until(lambda: len(decoded) * each >= min(sum(ran) + 8, 20 * each), 5)
        return answer(rows, *more)

    async def ask():
        for _ in range(20):
            batcher.predict(batcher.instances, {}, content, replies)

    monkeypatch.setattr(batcher.model, "answer", run)
    monkeypatch.setattr(batcher.instances, "decode", lambda *a: (decode(*a), decoded.append(1))[0])
    assert answered(ask, replies, 20) == [200] * 20
    assert sorted(ran, reverse=True) == sizes
    assert len(decoded) == 20


def test_a_small_request_does_not_wait_for_another_models_large_one(folder):
    memory, replies = Memory(Settings()), Recorder()
    batcher = batcher_of(folder / "braking.onnx", memory=memory)

    async def ask():
        for rows in (680, 690, 5_000):
            batcher.predict(batcher.instances, {}, body(rows), replies)

    with memory.large_turn:
        assert answered(ask, replies, 3) == [200] * 3


def test_a_new_version_keeps_the_counts_unless_its_labels_differ(folder):
    old = batcher_of(folder / "braking.onnx")
    assert batcher_of(folder / "braking.onnx", old).metrics is old.metrics
    assert batcher_of(folder / "sampled.onnx", old).metrics is not old.metrics


def test_a_lone_request_is_answered_in_the_next_turn_of_the_loop(folder, monkeypatch):
    # However slow this machine is, the model counts as quick.
    monkeypatch.setattr(warm_up, "INLINE_SECONDS", 3_600)
    batcher, replies = batcher_of(folder / "braking.onnx"), Recorder()

    async def ask():
        batcher.predict(batcher.instances, {}, body(), replies)
        await asyncio.sleep(0)
        # The loop turns again as it closes, so a later look could find a thread's reply.
        assert [reply.status for reply in replies] == [200]

    asyncio.run(ask())


def test_an_inference_error_fails_only_its_own_request(folder, monkeypatch):
    batcher, replies = batcher_of(folder / "braking.onnx"), Recorder()
    model, answer = batcher.model, batcher.model.answer

    def fail_on_66(rows, *more):
        if (rows.values == 66).any():
            raise RuntimeError("the device failed")
        return answer(rows, *more)

    async def ask():
        for speed in (50, 66, 70):
            content = json.dumps({"instances": [ORDINARY | {"speed_kmh": speed}]}).encode()
            batcher.predict(batcher.instances, {}, content, replies)

    monkeypatch.setattr(model, "answer", fail_on_66)
    assert answered(ask, replies, 3) == [200, 500, 200]
