"""90% intervals around a trained CatBoost model, beside MAPIE's split conformal intervals."""

from pathlib import Path

import numpy as np
import polars as pl

import demur
from benchmarks import common
from benchmarks.intervals import LEVEL, TABLES, interval_score


def measure(data: Path, table: str, seed: int) -> common.Result:
    """CatBoost trains on three fifths of the rows. Both get one fifth, and are scored on one."""
    from catboost import CatBoostRegressor
    from mapie.regression import SplitConformalRegressor

    target, leaks = TABLES[table]
    frame = pl.read_csv(data / f"{table}.csv", infer_schema_length=None, try_parse_dates=True)
    frame = frame.drop(leaks).sample(fraction=1, shuffle=True, seed=seed)
    fifth = len(frame) // 5
    test, given, train = frame[:fifth], frame[fifth : 2 * fifth], frame[2 * fifth :]

    def pair(rows: pl.DataFrame):
        """MAPIE tries the model on an array of numbers, so categories are one-hot."""
        flags = [
            (pl.col(name) == level).alias(f"{name} {level}")
            for name in frame.select(pl.selectors.string()).columns
            for level in frame[name].unique().sort()
        ]
        inputs = rows.with_columns(flags).drop(target, pl.selectors.string())
        return inputs.cast(pl.Float64).to_numpy(), rows[target].to_numpy()

    quietly = {"verbose": False, "allow_writing_files": False}
    theirs = CatBoostRegressor(random_seed=seed, thread_count=1, **quietly).fit(*pair(train))

    def with_guess(rows: pl.DataFrame) -> pl.DataFrame:
        return rows.with_columns(guess=theirs.predict(pair(rows)[0]))

    inputs, truth = pair(test)
    peer = SplitConformalRegressor(theirs, confidence_level=LEVEL, prefit=True)
    bounds = peer.conformalize(*pair(given)).predict_interval(inputs)[1][..., 0].T
    # demur keeps its intervals inside a target's bounds, so the peer gets the same benefit.
    bounds = bounds.clip(given[target].min(), given[target].max())

    test, options = with_guess(test), {"target": target, "seed": seed, "quiet": True}
    model = demur.train(with_guess(given), prediction="guess", **options)
    answers, figures = model.predict(test), demur.evaluate(model, test, quiet=True)
    # A budget ranks the errors of a transformed target by their share of its size.
    terms = "relative_error" if model.manifest.targets[0].transform else "mae"
    return {
        "demur": interval_score(answers.lower, answers.upper, truth),
        "mapie": interval_score(*bounds, truth),
        "changed": int(np.sum(answers.prediction != test["guess"].to_numpy())),
        "deferred": figures["deferred"],
        "terms": terms,
        "ratio": figures[f"{terms}_deferred"] / figures[f"{terms}_accepted"],
        "suspected": model.manifest.leakage.suspected,
    }


def main() -> None:
    arguments = common.parser(__doc__, "the folder with housing.csv, diamonds.csv and hour.csv")
    arguments.add_argument("--splits", type=int, default=3)
    args = arguments.parse_args()
    seeds = range(args.splits)
    jobs = [(args.data, table, seed) for table in TABLES for seed in seeds]
    results, rows = common.resumable("existing_models", measure, jobs), []
    for table in TABLES:
        runs = [results[args.data, table, seed] for seed in seeds]

        def span(values: list[float], form: str) -> str:
            return f"{np.mean(values):{form}} ({min(values):{form}} to {max(values):{form}})"

        rows.append(
            [
                table,
                sum(run["changed"] for run in runs),
                span([run["demur"]["coverage"] for run in runs], ".1%"),
                f"{np.mean([run['mapie']['coverage'] for run in runs]):.1%}",
                span([run["demur"]["score"] / run["mapie"]["score"] for run in runs], ".2f"),
                f"{np.mean([run['deferred'] for run in runs]):.1%}",
                span([run["ratio"] for run in runs], ".2f"),
                ", ".join(sorted({run["terms"] for run in runs})),
                sum(run["suspected"] for run in runs),
            ]
        )
    header = ["Table", "Changed predictions", "Coverage", "MAPIE's", "Interval score / MAPIE's"]
    header += ["Deferred", "Error, deferred / accepted", "In terms of", "Suspected splits"]
    common.print_table("Mean (range) over the splits", header, rows)


if __name__ == "__main__":
    main()
