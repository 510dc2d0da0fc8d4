"""The report's pictures of joints and maps. Like the other plots, they hold no user's text."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
from matplotlib.ticker import PercentFormatter
from scipy import stats

from demur.arrays import Floats, Indices
from demur.inputs.image import ImageInput
from demur.model import Model
from demur.outputs.ellipses import axes_of
from demur.outputs.layouts import Joints
from demur.outputs.units import Units
from demur.training.evaluation import layout_metrics, metrics
from demur.training.evaluation.plots import BLUE, GREY, ORANGE, Plot, as_uri
from demur.training.tasks.base import Task

PART_COLOURS = {"aleatoric": ORANGE, "epistemic": "#17b3a3", "uncertainty": BLUE}
SHOWN = 4


def pictures(model: Model, data: Task, judged: pl.DataFrame) -> str:
    """Of instances from the most certain to the least."""
    ordered = judged.unique("row").sort("score", "row")["row"].to_numpy()
    rows = ordered[(np.linspace(0.05, 0.97, SHOWN) * len(ordered)).astype(int)]
    draw = _ellipses if isinstance(model.manifest.sites, Joints) else _maps
    return as_uri(draw(model, data, rows))


def part_calibration(judged: pl.DataFrame, parts: list[str]) -> str:
    lines = pl.concat(metrics.by_target(judged).values())
    with (plot := Plot()).drawing("Interval claimed", "Share of true values inside") as axes:
        axes.plot([0, 1], [0, 1], ":", color=GREY)
        for part in parts:
            before, after = map(metrics.observed, layout_metrics.part_levels(lines, part))
            axes.plot(metrics.LEVELS, before, "--", color=PART_COLOURS[part], label=f"{part}, raw")
            axes.plot(
                metrics.LEVELS, after, color=PART_COLOURS[part], label=f"{part}, recalibrated"
            )
    return plot.uri


def pixel_cut_off(curve: list[dict[str, Any]]) -> str:
    with (plot := Plot()).drawing("Share of pixels removed", "RMSE of the rest") as axes:
        for name, colour in PART_COLOURS.items():
            if name in curve[0]:
                shares, errors = ([point[key] for point in curve] for key in ("removed", name))
                axes.plot(shares, errors, color=colour, label=name.replace("uncertainty", "total"))
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return plot.uri


def _grid(titles: list[str], columns: int, aspect: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(2.6 * columns, 2.6 * aspect * len(titles)), layout="constrained")
    grid = figure.subplots(
        len(titles), columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []}
    )
    for axes, title in zip(grid[:, 0], titles, strict=True):
        axes.set_ylabel(title)
    return figure, grid


def _ellipses(model: Model, data: Task, rows: Indices) -> Figure:
    """Fig. S3 of the pose paper. Joints in 3D are seen from the camera."""
    (read, truth), calibration, sites = data.read(rows), model.calibration, model.manifest.sites
    outputs, result = model.graph.outputs(read), model.answer(read)
    slope = Units(model.manifest.targets).slope(truth, outputs.windows)
    radius = np.sqrt(stats.chi2.ppf(calibration.level, 2))
    figure, grid = _grid(model.graph.parts, len(rows), 1)
    for line, part in zip(grid, model.graph.parts, strict=True):
        variance, scale = getattr(outputs, part), getattr(calibration, f"{part}_scale")
        before, after = (
            axes_of(outputs.deviation(variance, s), outputs.covariance(variance, s))
            for s in (slope, slope * np.array(scale))
        )
        for at, axes in enumerate(line):
            if isinstance(model.manifest.input, ImageInput) and read.windows is not None:
                x, y, half, _ = read.windows[at]
                axes.imshow(read.values[at], extent=(x - half, x + half, y + half, y - half))
                axes.autoscale(False)
            else:
                axes.set_aspect("equal", "datalim")
                axes.invert_yaxis()
            places, colour = result.prediction[at, :, :2], PART_COLOURS[part]
            for limb in getattr(sites, "skeleton", ()):
                axes.plot(*places[list(limb)].T, color=BLUE, linewidth=1)
            _draw(axes, places, before[at], radius, facecolor=colour, alpha=0.18)
            served = calibration.ellipse_quantile or radius
            _draw(
                axes, places, after[at], served, edgecolor=colour, fill=False, linestyle=":", lw=1.3
            )
            axes.scatter(*truth[at, :, :2].T, 18, "red", marker="x", linewidths=1, zorder=3)
    return figure


def _draw(axes: Axes, places: Floats, shapes: Floats, radius: float, **style: Any) -> None:
    for place, (long, short, angle) in zip(places, shapes, strict=True):
        axes.add_patch(Ellipse(place, 2 * radius * long, 2 * radius * short, angle=angle, **style))


def _maps(model: Model, data: Task, rows: Indices) -> Figure:
    read, truth = data.read(rows)
    result = model.answer(read)
    truth = truth.reshape(result.prediction.shape)
    maps = {"image": read.values} if isinstance(model.manifest.input, ImageInput) else {}
    maps |= {
        "truth": truth,
        "prediction": result.prediction,
        "error": abs(result.prediction - truth),
    }
    maps |= {part: getattr(result, part) for part in model.graph.parts}
    figure, grid = _grid(list(maps), len(rows), len(truth[0]) / len(truth[0].T))
    for line, (name, values) in zip(grid, maps.items(), strict=True):
        is_value = name in ("truth", "prediction")
        low, high = np.nanquantile(truth if is_value else values, [0.01, 0.99])
        for axes, own in zip(line, values, strict=True):
            shown = axes.imshow(
                own, "viridis" if is_value else "magma", vmin=low * is_value, vmax=high
            )
        if name != "image":
            figure.colorbar(shown, ax=line, pad=0.01)
    return figure
