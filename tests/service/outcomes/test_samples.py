"""Outcomes that are partial, lopsided or corrected. Each test has its own model on one server."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

import demur
from demur.service.reviews.store import Store
from demur.simulated import braking
from tests.helpers import plane, with_reviews
from tests.service.outcomes.streams import day, monitor


def two_targets(count, seed):
    return plane(count, seed).with_columns(z=pl.col("y") + pl.col("c"))


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    return tmp_path_factory.mktemp("samples")


@pytest.fixture(scope="module")
def server(folder, certified, place):
    shutil.copy(certified, place)
    for name in ("eased", "tailed"):
        shutil.copy(folder / "braking.onnx", place / f"{name}.onnx")
    quick = {"epochs": 4, "members": 1, "split_by": "none", "quiet": True}
    demur.train(two_targets(1_500, 0), place / "two.onnx", target=["y", "z"], **quick)
    with with_reviews(place, place / "r.db") as running:
        yield running


def test_outcomes_of_the_accepted_alone_never_loosen_the_threshold(server, certified):
    def deferrals(today):
        return np.sum(today.result.reason == "drift")

    client, local, thresholds = demur.Client(server.url, "braking"), demur.load(certified), []
    for seed in range(50, 58):
        # Only the least certain cases go wrong, and those that are deferred get no outcome.
        own = local.predict((today := day(client, seed)).rows)
        hard = own.uncertainty > np.quantile(own.accepted.uncertainty, 0.85)
        values, seen = own.prediction + 20 * hard, today.result.reason != "drift"
        client.label(dict(zip(np.array([*today.labels])[seen], values[seen], strict=True)))
        thresholds.append(monitor(server)["adjustment"]["threshold"])
    assert thresholds == sorted(thresholds, reverse=True) and deferrals(today) > 20
    assert not today.result.certified and "Send theirs" in monitor(server)["note"]
    for seed in range(58, 61):
        client.label(day(client, seed, count=600).labels)
    assert deferrals(day(client, 61)) == 0


def test_each_target_follows_only_its_own_fair_sample(server, place):
    def send(name, values, keys):
        client.label({key: {name: values[key]} for key in keys})
        return monitor(server, "two")

    client, rows = demur.Client(server.url, "two"), two_targets(1_000, 1)
    result, y, z = client.predict(rows, keys=range(1_000)), rows["y"] + 9, rows["z"].to_numpy()
    send("y", y, range(1_000))
    complaints = np.flatnonzero((z < result.lower[:, 1]) | (z > result.upper[:, 1]))
    found = send("z", z, complaints[complaints > 500].tolist())
    assert found["adjustment"]["upper"][0] > 0 and "biased" in found["note"]
    assert found["adjustment"]["lower"][1] == found["adjustment"]["upper"][1] == 0
    # Its values come far later than the other target's.
    assert send("z", z - 9, range(400))["adjustment"]["upper"][1] < 0

    # Two pipelines, with a target each, lose none of each other's values.
    client.predict(rows[:300], keys=(keys := range(1_000, 1_300)))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: send(name, dict.fromkeys(keys, 1), keys), "yz"))
    store = Store(str(place / "r.db"))
    labels = {row.label for row in store.outcomes.with_keys("two", list(map(str, keys)))}
    store.close()
    assert labels == {"[[1.0,1.0]]"}


def test_one_corrected_value_does_not_end_an_alarm(server):
    client = demur.Client(server.url, "eased")
    client.label(day(client, 70, count=100, factor=2).labels)
    # The drift eases, to a rate of misses that breaks the promise but would raise no alarm.
    result = client.predict(braking(2_100, seed=71), keys=range(2_100))
    values = np.where(np.arange(2_100) % 8, result.prediction, result.upper + 1)
    client.label(dict(enumerate(values)))
    client.label({0: result.prediction[0]})
    assert monitor(server, "eased")["alarm"] == ["coverage"]


def test_a_longer_tail_leaves_the_median_among_the_outcomes(server):
    client, factors = demur.Client(server.url, "tailed"), np.where(np.arange(2_000) % 4, 1, 3)
    client.label(day(client, 80, factor=factors[:400]).labels)
    rows = braking(2_000, seed=81)
    result = client.predict(rows, level=0.5, quantiles=[0.5], dry_run=True)
    truth = rows["distance_m"].to_numpy() * factors
    assert result.adjustment and 0.42 < np.mean(truth < result.quantiles[:, 0]) < 0.58
    assert np.mean((result.lower <= truth) & (truth <= result.upper)) > 0.45
