"""Accuracy, coverage and the detection of unusual rows on the eight UCI regression tables."""

import time
from pathlib import Path

import numpy as np
import polars as pl
from scipy import stats

import demur
from benchmarks import common
from demur.training.evaluation.metrics import auroc

# RMSE and NLL as published for deep ensembles, DER and NGBoost, then the best published NLL of
# those, WGBoost, CARD and tuned dropout.
PUBLISHED = {
    "concrete": ((6.03, 5.85, 5.06), (3.06, 3.01, 3.04), 2.83),
    "energy": ((2.09, 2.06, 0.46), (1.38, 1.39, 0.60), 0.53),
    "kin8nm": ((0.09, 0.09, 0.16), (-1.20, -1.24, -0.49), -1.31),
    "naval": (None, (-5.63, -5.73, -5.34), -6.49),
    "power": ((4.11, 4.23, 3.79), (2.79, 2.81, 2.79), 2.60),
    "protein": ((4.71, 4.64, 4.33), (2.83, 2.63, 2.81), 2.47),
    "wine": ((0.64, 0.61, 0.63), (0.94, 0.89, 0.91), 0.87),
    "yacht": ((1.58, 1.57, 0.50), (1.18, 1.03, 0.20), 0.16),
}
OTHERS = ("der-amini", "der-meinert", "map", "catboost")
MOVED_BY = 4


def moved(rows: pl.DataFrame, spreads: dict[str, float], seed: int) -> pl.DataFrame:
    """Each row with one input, chosen at random, moved up or down by MOVED_BY deviations."""
    rng = np.random.default_rng(seed)
    chosen, signs = rng.integers(len(spreads), size=len(rows)), rng.choice([-1, 1], len(rows))
    return rows.with_columns(
        pl.col(name) + pl.Series(MOVED_BY * spread * signs * (chosen == at))
        for at, (name, spread) in enumerate(spreads.items())
    )


def measure(data: Path, table: str, method: str, split: int) -> common.Result:
    frame = pl.read_csv(data / f"{table}.csv", infer_schema_length=None)
    is_test = np.isin(np.arange(len(frame)), np.load(data / "splits.npz")[table][split])
    train, test = frame.filter(~is_test), frame.filter(is_test)
    inputs = [column for column in train.get_columns()[:-1] if column.n_unique() > 1]
    unusual = moved(test, {column.name: column.to_numpy().std() for column in inputs}, split)
    if method == "catboost":
        return catboost(train, test, unusual, split)
    started = time.perf_counter()
    model = demur.train(train, method=method, seed=split, quiet=True)
    seconds = time.perf_counter() - started
    figures = demur.evaluate(model, test, ood=unusual, quiet=True)
    kept = {name: figures[name] for name in ("rmse", "nll", "coverage", "rows")}
    certify_rows = model.manifest.held_out.rows
    return kept | figures["ood"]["auroc"] | {"seconds": seconds, "certify_rows": certify_rows}


def catboost(train: pl.DataFrame, test: pl.DataFrame, unusual: pl.DataFrame, seed: int):
    from catboost import CatBoostRegressor

    rows = train.sample(fraction=1, shuffle=True, seed=seed).to_numpy()
    stop, fit = np.split(rows, [len(rows) // 10])
    model = CatBoostRegressor(
        loss_function="RMSEWithUncertainty",
        posterior_sampling=True,
        early_stopping_rounds=100,
        random_seed=seed,
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
    ).fit(fit[:, :-1], fit[:, -1], eval_set=(stop[:, :-1], stop[:, -1]))
    (mean, knowledge, noise), (_, unusual_knowledge, _) = (
        model.virtual_ensembles_predict(part.to_numpy()[:, :-1], "TotalUncertainty").T
        for part in (test, unusual)
    )
    errors = mean - test.to_numpy()[:, -1]
    return {
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "nll": float(-stats.norm.logpdf(errors, scale=np.sqrt(knowledge + noise)).mean()),
        "epistemic": auroc(knowledge, unusual_knowledge),
    }


def main() -> None:
    arguments = common.parser(__doc__, "the folder with the eight CSV files and splits.npz")
    arguments.add_argument("--splits", type=int, default=5, help="for der; protein gets 2")
    arguments.add_argument("--other-splits", type=int, default=2, help="for the other methods")
    args = arguments.parse_args()
    jobs = [
        (args.data, table, method, split)
        for method, splits in (("der", args.splits), *((m, args.other_splits) for m in OTHERS))
        for table in sorted(PUBLISHED, key=lambda name: name != "protein")
        for split in range(min(splits, 2) if table == "protein" else splits)
    ]
    results = common.resumable("uci", measure, jobs)

    def values(table: str, method: str, figure: str) -> list[float]:
        return [r[figure] for job, r in results.items() if job[1:3] == (table, method)]

    rows = []
    for table, (rmses, nlls, best) in PUBLISHED.items():
        own = {name: values(table, "der", name) for name in ("rmse", "nll", "coverage")}
        # Coverage varies with the rows that set the quantile, as well as with the test rows.
        inverse_rows = sum(1 / values(table, "der", n)[0] for n in ("rows", "certify_rows"))
        error = np.sqrt(0.9 * 0.1 * inverse_rows / len(own["coverage"]))
        rows.append(
            [
                table,
                common.mean_and_error(own["rmse"], max(2, 1 - int(np.log10(own["rmse"][0]) - 1))),
                min(rmses) if rmses else "",
                common.mean_and_error(own["nll"]),
                f"{min(nlls):.2f}",
                f"{best:.2f}",
                f"{np.mean(own['coverage']):.1%} ± {error:.1%}",
            ]
        )
    header = ["Table", "RMSE", "Best of three", "NLL", "Best of three", "Best of six", "Coverage"]
    common.print_table("der, beside published figures", header, rows)
    if not args.other_splits:
        return

    methods = ("der", *OTHERS)
    rows = [
        [table]
        + [
            f"{np.mean(values(table, m, 'rmse')[: args.other_splits]):.3g} / "
            f"{np.mean(values(table, m, 'nll')[: args.other_splits]):.2f}"
            for m in methods
        ]
        for table in PUBLISHED
    ]
    common.print_table("RMSE / NLL on the same splits", ["Table", *methods], rows)
    scores = [("der", "novelty"), *((method, "epistemic") for method in methods)]
    aurocs = np.array([[np.mean(values(t, *score)) for score in scores] for t in PUBLISHED])
    lines = [*zip(PUBLISHED, aurocs, strict=True), ("mean", aurocs.mean(axis=0))]
    rows = [[name, *(f"{value:.3f}" for value in line)] for name, line in lines]
    common.print_table("AUROC: novelty, then each epistemic", ["Table", "novelty", *methods], rows)


if __name__ == "__main__":
    main()
