"""The report's plots, as images that a page can embed. They hold none of the user's text."""

import base64
import io
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from demur.arrays import Floats
from demur.training.evaluation import metrics

BLUE, ORANGE, GREY = "#2b6cb0", "#dd7a1f", "#8793a1"
MOST_POINTS = 3_000


def chart(x_label: str, y_label: str, shares: str = "") -> Axes:
    """`shares` names the axes that show percentages."""
    figure = Figure(figsize=(4.8, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    for name in shares:
        getattr(axes, f"{name}axis").set_major_formatter(PercentFormatter(1))
    return axes


def chart_uri(axes: Axes) -> str:
    axes.legend(frameon=False)
    return as_uri(axes.figure, 160)


def as_uri(figure: Any, dpi: int = 110) -> str:
    figure.savefig(image := io.BytesIO(), format="png", dpi=dpi)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def calibration(lines: pl.DataFrame) -> str:
    axes = chart("Interval claimed", "Share of true values inside", "xy")
    axes.plot([0, 1], [0, 1], ":", color=GREY, label="ideal")
    raw = metrics.observed(lines["raw_level"])
    axes.plot(metrics.LEVELS, raw, color=ORANGE, label="before recalibration")
    axes.plot(metrics.LEVELS, metrics.observed(lines["level"]), color=BLUE, label="as served")
    return chart_uri(axes)


def cut_off(curve: list[dict[str, Any]], deferred: float) -> str:
    shares = [point["deferred"] for point in curve]
    axes = chart("Share sent to a person", "Error of accepted answers", "x")
    largest = [point["error_95"] for point in curve]
    axes.plot(shares, largest, color=ORANGE, label="19 in 20 are within")
    axes.plot(shares, [point["mae"] for point in curve], color=BLUE, label="average")
    axes.axvline(deferred, linestyle=":", color=GREY, label="this model's policy")
    axes.set_ylim(bottom=0)
    return chart_uri(axes)


def predicted_against_true(lines: pl.DataFrame) -> str:
    shown = lines.sample(min(len(lines), MOST_POINTS), seed=0)
    axes = chart("True value", "Prediction")
    for label, colour, deferred in (("accepted", BLUE, False), ("deferred", ORANGE, True)):
        part = shown.filter((pl.col("code") > 0) == deferred)
        axes.scatter(part["truth"], part["prediction"], 9, colour, alpha=0.55, lw=0, label=label)
    ends = np.quantile(shown["truth"].to_numpy(), [0, 1])
    axes.plot(ends, ends, ":", color=GREY)
    return chart_uri(axes)


def entropy(ordinary: Floats, unusual: Floats) -> str:
    both = np.concatenate([ordinary, unusual])
    bins = np.histogram_bin_edges(both[np.isfinite(both)], 40).tolist()
    axes = chart("Entropy (nats)", "Density")
    for label, colour, values in (("ordinary", BLUE, ordinary), ("unusual", ORANGE, unusual)):
        axes.hist(values, bins, density=True, color=colour, alpha=0.6, label=label)
    return chart_uri(axes)
