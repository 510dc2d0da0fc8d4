"""`demur compare`, and the manifest's record of where a model came from."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from click.testing import CliRunner

import demur
from demur.cli.subcommands import commands
from demur.training.evaluation.paired import Sums, mean_of
from tests.helpers import ROOT, plane

QUICK = {"quiet": True, "split_by": "none"}


def compare(*arguments, **options):
    return demur.compare(*arguments, **QUICK | options)


def run(*arguments, given=None):
    line = ["compare", *map(str, arguments), "--split-by", "none"]
    return CliRunner().invoke(commands, line, given)


@pytest.fixture(scope="module")
def old(folder):
    return demur.load(folder / "plane.onnx")


@pytest.fixture(scope="module")
def reseeded():
    return demur.train(plane(2_000), epochs=25, seed=1, target="y", quiet=True)


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    """It has the old model's rows and more, and labels that are off wherever c is above 1."""
    rows = pl.concat([plane(2_000), plane(2_000, seed=5)])
    path = tmp_path_factory.mktemp("flawed") / "flawed.onnx"
    demur.train(rows.with_columns(pl.col("y") + (pl.col("c") > 1)), path, epochs=12, **QUICK)
    return path


def test_figures_match_a_direct_calculation_and_another_seed_passes(old, reseeded):
    rows = plane(5_000, seed=2)
    result, truth = compare(old, reseeded, rows), rows["y"].to_numpy()
    assert result["passed"] and (result["rows"], result["failures"]) == (5_000, [])
    for side, model in (("old", old), ("new", reseeded)):
        alone = demur.evaluate(model, rows)
        for name in ("mae", "rmse", "mae_accepted", "interval_score", "coverage", "deferred"):
            assert result[name][side] == pytest.approx(alone[name])
    before, after = (np.abs(model.predict(rows).prediction - truth) for model in (old, reseeded))
    half = 1.96 * np.std(after - before, ddof=1) / np.sqrt(len(rows))
    bounds = np.mean(after - before) + np.array([-half, half])
    assert [result["mae"]["low"], result["mae"]["high"]] == pytest.approx(bounds, abs=half / 500)


def test_a_worse_model_fails_and_its_group_is_named(folder, flawed, tmp_path):
    rows = plane(1_500, seed=2).with_columns(side=pl.when(pl.col("c") > 1).then(1).otherwise(0))
    rows.write_csv(data := tmp_path / "new.csv")
    done = run(folder / "plane.onnx", flawed, data, "--by", "side", "--json")
    result = json.loads(done.stdout)
    assert done.exit_code == 1 and not result["passed"]
    assert result["by"]["1"]["mae"]["low"] > 0.5 > result["by"]["0"]["mae"]["high"]
    assert result["coverage"]["worse"] and result["interval_score"]["worse"]
    assert (
        "  MAE for 1 is worse: " in run(folder / "plane.onnx", flawed, data, "--by", "side").stdout
    )
    back = compare(flawed, folder / "plane.onnx", data)
    assert not any(back[name]["worse"] for name in ("mae", "rmse", "interval_score", "coverage"))
    same = run(flawed, flawed, "-", given=data.read_bytes())
    assert same.exit_code == 0 and "below the promised 90%" in same.stdout


def test_rows_that_either_model_fitted_are_left_out(old, reseeded):
    mixed = pl.concat([plane(2_000), plane(300, seed=2)])
    assert 300 <= compare(old, reseeded, mixed)["rows"] < 300 + 0.15**2 * 2_000 * 1.5
    assert compare(old, old, plane(2_000))["rows"] == old.manifest.held_out.rows
    with pytest.raises(demur.DemurError, match="rows that neither model fitted"):
        compare(old, reseeded, plane(2_000).head(300))


def test_a_dropped_promise_fails_whatever_the_figures(old):
    def policy(**options):
        return demur.calibrate(old, plane(3_000, seed=3), **QUICK | options)

    rows, certified = plane(2_000, seed=2), policy(tolerance=0.8)
    for new, words in (
        (old, "not certified"),
        (policy(tolerance=0.9), "tolerance for y is 0.9"),
        (policy(tolerance=0.8, risk=0.1), "risk of 10%"),
        (policy(tolerance=0.8, level=0.8), "promise 80%"),
    ):
        result = compare(certified, new, rows)
        assert words in result["failures"][0]
        # Both are held to the old model's level and tolerance.
        assert abs(result["coverage"]["difference"]) < 0.04
        assert abs(result["risk"]["difference"]) < 0.005
    assert compare(old, certified, rows)["passed"]
    assert compare(old, policy(review_budget=0.4), rows)["deferred"]["worse"]
    assert compare(old, policy(max_uncertainty=0), rows)["deferred"]["worse"]
    shifted = compare(old, certified, rows.with_columns(pl.col("y") + 0.5))
    assert shifted["risk"]["worse"] and shifted["risk"]["new_low"] > 0.05


