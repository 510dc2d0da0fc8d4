"""A store that hangs, is locked or vanishes fails quickly, truthfully, and for no one else."""

import contextlib
import select
import shutil
import socket
import socketserver
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psycopg
import pytest

from demur.errors import DemurError
from demur.service.errors import CommitUnknown, StoreUnavailable
from demur.service.reviews import database as databases
from demur.service.reviews.store import Store
from tests.helpers import (
    ORDINARY,
    WILD,
    background,
    call,
    claim,
    decide,
    defer,
    metric,
    program,
    with_reviews,
)
from tests.postgres import free_port
from tests.service.raw import wait_until


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to PostgreSQL, and freezes the next that sends `trigger`."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.trigger, self.delivers, self.then_refuses = port, None, False, False
        self.frozen, self.thawed = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *error):
        self.thawed.set()
        self.shutdown()
        self.server_close()

    def address(self, url):
        return url.replace(f":{self.port}/", f":{self.server_address[1]}/")

    def finish_request(self, near, address):
        if self.then_refuses and self.frozen.is_set():
            return
        with (
            socket.create_connection(("127.0.0.1", self.port)) as far,
            contextlib.suppress(OSError),
        ):
            while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                if source is near and self.trigger and self.trigger in data:
                    self.trigger = None
                    if self.delivers:
                        far.sendall(data)
                    self.frozen.set()
                    self.thawed.wait()
                (far if source is near else near).sendall(data)


@pytest.fixture
def relay(postgres):
    with Relay(postgres.port) as running:
        yield running


def position(url):
    with psycopg.connect(url) as connection:
        return connection.execute("SELECT position FROM feed").fetchone()[0]


@pytest.mark.parametrize(
    ("trigger", "delivers", "then_refuses", "error"),
    [
        (b"UPDATE feed", True, False, StoreUnavailable),
        (b"COMMIT", False, False, StoreUnavailable),
        (b"COMMIT", True, False, None),
        (b"COMMIT", True, True, CommitUnknown),
    ],
)
def test_a_write_on_a_hung_connection_is_reported_as_it_ended(
    postgres, relay, monkeypatch, trigger, delivers, then_refuses, error
):
    Store(url := postgres.new_database()).close()
    monkeypatch.setattr(databases, "SERVICE_SECONDS", 1)
    with contextlib.closing(Store(relay.address(url))) as store:
        relay.trigger, relay.delivers, relay.then_refuses = trigger, delivers, then_refuses
        with pytest.raises(DemurError) if error else contextlib.nullcontext() as raised:
            store.prove_writable()
        assert error is None or raised.type is error
        relay.then_refuses = False
        # The hung transaction's lock has gone, and what it had sent can no longer commit.
        store.prove_writable()
        relay.thawed.set()
        assert position(url) == 1 + (error is not StoreUnavailable)


def test_a_hung_connection_stops_neither_deferrals_nor_the_shutdown(folder, postgres, relay):
    url = relay.address(postgres.new_database())
    with with_reviews(folder / "braking.onnx", url) as server, ThreadPoolExecutor(1) as pool:
        relay.trigger = b"INSERT INTO cases"
        first = pool.submit(call, server, "/predict", {"instances": [WILD]})
        assert relay.frozen.wait(30) and defer(server, [ORDINARY | {"key": 1}]) == [None]
        assert first.result().status == 503
        assert defer(server) != [None] and metric(server, "demur_review_backlog") == 1
        relay.frozen.clear()
        relay.trigger = b"FROM monitors"
        assert relay.frozen.wait(30)
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_a_locked_file_holds_up_no_accepted_row_and_a_deleted_one_is_noticed(folder, tmp_path):
    path = tmp_path / "reviews.db"
    with with_reviews(folder / "braking.onnx", path, audits=1) as server:
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            for key in range(20):
                assert defer(server, [ORDINARY | {"key": key}]) == [None]
            # Had any of them waited for the store, it would have failed by now.
            assert not any("unavailable" in line for line in server.log)
            assert call(server, "/predict", {"instances": [WILD]}).status == 503
        labels = [{"key": key, "value": 24} for key in range(20)]
        assert call(server, "/v1/reviews/labels", {"labels": labels}).json()["matched"] == 20
        assert claim(server, kind="deferred") is None
        path.unlink()
        assert call(server, "/predict", {"instances": [WILD]}).status == 503
        assert metric(server, "demur_review_store_up") == 0 and not path.exists()
    assert "deleted" in "".join(server.log)


def test_a_very_large_deferral_fails_no_other_caller(folder, tmp_path):
    options = folder / "braking.onnx", tmp_path / "reviews.db", "--max-queue-mb", 2
    with with_reviews(*options) as server, ThreadPoolExecutor(1) as pool:
        large, small = pool.submit(defer, server, [list(WILD.values())] * 20_000), 0
        while not large.done():
            small += len(defer(server))
        assert metric(server, "demur_review_backlog") == len(large.result()) + small


def test_a_database_that_is_not_utf8_is_refused(postgres):
    url = postgres.new_database()
    with psycopg.connect(url, autocommit=True) as connection:
        for encoding in ("LATIN1", "SQL_ASCII"):
            name = urlsplit(url).path[1:] + encoding.lower()
            connection.execute(
                f"CREATE DATABASE {name} ENCODING {encoding} LOCALE 'C' TEMPLATE template0"
            )
            with pytest.raises(DemurError, match=f"{encoding}, and must be UTF-8"):
                Store(url + encoding.lower())


def test_pgbouncer_may_pool_by_transaction(folder, postgres):
    port, place = free_port(), postgres.folder
    (place / "users.txt").write_text('"demur" ""\n')
    (place / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = trust\nauth_file = {place}/users.txt\npool_mode = transaction\n"
        "default_pool_size = 2\nserver_round_robin = 1\n"
    )
    command = [shutil.which("pgbouncer", path="/usr/sbin") or program("pgbouncer"), "pgbouncer.ini"]
    url = postgres.new_database().replace(f":{postgres.port}/", f":{port}/")
    with background(command, place / "pgbouncer.log", cwd=place, user=postgres.user):
        wait_until(lambda: "listening" in (place / "pgbouncer.log").read_text())
        with with_reviews(folder / "braking.onnx", url) as server, ThreadPoolExecutor(4) as pool:

            def round_trip(key):
                (review_id,) = defer(server, [WILD | {"key": key}])
                assert decide(server, review_id, "accept").status == 200
                body = {"labels": [{"key": key, "value": 400}]}
                return call(server, "/v1/reviews/labels", body).json()["matched"]

            assert sum(pool.map(round_trip, range(24))) == 24
