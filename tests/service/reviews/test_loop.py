"""From deferrals to a better model, and from audits to an alarm."""

import json

import numpy as np
import polars as pl
import pytest
from PIL import Image

import demur
from demur.io.coco import read_people
from demur.io.tables.options import ReadOptions
from demur.training.options import ColumnOptions, FitOptions
from demur.training.tasks.detect import open_for_training
from tests.figures import instance, room, saved, scene
from tests.helpers import call, claim, decide, metric, plane, run_demur, with_reviews


def exported(database, out, *options):
    done = run_demur("reviews", "export", database, "--out", out, *options)
    assert done.returncode == 0, done.stderr
    return out


def test_corrections_teach_the_model_a_new_region(folder, tmp_path):
    def shifted(seed):
        return plane(500, seed).with_columns(a=pl.col("a") / 2 + 4, y=pl.col("y") - pl.col("a") + 8)

    live, later, database = shifted(1), shifted(2), tmp_path / "reviews.db"
    with (
        with_reviews(folder / "plane.onnx", database) as server,
        demur.Client(server.url) as client,
    ):
        assert client.predict(plane(500, 3), dry_run=True).defer.mean() < 0.2
        result = client.predict(live.drop("y"), keys=range(500))
        assert result.defer.mean() > 0.95
        assert metric(server, "demur_novelty_bucket", le="0.99") < 50
        decide(server, claim(server)["review_id"], "accept")
        while case := claim(server):
            decide(server, case["review_id"], "correct", value=live["y"][int(case["key"])])
    corrections = exported(database, tmp_path / "corrections.csv")
    assert len(pl.read_csv(corrections)) == result.defer.sum() - 1

    old, base = demur.load(folder / "plane.onnx"), plane(2_000)
    new = demur.train(base, corrections=corrections, epochs=25, quiet=True)
    before, after = old.predict(later), new.predict(later)
    assert after.defer.mean() < 0.4 and np.median(after.epistemic) < np.median(before.epistemic) / 4
    assert np.abs(after.prediction - later["y"].to_numpy()).mean() < 0.3
    assert new.calibration.rows == old.calibration.rows
    assert demur.evaluate(new, base)["basis"] == "held_out"
    with pytest.raises(demur.DemurError, match="no fair sample"):
        demur.calibrate(old, corrections)

    both = pl.concat([base, pl.read_csv(corrections)], how="diagonal")
    joined = demur.train(both, epochs=1, members=1, quiet=True)
    assert (joined.columns, joined.calibration.rows) == (old.columns, old.calibration.rows)


@pytest.mark.parametrize("factor", [1, 1.15])
def test_audits_report_true_values_that_have_risen(folder, fresh, tmp_path, factor):
    database, truth = tmp_path / "reviews.db", fresh["distance_m"] * factor
    with (
        with_reviews(folder / "braking.onnx", database, audits=0.2) as server,
        demur.Client(server.url) as client,
    ):
        result = client.predict(fresh, keys=range(len(fresh)), idempotency_key="seed")
        assert 0.05 < result.defer.mean() < 0.15
        assert client.label(dict(enumerate(truth))) > 600
        assert 500 < metric(server, "demur_audits", state="labelled") < 700
        assert metric(server, "demur_audit_promise_broken") == (factor > 1)
        assert (metric(server, "demur_audit_coverage", bound="upper") < 0.7) == (factor > 1)
        assert (metric(server, "demur_audit_signed_error", bound="upper") < -3) == (factor > 1)
        assert (metric(server, "demur_audit_risk", bound="lower") > 0.3) == (factor > 1)
    audits = exported(database, tmp_path / "audits.parquet", "--audits")
    recalibrated = demur.calibrate(folder / "braking.onnx", audits, quiet=True)
    assert (
        0.85 < demur.evaluate(recalibrated, fresh.with_columns(distance_m=truth))["coverage"] < 0.95
    )


def test_corrected_joints_and_maps_are_exported_for_training(pictures, tmp_path):
    rng, database = np.random.default_rng(0), tmp_path / "reviews.db"
    (image, ((flat, box, _),)), (view, depths, _) = scene(rng), room(rng)
    partly = [None if at else place for at, place in enumerate(flat.tolist())]
    with with_reviews(pictures, database) as server:
        for model, given, value in (
            ("pose", instance(saved(image), box), [place or [None, None] for place in partly]),
            (
                "depth",
                instance(saved(view)),
                instance(saved(Image.fromarray(depths.astype(np.uint16))))["image"],
            ),
        ):
            call(
                server,
                f"/v1/models/{model}:predict",
                {"instances": [given], "parameters": {"max_uncertainty": 0}},
            )
            case = claim(server)
            assert "b64" not in json.dumps(case["instance"])
            assert not np.isnan(
                np.array(
                    decide(server, case["review_id"], "correct", value=value).json()["value"], float
                )
            ).any()
        assert call(server, f"/v1/reviews/{case['review_id']}/image").body == saved(view)

    people = read_people(exported(database, tmp_path / "joints.json", "--model", "pose"))
    np.testing.assert_allclose(people.joints[0, 0], flat[0])
    assert np.isnan(people.joints[0, 1:]).all() and people.paths[0].read_bytes() == saved(image)
    exported(database, tmp_path / "maps.csv", "--model", "depth")
    for data, more in (("new-people.json", "joints.json"), ("new-rooms.csv", "maps.csv")):
        options = ColumnOptions(corrections=tmp_path / more), FitOptions(), ReadOptions()
        opened = open_for_training(pictures / data, None, *options, print)
        assert np.flatnonzero(opened.fit_only).tolist() == [len(opened) - 1]
    np.testing.assert_array_equal(
        opened.truth(np.array([len(opened) - 1])).ravel(), depths.astype(np.uint16).ravel()
    )
