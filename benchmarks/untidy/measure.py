"""One fit of one case, by demur, by a released demur or by CatBoost."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import common, intervals
from benchmarks.peers import released
from benchmarks.untidy import tables
from demur.io.tables.options import ReadOptions
from demur.training.options import ColumnOptions, FitOptions
from demur.training.tasks.detect import open_for_training

LEVELS = np.arange(1, 20) / 20


def measure(data: Path, checkout: Path, who: str, case: str, part: str | int, seed: int):
    """`part` is a cut date or a fold."""
    if case in tables.DATED:
        train, test = tables.dated(data, case, part)
    elif case in tables.LOPSIDED:
        train, test = tables.lopsided(data, case, seed, part)
    elif case in tables.NOISE:
        (train, test), mean, noise = tables.known_noise(data, case, seed)
    else:
        train, test = tables.dependent(data, case, seed)
    truth = test[:, -1].to_numpy()
    if who == "catboost" and case in tables.DATED:
        return {"mae": float(np.abs(catboost(train, test, seed) - truth).mean())}
    if who == "catboost":
        bounds = intervals.catboost(train, test, train.columns[-1], "quantiles", seed)
        constant = np.quantile(train[:, -1], [0.05, 0.95])
        return intervals.interval_score(*bounds, truth) | {
            "constant": intervals.interval_score(*constant, truth)["score"]
        }
    if who == "released":
        answers = released_answers(checkout, train, test, seed)
    else:
        model, answers = released.trained(train, test, seed)
    inside = (answers["lower"] <= truth) & (truth <= answers["upper"])
    result = intervals.interval_score(answers["lower"], answers["upper"], truth) | {
        "accepted": (~answers["defer"]).sum(),
        "covered": inside[~answers["defer"]].sum(),
        "deferred": answers["defer"].mean(),
        "mae": np.abs(answers["prediction"] - truth).mean(),
        "seconds": answers["seconds"],
    }
    if case in tables.NOISE:
        true_error = np.median(np.abs(answers["prediction"] - mean)) / 0.6745
        result["aleatoric"] = np.median(answers["aleatoric"] / noise)
        result["epistemic"] = np.median(answers["epistemic"]) / true_error
    if case in tables.LOPSIDED and who == "demur":
        asked = model.predict(test, quantiles=LEVELS)
        result |= {
            "mean": asked.mean.mean(),
            "truth": truth.mean(),
            "variance": np.square(asked.uncertainty).mean(),
            "squared_error": np.square(asked.mean - truth).mean(),
            "below": (truth[:, None] < asked.quantiles).mean(axis=0),
            "up_to": (truth[:, None] <= asked.quantiles).mean(axis=0),
        }
    return {name: np.asarray(value).tolist() for name, value in result.items()}


def false_alarm(data: Path, table: str, order: str, seed: int) -> common.Result:
    """Whether any dependence is reported for independent rows, shuffled or sorted by the target."""
    frame = tables.read(data / f"uci/{table}.csv").unique(maintain_order=True)
    frame = frame.sample(min(len(frame), 10_000), shuffle=True, seed=seed)
    if order == "sorted":
        frame = frame.sort(frame.columns[-1], maintain_order=True)
    asked = ColumnOptions()
    task = open_for_training(frame, None, asked, FitOptions(), ReadOptions(), lambda text: None)
    return {"found": task.dependence(asked, seed, training=True).words}


def released_answers(checkout: Path, train: pl.DataFrame, test: pl.DataFrame, seed: int):
    with tempfile.TemporaryDirectory() as folder:
        train.write_parquet(f"{folder}/train.parquet")
        test.write_parquet(f"{folder}/test.parquet")
        variables = os.environ | {"PYTHONPATH": str(checkout.resolve() / "src")}
        command = [sys.executable, released.__file__, folder, str(seed)]
        subprocess.run(command, env=variables, check=True)
        return dict(np.load(f"{folder}/answers.npz"))


def catboost(train: pl.DataFrame, test: pl.DataFrame, seed: int) -> np.ndarray:
    """With its defaults, on the trend, hour, weekday and season that demur takes from a date."""
    from catboost import CatBoostRegressor

    def inputs(rows: pl.DataFrame):
        date = (pl.selectors.date() | pl.selectors.datetime()).cast(pl.Datetime)
        calendar = rows.select(
            trend=date.dt.epoch("s"),
            hour=date.dt.hour() + date.dt.minute() / 60,
            weekday_of_date=date.dt.weekday(),
            day_of_year=date.dt.ordinal_day(),
        )
        others = rows[:, :-1].drop(pl.selectors.date() | pl.selectors.datetime())
        return others.with_columns(pl.selectors.time().dt.hour()).hstack(calendar).to_pandas()

    model = CatBoostRegressor(
        cat_features=train.select(pl.selectors.string()).columns,
        one_hot_max_size=16,
        random_seed=seed,
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
    )
    return model.fit(inputs(train), train[:, -1].to_numpy()).predict(inputs(test))


def jobs(who: str, seeds: int) -> list[tuple[str, str, str | int, int]]:
    cases = [(table, cut) for table, (_, cuts) in tables.DATED.items() for cut in cuts]
    if who != "catboost":
        cases += [(case, 0) for case in (*tables.DEPENDENT, *tables.NOISE)]
    if who != "released":
        cases += [(table, fold) for table in tables.LOPSIDED for fold in range(tables.FOLDS)]
    return [(who, *case, seed) for seed in range(seeds) for case in cases]


def run(data: Path, checkout: Path, everyone: list[str], seeds: int) -> dict[tuple, common.Result]:
    fits = [(data, checkout, *job) for who in everyone for job in jobs(who, seeds)]
    return {job[2:]: result for job, result in common.resumable("untidy", measure, fits).items()}
