"""The report's pictures of joints and maps. Like the other plots, they hold no user's text."""

from functools import singledispatch
from typing import Any

import numpy as np
import polars as pl
from PIL import Image, ImageOps
from scipy import stats

from demur.arrays import Floats, Indices
from demur.inputs.columns import Rows
from demur.inputs.image import ImageInput
from demur.io.images import Window, data_uri
from demur.model import Model
from demur.outputs.drawing import (
    COLOURS,
    DOUBTFUL,
    TRUTH,
    UNKNOWN,
    Ellipses,
    captioned,
    joint_marks,
    map_panel,
    sheet,
    usual_range,
    with_marks,
)
from demur.outputs.joints import Joints, axes_of
from demur.outputs.layouts import Layout
from demur.outputs.maps import TITLES, Map
from demur.outputs.units import Units
from demur.training.evaluation import metrics, text
from demur.training.evaluation.plots import BLUE, GREY, ORANGE, chart, chart_uri
from demur.training.tasks import layout_metrics
from demur.training.tasks.base import Task

PART_COLOURS = {"aleatoric": ORANGE, "epistemic": "#17b3a3", "uncertainty": BLUE}
SHOWN, PANEL_SIDE = 4, 360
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
    pictures = data_uri(_ellipses(layout, model, data, _shown_rows(compared)))
    return _parts(model, compared, figures, pictures) | {"joint_table": text.joint_table(figures)}


@report_section.register
def _map_section(
    layout: Map, model: Model, data: Task, compared: pl.DataFrame, figures: text.Figures
) -> Section:
    pictures = data_uri(_maps(model, data, _shown_rows(compared)))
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


def _ellipses(layout: Joints, model: Model, data: Task, rows: Indices) -> Image.Image:
    """Fig. S3 of the pose paper. Joints in 3D are seen from the camera."""
    (read, truth), calibration = data.read(rows), model.calibration
    outputs, result = model.graph.outputs(read), model.answer(read)
    slope = Units(model.manifest.targets).slope(truth, outputs.windows)
    places, truth = result.prediction[..., :2], truth[..., :2]
    radius, lines = np.sqrt(stats.chi2.ppf(calibration.level, 2)), []
    for part in model.graph.parts:
        variance, scale = getattr(outputs, part), np.array(getattr(calibration, f"{part}_scale"))
        before, after = (
            axes_of(outputs.deviation(variance, s), outputs.covariance(variance, s), r)
            for s, r in ((slope, radius), (slope * scale, calibration.ellipse_quantile or radius))
        )
        panels, colour = [], COLOURS[part]
        for at in range(len(rows)):
            picture, window = _background(model, read, at, np.r_[places[at], truth[at]])
            both = Ellipses(before[at], colour, "shaded"), Ellipses(after[at], colour, "dotted")
            doubtful = None if result.doubtful is None else result.doubtful[at]
            side = 2 * max(window[2:])
            marks = joint_marks(places[at], layout.skeleton, both, doubtful, side, truth[at])
            panels.append(with_marks(picture, window, marks))
        key = {part: colour, "true joint": TRUTH, "doubtful joint": DOUBTFUL}
        lines.append(captioned(sheet(panels, len(rows)), key))
    return sheet(lines, 1)


def _background(model: Model, read: Rows, at: int, points: Floats) -> tuple[Image.Image, Window]:
    """What the model saw, or else a plain square around the points."""
    if isinstance(model.manifest.input, ImageInput) and read.windows is not None:
        picture = ImageOps.contain(Image.fromarray(read.values[at]), (PANEL_SIDE, PANEL_SIDE))
        return picture, Window(*read.windows[at])
    low, high = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
    half = 0.7 * (high - low).max() or 1
    plain = Image.new("RGB", (PANEL_SIDE, PANEL_SIDE), "#2c3540")
    return plain, Window(*(low + high) / 2, half, half)  # type: ignore[call-arg]


def _maps(model: Model, data: Task, rows: Indices) -> Image.Image:
    """The cases stand side by side in one map, so that they share its colours."""
    read, truth = data.read(rows)
    result = model.answer(read)
    truth = truth.reshape(result.prediction.shape)
    height, width = np.array(truth.shape[1:]) * PANEL_SIDE / max(truth.shape[1:])
    size, ends = (round(len(rows) * width), max(1, round(height))), usual_range(truth)
    panels = []
    if isinstance(model.manifest.input, ImageInput):
        images = Image.fromarray(_side_by_side(read.values, UNKNOWN)).resize(size)
        panels.append(captioned(images, {"Image": "white"}))
    maps = {
        "Truth": truth,
        "Prediction": result.prediction,
        "Error": abs(result.prediction - truth),
    }
    maps |= {TITLES[part]: getattr(result, part) for part in model.graph.parts}
    for title, values in maps.items():
        shared = ends if title in ("Truth", "Prediction") else None
        panels.append(map_panel(title, _side_by_side(values, np.nan), size, shared))
    return sheet(panels, 1)


def _side_by_side(cases: np.ndarray, gap: float) -> np.ndarray:
    return np.hstack([np.insert(case, [0], gap, axis=1) for case in cases])[:, 1:]
