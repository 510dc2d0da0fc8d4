"""One suite of raw-socket tests, against both routes in."""

import contextlib
import signal
import socket
import sys
import time

import psutil
import pytest

from demur.local_server import local_server
from tests.helpers import assert_no_exception_logged, call, log_records, metric
from tests.service.raw import Wire, body, head, request, rows_in, wait_until


@pytest.fixture(scope="module")
def impatient(folder):
    with local_server([folder, "--idle-seconds", 0.4, "--max-body-mb", 1]) as server:
        yield server
    assert_no_exception_logged(server)


@pytest.mark.parametrize(
    ("variables", "options", "plain_route"),
    [
        ([], [], "predict braking"),
        ([], ["--no-fast-path"], "predict"),
        (["DEMUR_NO_FAST_PATH=1"], [], "predict"),
    ],
    ids=["default", "option", "variable"],
)
def test_the_fast_path_is_taken_unless_it_is_turned_off(folder, variables, options, plain_route):
    path, command = "/v1/models/braking:predict", ["env", *variables, sys.executable, "-m", "demur"]
    arguments = [folder / "braking.onnx", "--access-log", *options]
    with local_server(arguments, command=command) as server, Wire(server) as wire:
        for target in (path, "/predict", f"{path}?through=fastapi", path):
            wire.send(request(target))
            assert rows_in(wire.read()) == 1
        wire.send(head(path, *["a: b"] * 12_000)[:-2])
        assert wire.read().status == 431
    routes = [record["route"] for record in log_records(server) if record.get("status") == 200]
    assert routes == [plain_route, plain_route, "predict", plain_route]


def test_a_request_split_at_every_byte(server, route):
    with Wire(server) as wire:
        for _ in range(2):
            for byte in request(route(), 2):
                wire.send(bytes([byte]))
                time.sleep(0.0003)
            assert rows_in(wire.read()) == 2


def test_a_chunked_body(server, route):
    pieces = (body(3)[:9], body(3)[9:], b"")
    with Wire(server) as wire:
        wire.send(head(route(), "Transfer-Encoding: chunked"))
        wire.send(b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces))
        assert rows_in(wire.read()) == 3
        wire.send(request(route()))
        assert rows_in(wire.read()) == 1


def test_expect_continue(server, route):
    with Wire(server) as wire:
        wire.send(head(route(), f"Content-Length: {len(body())}", "Expect: 100-continue"))
        assert wire.read().status == 100
        wire.send(body())
        assert rows_in(wire.read()) == 1


def test_an_offer_of_http2_is_declined_and_answered(server, route):
    with Wire(server) as wire:
        wire.send(request(route(), 2, "Connection: Upgrade", "Upgrade: h2c") + request(route(), 3))
        assert [rows_in(wire.read()), rows_in(wire.read())] == [2, 3]


def test_endless_headers_are_refused(server, route):
    with Wire(server) as wire:
        wire.send(head(route(), *["a: b"] * 12_000)[:-2])
        assert wire.read().status == 431


def test_pipelined_replies_keep_their_order(server, route):
    health = b"GET /health/live HTTP/1.1\r\nHost: test\r\n\r\n"
    bad = head(route(), "Content-Length: 1") + b"{"
    with Wire(server) as wire:
        for _ in range(2):
            wire.send(
                request(route("sampled"), 900)
                + request(route(), 2)
                + health
                + bad
                + request(route(), 3)
            )
            assert [rows_in(wire.read()), rows_in(wire.read())] == [900, 2]
            assert [wire.read().status, wire.read().status, rows_in(wire.read())] == [200, 400, 3]


@pytest.mark.parametrize("sizes", [[1], [2_000], [2_000, 2, 3]], ids=str)
@pytest.mark.parametrize("cut", [0, 9, -5], ids=["whole", "then half a head", "then half a body"])
def test_a_client_that_closes_its_side_is_answered(server, route, sizes, cut):
    more = request(route())[:cut]
    with Wire(server) as wire:
        wire.send(b"".join(request(route("sampled"), rows) for rows in sizes) + more)
        wire.socket.shutdown(socket.SHUT_WR)
        assert [rows_in(wire.read()) for _ in sizes] == sizes
        assert wire.is_closed()


@pytest.mark.parametrize("sizes", [[1], [2_000, 2]], ids=str)
@pytest.mark.parametrize(
    "junk",
    [b"junk\r\n\r\n", head("/v2/models/plane/infer", "Transfer-Encoding: chunked") + b"junk\r\n"],
    ids="12",
)
def test_junk_is_refused_after_the_requests_before_it_are_answered(server, route, sizes, junk):
    with Wire(server) as wire:
        wire.send(b"".join(request(route("sampled"), rows) for rows in sizes) + junk)
        assert [rows_in(wire.read()) for _ in sizes] == sizes
        assert wire.read().status == 400
        assert wire.is_closed()


