"""The statistics that differ by layout. They need scipy, so the layouts cannot hold them."""

from functools import singledispatch
from typing import Any

import numpy as np
import polars as pl
from scipy import special, stats

from demur.arrays import Floats
from demur.outputs.joints import PARTS, Joints
from demur.outputs.layouts import Layout, Numbers
from demur.outputs.maps import Map
from demur.training.calibration.conformal import LEAST_DOF, fit_spread
from demur.training.data.skeletons import torso
from demur.training.evaluation import metrics

PCK_SHARE = 0.2


@singledispatch
def miss_chances(layout: Layout, scores: Floats, excess: Floats, dof: Floats) -> Floats:
    """Of each row missing its tolerance. How a mean over many sites varies must be measured."""
    ratios = np.log(excess / scores[:, 0])
    ratios = np.append(ratios[np.isfinite(ratios)], [-0.5, 0])
    return np.asarray(stats.norm.sf(-np.log(scores[:, 0]), ratios.mean(), ratios.std()))


@miss_chances.register
def _number_chances(layout: Numbers, scores: Floats, excess: Floats, dof: Floats) -> Floats:
    hits = 1 - 2 * stats.t.sf(np.sqrt(dof / (dof - 2)) / scores, dof)
    return np.asarray(1 - np.prod(hits, axis=1))


@singledispatch
def figures(layout: Layout, compared: pl.DataFrame) -> dict[str, Any]:
    """What an evaluation adds to the figures of each target."""
    return {}


@figures.register
def _map_figures(layout: Map, compared: pl.DataFrame) -> dict[str, Any]:
    lines = pl.concat(metrics.by_target(compared).values())
    return _by_part(lines) | {"pixel_cut_off": _pixel_cut_off(lines)}


@figures.register
def _joint_figures(layout: Joints, compared: pl.DataFrame) -> dict[str, Any]:
    (errors, right), ranked = _distances(compared, layout), _spearmans(compared, layout)
    by_joint = {
        name: {"pck": metrics.mean(right[:, at]), "mpjpe": metrics.mean(errors[:, at])} | ranked[at]
        for at, name in enumerate(layout.names)
    }
    means = {n: metrics.mean(np.array([joint[n] for joint in ranked], float)) for n in ranked[0]}
    found = _by_part(pl.concat(metrics.by_target(compared).values()))
    return found | _joint_headlines(layout, compared) | {"joint_mean": means, "joints": by_joint}


@singledispatch
def headlines(layout: Layout, compared: pl.DataFrame) -> dict[str, float | None] | None:
    """The few of them that the manifest keeps."""
    return None


@headlines.register
def _joint_headlines(layout: Joints, compared: pl.DataFrame) -> dict[str, float | None]:
    errors, right = _distances(compared, layout)
    found = {"pck": metrics.mean(right), "mpjpe": metrics.mean(errors)}
    if not layout.in_pixels:
        return found
    lines = compared.with_columns(off=metrics.off_constant(compared, "mean"))
    truth = _by_joint(lines, "truth", layout)[..., :2]
    extent = np.fmax.reduce(truth, axis=1) - np.fmin.reduce(truth, axis=1)
    flat = np.linalg.norm(_by_joint(lines, "prediction", layout)[..., :2] - truth, axis=-1)
    return found | {
        "nme": metrics.mean(flat / np.linalg.norm(extent, axis=-1, keepdims=True)),
        "mpjpe_of_mean_pose": metrics.mean(
            np.linalg.norm(_by_joint(lines, "off", layout), axis=-1)
        ),
    }


