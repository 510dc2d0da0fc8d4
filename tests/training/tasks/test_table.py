"""Data on which uncertainty tools commonly fail."""

import datetime

import numpy as np
import polars as pl
import pytest
import torch

import demur
from demur.text.summary import held_out_lines
from tests.helpers import plane


def train(frame, **options):
    return demur.train(frame, quiet=True, **{"epochs": 25} | options)


def coverage(result, truth):
    return np.mean((result.lower <= truth.to_numpy()) & (truth.to_numpy() <= result.upper))


def test_a_seed_repeats_exactly_and_leaves_the_callers_state(folder):
    state = torch.get_rng_state()
    assert train(plane(2_000)).version == demur.load(folder / "plane.onnx").version
    assert train(plane(2_000), seed=1).version != demur.load(folder / "plane.onnx").version
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("scale", "offset"), [(1e6, 0), (1e-6, 0), (1, 1e9)])
def test_outputs_scale_and_shift_with_the_data(folder, scale, offset):
    rows = plane(200, seed=1)
    plain = demur.load(folder / "plane.onnx").predict(rows)
    moved = train(plane(2_000) * scale + offset).predict(rows * scale + offset)
    for field in ("prediction", "lower", "upper"):
        restored = (getattr(moved, field) - offset) / scale
        np.testing.assert_allclose(restored, getattr(plain, field), atol=0.02)
    for field in ("aleatoric", "epistemic"):
        np.testing.assert_allclose(getattr(moved, field) / scale, getattr(plain, field), rtol=0.05)


def test_a_target_that_is_mostly_zeros():
    def sales(rows, seed):
        frame, rng = plane(rows, seed), np.random.default_rng(seed + 1)
        sold = rng.random(rows) < 0.3 + 0.12 * frame["a"].to_numpy()
        return frame.with_columns(y=sold * rng.gamma(4, 5, rows))

    rows = sales(3_000, 5)
    result = train(sales(4_000, 0)).predict(rows)
    assert result.lower.min() == 0
    assert np.mean(result.lower == 0) > 0.8
    assert 0.86 < coverage(result, rows["y"]) < 0.96
    assert np.median(result.aleatoric) > 0.25 * rows["y"].std()


def test_constant_duplicated_and_collinear_columns():
    def padded(frame):
        return frame.with_columns(
            same=pl.lit(0.998), twin=pl.col("a"), total=pl.col("a") + pl.col("b")
        )

    model, rows = train(padded(plane(1_500)), target="y"), padded(plane(500, 1))
    assert demur.evaluate(model, rows)["rmse"] < 0.36
    assert model.predict(rows.cast(pl.Float32)).defer.mean() < 0.2
    changed = model.predict(rows.with_columns(same=pl.lit(0.999)))
    assert changed.cause.tolist() == [["same"]] * len(rows)
    assert (model.predict(rows.with_columns(twin=-pl.col("a"))).reason == "novel").mean() > 0.7


def test_more_columns_than_rows():
    def wide(rows, seed):
        values = np.random.default_rng(seed).normal(size=(rows, 150))
        return pl.DataFrame(values).with_columns(y=values[:, 0])

    rows = wide(1_000, 1)
    result = train(wide(100, 0)).predict(rows)
    assert np.isfinite(result.epistemic).all()
    assert coverage(result, rows["y"]) > 0.7


def test_fifty_rows_give_a_usable_model_and_twenty_a_message():
    figures = demur.evaluate(train(plane(50), epochs=None), plane(1_000, 1))
    assert figures["rmse"] < 0.4 * figures["rmse_of_constant"]
    assert figures["coverage"] > 0.7
    with pytest.raises(demur.DemurError, match=r"20 rows.*at least 30"):
        train(plane(20))


def test_gaps_and_both_ends_raise_epistemic_and_are_deferred():
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(-2, 4, 1_200), rng.uniform(6, 10, 800)]
    model = train({"x": x, "y": x * np.sin(x) + rng.normal(0, 0.5, len(x))}, epochs=60)
    usual = np.median(model.predict(x).epistemic)
    for low, high, rise in ((4.4, 5.6, 3), (-10, -4, 10), (12, 20, 10)):
        result = model.predict(np.linspace(low, high, 50))
        assert result.defer.all()
        assert np.median(result.epistemic) > rise * usual


def test_a_time_budget_ends_a_fit_that_would_take_days():
    assert train(plane(1_000), epochs=10**6, minutes=0.01).manifest.training.steps < 10**5


