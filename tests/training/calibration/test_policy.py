"""Policies and recalibration, on a real model file."""

import datetime

import numpy as np
import onnx
import polars as pl
import pytest

import demur
from demur.local_server import local_server
from demur.simulated import braking
from demur.text.summary import policy_line
from tests.helpers import ORDINARY, assert_one_line_failure, call, plane, run_demur


def calibrate(model, data, **options):
    return demur.calibrate(model, data, quiet=True, **options)


def test_calibrating_changes_only_the_manifest(folder, fresh, tmp_path):
    new = calibrate(
        folder / "braking.onnx", fresh, out=tmp_path / "new.onnx", review_budget=0.3, level=0.8
    )
    assert onnx.load(tmp_path / "new.onnx").graph == onnx.load(folder / "braking.onnx").graph
    figures = demur.evaluate(new, braking(5_000, seed=2))
    assert figures["deferred"] == pytest.approx(0.3, abs=0.03)
    assert figures["coverage"] == pytest.approx(0.8, abs=0.03)
    again = calibrate(new, braking(1_000, seed=3))
    assert (again.policy.review_budget, again.calibration.level) == (0.3, 0.8)


def test_the_training_table_gives_only_its_held_out_rows(folder, model):
    resaved = pl.read_csv(folder / "braking.csv").reverse().rename(str.upper)
    assert calibrate(model, folder / "braking.csv").version == model.version
    figures = demur.evaluate(model, resaved)
    assert (figures["basis"], figures["rows"]) == ("held_out", 400)
    assert figures["rmse"] == pytest.approx(model.manifest.held_out.targets["distance_m"]["rmse"])


@pytest.mark.parametrize("command", [demur.evaluate, calibrate])
def test_a_table_of_mostly_fitted_rows_is_refused(folder, model, fresh, command):
    seen = pl.read_csv(folder / "braking.csv").head(400)
    with pytest.raises(demur.DemurError, match="used to fit this model"):
        command(model, pl.concat([seen, fresh.drop("noise_m").head(100)]))


def test_the_training_table_is_known_after_losing_digits(folder):
    rounded = plane(2_000).select(pl.all().round(6)).cast(pl.Float32)
    with pytest.raises(demur.DemurError, match="used to fit this model"):
        demur.evaluate(folder / "plane.onnx", rounded.head(1_500))


def test_labels_beyond_a_learnt_cap_lift_it():
    capped = demur.train(
        plane(2_000).with_columns(pl.col("y").clip(None, 2)), epochs=10, quiet=True
    )
    assert capped.predict(plane(500, 1)).upper.max() == 2
    lifted = calibrate(capped, plane(2_000, 1))
    assert demur.evaluate(lifted, plane(2_000, 2))["coverage"] > 0.87


def test_a_calibration_remembers_its_groups_and_missing_markers(model, fresh):
    rows = fresh.with_columns(driver=pl.int_range(pl.len()) // 100)
    grouped = calibrate(model, rows, split_by="driver", missing=[-200])
    with pytest.raises(demur.DemurError, match="at least 59 accepted"):
        calibrate(grouped, rows, tolerance=50)
    assert not grouped.predict(ORDINARY | {"tread_mm": -200}).defer[0]


def test_too_few_groups_for_an_interval_are_refused():
    frame = plane(1_000).with_columns(site=pl.int_range(pl.len()) // 100)
    with pytest.raises(demur.DemurError, match=r"10 different values of 'site'.*at least 30"):
        demur.train(frame, target="y", split_by="site", quiet=True)


def test_coverage_on_the_calibration_rows_is_cross_fitted(model):
    # At 14 certify rows the quantile is their largest error, which covers them all in sample.
    rows = braking(19, seed=4)
    figures = demur.evaluate(calibrate(model, rows), rows)
    assert figures["rows"] == 14
    assert figures["coverage"] < 1


@pytest.mark.parametrize("tolerance", [2, "5%"])
def test_a_certified_risk_holds_on_new_rows(model, fresh, tolerance):
    certified, rows = (
        calibrate(model, fresh, tolerance=tolerance, risk=0.1),
        braking(10_000, seed=2),
    )
    result, truth = certified.predict(rows), rows["distance_m"].to_numpy()
    missed = np.abs(result.prediction - truth) > (2 if tolerance == 2 else 0.05 * truth)
    assert result.certified
    assert 0.05 < missed[~result.defer].mean() <= 0.1
    assert demur.evaluate(certified, rows)["risk_accepted"] == pytest.approx(
        missed[~result.defer].mean()
    )
    assert "Certified" in policy_line(certified.manifest)


def test_a_reply_says_whether_the_certificate_covers_it(model, fresh, tmp_path):
    calibrate(model, fresh, out=tmp_path / "safe.onnx", tolerance=3)
    with local_server([tmp_path / "safe.onnx"]) as server:
        request = {"instances": [ORDINARY]}
        assert call(server, "/predict", request).json()["certified"] is True
        request["parameters"] = {"max_epistemic": 100}
        assert call(server, "/predict", request).json()["certified"] is False


def test_thresholds_given_outright(model, fresh):
    result = calibrate(model, fresh, max_aleatoric=1.5, max_uncertainty=1.6).predict(fresh)
    over = (result.aleatoric > 1.5) | (result.uncertainty > 1.6)
    assert (result.defer == (over | (result.novelty > 0.99))).all()
    assert 0 < over.mean() < 1


def test_a_failed_certificate_keeps_the_fit_and_the_old_file(tmp_path):
    out, kept = tmp_path / "model.onnx", tmp_path / "model.onnx.uncertified"
    out.write_text("old")
    with pytest.raises(demur.DemurError, match=r"cannot certify.*support about.*uncertified"):
        demur.train(plane(1_500), out, tolerance=0.05, epochs=15, quiet=True)
    assert out.read_text() == "old"
    assert_one_line_failure(run_demur("serve", kept), "not certified")
    assert calibrate(kept, plane(1_500), out=out, tolerance=1).policy.status == "certified"


@pytest.mark.parametrize(("typed", "meant"), [(20, "20%"), (0.2, "20%"), ("0.2%", None)])
def test_a_tolerance_that_fails_hints_at_a_percentage(model, fresh, typed, meant):
    far_off = fresh.head(600).with_columns(pl.col("distance_m") + 50)
    with pytest.raises(demur.DemurError, match="cannot certify") as refusal:
        calibrate(model, far_off, tolerance=typed)
    assert (str(refusal.value).partition("for a percentage, write ")[2] or None) == meant


def test_groups_count_once_towards_a_certificate():
    frame = plane(2_000).with_columns(patient=pl.int_range(pl.len()) // 20)
    with pytest.raises(demur.DemurError, match=r"at least 59 accepted.*there are (1\d|20);"):
        demur.train(frame, target="y", split_by="patient", tolerance=5, epochs=5, quiet=True)


def test_a_split_by_date_is_a_backtest():
    days = [datetime.date(2024, 1, 1) + datetime.timedelta(row // 10) for row in range(2_000)]
    frame = plane(2_000).with_columns(day=pl.Series(days))
    model = demur.train(frame, target="y", split_by="day", tolerance=1.5, epochs=15, quiet=True)
    assert not model.predict(frame.head(1)).certified
    assert "not a certificate" in policy_line(model.manifest)
    assert model.manifest.training.fit_rows == 2_000
    assert min(demur.evaluate(model, frame, by="day")["by"]) == "2024-04-20"
