"""Every method trains, exports, serves and is evaluated by the same code."""

import numpy as np
import polars as pl
import pytest

import demur
from demur.local_server import local_server
from demur.methods import METHODS, Method
from demur.models import heads
from tests.helpers import call, plane

CASES = {name: {"method": name} for name in METHODS} | {
    f"{name}-joint": {"method": name, "multivariate": True} for name in ("der", "der-amini", "map")
}
CORRELATION = 0.8


def two_targets(rows, seed):
    """`small` has noise of 0.3, and `large`, on another scale, has correlated noise of 10,000."""
    frame, rng = plane(rows, seed), np.random.default_rng(seed + 100)
    shared = (frame["y"] - 2 * frame["a"] + frame["b"]).to_numpy() / 0.3
    noise = CORRELATION * shared + np.sqrt(1 - CORRELATION**2) * rng.normal(size=rows)
    return frame.rename({"y": "small"}).with_columns(large=1e4 * (pl.col("c") * 2 + noise))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, frame = tmp_path_factory.mktemp("methods"), two_targets(2_500, 0)
    position = pl.int_range(pl.len()) % 5
    frame = frame.with_columns(
        small=pl.when(position != 0).then("small"), large=pl.when(position != 1).then("large")
    )
    for name, options in CASES.items():
        out = folder / f"{name}.onnx"
        demur.train(frame, out, target="small,large", epochs=25, quiet=True, **options)
    with local_server([folder]) as server:
        yield folder, server


@pytest.mark.parametrize("name", CASES)
def test_each_target_is_learnt_and_covered_in_its_own_units(trained, name):
    figures = demur.evaluate(trained[0] / f"{name}.onnx", two_targets(2_000, 1))
    for target, noise in (("small", 0.3), ("large", 1e4)):
        assert 0.9 * noise < figures["rmse"][target] < 1.2 * noise
        assert 0.83 < figures["coverage"][target] < 0.96
        assert figures["nll"][target] < np.log(noise) + 1.42 + 0.35
    assert 0.05 < figures["deferred"] < 0.16


@pytest.mark.parametrize("name", CASES)
def test_the_service_gives_the_same_answers(trained, name):
    folder, server = trained
    rows = two_targets(3, 2).to_dicts()
    answers = call(server, f"/v1/models/{name}:predict", {"instances": rows}).json()["predictions"]
    assert answers == demur.load(folder / f"{name}.onnx").predict(rows).to_dicts()
    for part in ("aleatoric", "epistemic"):
        if part in METHODS[CASES[name]["method"]].parts:
            assert min(answers[0][part]) > 0
        else:
            assert answers[0][part] is None
    assert ("aleatoric_covariance" in answers[0]) == name.endswith("joint")


@pytest.mark.parametrize("name", ["der", "map", "map-aleatoric", "der-joint", "map-joint"])
def test_aleatoric_is_the_noise(trained, name):
    result = demur.load(trained[0] / f"{name}.onnx").predict(two_targets(500, 1))
    np.testing.assert_allclose(np.median(result.aleatoric, axis=0), [0.3, 1e4], rtol=0.2)


@pytest.mark.parametrize("name", [name for name in CASES if name.endswith("joint")])
def test_a_multivariate_model_finds_the_correlation(trained, name):
    model, rows = demur.load(trained[0] / f"{name}.onnx"), two_targets(2_000, 1)
    result = model.predict(rows)
    np.testing.assert_allclose(
        result.aleatoric_covariance.diagonal(0, 1, 2), result.aleatoric**2, 1e-5
    )
    correlation = result.aleatoric_covariance[:, 0, 1] / result.aleatoric.prod(axis=1)
    assert np.median(correlation) == pytest.approx(CORRELATION, abs=0.12)
    figures = demur.evaluate(model, rows)
    assert 0.82 < figures["ellipse_coverage"] < 0.96
    assert figures["joint_nll"] < sum(figures["nll"].values()) - 0.25


def test_raw_parameters_are_reachable(trained):
    model, rows = demur.load(trained[0] / "der-amini.onnx"), two_targets(5_000, 1)
    raw, scale = model.head(rows), [target.scale for target in model.manifest.targets]
    eq3 = np.sqrt(raw["beta"] / (raw["alpha"] - 1))[:, 0] * scale
    expected = eq3 * model.calibration.aleatoric_scale
    np.testing.assert_allclose(model.predict(rows).aleatoric, expected, rtol=1e-3)


def test_an_uncertain_target_is_named_and_limits_are_per_target(trained):
    model = demur.load(trained[0] / "der.onnx")
    result = model.predict(model.manifest.input.example, max_aleatoric={"large": 1})
    assert (result.reason[0], result.cause[0]) == ("uncertain", ["large"])
    with pytest.raises(demur.DemurError, match="gives no epistemic"):
        demur.load(trained[0] / "map-aleatoric.onnx").predict([], max_epistemic=1)


def test_scored_columns_are_named_by_target(trained, tmp_path):
    demur.score(trained[0] / "der-joint.onnx", two_targets(5, 1), tmp_path / "out.csv")
    names = pl.read_csv(tmp_path / "out.csv").columns
    assert {"small_prediction", "large_upper", "small_large_aleatoric_covariance"} < set(names)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "dre"}, "did you mean 'der'"),
        ({"samples": 8}, "`samples` applies to"),
        ({"method": "map", "members": 4}, "one network"),
        ({"multivariate": True}, "two or more targets"),
        ({"level": 90}, "`level` must be"),
        ({"tolerance": 1, "review_budget": 0.1}, "only one"),
        ({"risk": 0.1}, "needs `tolerance`"),
        ({"tolerance": "close"}, "not a number"),
        ({"tolerance": {"x": 1}}, "no target"),
        ({"epoch": 3}, "did you mean 'epochs'"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, words):
    with pytest.raises(demur.DemurError, match=words):
        demur.train(plane(100), quiet=True, **options)


def test_joint_targets_that_determine_each_other_are_refused():
    frame = plane(100).with_columns(total=pl.col("y") + pl.col("c"))
    with pytest.raises(demur.DemurError, match="sum or multiple"):
        demur.train(frame, target="y,c,total", multivariate=True, quiet=True)


class LaplaceHead(heads.GaussianHead):
    def loss(self, parameters, residual, mask):
        width = parameters["width"][..., 0]
        return ((residual.abs() / width + width.log()) * mask).sum(-1)


def test_a_new_method_is_one_class_and_one_entry(monkeypatch):
    with pytest.raises(demur.DemurError, match="no method 'laplace'"):
        demur.train(plane(500), method="laplace")
    method = Method("Laplace likelihood", f"{__name__}:LaplaceHead", parts=("aleatoric",))
    monkeypatch.setitem(METHODS, "laplace", method)
    model = demur.train(plane(1_000), method="laplace", epochs=15, quiet=True)
    assert model.predict([[0, 0, 0]]).epistemic is None
    assert demur.evaluate(model, plane(500, 1))["rmse"] < 0.4
