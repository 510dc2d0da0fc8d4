"""Another model's predictions, as a column."""

import datetime

import numpy as np
import polars as pl
import pytest
import torch

import demur
from demur.text import summary
from demur.training.tasks import unaided

QUICK = {"epochs": 20, "members": 2, "quiet": True}


def prices(rows, seed):
    """The noise grows with `a`. The model is 5% too high, and 50% where `b` is large."""
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(0, 1, (2, rows))
    usual = 1e9 * np.exp(3 * a + b)
    price = usual * np.exp(rng.normal(0, 0.02 + 0.06 * a))
    guess = usual * np.interp(b, [0.85, 0.9], [1.05, 1.5])
    return pl.DataFrame({"a": a, "b": b, "price": price, "guess": guess})


@pytest.fixture(scope="module", autouse=True)
def short_own_fits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unaided, "STEPS_SHARE", 0.1)
        yield


@pytest.fixture(scope="module")
def around():
    return demur.train(prices(2_000, 0), prediction="guess", transform="log", **QUICK)


def test_the_prediction_is_kept_and_the_intervals_cover_despite_its_bias(around):
    rows = prices(4_000, 1)
    answers = around.predict(rows, quantiles=[0.25, 0.5])
    truth, guess = rows["price"].to_numpy(), rows["guess"].to_numpy()
    assert around.targets == ["price"]
    assert answers.prediction.tolist() == guess.tolist()
    for level, result in ((0.9, answers), (0.5, around.predict(rows, level=0.5))):
        assert ((result.lower <= guess) & (guess <= result.upper)).all()
        assert abs(np.mean((result.lower <= truth) & (truth <= result.upper)) - level) < 0.06
    assert np.abs(np.mean(truth[:, None] < answers.quantiles, 0) - [0.25, 0.5]).max() < 0.07
    assert abs(np.mean(answers.mean / truth) - 1) < 0.02
    # The uncertainty is that of the prediction that the caller acts on.
    assert 0.8 < np.mean(np.square((guess - truth) / answers.uncertainty)) < 1.25
    assert answers.defer[rows["b"].to_numpy() > 0.9].mean() > 0.6
    assert not around.manifest.leakage.suspected


def test_a_missing_or_unusable_prediction_is_deferred(around):
    row = prices(1, 2).row(0, named=True)
    cells = [None, float("nan"), "", "soon", float("inf"), 1e300, -1e12, row["guess"] * 30]
    answers = around.predict([row | {"guess": cell} for cell in cells] + [{"a": 0.5, "b": 0.5}])
    assert answers.reason.tolist() == ["invalid"] * 6 + ["novel"] * 2 + ["invalid"]
    assert answers.detail[0] == "column 'guess': the prediction is missing"
    assert np.isnan(answers.prediction[:6]).all()


def test_a_certificate_is_about_the_given_prediction(around):
    rows = prices(2_000, 3).with_columns(pl.col("guess").shift(5).shift(-5))
    certified = demur.calibrate(around, rows, tolerance="20%", quiet=True)
    figures = demur.evaluate(certified, prices(3_000, 4), quiet=True)
    assert figures["risk_accepted"] <= 0.05
    assert 0.03 < figures["deferred"] < 0.4


def test_rows_that_trained_the_model_get_no_certificate_unless_affirmed(around):
    rows = prices(1_000, 5).with_columns(guess=0.9 * pl.col("price") + 0.1 * pl.col("guess"))
    warned = demur.calibrate(around, rows, quiet=True)
    assert warned.manifest.describe()["leakage"]["suspected"]
    assert "trained on these rows" in summary.held_out_lines(warned.manifest)[-1]
    with pytest.raises(demur.DemurError, match=r"cannot certify.*`new_rows=True`"):
        demur.calibrate(around, rows, tolerance="20%", quiet=True)
    affirmed = demur.calibrate(around, rows, tolerance="20%", new_rows=True, quiet=True)
    assert affirmed.policy.status == "certified"
    assert demur.calibrate(affirmed, rows, risk=0.1, quiet=True).manifest.leakage.new_rows
    with pytest.raises(demur.DemurError, match="cannot certify"):
        demur.calibrate(affirmed, rows[100:], quiet=True)


def test_a_module_that_memorised_its_rows_is_suspected():
    class Nearest(torch.nn.Module):
        def forward(self, rows):
            weights = (-3_000 * (rows[:, None] - inputs).square().sum(-1)).softmax(1)
            return (weights * targets).sum(1)

    generator = torch.Generator().manual_seed(0)
    inputs = torch.rand(300, 3, generator=generator)
    targets = inputs[:, 0] + 0.3 * torch.randn(300, generator=generator)
    wrapped = demur.wrap(Nearest(), (inputs, targets), epochs=5, quiet=True)
    assert wrapped.manifest.leakage.suspected
    assert 0.2 < wrapped.manifest.leakage.own_error[0] < 0.33
    new = torch.rand(300, 3, generator=generator)
    new = new, new[:, 0] + 0.3 * torch.randn(300, generator=generator)
    assert not demur.calibrate(wrapped, new, quiet=True).manifest.leakage.suspected


def test_dated_counts_with_two_targets():
    rng, days = np.random.default_rng(0), np.arange(1_800) // 6
    rate = rng.uniform(0.1, 4, len(days))
    columns = {"day": [datetime.date(2024, 1, 1) + datetime.timedelta(int(d)) for d in days]}
    columns |= {"calls": rng.poisson(rate), "visits": rng.poisson(2 * rate)}
    rows = pl.DataFrame(columns | {"rate": rate, "p": rate - 0.2, "q": 2 * rate})
    options = {"target": "calls,visits", "prediction": "p,q", "split_by": "day"}
    model = demur.train(rows[:1_200], **options | QUICK | {"epochs": 8})
    assert model.manifest.targets[0].lopsided and model.calibration.split.backtest
    assert not model.manifest.leakage.suspected
    answers, truth = model.predict(rows[1_200:]), rows[1_200:]["calls", "visits"].to_numpy()
    assert answers.prediction.tolist() == rows[1_200:]["p", "q"].to_numpy().tolist()
    assert answers.prediction.min() < 0 <= answers.lower.min()
    assert np.mean((answers.lower <= truth) & (truth <= answers.upper)) > 0.87
    again = demur.calibrate(model, rows[:1_200], review_budget=0.3, quiet=True)
    assert again.manifest.held_out.targets["calls"]["mae"] == pytest.approx(
        model.manifest.held_out.targets["calls"]["mae"]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prediction": "gues"}, "did you mean 'guess'"),
        ({"prediction": "guess,a"}, "one column for each target"),
        ({"prediction": "price", "target": "price"}, "given to both"),
        ({"prediction": "guess", "ignore": "guess"}, "given to both"),
        ({"prediction": "word"}, "does not hold numbers"),
        ({"prediction": "copy", "target": "price"}, "follow it exactly"),
    ],
)
def test_a_wrong_prediction_column_is_refused(options, message):
    rows = prices(100, 0).with_columns(word=pl.lit("high"), copy="price")
    with pytest.raises(demur.DemurError, match=message):
        demur.train(rows.select("word", "copy", pl.exclude("word", "copy")), quiet=True, **options)


def test_two_models_around_given_predictions_are_compared(around):
    wider = demur.calibrate(around, prices(1_000, 5), level=0.95, split_by="none", quiet=True)
    result = demur.compare(around, wider, prices(1_000, 6), split_by="none", quiet=True)
    assert result["passed"] and result["mae"]["difference"] == 0
    assert abs(result["coverage"]["new"] - 0.9) < 0.05
