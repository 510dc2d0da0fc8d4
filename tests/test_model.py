import math

import numpy as np
import polars as pl
import pytest

import demur
from tests.helpers import FIELDS, ORDINARY, assert_same_answers, plane


def test_intervals_deferrals_and_noise_hold_on_new_rows(model, fresh):
    result, truth = model.predict(fresh), fresh["distance_m"].to_numpy()
    errors = np.abs(result.prediction - truth)
    assert 0.86 < np.mean((result.lower <= truth) & (truth <= result.upper)) < 0.94
    assert 0.06 < result.defer.mean() < 0.14
    assert errors[result.defer].mean() > 2 * errors[~result.defer].mean()
    assert np.median(np.abs(result.aleatoric / fresh["noise_m"].to_numpy() - 1)) < 0.15


@pytest.mark.parametrize("name", ["braking", "sampled"])
def test_an_answer_does_not_depend_on_its_batch(folder, fresh, name):
    model = demur.load(folder / f"{name}.onnx")
    whole = model.predict(fresh)
    for start, size in ((0, 1), (7, 2), (100, 131), (1_000, 2_000)):
        part = model.predict(fresh.slice(start, size))
        assert_same_answers(part, whole.between(start, start + size))


def test_every_python_form_gives_the_same_answers(model, fresh):
    frame = fresh.head(200).select(model.columns)
    expected = model.predict(frame)
    forms = [
        frame.to_dicts(),
        frame.rows(),
        frame.to_numpy(),
        frame.to_dict(as_series=False),
        frame.to_pandas(),
        frame.to_pandas().astype({"surface": "category", "tread_mm": "Float64"}),
        frame.cast(pl.String).rename(str.upper),
        [{key.upper(): cell for key, cell in row.items()} for row in frame.to_dicts()],
    ]
    for form in forms:
        assert_same_answers(model.predict(form), expected)


def test_numeric_arrays_are_rows_in_column_order(folder):
    model, frame = demur.load(folder / "plane.onnx"), plane(20, seed=1).drop("y")
    assert_same_answers(model.predict(frame.to_numpy()), model.predict(frame))
    assert_same_answers(model.predict(frame.to_numpy()[0]), model.predict(frame.head(1)))
    with pytest.raises(demur.DemurError, match="2 columns"):
        model.predict(np.zeros((4, 2)))


def test_a_masked_value_is_missing(folder):
    masked = np.ma.array([[0.5, 0, 0]], mask=[[True, False, False]])
    assert demur.load(folder / "plane.onnx").predict(masked).cause.tolist() == [["a"]]


def test_no_rows_give_no_answers(model):
    assert model.predict([]).prediction.shape == (0,)


@pytest.mark.parametrize("column", ["speed_kmh", "slope_percent", "tread_mm"])
@pytest.mark.parametrize("spans", [-3, 1.15, 1e20])
def test_an_input_outside_its_range_is_novel_and_named(model, fresh, column, spans):
    rows = fresh.drop_nulls().head(300)
    far = rows[column].min() + spans * (rows[column].max() - rows[column].min())
    result = model.predict(rows.with_columns(pl.lit(far).alias(column)))
    assert (result.reason == "novel").all()
    assert all(column in cause for cause in result.cause)


@pytest.mark.parametrize("change", [{"surface": "gravel"}, {"surface": None}, {"speed_kmh": None}])
def test_what_training_never_saw_is_novel(model, change):
    (answer,) = model.predict(ORDINARY | change).to_dicts()
    assert (answer["reason"], answer["cause"], answer["novelty"]) == ("novel", list(change), 1)


def test_a_value_that_is_often_missing_is_ordinary(model):
    assert not model.predict(ORDINARY | {"tread_mm": None}).defer[0]


@pytest.mark.parametrize("cell", ["fast", math.inf, 1e39, [50], True])
def test_an_unreadable_row_has_no_numbers_and_spares_its_neighbours(model, cell):
    rows = [ORDINARY, ORDINARY | {"speed_kmh": cell}, ORDINARY]
    result = model.predict(rows)
    assert result.reason.tolist() == [None, "invalid", None]
    assert result.cause[1] == ["speed_kmh"]
    assert all(np.isnan(getattr(result, field)[1]) for field in FIELDS)
    assert_same_answers(result.between(2, 3), model.predict(ORDINARY))
    with pytest.raises(demur.DemurError, match="instance 1: column 'speed_kmh'"):
        model.predict(rows, on_invalid="error")


def test_limits_only_add_deferrals(model, fresh):
    plain = model.predict(fresh)
    limit = float(np.median(plain.epistemic))
    strict = model.predict(fresh, max_epistemic=limit)
    assert (strict.defer == (plain.defer | (plain.epistemic > limit))).all()
    assert (model.predict(fresh, max_uncertainty=1e9).defer == plain.defer).all()
    for nonsense in (math.nan, "2", {0: 2}):
        with pytest.raises(demur.DemurError, match="max_aleatoric"):
            model.predict(fresh, max_aleatoric=nonsense)


def test_the_example_instance_is_accepted(folder):
    for path in folder.glob("*.onnx"):
        model = demur.load(path)
        assert not model.predict(model.manifest.input.example).defer[0]
