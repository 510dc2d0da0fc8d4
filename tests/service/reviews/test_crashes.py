"""Nothing that was acknowledged is lost, and the service comes back by itself."""

import contextlib
import http.client
import itertools
import random
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from demur.service.reviews.store import Store
from tests.helpers import (
    ORDINARY,
    WILD,
    call,
    claim,
    decide,
    defer,
    log_records,
    metric,
    review,
    with_reviews,
)
from tests.service.raw import wait_until

KILLS = 20


@pytest.mark.slow
def test_sigkill_under_load_loses_no_review_or_decision(folder, database):
    model, rng, stop = folder / "plane.onnx", random.Random(0), threading.Event()
    starting = threading.Event()
    replicas = 1 if database.startswith("sqlite") else 2
    servers, reviews, decisions, numbers = [None] * replicas, {}, {}, itertools.count()

    def predict(server):
        key = str(next(numbers))
        reviews.update(
            dict.fromkeys(defer(server, [{"a": 9, "b": 0, "c": 0, "key": key}] * 2), key)
        )

    def correct(server):
        if case := claim(server):
            value = next(numbers)
            assert decide(server, case["review_id"], "correct", value=value).status == 200
            decisions[case["review_id"]] = value

    def load(work, replica):
        while not stop.is_set():
            try:
                work(servers[replica % replicas])
            except (OSError, http.client.HTTPException):
                time.sleep(0.02)
            # Leaves the next process most of the cores to start on.
            time.sleep(0.03 if starting.is_set() else 0.002)

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        stack.callback(stop.set)
        servers[:] = [stack.enter_context(with_reviews(model, database)) for _ in servers]
        workers = [pool.submit(load, *job) for job in itertools.product((predict, correct), (0, 1))]
        try:
            for kill in range(KILLS):
                before = len(decisions)
                wait_until(lambda before=before: len(decisions) > before + 3)
                time.sleep(rng.uniform(0, 0.05))
                servers[kill % replicas].process.kill()
                starting.set()
                servers[kill % replicas] = stack.enter_context(with_reviews(model, database))
                starting.clear()
        finally:
            stop.set()
        for worker in workers:
            worker.result()
    with contextlib.closing(Store(database)) as store:
        assert {review_id: store.get(review_id).key for review_id in reviews} == reviews
        fed = {row.id: float(row.value) for row in store.decisions(0, 10**6, None)}
    assert decisions.items() <= fed.items() and len(reviews) > len(decisions) > 3 * KILLS


def assert_an_outage_is_survived(server, begin, end):
    (before,) = defer(server)
    begin()
    try:
        wait_until(lambda: call(server, "/predict", {"instances": [WILD] * 50}).status == 503)
        reply = call(server, "/predict", {"instances": [WILD] * 50})
        assert (reply.status, reply.headers["retry-after"]) == (503, "1")
        assert defer(server, [ORDINARY] * 50) == [None] * 50
        assert decide(server, before, "correct", value=1, note="x" * 2_000).status == 503
        assert call(server, "/health/ready").status == 200
        assert (
            metric(server, "demur_review_store_up") == 0 < metric(server, "demur_audits_lost_total")
        )
    finally:
        end()
    wait_until(lambda: metric(server, "demur_review_store_up") == 1)
    for review_id in (before, *defer(server)):
        assert review(server, review_id)["status"] == "open"
    messages = [record["message"] for record in log_records(server)]
    assert "The review store is unavailable" in messages and "hunter2" not in "".join(server.log)


def test_postgres_goes_away_and_comes_back(folder, postgres):
    with with_reviews(folder / "braking.onnx", postgres.new_database(), audits=1) as server:
        assert_an_outage_is_survived(server, postgres.stop, postgres.start)
        # A restart between two requests leaves stale connections, and must cost no 503.
        postgres.stop()
        postgres.start()
        assert review(server, defer(server)[0])["status"] == "open"


def test_a_full_disk(folder, tmp_path):
    """A limit on file size fails the process's writes, as a full disk does, and needs no mount."""
    with with_reviews(folder / "braking.onnx", tmp_path / "reviews.db", audits=1) as server:

        def limit(size):
            limits = size, resource.RLIM_INFINITY
            return lambda: resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)

        assert_an_outage_is_survived(server, limit(4_096), limit(resource.RLIM_INFINITY))