def part_levels(lines: pl.DataFrame, part: str) -> tuple[pl.Series, pl.Series]:
    """The smallest central interval that holds each truth, if one part had to explain the error.

    First as the head gives it. Then with a scale and a tail fitted to the other half of the rows.
    """
    errors, spread = np.abs(lines["residual"].to_numpy()), lines[f"raw_{part}"].to_numpy()
    spread = np.maximum(spread, 1e-12)
    odd, after = lines["row"].rank("dense").to_numpy() % 2 == 1, np.zeros(len(lines))
    for half in (odd, ~odd):
        variances = np.stack([spread[~half] ** 2, 0 * spread[~half]])
        scale, _, dof = fit_spread(errors[~half], variances, LEAST_DOF)
        width = spread[half] * scale * np.sqrt((dof - 2) / dof)
        after[half] = 1 - 2 * stats.t.sf(errors[half] / width, dof)
    return pl.Series(special.erf(errors / spread / np.sqrt(2))), pl.Series(after)


def _by_part(lines: pl.DataFrame) -> dict[str, Any]:
    found = {}
    for part in (part for part in PARTS if part in lines.columns):
        before, after = map(metrics.calibration_error, part_levels(lines, part))
        found[part] = {"before": before, "after": after}
    return {"calibration_by_part": found}


def _pixel_cut_off(lines: pl.DataFrame) -> list[dict[str, float | None]]:
    """The RMSE that is left as the most uncertain pixels are removed, by each uncertainty."""
    errors = (lines["prediction"] - lines["truth"]).to_numpy()
    ordered = {n: errors[lines[n].arg_sort()] for n in metrics.SPREADS if n in lines.columns}
    return [
        {"removed": share}
        | {name: metrics.rms(e[: round((1 - share) * len(e))]) for name, e in ordered.items()}
        for share in (np.arange(10) / 10).tolist()
    ]


def _by_joint(compared: pl.DataFrame, name: str, layout: Joints) -> Floats:
    """[rows, joints, axes]"""
    axes = [axis.sort("row", "site")[name] for axis in compared.partition_by("target")]
    return np.stack([axis.to_numpy().reshape(-1, layout.count) for axis in axes], -1)


def _distances(compared: pl.DataFrame, layout: Joints) -> tuple[Floats, Floats]:
    """Each joint's error, and 1 or 0 for whether PCK counts it as right. NaN is unknown.

    In an image, PCK looks at x and y alone.
    """
    truth, prediction = (_by_joint(compared, name, layout) for name in ("truth", "prediction"))
    seen = slice(2 if layout.in_pixels else None)
    if (ends := torso(layout.names)) is not None:
        reference = np.linalg.norm(truth[:, ends[0], seen] - truth[:, ends[1], seen], axis=-1)
    else:
        extent = np.fmax.reduce(truth[..., seen], axis=1) - np.fmin.reduce(truth[..., seen], axis=1)
        reference = np.linalg.norm(extent, axis=-1) / 3
    gaps = prediction - truth
    shares = np.linalg.norm(gaps[..., seen], axis=-1) / reference[:, None]
    return np.linalg.norm(gaps, axis=-1), np.where(np.isfinite(shares), shares <= PCK_SHARE, np.nan)


def _spearmans(compared: pl.DataFrame, layout: Joints) -> list[dict[str, float | None]]:
    """Of each uncertainty with each joint's error, averaged over the axes, as in Table S6."""
    truth, prediction = (_by_joint(compared, name, layout) for name in ("truth", "prediction"))
    box = _by_joint(compared, "box", layout) if layout.in_pixels else 1
    errors, names = np.abs(prediction - truth) / box, set(metrics.SPREADS) & set(compared.columns)
    spreads = {n: _by_joint(compared, n, layout) / box for n in metrics.SPREADS if n in names}

    def of(spread: Floats, error: Floats) -> float | None:
        known = ~np.isnan(error)
        return metrics.spearman(spread[known], error[known])

    found = []
    for at in range(layout.count):
        by_spread = {
            f"spearman_{name}": metrics.mean(
                np.array(list(map(of, s[:, at].T, errors[:, at].T)), float)
            )
            for name, s in spreads.items()
        }
        sizes = (layout.size(values[:, at])[:, 0] for values in (spreads["uncertainty"], errors))
        found.append(by_spread | {"spearman_distance": of(*sizes)})
    return found
