from pathlib import Path

import numpy as np

from benchmarks import common, uci, untidy
from benchmarks.untidy import measure, tables


class Results:
    def __init__(self, by_job: dict[tuple, common.Result]) -> None:
        self._by_job = by_job

    def all(self, who: str, case: str, figure: str) -> np.ndarray:
        return np.array([r[figure] for job, r in self._by_job.items() if job[:2] == (who, case)])

    def mean(self, who: str, case: str, figure: str) -> float:
        return float(self.all(who, case, figure).mean())

    def ratio(self, other: str, case: str, figure: str) -> float:
        return self.mean("demur", case, figure) / self.mean(other, case, figure)

    def covered(self, who: str, case: str) -> float:
        """Among the accepted answers of all runs."""
        accepted = self.mean(who, case, "accepted")
        return self.mean(who, case, "covered") / accepted if accepted else np.nan


def share(value: float) -> str:
    return "-" if np.isnan(value) else f"{value:.1%}"


def dependent_rows(results: Results) -> None:
    rows = [
        [
            case,
            f"{share(results.covered('demur', case))} ({share(results.covered('released', case))})",
            share(results.mean("demur", case, "deferred")),
            *(f"{results.ratio('released', case, figure):.2f}" for figure in ("mae", "score")),
        ]
        for case in tables.DEPENDENT
    ]
    header = ["Case", "Accepted and covered (released)", "Deferred", "MAE", "Interval score"]
    common.print_table("Dependent rows; errors are over the release's", header, rows)
    rows = [
        [case] + [f"{results.mean('demur', case, part):.2f}" for part in ("aleatoric", "epistemic")]
        for case in tables.NOISE
    ]
    common.print_table("Each part over the truth", ["Case", "aleatoric", "epistemic"], rows)


def dated_tables(results: Results) -> None:
    figures = np.array(
        [
            [
                results.covered("demur", table),
                results.covered("released", table),
                np.median(results.all("demur", table, "deferred")),
                results.ratio("released", table, "score"),
                results.ratio("catboost", table, "mae"),
            ]
            for table in tables.DATED
        ]
    )
    every = figures.mean(axis=0)
    every[2] = np.median([results.all("demur", table, "deferred") for table in tables.DATED])
    rows = [
        [name, f"{new:.1%} ({old:.1%})", share(deferred), f"{score:.2f}", f"{mae:.2f}"]
        for name, (new, old, deferred, score, mae) in zip(
            [*tables.DATED, "all"], [*figures, every], strict=True
        )
    ]
    header = ["Table", "Accepted and covered (released)", "Median deferred"]
    header += ["Interval score over the release's", "MAE over CatBoost's"]
    common.print_table("Dated tables", header, rows)


def lopsided_targets(results: Results) -> None:
    rows = []
    for table in tables.LOPSIDED:
        mean, truth, variance, squared_error, score = (
            results.mean("demur", table, figure)
            for figure in ("mean", "truth", "variance", "squared_error", "score")
        )
        # Each seed's folds are pooled, so that the figure is of one cross-validation.
        below, up_to = (
            results.all("demur", table, figure)
            .reshape(-1, tables.FOLDS, len(measure.LEVELS))
            .mean(1)
            for figure in ("below", "up_to")
        )
        gap = np.maximum(below - measure.LEVELS, measure.LEVELS - up_to).clip(0).mean()
        peers = (results.mean("catboost", table, figure) for figure in ("score", "constant"))
        ratios = mean / truth, np.sqrt(variance / squared_error), *(score / peer for peer in peers)
        rows.append([table, *(f"{ratio:.2f}" for ratio in ratios), f"{100 * gap:.1f}"])
    header = ["Table", "Sum of `mean` over the truth's", "Deviation over RMSE"]
    header += ["Interval score over CatBoost's", "over a constant's", "Quantiles' error (points)"]
    common.print_table("Lopsided targets", header, rows)


def independent_tables(data: Path, seeds: int) -> None:
    orders = "shuffled", "sorted"
    jobs = [
        (data, t, order, seed) for t in uci.PUBLISHED for order in orders for seed in range(seeds)
    ]
    alarms = [r["found"] for r in common.resumable("alarms", measure.false_alarm, jobs).values()]
    print(f"\nDependence was reported in {sum(map(bool, alarms))} of {len(alarms)} tables.")
    jobs = [(data / "uci", t, "der", split) for t in uci.PUBLISHED for split in range(seeds)]
    results = common.resumable("uci", uci.measure, jobs)
    nlls = {
        t: np.mean([r["nll"] for job, r in results.items() if job[1] == t]) for t in uci.PUBLISHED
    }
    best = [table for table, nll in nlls.items() if nll < uci.PUBLISHED[table][2]]
    novelty = np.mean([result["novelty"] for result in results.values()])
    print(f"The best NLL on {len(best)} of {len(nlls)} UCI tables. Novelty's AUROC: {novelty:.3f}.")


def main() -> None:
    arguments = common.parser(untidy.__doc__, "the folder with uci, untidy and as_published")
    arguments.add_argument("checkout", type=Path, help="a clone at the release to compare with")
    arguments.add_argument("--seeds", type=int, default=3)
    args = arguments.parse_args()
    results = Results(
        measure.run(args.data, args.checkout, ["demur", "released", "catboost"], args.seeds)
    )
    for report in (dependent_rows, dated_tables, lopsided_targets):
        report(results)
    independent_tables(args.data, args.seeds)


if __name__ == "__main__":
    main()
