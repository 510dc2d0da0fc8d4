"""The two uncertainties against a known truth: x sin x, and a wide table of mixed columns."""

import numpy as np
import polars as pl

import demur
from benchmarks import common
from benchmarks.uci import moved

SIZES = (250, 1_000, 4_000, 16_000)
LOW, HIGH, GAP = -2.0, 10.0, (4.0, 6.0)


def noise(x: np.ndarray) -> np.ndarray:
    """S6, with its two noise terms drawn independently."""
    return 0.3 * np.sqrt(x**2 + 1)


def shared_noise(x: np.ndarray) -> np.ndarray:
    """S6, with one draw for both terms."""
    return 0.3 * np.abs(x + 1)


def x_sin_x(rows: int, seed: int, gap: tuple[float, float], noise=noise) -> pl.DataFrame:
    rng = np.random.default_rng(seed)
    x = rng.uniform(LOW, HIGH - (gap[1] - gap[0]), rows)
    x += (x > gap[0]) * (gap[1] - gap[0])
    return pl.DataFrame({"x": x, "y": x * np.sin(x) + rng.normal(0, noise(x))})


def wide_table(rows: int, seed: int) -> pl.DataFrame:
    """80 inputs: 40 correlated, 10 skewed, 10 counts, 10 categories, 10 with missing cells."""
    rng, fixed = np.random.default_rng(seed), np.random.default_rng(0)
    shared = rng.normal(size=(rows, 6)) @ fixed.normal(size=(6, 80)) / np.sqrt(12)
    latent = shared + rng.normal(size=(rows, 80)) * np.sqrt(0.5)
    columns = {f"number_{at}": latent[:, at] for at in range(40)}
    columns |= {f"skewed_{at}": np.exp(0.6 * latent[:, at]) for at in range(40, 50)}
    columns |= {f"count_{at}": rng.poisson(np.exp(1 + latent[:, at] / 3)) for at in range(50, 60)}
    for at in range(60, 70):
        columns[f"kind_{at}"] = np.array(list("abcde"))[np.digitize(latent[:, at], [-1, 0, 0.5, 2])]
    for at in range(70, 80):
        columns[f"patchy_{at}"] = np.where(rng.random(rows) < 0.1, np.nan, latent[:, at])
    signal = np.sin(latent[:, 0]) + latent[:, 1] * latent[:, 45] + (latent[:, 60] > 0)
    return pl.DataFrame(columns | {"y": signal + rng.normal(0, 0.3, rows)}, nan_to_null=True)


def measure(rows: int | str, seed: int) -> common.Result:
    if rows == "wide":
        train, test = wide_table(5_000, seed + 1), wide_table(2_000, seed + 1_000).drop_nulls()
        numbers = train.drop("y").select(pl.selectors.numeric())
        unusual = moved(test, {column.name: column.std() for column in numbers}, seed)
        model = demur.train(train, seed=seed, quiet=True)
        return demur.evaluate(model, test, ood=unusual, quiet=True)["ood"]["auroc"]
    if rows == "shared":
        model = demur.train(x_sin_x(4_000, seed, (0, 0), shared_noise), seed=seed, quiet=True)
        x = np.linspace(LOW, HIGH, 1_000)
        ratio = model.predict(x).aleatoric / shared_noise(x)
        return {"aleatoric_error": float(np.median(np.abs(ratio - 1)))}
    model = demur.train(x_sin_x(rows, seed, GAP), seed=seed, quiet=True)

    def at(*spans: tuple[float, float]) -> tuple[np.ndarray, demur.Predictions]:
        x = np.concatenate([np.linspace(*span, round(100 * np.ptp(span))) for span in spans])
        return x, model.predict(x)

    x, inside = at((LOW, GAP[0]), (GAP[1], HIGH))
    beside, gap = at((GAP[0] - 1, GAP[0]), (GAP[1], GAP[1] + 1))[1], at(GAP)[1]
    outside = at((-10, -5), (13, 20))[1]
    return {
        "aleatoric_error": float(np.median(np.abs(inside.aleatoric / noise(x) - 1))),
        "epistemic": float(np.median(inside.epistemic)),
        "true_error": float(np.sqrt(np.mean((inside.prediction - x * np.sin(x)) ** 2))),
        "gap": float(np.median(gap.epistemic) / np.median(beside.epistemic)),
        "gap_deferred": float(gap.defer.mean()),
        "outside": float(np.median(outside.epistemic) / np.median(inside.epistemic)),
    }


def main() -> None:
    arguments = common.parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=3)
    seeds = range(arguments.parse_args().seeds)
    jobs = [(rows, seed) for rows in ("wide", "shared", *SIZES) for seed in seeds]
    results = common.resumable("known_noise", measure, jobs)
    shown = {
        "aleatoric_error": ("Median error of aleatoric", "{:.1%}"),
        "epistemic": ("Median epistemic", "{:.3f}"),
        "true_error": ("RMS error of the mean", "{:.3f}"),
        "gap": ("Epistemic in the gap", "{:.1f}x"),
        "gap_deferred": ("Deferred in the gap", "{:.0%}"),
        "outside": ("Epistemic outside", "{:.0f}x"),
    }

    def mean(rows: int | str, figure: str) -> float:
        return float(np.mean([results[rows, seed][figure] for seed in seeds]))

    table = [
        [f"{n:,}", *(form.format(mean(n, f)) for f, (_, form) in shown.items())] for n in SIZES
    ]
    common.print_table("x sin x with a gap", ["Rows", *(name for name, _ in shown.values())], table)
    print(f"\nWith one shared noise draw, 4,000 rows: {mean('shared', 'aleatoric_error'):.1%}")
    aurocs = [[f"{mean('wide', figure):.3f}" for figure in ("novelty", "epistemic")]]
    common.print_table("AUROC on 80 mixed columns", ["novelty", "epistemic"], aurocs)


if __name__ == "__main__":
    main()
