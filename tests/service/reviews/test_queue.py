"""The queue's API, on SQLite and on PostgreSQL."""

import contextlib
import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import demur
from demur.service.jobs import NewCase
from demur.service.reviews.audits import measure
from demur.service.reviews.schema import metadata
from demur.service.reviews.store import Resolution, Store
from tests.helpers import (
    ORDINARY,
    WILD,
    assert_one_line_failure,
    call,
    claim,
    decide,
    defer,
    metric,
    review,
    run_demur,
    with_reviews,
)
from tests.service.raw import wait_until


@pytest.fixture
def braking(folder):
    return folder / "braking.onnx"


def feed(server, after=0, **query):
    more = "".join(f"&{name}={value}" for name, value in query.items())
    return call(server, f"/v1/reviews/feed?after={after}{more}").json()


def test_a_case_goes_from_deferral_to_decision(braking, database):
    with with_reviews(braking, database) as server:
        instances = [ORDINARY, WILD | {"key": 17}, list(WILD.values()), WILD | {"surface": "ash"}]
        accepted, *ids = defer(server, instances)
        assert accepted is None and defer(server, dry_run=True) == [None]
        assert (
            metric(server, "demur_review_backlog") == 3
            and metric(server, "demur_novelty_count") == 4
        )
        cases = [claim(server) for _ in ids]
        assert sorted(case["review_id"] for case in cases) == sorted(ids) and claim(server) is None
        first, second, third = (review(server, review_id) for review_id in ids)
        assert (first["key"], first["status"], first["answer"]["reason"]) == ("17", "open", "novel")
        assert (second["instance"], third["instance"]["surface"]) == (WILD, "ash")
        assert first["version"] == call(server, "/v1/models/braking").json()["version"]

        assert decide(server, ids[0], "accept", "bob").status == 409
        for decision, value in (
            ("correct", None),
            ("correct", "far"),
            ("correct", [1, 2]),
            ("accept", 5),
            ("correct", True),
        ):
            assert decide(server, ids[0], decision, value=value).status == 422
        assert decide(server, ids[1], "correct", value=412.5, note="measured").status == 200
        assert (
            decide(server, ids[0], "accept").status
            == decide(server, ids[0], "accept").status
            == 200
        )
        assert decide(server, ids[0], "reject").status == 409
        assert decide(server, ids[2], "reject").status == 200
        assert decide(server, "f" * 32, "reject").status == 404

        page = feed(server, limit=2)
        decisions = page["decisions"] + feed(server, page["cursor"])["decisions"]
        assert [(d["status"], d["value"], d["reviewer"]) for d in decisions] == [
            ("corrected", 412.5, "ada"),
            ("accepted", first["answer"]["prediction"], "ada"),
            ("rejected", None, "ada"),
        ]
        assert first["created_at"] < decisions[0]["decided_at"]
        assert feed(server, model="other")["decisions"] == []
        assert metric(server, "demur_review_backlog") == 0


def test_retries_and_hostile_text(braking, database):
    with with_reviews(braking, database, audits=0.3) as server:
        batch, once = [WILD, *[ORDINARY] * 60], {"Idempotency-Key": "first"}
        ids = defer(server, batch, once)
        backlog = metric(server, "demur_review_backlog")
        assert defer(server, batch, once) == ids and 5 < backlog < 35
        assert metric(server, "demur_review_backlog") == backlog
        assert (
            defer(server, batch[:1], once)
            != ids[:1]
            != defer(server, batch, {"Idempotency-Key": "2"})[:1]
        )

        for text in ("'); DROP TABLE cases; --", "nul\0", "\ud800", "é\\u0000😀" * 900, '"[' * 99):
            (review_id,) = defer(server, [WILD | {"key": text, "surface": text}])
            stored = review(server, review_id)["instance"]["surface"]
            assert stored == text.encode(errors="replace").decode()
        body = (
            b'{"instances": [[NaN, 1e999, "dry", 6], "x"], "parameters": {"on_invalid": "defer"}}'
        )
        odd, whole = (a["review_id"] for a in call(server, "/predict", body).json()["predictions"])
        assert list(review(server, odd)["instance"].values()) == ["NaN", "Infinity", "dry", 6]
        assert decide(server, whole, "accept").status == 422
        assert decide(server, whole, "reject", note="nul\0").status == 422

        tensors = [
            {
                "name": name,
                "shape": [1],
                "datatype": "BYTES" if isinstance(v, str) else "FP64",
                "data": [v],
            }
            for name, v in (WILD | {"key": "by-tensor"}).items()
        ]
        outputs = call(server, "/v2/models/braking/infer", {"inputs": tensors}).json()["outputs"]
        assert [output["name"] for output in outputs[-2:]] == ["review_id", "mean"]
        found = review(server, outputs[-2]["data"][0])
        assert (found["key"], found["instance"]) == ("by-tensor", WILD)


