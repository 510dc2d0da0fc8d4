"""`mean`, `level`, `quantiles` and `above`, in Python and in scored files."""

import pickle

import numpy as np
import polars as pl
import pytest

import demur
from tests.figures import scene
from tests.helpers import ORDINARY, ROOT, assert_one_line_failure, run_demur

FORMAT_1 = ROOT / "tests/stored/format-1/braking.onnx"
ASKED = {"level": 0.5, "quantiles": [0.99, 0.1], "above": 20}
NEW_COLUMNS = ["mean", "quantile_0.99", "quantile_0.1", "probability_above"]


def claims(rows, seed):
    """A count and a cost, both lopsided."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 2, rows)
    return pl.DataFrame({"x": x, "count": rng.poisson(x), "cost": rng.lognormal(x, 0.8)})


@pytest.fixture(scope="module")
def lopsided():
    return demur.train(claims(1_500, 0), target=["count", "cost"], epochs=15, quiet=True)


def test_intervals_nest_and_change_no_decision(model, fresh):
    usual = model.predict(fresh)
    results = [model.predict(fresh, level=level) for level in (0.2, 0.5, 0.9, 0.99, 0.998)]
    assert (np.diff([r.upper for r in results], axis=0) > 0).all()
    assert (np.diff([r.lower for r in results], axis=0) <= 0).all()
    np.testing.assert_allclose([results[2].lower, results[2].upper], [usual.lower, usual.upper])
    for field in ("prediction", "mean", "aleatoric", "epistemic", "codes", "certified"):
        np.testing.assert_array_equal(getattr(results[0], field), getattr(usual, field))


def test_they_are_calibrated_on_fresh_rows(model, fresh):
    truth, levels = fresh["distance_m"].to_numpy(), [0.5, 0.02, 0.1, 0.3, 0.75, 0.9, 0.98]
    result = model.predict(fresh, level=0.6, quantiles=levels, above=60)
    np.testing.assert_allclose((truth[:, None] <= result.quantiles).mean(axis=0), levels, atol=0.05)
    assert np.mean((result.lower <= truth) & (truth <= result.upper)) == pytest.approx(
        0.6, abs=0.05
    )
    chance, exceeded = result.probability_above, truth > 60
    for low, high in (0, 0.02), (0.02, 0.5), (0.5, 0.98), (0.98, 1):
        rows = (low <= chance) & (chance < high)
        noise = np.sqrt(np.sum(chance[rows] * (1 - chance[rows])))
        assert rows.sum() > 20 and abs(np.sum(chance[rows] - exceeded[rows])) < 4 * noise
    assert result.mean.sum() == pytest.approx(truth.sum(), rel=0.01)


def test_a_quantile_is_exceeded_as_often_as_it_says(model):
    levels = np.float32([0.001, 0.1, 0.5, 0.93, 0.999])
    (values,) = model.predict(ORDINARY, quantiles=levels).quantiles
    chances = [model.predict(ORDINARY, above=value).probability_above[0] for value in values]
    np.testing.assert_allclose(chances, 1 - levels, atol=1e-5)


def test_an_invalid_row_has_no_number_and_parts_keep_theirs(model):
    result = model.predict([ORDINARY | {"speed_kmh": "fast"}, ORDINARY], **ASKED)
    invalid, valid = result.to_dicts()
    assert [invalid[name] for name in ("mean", "lower", "probability_above")] == [None] * 3
    assert invalid["quantiles"] == [None, None]
    assert pickle.loads(pickle.dumps(result)).accepted.to_dicts() == [valid]
    assert result.distribution is None and result.prediction.base is None
    assert model.predict([], **ASKED).quantiles.shape == (0, 2)
    assert not {"quantiles", "probability_above"} & set(model.predict(ORDINARY).to_dicts()[0])


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("level", [0, 0.999, 90, np.nan, "0.9", True, [0.9]], "above 0 and at most 0.998"),
        ("quantiles", [[0.5, 0.0009], [1], [np.nan], "0.5", [True], [[0.5]]], "0.001 to 0.999"),
        ("quantiles", [[], [0.5] * 101], "1 to 100 numbers"),
        ("above", [np.nan, np.inf, 10**400, "3", True, [3], {}, {"distance_m": None}], "finite"),
        ("above", [{"distance": 3}], "did you mean 'distance_m'"),
    ],
)
def test_a_bad_value_is_refused(model, name, values, words):
    for value in values:
        with pytest.raises(demur.DemurError, match=f"^{name}.*{words}"):
            model.predict(ORDINARY, **{name: value})


def test_a_file_of_format_1_must_be_calibrated_first(fresh):
    old = demur.load(FORMAT_1)
    answers = old.predict(ORDINARY).to_dicts()
    assert old.predict(ORDINARY, level=0.9).to_dicts() == answers and "mean" not in answers[0]
    for name, value in ASKED.items():
        with pytest.raises(demur.DemurError, match="run `demur calibrate`"):
            old.predict(ORDINARY, **{name: value})
    result = demur.calibrate(old, fresh[:1_000], quiet=True).predict(fresh[1_000:], quantiles=0.2)
    below = fresh["distance_m"][1_000:].to_numpy() < result.quantiles[:, 0]
    assert below.mean() == pytest.approx(0.2, abs=0.05)


def test_several_targets_have_their_quantiles_last(lopsided, tmp_path):
    rows, asked = claims(2_000, 1), {"quantiles": [0.9, 0.2, 0.5], "above": {"Cost": 5}}
    result = lopsided.predict(rows, **asked)
    np.testing.assert_allclose(result.quantiles[..., 2], result.prediction)
    assert np.isnan(result.probability_above[:, 0]).all()
    np.testing.assert_array_equal(
        result.probability_above[:, 1] > 0.1, result.quantiles[:, 1, 0] > 5
    )
    demur.score(lopsided, rows, tmp_path / "out.parquet", **asked)
    out = pl.read_parquet(tmp_path / "out.parquet")
    assert out.columns[-11:-7] == ["model_version", "count_mean", "cost_mean", "count_quantile_0.9"]
    np.testing.assert_allclose(out["cost_quantile_0.2"], result.quantiles[:, 1, 1], 1e-4)
    np.testing.assert_allclose(out["count_mean"], result.mean[:, 0], 1e-4)


def test_joints_and_maps_have_quantiles_and_no_mean(pose, depth):
    image, people = scene(np.random.default_rng(0), people=2)
    boxes = [{"image": image, "box": box} for _, box, _ in people]
    images = [np.roll(image, at, 1) for at in range(depth.graph.layout.rows_at_once + 1)]
    for model, rows in (pose, boxes), (depth, images):
        usual = model.predict(rows)
        value = np.median(usual.upper)
        result = model.predict(rows, quantiles=[0.95, 0.05], above=value)
        np.testing.assert_allclose(result.quantiles, np.stack([usual.upper, usual.lower], -1))
        apart = np.abs(usual.upper - value) > 1e-4
        assert ((result.probability_above > 0.05) == (usual.upper > value))[apart].all()
        assert result.mean is None


@pytest.mark.parametrize("remote", [False, True])
def test_the_command_appends_the_same_numbers(model, folder, server, fresh, tmp_path, remote):
    fresh[:50].write_csv(data := tmp_path / "in.csv")
    source = f"{server.url}/v1/models/braking" if remote else folder / "braking.onnx"
    flags = "--level", 0.5, "--quantiles", "0.99,0.1", "--above", "distance_m=20"
    out = pl.read_csv(run_demur("predict", source, data, *flags).stdout.encode())
    assert out.columns[-6:] == ["cause", "model_version", *NEW_COLUMNS]
    result = model.predict(fresh[:50], **ASKED)
    expected = [result.upper, result.mean, *result.quantiles.T, result.probability_above]
    np.testing.assert_allclose(out.select("upper", *NEW_COLUMNS).to_numpy().T, expected, 1e-4)


def test_the_command_refuses_a_bad_quantile(folder):
    command = "predict", folder / "braking.onnx", folder / "braking.csv", "--quantiles"
    assert_one_line_failure(run_demur(*command, "10,90"), "0.001 to 0.999, not 10.0")


def test_a_new_column_gives_way_to_the_tables(model, tmp_path, capsys):
    table = pl.DataFrame([ORDINARY | {"Mean": "a", "model_mean": "b", "quantile_0.1": "c"}])
    demur.score(model, table, tmp_path / "out.parquet", quiet=False, **ASKED)
    out = pl.read_parquet(tmp_path / "out.parquet")
    assert out.select(table.columns).equals(table)
    renamed = ["model_model_mean", "quantile_0.99", "model_quantile_0.1", "probability_above"]
    assert out.columns[-4:] == renamed
    assert "already has 'mean', so the model's is 'model_model_mean'" in capsys.readouterr().err
