"""The report's pictures of joints and maps. Like the other plots, they hold no user's text."""

from functools import singledispatch
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
from scipy import stats

from demur.arrays import Floats, Indices
from demur.inputs.image import ImageInput
from demur.model import Model
from demur.outputs.joints import Joints, axes_of
from demur.outputs.layouts import Layout
from demur.outputs.maps import Map
from demur.outputs.units import Units
from demur.training.evaluation import metrics, text
from demur.training.evaluation.plots import BLUE, GREY, ORANGE, as_uri, chart, chart_uri
from demur.training.tasks import layout_metrics
from demur.training.tasks.base import Task

PART_COLOURS = {"aleatoric": ORANGE, "epistemic": "#17b3a3", "uncertainty": BLUE}
SHOWN = 4
Section = dict[str, Any]


@singledispatch
def report_section(
    layout: Layout, model: Model, data: Task, compared: pl.DataFrame, figures: text.Figures
) -> Section:
    return {}


@report_section.register
def _joint_section(
    layout: Joints, model: Model, data: Task, compared: pl.DataFrame, figures: text.Figures
) -> Section:
    pictures = as_uri(_ellipses(layout, model, data, _shown_rows(compared)))
    return _parts(model, compared, figures, pictures) | {"joint_table": text.joint_table(figures)}


@report_section.register
def _map_section(
    layout: Map, model: Model, data: Task, compared: pl.DataFrame, figures: text.Figures
) -> Section:
    pictures = as_uri(_maps(model, data, _shown_rows(compared)))
    cut_off = _pixel_cut_off(figures["pixel_cut_off"])
    return _parts(model, compared, figures, pictures) | {"pixel_plot": cut_off}


def _shown_rows(compared: pl.DataFrame) -> Indices:
    """From the most certain to the least."""
    ordered = compared.unique("row").sort("score", "row")["row"].to_numpy()
    return np.asarray(ordered[(np.linspace(0.05, 0.97, SHOWN) * len(ordered)).astype(int)])


def _parts(model: Model, compared: pl.DataFrame, figures: text.Figures, pictures: str) -> Section:
    lines = pl.concat(metrics.by_target(compared).values())
    axes = chart("Interval claimed", "Share of true values inside")
    axes.plot([0, 1], [0, 1], ":", color=GREY)
    for part in model.graph.parts:
        before, after = map(metrics.observed, layout_metrics.part_levels(lines, part))
        axes.plot(metrics.LEVELS, before, "--", color=PART_COLOURS[part], label=f"{part}, raw")
        axes.plot(metrics.LEVELS, after, color=PART_COLOURS[part], label=f"{part}, recalibrated")
    shared = {"part_table": text.part_table(figures), "part_plot": chart_uri(axes)}
    return shared | {"pictures": pictures, "joint_table": None, "pixel_plot": None}


def _pixel_cut_off(curve: list[dict[str, Any]]) -> str:
    axes = chart("Share of pixels removed", "RMSE of the rest", "x")
    for name, colour in PART_COLOURS.items():
        if name in curve[0]:
            shares, errors = ([point[key] for point in curve] for key in ("removed", name))
            axes.plot(shares, errors, color=colour, label=name.replace("uncertainty", "total"))
    axes.set_ylim(bottom=0)
    return chart_uri(axes)


def _grid(titles: list[str], columns: int, aspect: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(2.6 * columns, 2.6 * aspect * len(titles)), layout="constrained")
    no_ticks: dict[str, Any] = {"xticks": [], "yticks": []}
    grid = figure.subplots(len(titles), columns, squeeze=False, subplot_kw=no_ticks)
    for axes, title in zip(grid[:, 0], titles, strict=True):
        axes.set_ylabel(title)
    return figure, grid


def _ellipses(layout: Joints, model: Model, data: Task, rows: Indices) -> Figure:
    """Fig. S3 of the pose paper. Joints in 3D are seen from the camera."""
    (read, truth), calibration = data.read(rows), model.calibration
    outputs, result = model.graph.outputs(read), model.answer(read)
    slope = Units(model.manifest.targets).slope(truth, outputs.windows)
    radius = np.sqrt(stats.chi2.ppf(calibration.level, 2))
    # Marks shrink and fade with their number, or 68 would merge into one blot.
    share = min(1, 14 / layout.count)
    served = calibration.ellipse_quantile or radius
    figure, grid = _grid(model.graph.parts, len(rows), 1)
    for line, part in zip(grid, model.graph.parts, strict=True):
        variance, scale = getattr(outputs, part), getattr(calibration, f"{part}_scale")
        before, after = (
            axes_of(outputs.deviation(variance, s), outputs.covariance(variance, s))
            for s in (slope, slope * np.array(scale))
        )
        for at, axes in enumerate(line):
            if isinstance(model.manifest.input, ImageInput) and read.windows is not None:
                x, y, across, down = read.windows[at]
                axes.imshow(read.values[at], extent=(x - across, x + across, y + down, y - down))
                axes.autoscale(False)
            else:
                axes.set_aspect("equal", "datalim")
                axes.invert_yaxis()
            places, colour = result.prediction[at, :, :2], PART_COLOURS[part]
            for limb in layout.skeleton:
                axes.plot(*places[list(limb)].T, color=BLUE, linewidth=1)
            _draw(axes, places, before[at], radius, facecolor=colour, alpha=0.18 * share)
            _draw(
                axes,
                places,
                after[at],
                served,
                edgecolor=colour,
                fill=False,
                ls=":",
                lw=1.3 * share**0.5,
            )
            axes.scatter(
                *truth[at, :, :2].T, 18 * share, "red", marker="x", linewidths=share**0.5, zorder=3
            )
    return figure


def _draw(axes: Axes, places: Floats, shapes: Floats, radius: float, **style: Any) -> None:
    for place, (long, short, angle) in zip(places, shapes, strict=True):
        axes.add_patch(Ellipse(place, 2 * radius * long, 2 * radius * short, angle=angle, **style))


def _maps(model: Model, data: Task, rows: Indices) -> Figure:
    read, truth = data.read(rows)
    result = model.answer(read)
    truth = truth.reshape(result.prediction.shape)
    maps = {"image": read.values} if isinstance(model.manifest.input, ImageInput) else {}
    maps |= {"truth": truth, "prediction": result.prediction}
    maps["error"] = abs(result.prediction - truth)
    maps |= {part: getattr(result, part) for part in model.graph.parts}
    figure, grid = _grid(list(maps), len(rows), len(truth[0]) / len(truth[0].T))
    for line, (name, values) in zip(grid, maps.items(), strict=True):
        is_value = name in ("truth", "prediction")
        low, high = np.nanquantile(truth if is_value else values, [0.01, 0.99])
        colours = "viridis" if is_value else "magma"
        for axes, picture in zip(line, values, strict=True):
            shown = axes.imshow(picture, colours, vmin=low * is_value, vmax=high)
        if name != "image":
            figure.colorbar(shown, ax=line, pad=0.01)
    return figure