def test_a_lease_expires(braking, database):
    with with_reviews(braking, database, "--lease-seconds", 0.7) as server:
        (review_id,) = defer(server)
        assert claim(server)["review_id"] == review_id and claim(server, "bob") is None
        wait_until(lambda: claim(server, "bob"))
        assert "bob" in decide(server, review_id, "accept").json()["error"]
        assert decide(server, review_id, "accept", "bob").json()["status"] == "accepted"


def test_many_reviewers_on_two_replicas_share_no_case_and_the_feed_misses_none(braking, database):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        servers = list(
            pool.map(stack.enter_context, [with_reviews(braking, database) for _ in "ab"])
        )
        ids = defer(servers[0], [WILD] * 200)

        def work(number):
            server, name, mine = servers[number % 2], f"reviewer {number}", []
            while case := claim(server, name):
                mine.append(case["review_id"])
                assert decide(server, mine[-1], "accept", name).status == 200
            return mine

        workers, seen, cursor = [pool.submit(work, number) for number in range(8)], [], 0
        while True:
            finished, page = (
                all(worker.done() for worker in workers),
                feed(servers[1], cursor, limit=1_000),
            )
            seen, cursor = seen + [d["review_id"] for d in page["decisions"]], page["cursor"]
            if finished:
                break
        assert (
            sorted(i for worker in workers for i in worker.result()) == sorted(seen) == sorted(ids)
        )


def test_retention_spares_open_cases_and_an_operator_cancels_them(braking, database):
    with with_reviews(braking, database, "--retention-days", 2 / 86_400) as server:
        closed, *still_open = defer(server, [WILD] * 1_200)
        decide(server, closed, "accept")
        wait_until(lambda: call(server, f"/v1/reviews/{closed}").status == 404)
        assert metric(server, "demur_review_backlog") == 1_199
        assert metric(server, "demur_review_oldest_seconds", kind="deferred") > 2
    assert_one_line_failure(run_demur("reviews", "cancel", database), "--all")
    assert "Cancelled 0" in run_demur("reviews", "cancel", database, "--older-than-days", 1).stdout
    assert "Cancelled 1,199" in run_demur("reviews", "cancel", database, "--all").stdout
    with contextlib.closing(Store(database)) as store:
        cancelled = store.decisions(0, 2_000, None)
    assert sorted((row.id, row.status) for row in cancelled) == [
        (i, "cancelled") for i in still_open
    ]


def test_the_migrations_give_the_schema(database):
    with contextlib.closing(Store(database)) as store, store.database.writing() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "demur_schema"})
        assert compare_metadata(context, metadata) == []


