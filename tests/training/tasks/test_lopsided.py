"""Costs and counts: the mean, the deviation and the quantiles against the truth."""

import functools

import numpy as np
import polars as pl
import pytest

import demur
from demur.text.summary import held_out_lines
from tests.helpers import plane

LEVELS = np.arange(1, 20) / 20


def table(kind, rows, seed):
    frame, rng = plane(rows, seed), np.random.default_rng(seed + 100)
    a, b = frame["a"].to_numpy(), frame["b"].to_numpy()
    draws = {
        "spending": (rng.random(rows) < 0.7 + 0.1 * b) * rng.lognormal(4 + a / 3, 0.9),
        "visits": rng.poisson(np.exp(a / 2 - 1.5) * rng.gamma(1, 1, rows)),
        "tariff": 9_000 + 2_000 * a + (rng.random(rows) < 0.12) * rng.uniform(1e4, 3e4, rows),
    }
    return frame.with_columns(y=draws[kind])


@functools.cache
def trained(kind):
    return demur.train(table(kind, 6_000, 0), epochs=15, quiet=True)


@pytest.mark.parametrize("kind", ["spending", "visits", "tariff"])
def test_the_whole_distribution_is_right(kind):
    rows = table(kind, 10_000, 1)
    result, truth = trained(kind).predict(rows), rows["y"].to_numpy()
    assert result.mean.sum() == pytest.approx(truth.sum(), rel=0.12)
    assert 0.7 < np.sqrt(np.mean(result.uncertainty**2) / np.mean((result.mean - truth) ** 2)) < 1.4
    assert (result.upper - result.lower < 10 * result.uncertainty + 1).all()

    quantiles = trained(kind).predict(rows, quantiles=LEVELS).quantiles.T
    below, up_to = (truth < quantiles).mean(axis=1), (truth <= quantiles).mean(axis=1)
    assert np.maximum(below - LEVELS, LEVELS - up_to).clip(0).mean() < 0.03
    np.testing.assert_allclose(quantiles[9], result.prediction)
    for value in np.quantile(truth, [0.2, 0.93]):
        chances = trained(kind).predict(rows, above=value).probability_above
        assert chances.mean() == pytest.approx(np.mean(truth > value), abs=0.04)

    def score(lower, upper):
        return np.mean(upper - lower + 20 * np.maximum(lower - truth, truth - upper).clip(0))

    assert score(result.lower, result.upper) < score(*np.quantile(truth, [0.05, 0.95]))


def test_the_likelihood_of_a_count_is_its_chance():
    rows = table("visits", 5_000, 1)
    rate, count = np.exp(rows["a"] / 2 - 1.5).to_numpy(), rows["y"].to_numpy()
    geometric = -np.mean(count * np.log(rate) - (count + 1) * np.log1p(rate))
    assert demur.evaluate(trained("visits"), rows)["nll"] == pytest.approx(geometric, abs=0.05)


def test_the_summary_does_not_blame_the_inputs_for_zeros():
    text = "\n".join(held_out_lines(trained("visits").manifest))
    assert "Read `mean`" in text and "inputs tell it little" not in text
    assert "rel. error" in text


def test_an_ordinary_target_keeps_one_part(folder):
    model = demur.load(folder / "plane.onnx")
    result = model.predict(plane(10, 1))
    assert "ladder" not in model.graph.output_names
    np.testing.assert_array_equal(result.mean, result.prediction)


def test_an_uncertain_deferral_names_the_columns_that_cause_it(model, fresh):
    result = model.predict(fresh)
    uncertain = result.reason == "uncertain"
    snow = uncertain & (fresh["surface"] == "snow").to_numpy()
    assert snow.sum() > 100 and all("surface" in cause for cause in result.cause[snow])
    assert all(result.cause[uncertain])
    assert np.mean(["tread_mm" in cause for cause in result.cause[uncertain]]) < 0.2
    assert not any(result.cause[~result.defer])


def test_a_paper_method_shares_the_calibration_of_each_tail():
    rows = table("tariff", 10_000, 1).with_columns(pl.col("y") - 9_000)
    frame = table("tariff", 4_000, 0).with_columns(pl.col("y") - 9_000)
    model = demur.train(frame, method="map-aleatoric", epochs=15, quiet=True)
    assert "ladder" not in model.graph.output_names
    result = model.predict(rows)
    assert np.mean(rows["y"].to_numpy() < result.lower) == pytest.approx(0.05, abs=0.025)
    assert np.mean(rows["y"].to_numpy() > result.upper) == pytest.approx(0.05, abs=0.025)
