"""The figures that belong to joints and to pixels."""

from typing import Any

import numpy as np
import polars as pl
from scipy import special, stats

from demur.arrays import Floats
from demur.outputs.layouts import Joints, Sites
from demur.training.calibration.conformal import LEAST_DOF, fit_spread
from demur.training.data.skeletons import torso
from demur.training.evaluation import metrics

PCK_SHARE = 0.2
PARTS = "aleatoric", "epistemic"


def figures(judged: pl.DataFrame, sites: Sites | None) -> dict[str, Any]:
    if sites is None:
        return {}
    lines = pl.concat(metrics.by_target(judged).values())
    parts = [part for part in PARTS if part in lines.columns]
    found: dict[str, Any] = {"calibration_by_part": {p: _part_errors(lines, p) for p in parts}}
    if not isinstance(sites, Joints):
        return found | {"pixel_cut_off": _pixel_cut_off(lines)}
    errors, right = _distances(judged, sites)
    by_joint = {
        name: {"pck": metrics.mean(right[:, at]), "mpjpe": metrics.mean(errors[:, at])} | spearmans
        for at, (name, spearmans) in enumerate(
            zip(sites.names, _spearmans(judged, sites), strict=True)
        )
    }
    means = {
        name: metrics.mean(np.array([own[name] for own in by_joint.values()], float))
        for name in next(iter(by_joint.values()))
        if name.startswith("spearman")
    }
    return (
        found | (joint_headlines(judged, sites) or {}) | {"joint_mean": means, "joints": by_joint}
    )


def joint_headlines(judged: pl.DataFrame, sites: Sites | None) -> dict[str, float | None] | None:
    if not isinstance(sites, Joints):
        return None
    errors, right = _distances(judged, sites)
    return {"pck": metrics.mean(right), "mpjpe": metrics.mean(errors)}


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


def _part_errors(lines: pl.DataFrame, part: str) -> dict[str, float | None]:
    before, after = map(metrics.calibration_error, part_levels(lines, part))
    return {"before": before, "after": after}


def _pixel_cut_off(lines: pl.DataFrame) -> list[dict[str, float | None]]:
    """The RMSE that is left as the most uncertain pixels are removed, by each uncertainty."""
    errors = (lines["prediction"] - lines["truth"]).to_numpy()
    ordered = {n: errors[lines[n].arg_sort()] for n in metrics.SPREADS if n in lines.columns}
    return [
        {"removed": share}
        | {name: metrics.rms(own[: round((1 - share) * len(own))]) for name, own in ordered.items()}
        for share in (np.arange(10) / 10).tolist()
    ]


def _by_joint(judged: pl.DataFrame, name: str, sites: Joints) -> Floats:
    """[rows, joints, axes]"""
    axes = judged.partition_by("target")
    return np.stack(
        [a.sort("row", "site")[name].to_numpy().reshape(-1, sites.count) for a in axes], -1
    )


def _distances(judged: pl.DataFrame, sites: Joints) -> tuple[Floats, Floats]:
    """Each joint's error, and 1 or 0 for whether PCK counts it as right. NaN is unknown.

    In an image, PCK looks at x and y alone.
    """
    truth, prediction = (_by_joint(judged, name, sites) for name in ("truth", "prediction"))
    seen = slice(2 if sites.in_pixels else None)
    if (ends := torso(sites.names)) is not None:
        reference = np.linalg.norm(truth[:, ends[0], seen] - truth[:, ends[1], seen], axis=-1)
    else:
        extent = np.fmax.reduce(truth[..., seen], axis=1) - np.fmin.reduce(truth[..., seen], axis=1)
        reference = np.linalg.norm(extent, axis=-1) / 3
    gaps = prediction - truth
    shares = np.linalg.norm(gaps[..., seen], axis=-1) / reference[:, None]
    return np.linalg.norm(gaps, axis=-1), np.where(np.isfinite(shares), shares <= PCK_SHARE, np.nan)


def _spearmans(judged: pl.DataFrame, sites: Joints) -> list[dict[str, float | None]]:
    """Of each uncertainty with each joint's error, averaged over the axes, as in Table S6."""
    errors = np.abs(_by_joint(judged, "prediction", sites) - _by_joint(judged, "truth", sites))
    spreads = {n: _by_joint(judged, n, sites) for n in metrics.SPREADS if n in judged.columns}

    def of(spread: Floats, error: Floats) -> float | None:
        known = ~np.isnan(error)
        return metrics.spearman(spread[known], error[known])

    found = []
    for at in range(sites.count):
        own = {
            f"spearman_{name}": metrics.mean(
                np.array(list(map(of, s[:, at].T, errors[:, at].T)), float)
            )
            for name, s in spreads.items()
        }
        sizes = (sites.size(values[:, at])[:, 0] for values in (spreads["uncertainty"], errors))
        found.append(own | {"spearman_distance": of(*sizes)})
    return found