@pytest.mark.parametrize("kept", ["kind", "day"])
def test_a_table_without_a_numeric_input(kept):
    rng = np.random.default_rng(0)
    days = rng.integers(19_000, 19_200, 1_000)
    frame = pl.DataFrame({"day": pl.Series(days).cast(pl.Date), "kind": days % 7 > 4})
    frame = frame.select(kept, y=pl.col("kind") * 3 + pl.Series(rng.normal(0, 0.3, 1_000)))
    model = train(frame)
    assert model.manifest.held_out.targets["y"]["rmse"] < 0.45
    assert model.predict(frame).defer.mean() < 0.2


def test_a_model_that_learns_nothing_says_so():
    frame = plane(1_500).with_columns(y=np.random.default_rng(1).normal(size=1_500))
    assert "does not beat a constant" in "".join(held_out_lines(train(frame).manifest))


def test_prices_get_skewed_intervals_and_the_dearest_are_not_simply_deferred():
    def prices(rows, seed):
        frame = plane(rows, seed).with_columns(mean=pl.col("a") - pl.col("b") / 2 + 5)
        noise = 0.4 * np.exp(frame["c"].to_numpy() / 3)
        draws = np.random.default_rng(seed + 1).normal(frame["mean"], noise)
        return frame.drop("mean").with_columns(y=np.exp(draws))

    model, rows = train(prices(3_000, 0)), prices(2_000, 1)
    result = model.predict(rows)
    assert model.manifest.targets[0].transform.power == 0
    assert (result.upper - result.prediction > result.prediction - result.lower).all()
    # A log-normal's mean and deviation, over its median.
    noise = 0.4 * np.exp(rows["c"].to_numpy() / 3)
    mean = np.exp(noise**2 / 2)
    deviation = mean * np.sqrt(np.expm1(noise**2))
    assert np.median(result.mean / result.prediction / mean) == pytest.approx(1, abs=0.03)
    assert np.median(result.aleatoric / result.prediction / deviation) == pytest.approx(1, abs=0.1)
    assert result.defer[rows["y"] > rows["y"].quantile(0.9)].mean() < 0.3
    assert rows["c"].filter(result.defer).median() > 1.3
    wild = model.predict([[40, 0, 0], [-40, 0, 0]])
    assert (wild.upper < 1e4 * rows["y"].max()).all()
    assert (wild.epistemic > 1).all()
    # The true density's NLL, which has the transform's Jacobian in it.
    best = np.log(0.4) + 1.419 + rows["y"].log().mean()
    assert demur.evaluate(model, rows)["nll"] == pytest.approx(best, abs=0.1)


def test_many_categories_heavy_tails_and_outliers(tmp_path):
    effects = np.random.default_rng(9).normal(size=3_000)

    def shops(rows, seed):
        rng = np.random.default_rng(seed)
        shop, income = rng.zipf(1.3, rows) % 3_000, rng.lognormal(0, 2.5, rows)
        noise = rng.integers(400, size=rows)
        y = effects[shop] + np.log(income) / 2 + rng.normal(0, 0.3, rows)
        names = {"shop": [f"shop-{n}." for n in shop], "noise": [f"n{n}" for n in noise]}
        return pl.DataFrame(names | {"income": income, "y": y})

    frame = shops(8_000, 0)
    frame[[5, 50, 500], "y"], frame[[6, 60], "income"] = 1e7, 1e18
    model = train(frame, out=tmp_path / "shops.onnx")
    figures = demur.evaluate(model, shops(4_000, 1))
    assert figures["rmse"] < 0.62
    assert figures["deferred"] < 0.14
    assert figures["deferred_by_reason"]["novel"] < 0.03
    content = (tmp_path / "shops.onnx").read_bytes()
    rare = frame["shop"].value_counts().filter(pl.col("count") < 5)["shop"]
    assert not any(name.encode() in content for name in rare)


def test_tomorrow_is_ordinary_and_the_far_future_is_novel():
    def demand(start, hours, seed):
        rng, steps = np.random.default_rng(seed), np.arange(0, hours, 5)
        when = [start + datetime.timedelta(hours=int(step)) for step in steps]
        y = [np.sin(t.hour / 24 * 2 * np.pi) + (t.weekday() >= 5) for t in when]
        rows = len(steps)
        return pl.DataFrame({"when": when, "x": rng.normal(size=rows), "y": rng.normal(y, 0.1)})

    model = train(demand(datetime.datetime(2023, 1, 1), 24 * 730, 0), epochs=40)
    assert model.manifest.input.columns[0].cycles == ("hour", "weekday", "season")
    soon = demur.evaluate(model, demand(datetime.datetime(2025, 1, 1), 24 * 60, 1))
    assert soon["rmse"] < 0.16
    assert soon["deferred_by_reason"]["novel"] < 0.05
    far = model.predict(demand(datetime.datetime(2027, 2, 1), 24 * 10, 1))
    assert all(cause == ["when"] for cause in far.cause)
