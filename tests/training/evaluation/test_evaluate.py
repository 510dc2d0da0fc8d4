import numpy as np
import polars as pl
import pytest
from scipy import stats

import demur
from demur.training.evaluation.metrics import auroc
from tests.helpers import plane


def test_figures_match_a_direct_calculation(folder):
    model, rows = demur.load(folder / "plane.onnx"), plane(2_000, seed=1)
    figures, result, truth = demur.evaluate(model, rows), model.predict(rows), rows["y"].to_numpy()
    errors, dof = np.abs(result.prediction - truth), model.calibration.dof[0]
    law = stats.t(dof, result.prediction, result.uncertainty * np.sqrt((dof - 2) / dof))
    draws = law.rvs((2, 400, len(rows)), np.random.default_rng(0))
    crps = np.abs(draws[0] - truth).mean() - np.abs(draws[0] - draws[1]).mean() / 2
    levels = np.arange(1, 20) / 20
    served = [model.predict(rows, level=level) for level in levels]
    inside = [np.mean((at.lower <= truth) & (truth <= at.upper)) for at in served]
    expected = {
        "rmse": np.sqrt(np.mean(errors**2)),
        "mae": errors.mean(),
        "nll": -law.logpdf(truth).mean(),
        "coverage": np.mean((result.lower <= truth) & (truth <= result.upper)),
        "interval_width": np.mean(result.upper - result.lower),
        "calibration_error": np.abs(inside - levels).mean(),
        "spearman_epistemic": stats.spearmanr(result.epistemic, errors)[0],
        "mae_accepted": errors[~result.defer].mean(),
        "deferred": result.defer.mean(),
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert figures["crps"] == pytest.approx(crps, rel=0.01)


def test_error_falls_as_more_is_deferred(model, fresh):
    errors = [point["mae"] for point in demur.evaluate(model, fresh)["cut_off"]]
    assert errors[0] > errors[3] > errors[8]


def test_figures_by_group(model, fresh):
    groups = demur.evaluate(model, fresh, by="Surface")["by"]
    alone = demur.evaluate(model, fresh.filter(surface="snow"))
    assert set(groups) == {"dry", "wet", "snow"}
    assert (groups["snow"]["rows"], groups["snow"]["nll"]) == pytest.approx(
        (alone["rows"], alone["nll"])
    )


def test_auroc_counts_ties_as_half():
    assert auroc(np.array([1.0, 2, 3]), np.array([3.0, 4])) == pytest.approx(5.5 / 6)


def test_unusual_rows_are_told_apart(model, fresh):
    unusual = fresh.drop("distance_m").with_columns(pl.col("speed_kmh") + 130)
    found = demur.evaluate(model, fresh, ood=unusual)["ood"]
    assert min(found["auroc"]["novelty"], found["auroc"]["epistemic"]) > 0.95
    assert found["entropy"]["epistemic"]["ood"] > found["entropy"]["epistemic"]["ordinary"] + 1


@pytest.mark.parametrize(
    "names",
    [
        ["-3", "0.25", "0.5", "2", "10", "1,200"],
        ["0,25", "0,5", "10"],
        ["9", "Site 2", "site 10", "(missing)"],
    ],
)
def test_groups_sort_as_numbers(model, fresh, names):
    cells = [None if name == "(missing)" else name for name in reversed(names)]
    rows = fresh.head(60).with_columns(site=pl.Series(cells * (60 // len(names))))
    assert list(demur.evaluate(model, rows, by="site")["by"]) == names