def test_bounds_hold_for_rows_that_share_their_errors():
    rng, group, rows = np.random.default_rng(0), np.arange(600) // 40, np.arange(600)
    misses = np.zeros(2)
    for _ in range(400):
        mean = mean_of(Sums(rng.normal(size=15)[group] + rng.normal(size=600), np.ones(600)), False)
        for at, clusterings in enumerate(([rows], [rows, group])):
            low, high = mean.bounds(clusterings, 0.05)
            misses[at] += not low < 0 < high
    assert misses[0] > 200 and 8 <= misses[1] <= 32


@pytest.mark.parametrize("known_by", ["column", "order"])
def test_groups_and_runs_in_the_data_widen_the_bounds(old, flawed, known_by):
    rng, site = np.random.default_rng(0), np.arange(1_200) // 30
    rows = plane(1_200, seed=2).with_columns(pl.col("y") + rng.normal(0, 1, 40)[site])
    if known_by == "column":
        rows = rows.with_columns(site="s" + pl.Series(site).cast(pl.String))
        rows = rows.sample(fraction=1, shuffle=True, seed=0)
    alone, found = (compare(old, flawed, rows, split_by=by)["mae"] for by in ("none", None))
    assert found["high"] - found["low"] > 1.8 * (alone["high"] - alone["low"])


def test_a_dated_model_is_compared_by_periods():
    model = demur.load(ROOT / "tests/stored/format-2/days.onnx")
    example, date = (
        model.manifest.input.example,
        next(c for c in model.manifest.input.columns if c.kind == "date"),
    )
    days = pl.Series(int(date.high // 86_400) + np.arange(400) // 4).cast(pl.Date)
    rows = pl.DataFrame([example] * 400).with_columns(
        days.alias(date.name), pl.Series(model.targets[0], np.arange(400.0))
    )
    assert compare(model, model, rows, split_by=None)["clusters"] == 10


def test_joints_and_maps_are_compared_by_whole_images(pictures, pose, depth, old):
    for model, data in ((pose, "new-people.json"), (depth, "new-rooms.csv")):
        wider = demur.calibrate(model, pictures / data, level=0.95, quiet=True)
        result = compare(model, wider, pictures / data, split_by=None)
        assert result["passed"] and result["new"]["basis"] == "held_out"
        mae = result["mae"]["x"] if model is pose else result["mae"]
        assert mae["difference"] == pytest.approx(0, abs=1e-4) and mae["old"] > 0
    with pytest.raises(demur.DemurError, match="cannot be compared"):
        compare(old, pose, plane(100))


def test_tensor_models_are_compared_on_a_dataset():
    def pairs(rows, seed):
        table = torch.tensor(plane(rows, seed).to_numpy(), dtype=torch.float32)
        return table[:, :3], table[:, 3:]

    module = torch.nn.Linear(3, 1, bias=False)
    module.weight.data = torch.tensor([[2.0, -1, 0]])
    wrapped = demur.wrap(module, pairs(400, 0), epochs=2, quiet=True)
    laxer = demur.calibrate(wrapped, pairs(400, 0), review_budget=0.6, quiet=True)
    result = demur.compare(wrapped, laxer, pairs(500, 1), quiet=True)
    assert result["rows"] == 500 and result["failures"][0].startswith("Share deferred")
    assert wrapped.manifest.history[0].command == "wrap"


def test_the_manifest_says_how_the_file_was_made(old, reseeded, flawed, tmp_path):
    (first,), (second,) = old.manifest.history, reseeded.manifest.history
    assert (first.command, first.demur_version, first.parent) == ("train", demur.__version__, None)
    assert second.options == {"epochs": 25, "seed": 1, "target": ["y"]}
    assert first.data_digest == second.data_digest
    assert first.data_digest != demur.load(flawed).manifest.history[0].data_digest

    plane(2_000).reverse().select("y", "c", "b", "a").write_csv(data := tmp_path / "rows.csv")
    child = demur.calibrate(old, data, review_budget=0.2, images=tmp_path, quiet=True)
    assert child.manifest.history[0] == first
    step = child.manifest.history[1]
    assert (step.parent, step.options) == (old.version, {"review_budget": 0.2})
    assert step.data_digest == first.data_digest
    assert tmp_path.name.encode() not in child.graph.runner.content