def test_an_audit_is_blind_and_needs_a_real_value(braking, database):
    with with_reviews(braking, database, "--audit-due-days", 1 / 86_400, audits=1) as server:
        assert defer(server, [ORDINARY | {"key": float(at)} for at in range(40)]) == [None] * 40
        case = claim(server, kind="audit")
        assert (case["answer"], case["audit"], claim(server, kind="deferred")) == (None, True, None)
        assert decide(server, case["review_id"], "accept").status == 422
        truth = call(
            server, "/predict", {"instances": [ORDINARY], "parameters": {"dry_run": True}}
        ).json()["predictions"][0]["prediction"]
        labels = [{"key": str(at), "value": truth + 0.01} for at in range(20)]
        for closed in (20, 0):
            assert call(server, "/v1/reviews/labels", {"labels": labels}).json()["closed"] == closed
        time.sleep(1)
        wait_until(lambda: metric(server, "demur_audits", state="unanswered") == 20)
        (audited,) = call(server, "/v1/reviews").json()["audits"]
        coverage, risk = audited["coverage"]["distance_m"], audited["risk"]
        assert (
            coverage["estimate"] == 1
            and 0.3 < coverage["lower"] < 0.4
            and 0.6 < risk["upper"] < 0.7
        )
        assert audited["signed_error"]["distance_m"]["estimate"] == pytest.approx(-0.01, abs=1e-4)
        assert feed(server)["decisions"] == []


def test_without_the_option_nothing_is_stored(server):
    assert defer(server, path="/v1/models/braking:predict") == [None]
    assert "--reviews" in call(server, "/v1/reviews/feed").json()["error"]


def test_a_database_that_cannot_be_used_stops_the_start(braking, tmp_path):
    Store(str(newer := tmp_path / "newer.db")).close()
    assert newer.stat().st_mode & 0o077 == 0
    with contextlib.closing(sqlite3.connect(newer, isolation_level=None)) as connection:
        connection.execute("UPDATE demur_schema SET version_num = '99'")
    (tmp_path / "notes.txt").write_text(json.dumps(ORDINARY) * 99)
    for address, words in [
        (newer, "newer demur"),
        ("sqlite://", "memory"),
        ("host=127.0.0.1 password=hunter2", "keywords"),
        ("postgresql://me:p@hunter2@127.0.0.1/x", "%40"),
        (tmp_path / "notes.txt", "not a database"),
        ("mysql://me:hunter2@127.0.0.1/x", "SQLite or PostgreSQL"),
    ]:
        done = run_demur("serve", braking, "--port", 0, "--reviews", address)
        assert_one_line_failure(done, words)
        assert "hunter2" not in done.stderr
    assert_one_line_failure(
        run_demur("reviews", "export", tmp_path / "x.db", "--out", "x"), "no database"
    )


def test_overdue_audits_count_however_many_newer_ones_are_labelled(model, tmp_path):
    now, day = time.time(), 86_400
    with contextlib.closing(Store(str(tmp_path / "reviews.db"))) as store:
        for version in "abcdea":
            store.register("m", version, model.manifest)
        times = np.linspace(now - 14 * day, now, 24_000).tolist()
        new = [
            NewCase(f"{at}", "m", "a", made, None, False, True, "{}", "{}")
            for at, made in enumerate(times)
        ]
        with store.database.writing() as connection:
            store.add(connection, new, {})
        hit = Resolution("corrected", "ada", score='{"covered": [1], "error": [0], "missed": 0}')
        hits = [(SimpleNamespace(id=f"{at}", deferred=False), hit) for at in range(0, 24_000, 2)]
        with store.deciding(len(hits)) as transaction:
            store.resolve(transaction, hits, "open")
        (audited,) = measure(store, 90 * day, 7 * day).audits
    assert audited.risk.estimate == 0 and 0.48 < audited.risk.upper < 0.53


def test_a_retry_that_a_newer_model_defers_reaches_the_feed(folder, model, tmp_path):
    model.save(served := tmp_path / "braking.onnx")
    with with_reviews(served, tmp_path / "reviews.db", audits=1) as server:
        once = {"Idempotency-Key": "same"}
        assert defer(server, [ORDINARY], once) == [None]
        demur.calibrate(model, folder / "braking.csv", served, max_uncertainty=0, quiet=True)
        wait_until(lambda: metric(server, "demur_model_reloads_total", result="loaded"))
        (review_id,) = defer(server, [ORDINARY], once)
        assert claim(server)["review_id"] == review_id
        decide(server, review_id, "reject")
        assert [d["review_id"] for d in feed(server)["decisions"]] == [review_id]
