"""The toy experiments of both papers, with the papers' own set-up and with the default der."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import demur
from benchmarks import common
from demur.models import heads
from demur.models.layers import MemberLinear
from demur.training.evaluation.plots import BLUE, GREY, ORANGE

PICTURES = Path(__file__).parents[1] / "docs" / "images"
POINTS, BATCH, WIDTH = 1_000, 100, 64
Curve = Callable[[np.ndarray], np.ndarray]

# For each problem: where the data lie, what is plotted, the mean and the noise.
PROBLEMS: dict[str, tuple[tuple[float, float], tuple[float, float], Curve, Curve]] = {
    "xsinx": ((-2, 10), (-10, 20), lambda x: x * np.sin(x), lambda x: 0.3 * np.abs(x + 1)),
    "cubic": ((-4, 4), (-7, 7), lambda x: x**3, lambda x: np.full_like(x, 3)),
    "pulse": (
        (0, 1),
        (0, 1),
        lambda x: 1.0 * (np.abs(x - 0.5) < 0.025),
        lambda x: np.where(x < 0.5, 0.01, 0.1),
    ),
}
# For each fit: its head, lambda, learning rate and epochs.
FITS = {
    ("xsinx", "eq4"): (heads.AminiHead, 0.01, 1e-3, 500),
    ("cubic", "eq4"): (heads.AminiHead, 0.01, 5e-4, 500),
    ("cubic", "eq12"): (heads.EvidentialGaussianHead, 2.0, 5e-3, 500),
    ("pulse", "eq4"): (heads.AminiHead, 0.01, 1e-3, 600),
    ("pulse", "eq11"): (heads.MeinertHead, 0.01, 1e-3, 600),
    ("pulse", "eq12"): (heads.EvidentialGaussianHead, 0.01, 1e-3, 600),
    ("pulse", "eq12-strong"): (heads.EvidentialGaussianHead, 2.0, 5e-3, 600),
}
# For each panel: its title, its fit, and which reading of the head it shows.
PANELS = {
    "xsinx": [("DER, Eq. 3", "eq4", "eq3")],
    "cubic": [
        ("Eq. 4, read by Eq. 3", "eq4", "eq3"),
        ("Eq. 4, read by Eq. 10", "eq4", "eq10"),
        ("Eq. 12", "eq12", "eq10"),
    ],
    "pulse": [
        ("Eq. 4", "eq4", "eq10"),
        ("Eq. 11", "eq11", "eq10"),
        ("Eq. 12", "eq12", "eq10"),
        ("Eq. 12, lambda 2", "eq12-strong", "eq10"),
    ],
}


def grid(problem: str) -> np.ndarray:
    return np.linspace(*PROBLEMS[problem][1], 281)


def sample(problem: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    (low, high), _, mean, noise = PROBLEMS[problem]
    rng = np.random.default_rng(seed)
    x = rng.uniform(low, high, POINTS)
    return x, rng.normal(mean(x), noise(x))


def measure(problem: str, fit: str, seeds: int) -> common.Result:
    """Curves over the grid, one for each seed."""
    if fit == "der":
        models = [
            demur.train(dict(zip("xy", sample(problem, seed), strict=True)), seed=seed, quiet=True)
            for seed in range(seeds)
        ]
        answers = [model.predict(grid(problem)) for model in models]
        fields = ("prediction", "aleatoric", "epistemic")
        return {"der": [[getattr(a, field).tolist() for a in answers] for field in fields]}

    # Each seed is a member. Adam treats every weight by itself, so they train independently.
    kind, strength, rate, epochs = FITS[problem, fit]
    torch.manual_seed(0)
    head = kind(heads.Shape(seeds, WIDTH, 1, 1), strength)
    layers = MemberLinear(seeds, 1, WIDTH), nn.ReLU(), MemberLinear(seeds, WIDTH, WIDTH), nn.ReLU()
    network = nn.Sequential(*layers, head)
    x, y = torch.tensor(np.array([sample(problem, s) for s in range(seeds)])).float().unbind(1)
    points = torch.tensor(grid(problem)).float()[:, None]
    optimiser, history = torch.optim.Adam(network.parameters(), rate, fused=True), []
    for epoch in range(epochs):
        for rows in torch.randperm(POINTS).split(BATCH):
            parameters = network(x[:, rows, None])
            residual = y[:, rows, None, None] - parameters["gamma"]
            optimiser.zero_grad()
            head.loss(parameters, residual, torch.ones_like(residual)).mean(1).sum().backward()
            optimiser.step()
        if epoch % 10 == 9:
            with torch.no_grad():
                fitted = network(points)
            history.append([fitted[name].flatten(1).mean(0).tolist() for name in ("gamma", "nu")])

    def curves(*tensors: torch.Tensor) -> list[list[list[float]]]:
        return [tensor.flatten(1).tolist() for tensor in (fitted["gamma"], *tensors)]

    width = fitted["width"] if "width" in fitted else head.width(fitted)
    return {
        "eq3": curves(*(part.sqrt() for part in head.spreads(fitted))),
        "eq10": curves(width, fitted["nu"].rsqrt()),
        "history": history,
    }


def draw(problem: str, panels: dict[str, np.ndarray]) -> None:
    (low, high), _, mean, noise = PROBLEMS[problem]
    x, figure = grid(problem), Figure(figsize=(3.3 * len(panels) + 0.6, 5), layout="constrained")
    axes = figure.subplots(2, len(panels), sharex=True, sharey="row")
    for (top, bottom), (title, curves) in zip(axes.T, panels.items(), strict=True):
        top.scatter(*sample(problem, 0), 2, GREY, lw=0)
        top.plot(x, mean(x), ":", color="black", label="truth")
        top.plot(x, np.median(curves[0], axis=0), color=BLUE, label="prediction")
        top.set_title(title)
        bottom.plot(
            x,
            np.where((x >= low) & (x <= high), noise(x), np.nan),
            ":",
            color="black",
            label="true noise",
        )
        for name, colour, lines in (
            ("aleatoric", BLUE, curves[1]),
            ("epistemic", ORANGE, curves[2]),
        ):
            first, median, third = np.quantile(lines, [0.25, 0.5, 0.75], axis=0)
            bottom.plot(x, median, color=colour, label=name)
            bottom.fill_between(x, first, third, color=colour, alpha=0.25, lw=0)
        bottom.set(yscale="log", xlabel="x")
    axes[1, 0].set_ylim(*{"xsinx": (0.01, 300), "cubic": (0.01, 1e3), "pulse": (1e-3, 30)}[problem])
    for legend in axes[:, 0]:
        legend.legend(frameon=False, fontsize=8)
    figure.savefig(PICTURES / f"{problem}.png", dpi=90)


def draw_convergence(history: np.ndarray) -> float:
    """Fig. 1. Returns the rank correlation between early residuals and the final nu."""
    from scipy import stats

    x = grid("cubic")
    inside = np.abs(x) <= 4
    residuals, nus = np.abs(history[:, 0] - x**3)[:, inside], history[:, 1][:, inside]
    figure = Figure(figsize=(7.6, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    for at in (0, 1, 4, 14, 49):
        left.plot(x[inside], residuals[at], label=f"epoch {10 * at + 10}")
    for place in (0, 2, 3, 4):
        at = np.abs(x[inside] - place).argmin()
        right.plot(residuals[:, at], nus[:, at], ".-", label=f"x = {place}")
    left.set(xlabel="x", ylabel="|residual|")
    right.set(xlabel="|residual|, a dot every 10 epochs", ylabel="nu", yscale="log")
    for axes in (left, right):
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(PICTURES / "convergence.png", dpi=90)
    return float(stats.spearmanr(residuals[:10].mean(axis=0), nus[-1])[0])


def figures(problem: str, curves: np.ndarray) -> dict[str, str]:
    (low, high), _, _, noise = PROBLEMS[problem]
    x, (_, aleatoric, epistemic) = grid(problem), curves
    inside = (x >= low) & (x <= high)

    def median(lines: np.ndarray, where: np.ndarray) -> float:
        return float(np.median(lines[:, where]))

    if problem == "pulse":
        left, right, peak = (x > 0.1) & (x < 0.4), (x > 0.6) & (x < 0.9), np.abs(x - 0.5) < 0.03
        return {
            "Aleatoric, left (0.01)": f"{median(aleatoric, left):.3f}",
            "Aleatoric, right (0.1)": f"{median(aleatoric, right):.3f}",
            "Epistemic, right / left": f"{median(epistemic, right) / median(epistemic, left):.1f}",
            "Epistemic, pulse / right": f"{median(epistemic, peak) / median(epistemic, right):.1f}",
        }
    error = np.abs(aleatoric / np.maximum(noise(x), 1e-9) - 1)
    far = (x < low - 2) | (x > high + 2)
    return {
        "Aleatoric, median": f"{median(aleatoric, inside):.2f}",
        "Aleatoric, peak": f"{np.median(aleatoric[:, inside].max(axis=1)):.2f}",
        "Its median error": f"{median(error, inside):.0%}",
        "Epistemic, outside / inside": f"{median(epistemic, far) / median(epistemic, inside):.3g}",
    }


def main() -> None:
    arguments = common.parser(__doc__)
    arguments.add_argument("problem", choices=list(PROBLEMS))
    arguments.add_argument("--seeds", type=int, default=50, help="for the papers' networks")
    arguments.add_argument("--der-seeds", type=int, default=5)
    args = arguments.parse_args()
    problem, wanted = args.problem, [*PANELS[args.problem], ("demur's der", "der", "der")]
    jobs = {
        fit: (problem, fit, args.der_seeds if fit == "der" else args.seeds) for _, fit, _ in wanted
    }
    results = common.resumable("papers", measure, jobs.values())
    panels = {title: np.array(results[jobs[fit]][reading]) for title, fit, reading in wanted}
    PICTURES.mkdir(exist_ok=True)
    draw(problem, panels)
    rows = {title: figures(problem, curves) for title, curves in panels.items()}
    header = ["", *next(iter(rows.values()))]
    common.print_table(problem, header, [[title, *row.values()] for title, row in rows.items()])
    if problem == "cubic":
        correlation = draw_convergence(np.array(results[jobs["eq4"]]["history"]))
        print(f"\nSpearman correlation of the early residual with the final nu: {correlation:.2f}")


if __name__ == "__main__":
    main()