def test_a_head_that_was_seen_before_is_read_in_the_same_way(server, route):
    whole, ids = request(route(), 2), []
    with Wire(server) as wire:
        for parts in [[whole]] * 3 + [[whole[:-9], whole[-9:]], [whole + whole], [b"\r\n" + whole]]:
            for part in parts:
                wire.send(part)
                time.sleep(0.01)
            for _ in range(b"".join(parts).count(b"POST")):
                reply = wire.read()
                assert rows_in(reply) == 2
                ids.append(reply.headers["x-request-id"])
        # In the middle of a body, the same bytes are no request.
        wire.send(head(route(), f"Content-Length: {len(whole)}"))
        time.sleep(0.01)
        wire.send(whole)
        assert wire.read().status == 400
    assert len(set(ids)) == 7


@pytest.mark.parametrize(("version", "headers"), [("1.0", []), ("1.1", ["Connection: close"])])
def test_a_connection_that_is_not_kept_alive(server, route, version, headers):
    with Wire(server) as wire:
        wire.send(request(route(), 1, *headers, version=version))
        assert rows_in(wire.read()) == 1
        assert wire.is_closed()


def test_both_routes_send_the_same_reply(server):
    fast, normal = (call(server, f"/v1/models/braking:predict{q}", body()) for q in ("", "?x"))
    assert fast.body == normal.body
    assert sorted(fast.headers) == sorted(normal.headers)


@pytest.mark.parametrize("lengths", [["x"], ["-1"], ["5", "6"]])
def test_a_malformed_length_is_refused(server, route, lengths):
    with Wire(server) as wire:
        wire.send(head(route(), *(f"Content-Length: {length}" for length in lengths)))
        assert wire.read().status == 400


def test_a_body_over_the_limit_is_refused_before_it_is_read(impatient, route):
    with Wire(impatient) as wire:
        wire.send(head(route(), "Content-Length: 99999999"))
        assert wire.read().status == 413
    with Wire(impatient) as wire:
        wire.send(head(route(), "Transfer-Encoding: chunked") + b"200000\r\n" + b" " * 1_200_000)
        assert wire.read().status == 413


@pytest.mark.parametrize("share", [0, 0.2, 0.9, 1], ids=["silent", "in head", "in body", "idle"])
def test_a_stalled_connection_is_closed(impatient, route, share):
    whole = request(route())
    with Wire(impatient) as wire:
        wire.send(whole[: int(share * len(whole))])
        if share == 1:
            assert rows_in(wire.read()) == 1
        assert wire.is_closed()


def test_a_busy_connection_and_a_slow_answer_outlast_the_timeout(impatient, route):
    with Wire(impatient) as wire:
        for _ in range(12):
            wire.send(request(route()))
            assert rows_in(wire.read()) == 1
            time.sleep(0.05)
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(impatient)) for _ in range(8)]
        for wire in wires:
            wire.send(request(route("sampled"), 9_000))
        assert [wire.read().status for wire in wires] == [200] * 8


def test_a_client_that_never_reads_is_dropped_and_harms_no_one(impatient, route):
    process = psutil.Process(impatient.process.pid)
    before = process.memory_info().rss
    with Wire(impatient) as wire, pytest.raises(ConnectionError):
        for number in range(20_000):
            wire.send(request(route(), 300))
            if number == 100:
                assert rows_in(call(impatient, route(), body())) == 1
    assert process.memory_info().rss - before < 100 << 20


def test_a_client_that_leaves_mid_body_harms_no_one(server, route):
    with Wire(server) as wire:
        wire.send(request(route())[:-5])
    assert rows_in(call(server, route(), body())) == 1


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_shutdown_answers_the_requests_in_flight(folder, route, stop):
    with local_server([folder / "sampled.onnx"]) as server, contextlib.ExitStack() as stack:
        idle, unfinished, *running = (stack.enter_context(Wire(server)) for _ in range(8))
        unfinished.send(request(route("sampled"), 2)[:-5])
        for wire in running:
            wire.send(request(route("sampled"), 9_000))
        wait_until(lambda: metric(server, "demur_queue_bytes") > 0)
        server.process.send_signal(stop)
        assert idle.is_closed()
        unfinished.send(body(2)[-5:])
        assert [rows_in(wire.read()) for wire in (*running, unfinished)] == [9_000] * 6 + [2]
        assert server.process.wait(30) == 0
