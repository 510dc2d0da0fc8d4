import numpy as np
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator

import demur
from demur.training.tasks import pilot
from tests.helpers import plane

# Each of these exports one model or more, which takes minutes in all. `pytest -m slow` runs them.
SLOW = [
    "fit_score_takes_y",
    "positive_only_tag_during_fit",
    "dtype_object",
    "pipeline_consistency",
    "estimators_pickle",
    "regressors_train",
    "regressor_data_not_an_array",
    "supervised_y_2d",
    "regressors_int",
    "fit_idempotent",
    "fit_check_is_fitted",
    "n_features_in",
]
CHECKS = [
    pytest.param(check, id=name, marks=[pytest.mark.slow] * (name in SLOW))
    for _, check in estimator_checks_generator(demur.Regressor())
    for name in [getattr(check, "func", check).__name__.removeprefix("check_")]
]


@pytest.fixture(autouse=True)
def short_pilots(monkeypatch):
    monkeypatch.setattr(pilot, "STEPS", 5)


@pytest.mark.filterwarnings("ignore:.* too few for intervals")
@pytest.mark.parametrize("check", CHECKS)
def test_scikit_learns_check(check, request):
    epochs = 30 if request.node.get_closest_marker("slow") else 2
    check(demur.Regressor(epochs=epochs, members=1))


def test_a_pipeline_is_cross_validated():
    rows = plane(300).to_pandas()
    pipe = make_pipeline(StandardScaler(), demur.Regressor(epochs=20, members=1))
    assert cross_val_score(pipe, rows[["a", "b", "c"]], rows["y"], cv=2).min() > 0.9


def test_too_few_rows_give_predictions_and_no_intervals():
    X, y = np.arange(20.0)[:, None], np.arange(20.0)
    with pytest.warns(UserWarning, match="20 rows are too few for intervals"):
        regressor = demur.Regressor(epochs=100, members=1).fit(X, y)
    assert regressor.score(X, y) > 0.9
    with pytest.raises(demur.DemurError, match="too few"):
        regressor.answer(X)
