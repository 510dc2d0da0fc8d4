"""Batching, the bounded queue, and who waits for whom."""

import asyncio
import contextlib
import json
import select
import signal
import time

import demur
from demur.local_server import local_server
from demur.service.auth import Access
from demur.service.batcher import Batcher
from demur.service.settings import Settings
from tests.helpers import ORDINARY, call, metric
from tests.service.raw import Wire, body, request, rows_in, wait_until

LONG = 12_000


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


def test_long_batches_hold_up_neither_health_nor_another_model(server, route):
    with contextlib.ExitStack() as stack:
        slow = wires(stack, server, 10)
        for wire in slow:
            wire.send(request(route("sampled"), LONG))
        wait_until(lambda: metric(server, "demur_queue_bytes", model="sampled") > 0)
        assert call(server, "/health/ready").status == 200
        assert rows_in(call(server, route(), body(2_000))) == 2_000
        answered, _, _ = select.select([wire.socket for wire in slow], [], [], 0)
        assert len(answered) < len(slow)
        assert [rows_in(wire.read()) for wire in slow] == [LONG] * 10


def test_a_full_queue_refuses_and_recovers(folder, route):
    arguments = [folder / "sampled.onnx", "--max-queue-mb", 0.5]
    with local_server(arguments) as server, contextlib.ExitStack() as stack:
        flood = wires(stack, server, 30)
        for wire in flood:
            wire.send(request(route("sampled"), LONG))
        assert call(server, "/health/live").status == 200
        assert metric(server, "demur_queue_bytes") < 2**19 + 2 * len(body(LONG))
        replies = [wire.read() for wire in flood]
        refused = [reply for reply in replies if reply.status != 200]
        assert 15 < len(refused) < 30
        assert {(reply.status, reply.headers["retry-after"]) for reply in refused} == {(429, "1")}
        assert metric(server, "demur_errors_total", status="429") == len(refused)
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


def test_requests_whose_caller_left_are_not_run(folder, route):
    with local_server([folder / "sampled.onnx"]) as server:
        with contextlib.ExitStack() as stack:
            for wire in wires(stack, server, 20):
                wire.send(request(route("sampled"), LONG))
            wait_until(lambda: metric(server, "demur_queue_bytes") > 10 * len(body(LONG)))
        wait_until(lambda: metric(server, "demur_queue_bytes") == 0)
        assert metric(server, "demur_abandoned_requests_total") >= 8
        assert metric(server, "demur_predictions_total") <= 12 * LONG


class Recorder(list):
    reply = list.append

    def has_left(self):
        return False


def test_a_lone_request_is_answered_in_the_next_turn_of_the_loop(folder):
    batcher, replies = (
        Batcher(demur.load(folder / "braking.onnx", "cpu"), Settings(), Access(Settings())),
        Recorder(),
    )

    async def ask():
        batcher.predict(batcher.instances, {}, body(), replies)
        await asyncio.sleep(0)

    asyncio.run(ask())
    assert [reply.status for reply in replies] == [200]


def test_an_inference_error_fails_only_its_own_request(folder, monkeypatch):
    model = demur.load(folder / "braking.onnx", "cpu")
    batcher, replies, answer = (
        Batcher(model, Settings(), Access(Settings())),
        Recorder(),
        model.answer,
    )

    def fail_on_66(rows):
        if (rows.values == 66).any():
            raise RuntimeError("the device failed")
        return answer(rows)

    async def ask():
        for speed in (50, 66, 70):
            content = json.dumps({"instances": [ORDINARY | {"speed_kmh": speed}]}).encode()
            batcher.predict(batcher.instances, {}, content, replies)
        while len(replies) < 3:
            await asyncio.sleep(0.01)

    monkeypatch.setattr(model, "answer", fail_on_66)
    asyncio.run(ask())
    assert [reply.status for reply in replies] == [200, 500, 200]
