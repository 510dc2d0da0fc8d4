"""What a real server does when outcomes refute its model's promise."""

import shutil
import time

import numpy as np
import pytest

import demur
from demur.simulated import braking
from tests.helpers import (
    ORDINARY,
    call,
    claim,
    decide,
    log_records,
    metric,
    review,
    with_reviews,
)
from tests.service.outcomes.streams import RISK, TOLERANCE, day, monitor
from tests.service.raw import wait_until

RISEN = 1.15


def reply_to(server, **parameters):
    body = {"instances": [ORDINARY], "parameters": {"dry_run": True} | parameters}
    return call(server, "/predict", body).json()


def test_a_tolerance_model_adapts_and_recovers(certified, tmp_path):
    local = demur.load(certified)
    with with_reviews(certified, tmp_path / "r.db") as server, demur.Client(server.url) as client:
        assert client.label((sound := day(client, 10)).labels).matched == 400
        assert sound.result.certified and monitor(server)["alarm"] == []
        first = day(client, 11, factor=RISEN)
        assert first.covered.mean() < 0.6 and first.result.adjustment is None
        client.label(first.labels)
        assert monitor(server)["alarm"] == ["coverage", "risk"]
        assert metric(server, "demur_drift_alarm") == metric(server, "demur_drift_adjusted") == 1
        reply = reply_to(server)
        assert reply["certified"] is False
        assert reply["adjustment"] == monitor(server)["adjustment"]["id"]

        days = []
        for seed in range(12, 20):
            days.append(today := day(client, seed, factor=RISEN))
            client.label(today.labels)
            served, own = today.result, local.predict(today.rows)
            np.testing.assert_allclose(served.prediction, own.prediction, 1e-5)
            assert (served.upper - served.lower >= (own.upper - own.lower) * (1 - 1e-4)).all()
            assert set(served.reason[served.reason != own.reason]) == {"drift"}
            assert not own.defer[served.reason == "drift"].any()
        assert 0.87 < np.mean([today.covered for today in days]) < 0.93
        errors = np.concatenate([today.errors[~today.result.defer] for today in days])
        assert len(errors) > 500 and np.mean(errors > TOLERANCE) < RISK * 1.3
        assert metric(server, "demur_deferred_total", reason="drift") > 500
        drifted = review(server, served.review_id[served.reason == "drift"][0])
        assert drifted["answer"]["reason"] == "drift"

        # Other levels and probabilities come from the adjusted distribution too.
        rows = braking(2_000, seed=20)
        truth = rows["distance_m"].to_numpy() * RISEN
        asked = client.predict(rows, level=0.9, quantiles=[0.5], above=40, dry_run=True)
        np.testing.assert_allclose(asked.upper, client.predict(rows, dry_run=True).upper, 1e-5)
        assert 0.4 < np.mean(truth < asked.quantiles[:, 0]) < 0.6
        assert asked.probability_above.mean() == pytest.approx(np.mean(truth > 40), abs=0.015)
        median = client.predict(rows[:1], above=asked.quantiles[0, 0], dry_run=True)
        assert median.probability_above == pytest.approx(0.5, abs=1e-3)

        for seed in range(21, 25):
            client.label((today := day(client, seed)).labels)
        assert today.result.certified and today.result.adjustment is None
        assert "drift" not in today.result.reason and monitor(server)["outcomes"] == 14 * 400
    messages = " ".join(record["message"] for record in log_records(server))
    assert "Drift alarm" in messages and "The drift alarm has ended" in messages


def test_complaints_and_estimates_adjust_nothing_but_a_drawn_sample_does(folder, tmp_path):
    path = folder / "braking.onnx"
    with (
        with_reviews(path, tmp_path / "r.db", audits=0.1) as server,
        demur.Client(server.url) as client,
    ):
        today = day(client, 30, count=1_000, factor=RISEN)
        complaints = [key for key, hit in zip(today.labels, today.covered, strict=True) if not hit]
        client.label({key: today.labels[key] for key in complaints[::2]})
        found = monitor(server)
        assert (found["alarm"], found["adjustment"], found["fair"]) == (["coverage"], None, False)
        assert "biased" in found["note"] and "adjustment" not in reply_to(server)

        audits = []
        while case := claim(server, kind="audit"):
            audits.append(case["key"])
            decide(server, case["review_id"], "correct", value=today.labels[case["key"]] + 0.1)
        assert len(audits) > 30 and monitor(server)["adjustment"] is None

        client.label({key: today.labels[key] for key in audits})
        assert monitor(server)["note"] is None
        later = day(client, 31, count=1_000, factor=RISEN)
        own = demur.load(path).predict(later.rows)
    # A budget model keeps its threshold.
    assert later.result.reason.tolist() == own.reason.tolist() and later.covered.mean() > 0.75


def test_reviewers_audits_alone_end_the_certificate(certified, tmp_path):
    with with_reviews(certified, tmp_path / "r.db", audits=1) as server:
        call(server, "/predict", {"instances": [ORDINARY] * 12})
        assert reply_to(server)["certified"]
        while case := claim(server):
            decide(server, case["review_id"], "correct", value=99)
        wait_until(lambda: reply_to(server)["certified"] is False)
        assert metric(server, "demur_audit_promise_broken") == 1


def test_replicas_agree_and_nothing_is_lost_to_a_kill_or_carried_to_a_new_version(
    folder, certified, postgres, tmp_path
):
    path, database = shutil.copy(certified, tmp_path), postgres.new_database()
    with (
        with_reviews(path, database, "--on-drift", "report") as reporting,
        with_reviews(path, database) as other,
    ):
        with with_reviews(path, database) as killed:
            today = day(demur.Client(other.url), 40, factor=RISEN)
            assert demur.Client(killed.url).label(today.labels).matched == 400
            adjusted = reply_to(killed)
            killed.process.kill()
        time.sleep(2)
        assert "adjustment" in adjusted and reply_to(other) == adjusted
        reported = reply_to(reporting)
        assert reported["certified"] is False and "adjustment" not in reported
        assert "--on-drift report" in monitor(reporting)["note"]
        with with_reviews(path, database) as restarted:
            assert reply_to(restarted) == adjusted and monitor(restarted)["outcomes"] == 400

        # The values were in the wrong unit after all.
        demur.Client(other.url).label({k: value / RISEN for k, value in today.labels.items()})
        assert reply_to(other)["certified"] and monitor(other)["outcomes"] == 400
        demur.Client(other.url).label(today.labels)
        assert "adjustment" in reply_to(other)
        shutil.copy(folder / "braking.onnx", path)
        wait_until(lambda: reply_to(other)["version"] != adjusted["version"])
        assert "adjustment" not in reply_to(other) and monitor(other)["outcomes"] == 0
