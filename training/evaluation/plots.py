"""The report's plots, as images that a page can embed. They hold none of the user's text."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from demur.arrays import Floats
from demur.text.numbers import number
from demur.training.evaluation import metrics

BLUE, ORANGE, GREY, RED = "#2b6cb0", "#dd7a1f", "#8793a1", "#b3261e"
MOST_POINTS, SHARP = 3_000, 160


class Terms(NamedTuple):
    """How the policy measures an error."""

    relative: bool
    words: str
    tolerance: float | None


def chart(x_label: str, y_label: str, shares: str = "") -> Axes:
    """`shares` names the axes that show percentages."""
    figure = Figure(figsize=(4.8, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.ticklabel_format(scilimits=(-5, 10), useOffset=False)
    for name in shares:
        getattr(axes, f"{name}axis").set_major_formatter(lambda share, _: f"{share * 100:g}%")
    return axes


def chart_uri(axes: Axes) -> str:
    axes.legend(frameon=False)
    return as_uri(axes.figure, SHARP)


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


def misses(cases: pl.DataFrame, deferred: float, risk: float) -> str:
    curve = {share: kept["missed"].mean() for share, kept in metrics.as_deferred(cases)}
    axes = chart("Share sent to a person", "Accepted answers that miss", "xy")
    axes.plot(list(curve), np.array(list(curve.values())), color=BLUE, label="on these rows")
    axes.axhline(risk, linestyle="--", color=RED, label="the risk allowed")
    return _with_policy(axes, deferred)


def cut_off(cases: pl.DataFrame, deferred: float, terms: Terms) -> str:
    """`cases` has a line for each row, and its `off` is the error in these terms."""
    curve = {s: np.quantile(kept["off"], [0.95, 0.5]) for s, kept in metrics.as_deferred(cases)}
    label = f"Error of accepted answers,\n{terms.words}"
    axes = chart("Share sent to a person", label, "xy" if terms.relative else "x")
    largest, median = np.array(list(curve.values())).T
    axes.plot(list(curve), largest, color=ORANGE, label="19 in 20 are within")
    axes.plot(list(curve), median, color=BLUE, label="half are within")
    if terms.tolerance is not None:
        axes.axhline(terms.tolerance, linestyle="--", color=RED, label="the tolerance")
    return _with_policy(axes, deferred)


def _with_policy(axes: Axes, deferred: float) -> str:
    axes.axvline(deferred, linestyle=":", color=GREY, label="this model's policy")
    axes.set_ylim(bottom=0)
    # Above the plot, since no corner is clear of lines that cross all of it.
    axes.figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return as_uri(axes.figure, SHARP)


def predicted_against_true(lines: pl.DataFrame, worst: pl.DataFrame, terms: Terms) -> str:
    """A sample of the lines, which never leaves out the `worst`."""
    sample = lines.sample(min(len(lines), MOST_POINTS), seed=0)
    shown = pl.concat([part["truth", "prediction", "code"] for part in (sample, worst)])
    axes, values = chart("True value", "Prediction"), shown["truth", "prediction"].to_numpy()
    # The accepted come last, on top, since they are the ones that no person will see.
    for label, colour, deferred in (("deferred", ORANGE, True), ("accepted", BLUE, False)):
        x, y = values[(shown["code"].to_numpy() > 0) == deferred].T
        axes.scatter(x, y, 9, colour, alpha=0.4 if deferred else 0.7, lw=0, label=label)
    axes.locator_params(nbins=5)
    line = np.linspace(values[:, 0].min(), values[:, 0].max())
    axes.plot(line, line, ":", color=GREY)
    if terms.tolerance is not None:
        allowed = terms.tolerance * (np.abs(line) if terms.relative else 1)
        axes.set_ylim(axes.get_ylim())
        for side, label in (1, "the tolerance"), (-1, ""):
            axes.plot(line, line + side * allowed, "--", color=RED, lw=1, label=label)
    if terms.relative and values.min() > 0:
        ends = values.min() / 1.1, values.max() * 1.1
        axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if ends[1] < 100 * ends[0] else (1,)))
            axis.set_major_formatter(lambda value, _: number(value))
            axis.set_minor_formatter(NullFormatter())
    return chart_uri(axes)


def entropy(ordinary: Floats, unusual: Floats) -> str:
    both = np.concatenate([ordinary, unusual])
    bins = np.histogram_bin_edges(both[np.isfinite(both)], 40).tolist()
    axes = chart("Entropy (nats)", "Density")
    for label, colour, values in (("ordinary", BLUE, ordinary), ("unusual", ORANGE, unusual)):
        axes.hist(values, bins, density=True, color=colour, alpha=0.6, label=label)
    return chart_uri(axes)
