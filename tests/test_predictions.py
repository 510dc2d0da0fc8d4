"""What a notebook does with a model and its answers."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import demur
from demur.training.data.pairs import as_table, needs_a_table
from tests.helpers import ORDINARY, ROOT, WILD

ROWS = pd.DataFrame([ORDINARY, WILD, ORDINARY | {"speed_kmh": "fast"}], index=["c", "a", "b"])


@pytest.fixture(scope="module")
def path(tmp_path_factory, fresh):
    """A stored model, with the quantiles that its format lacked."""
    path = tmp_path_factory.mktemp("notebook") / "braking.onnx"
    demur.calibrate(ROOT / "tests/stored/format-1/braking.onnx", fresh[-50:], path, quiet=True)
    return path


@pytest.fixture(scope="module")
def answers(path):
    return demur.load(path).predict(ROWS, quantiles=[0.1, 0.9])


def test_frames_keep_the_index_and_have_the_columns_of_a_scored_file(path, answers):
    frame = answers.to_pandas()
    assert frame.index.tolist() == ["c", "a", "b"]
    assert frame["defer"].tolist() == [False, True, True]
    assert frame.loc["a", "quantile_0.9"] == answers.quantiles[1, 1]
    assert answers.deferred.to_pandas().index.tolist() == ["a", "b"]
    assert answers.to_polars().columns == frame.columns.tolist()
    scored = demur.score(path, ROWS, quantiles=[0.1, 0.9])
    pd.testing.assert_frame_equal(scored, ROWS.join(frame))


def test_a_scored_file_comes_back_as_polars(path, tmp_path):
    pl.DataFrame([ORDINARY, WILD]).write_csv(tmp_path / "rows.csv")
    scored = demur.score(path, tmp_path / "rows.csv")
    assert scored["speed_kmh", "defer"].rows() == [(50.0, False), (320.0, True)]
    with pytest.raises(demur.DemurError, match="give `out` too"):
        demur.score(path, ROWS, deferred=tmp_path / "deferred.csv")


def test_indexing_and_repr(answers):
    assert answers[0].prediction == answers[0]["prediction"] == answers["prediction"][0]
    assert answers[-1].reason == "invalid" and "fast" in answers[-1].detail
    assert [answer.defer for answer in answers] == [False, True, True]
    for rows in (slice(1, None), [1, 2], answers.defer, answers.to_pandas()["defer"]):
        assert answers[rows].to_dicts() == answers.to_dicts()[1:]
    with pytest.raises(IndexError):
        answers[3]
    words = "<demur.Predictions of 'distance_m': 3 rows, 2 deferred (1 novel, 1 invalid)>"
    assert repr(answers) == words


def test_a_model_and_its_answers_can_be_pickled(path, answers):
    model = pickle.loads(pickle.dumps(demur.load(path)))
    assert (model.name, model.version) == ("braking", answers.version)
    assert model.predict(ROWS, quantiles=[0.1, 0.9]).to_dicts() == answers.to_dicts()
    assert pickle.loads(pickle.dumps(answers)).to_pandas().equals(answers.to_pandas())


def test_inputs_and_targets_may_come_apart(path, fresh):
    X, y = fresh[:200].drop("distance_m", "noise_m").to_pandas(), fresh[:200]["distance_m"]
    whole = demur.evaluate(path, fresh[:200], quiet=True)
    assert demur.evaluate(path, X, y.to_numpy(), quiet=True) == whole
    assert demur.evaluate(path, X=X, y=y, quiet=True) == whole
    assert needs_a_table((X.to_numpy(), y)) and not needs_a_table((np.ones((2, 2)), y))
    assert as_table((X, y))[1] == ["distance_m"]
    assert as_table((np.ones((2, 1)), [[1, 2], [3, 4]]))[0].columns == [
        "x0",
        "target_0",
        "target_1",
    ]
    with pytest.raises(demur.DemurError, match="different orders"):
        demur.train(X, y.to_pandas()[::-1])
    with pytest.raises(demur.DemurError, match="200 rows, and y has 199"):
        demur.train(X, y[1:], out="never.onnx")
