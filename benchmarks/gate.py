"""How often `demur compare` fails a model of another seed, and how often a worse one."""

import itertools
from pathlib import Path

import numpy as np
import polars as pl

import demur
from benchmarks import common
from demur.simulated import braking

SEEDS = 5
# Each table's rows to train on, and its tolerance.
TABLES = {"braking": (2_000, 3), "concrete": (700, 12), "power": (1_500, 7)}


def rows(name: str, folder: Path) -> pl.DataFrame:
    if name == "braking":
        return braking(12_000, seed=7).drop("noise_m")
    (path,) = folder.glob(f"{name}*.csv")
    return pl.read_csv(path, infer_schema_length=None).sample(fraction=1, shuffle=True, seed=0)


def fitted(name: str, table: pl.DataFrame, seed: int, **options: object) -> demur.Model:
    return common.trained(f"gate/{name}-{seed}", table, seed=seed, quiet=True, **options)[0]


def failed(pairs: list[tuple[demur.Model, demur.Model]], test: pl.DataFrame) -> str:
    results = [demur.compare(*pair, test, split_by="none", quiet=True) for pair in pairs]
    change = np.mean([abs(r["mae"]["difference"]) / r["mae"]["old"] for r in results])
    return f"{sum(not r['passed'] for r in results)} of {len(results)} ({change:.1%})"


def main() -> None:
    folder = common.parser(__doc__, "the folder of the UCI tables").parse_args().data
    lines = []
    for name, (count, tolerance) in TABLES.items():
        table = rows(name, folder)
        train, test = table.head(count), table.tail(-count)
        # With a tolerance, a fit holds out enough rows for either policy.
        fits = [fitted(name, train, seed, tolerance=1e6, risk=0.1) for seed in range(SEEDS)]
        budgets, certified = (
            [demur.calibrate(model, train, quiet=True, **policy) for model in fits]
            for policy in ({"review_budget": 0.1}, {"tolerance": tolerance})
        )
        starved = fitted(f"{name}-starved", train.head(count // 5), 0)
        pairs = [list(itertools.permutations(each, 2)) for each in (budgets, certified)]
        pairs.append([(model, starved) for model in budgets])
        lines.append([name, f"{count:,}", f"{len(test):,}", *(failed(p, test) for p in pairs)])
    header = ["Table", "Trained on", "Compared on", "Another seed", "The same, certified"]
    title = "Comparisons that failed, with the mean size of the change in MAE"
    common.print_table(title, [*header, "A fifth of the rows"], lines)


if __name__ == "__main__":
    main()
