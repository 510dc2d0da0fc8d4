"""90% interval scores on three tables as published, beside conformalised CatBoost."""

from pathlib import Path

import numpy as np
import polars as pl

import demur
from benchmarks import common
from demur.training.calibration.curve import conformal_quantile

LEVEL = 0.9
TABLES = {
    "housing": ("median_house_value", []),
    "diamonds": ("price", []),
    "hour": ("cnt", ["casual", "registered", "instant"]),
}
PEERS = ("quantiles", "uncertainty")


def interval_score(lower: np.ndarray, upper: np.ndarray, truth: np.ndarray) -> common.Result:
    outside = np.maximum(lower - truth, 0) + np.maximum(truth - upper, 0)
    score = np.mean(upper - lower + 2 / (1 - LEVEL) * outside)
    return {"score": float(score), "coverage": float(np.mean(outside == 0))}


def measure(data: Path, table: str, method: str, seed: int) -> common.Result:
    target, leaks = TABLES[table]
    frame = pl.read_csv(data / f"{table}.csv", infer_schema_length=None, try_parse_dates=True)
    frame = frame.drop(leaks).sample(fraction=1, shuffle=True, seed=seed)
    test, train = frame.head(len(frame) // 5), frame.tail(-(len(frame) // 5))
    if method == "der":
        answers = demur.train(train, target=target, seed=seed, quiet=True).predict(test)
        bounds = answers.lower, answers.upper
    else:
        bounds = catboost(train, test, target, method, seed)
    return interval_score(*bounds, test[target].to_numpy())


def catboost(train: pl.DataFrame, test: pl.DataFrame, target: str, method: str, seed: int):
    """Conformalised quantile regression, or a conformal multiple of the predicted deviation."""
    from catboost import CatBoostRegressor

    def inputs(rows: pl.DataFrame):
        return rows.drop(target).with_columns(pl.selectors.date().cast(pl.Int32)).to_pandas()

    tenth = len(train) // 10
    certify, stop, fit = train[:tenth], train[tenth : tenth * 3 // 2], train[tenth * 3 // 2 :]
    model = CatBoostRegressor(
        loss_function="MultiQuantile:alpha=0.05,0.95"
        if method == "quantiles"
        else "RMSEWithUncertainty",
        iterations=2_000,
        learning_rate=0.05,
        early_stopping_rounds=100,
        one_hot_max_size=16,
        cat_features=train.select(pl.selectors.string()).columns,
        random_seed=seed,
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
    ).fit(inputs(fit), fit[target].to_numpy(), eval_set=(inputs(stop), stop[target].to_numpy()))
    truth = certify[target].to_numpy()
    (first, second), (new_first, new_second) = (model.predict(inputs(r)).T for r in (certify, test))
    if method == "quantiles":
        margin = conformal_quantile(np.maximum(first - truth, truth - second), LEVEL)
        bounds = new_first - margin, new_second + margin
    else:
        half = conformal_quantile(np.abs(truth - first) / np.sqrt(second), LEVEL) * np.sqrt(
            new_second
        )
        bounds = new_first - half, new_first + half
    # demur keeps its intervals inside a target's bounds, so the peer gets the same benefit.
    return [np.clip(bound, fit[target].min(), fit[target].max()) for bound in bounds]


def main() -> None:
    arguments = common.parser(__doc__, "the folder with housing.csv, diamonds.csv and hour.csv")
    arguments.add_argument("--splits", type=int, default=2)
    args = arguments.parse_args()
    methods, seeds = ("der", *PEERS), range(args.splits)
    jobs = [(args.data, t, m, seed) for m in methods for t in TABLES for seed in seeds]
    results = common.resumable("intervals", measure, jobs)
    rows = []
    for table in TABLES:
        scores, coverages = (
            [np.mean([results[args.data, table, m, s][figure] for s in seeds]) for m in methods]
            for figure in ("score", "coverage")
        )
        shown = [f"{s:,.0f} ({c:.1%})" for s, c in zip(scores, coverages, strict=True)]
        rows.append([table, *shown, f"{scores[0] / min(scores[1:]):.3f}"])
    header = ["Table", "der", *(f"CatBoost, {peer}" for peer in PEERS), "der / better CatBoost"]
    common.print_table("Interval score (coverage); lower is better", header, rows)


if __name__ == "__main__":
    main()
