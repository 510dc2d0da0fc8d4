"""Summarises compared rows as figures."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from scipy import stats

from demur.arrays import Floats
from demur.policy import NOVEL, REASONS

LEVELS = np.arange(1, 20) / 20
CUT_OFF_SHARES = (0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
SPREADS = ("aleatoric", "epistemic", "uncertainty")


def overall(compared: pl.DataFrame) -> dict[str, Any]:
    """The figures that belong to whole instances."""
    rows = compared.unique("row", keep="first", maintain_order=True)
    codes = rows["code"].to_numpy()
    figures: dict[str, Any] = {
        "rows": len(rows),
        "deferred": mean(codes > 0),
        "deferred_by_reason": {r: mean(codes == code) for code, r in enumerate(REASONS) if r},
    }
    if "missed" in rows.columns:
        figures["risk_accepted"] = mean(rows["missed"].to_numpy()[codes == 0])
    if "joint_nll" in rows.columns:
        figures["joint_nll"] = mean(compared["joint_nll"].to_numpy())
        figures["ellipse_coverage"] = mean(compared["in_ellipse"].to_numpy())
    return figures


def by_target(compared: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """Each target's lines that have a true value and an answer."""
    known = pl.col("truth").is_not_nan() & pl.col("prediction").is_finite()
    parts = compared.partition_by("target", as_dict=True)
    return {str(name): part.filter(known) for (name,), part in parts.items()}


def losses(lines: pl.DataFrame, level: float) -> tuple[Floats, Floats, Floats]:
    """Each line's error, its distance outside the interval, and its interval score."""
    truth, lower, upper = (lines[name].to_numpy() for name in ("truth", "lower", "upper"))
    outside = np.maximum(lower - truth, 0) + np.maximum(truth - upper, 0)
    errors = np.abs(lines["prediction"].to_numpy() - truth)
    return errors, outside, upper - lower + 2 / (1 - level) * outside


def target_scores(lines: pl.DataFrame, level: float) -> dict[str, float | None]:
    truth, lower, upper = (lines[name].to_numpy() for name in ("truth", "lower", "upper"))
    errors, outside, interval_scores = losses(lines, level)
    accepted = lines["code"].to_numpy() == 0
    figures = {
        "rmse": rms(errors),
        "mae": mean(errors),
        "nll": mean(lines["nll"].to_numpy()),
        "crps": mean(lines["crps"].to_numpy()),
        "coverage": mean(outside == 0),
        "coverage_accepted": mean(outside[accepted] == 0),
        "interval_width": mean(upper - lower),
        "interval_score": mean(interval_scores),
        "calibration_error_before": calibration_error(lines["raw_level"]),
        "calibration_error": calibration_error(lines["level"]),
        "rmse_accepted": rms(errors[accepted]),
        "rmse_deferred": rms(errors[~accepted]),
        "mae_accepted": mean(errors[accepted]),
        "mae_deferred": mean(errors[~accepted]),
        "rmse_of_constant": rms(off_constant(lines, "mean")),
        "mae_of_constant": mean(np.abs(off_constant(lines, "median"))),
    }
    if "mean" in lines.columns:
        relative = relative_errors(lines["prediction"].to_numpy(), truth)
        figures |= {
            "rmse_of_mean": rms(lines["mean"].to_numpy() - truth),
            "relative_error_accepted": mean(relative[accepted]),
            "relative_error_deferred": mean(relative[~accepted]),
            "share_at_median": mean(truth == np.median(truth)) if len(truth) else None,
        }
    for name in SPREADS:
        spread = lines[name].to_numpy() / box(lines) if name in lines.columns else errors[:0]
        figures[f"spearman_{name}"] = spearman(spread, errors / box(lines))
    return figures


def relative_errors(prediction: Floats, truth: Floats) -> Floats:
    """As a share of the larger of the two, so that a true value of 0 leaves the mean finite."""
    sizes = np.maximum(np.abs(truth), np.abs(prediction))
    return np.asarray(np.abs(prediction - truth) / np.where(sizes > 0, sizes, 1))


def box(lines: pl.DataFrame) -> Floats | float:
    """What the policy measures each line against: the person's box, if there is one."""
    return lines["box"].to_numpy() if "box" in lines.columns else 1.0


def off_constant(lines: pl.DataFrame, average: str) -> Floats:
    """The errors of one value for all lines or, in a box, of one pose for all people."""
    if "box" not in lines.columns:
        return np.asarray(lines["truth"].to_numpy() - (getattr(lines["truth"], average)() or 0))
    place = pl.col("in_box")
    usual = getattr(place.fill_nan(None), average)().over("target", "site")
    return lines.select((place - usual) * pl.col("pixels_per_unit")).to_series().to_numpy()


def known_and_new(compared: pl.DataFrame, level: float) -> dict[str, dict[str, Any]] | None:
    """For a model that calibrates known and new groups apart: the promise for each."""
    if "new_group" not in compared.columns:
        return None
    cases = {"known": compared.filter(~pl.col("new_group")), "new": compared.filter("new_group")}
    return {
        name: {key: overall(lines)[key] for key in ("rows", "deferred")}
        | {
            "coverage_accepted": target_scores(pl.concat(by_target(lines).values()), level)[
                "coverage_accepted"
            ]
        }
        for name, lines in cases.items()
        if len(lines)
    }


def spearman(spread: Floats, errors: Floats) -> float | None:
    varies = len(spread) > 2 and np.ptp(spread) > 0 and np.ptp(errors) > 0
    return float(stats.spearmanr(spread, errors)[0]) if varies else None


def calibration_error(levels: pl.Series) -> float | None:
    return mean(np.abs(observed(levels) - LEVELS))


def observed(levels: pl.Series) -> Floats:
    """The share of true values inside the central interval, at each of LEVELS."""
    if not len(levels):
        return np.full(len(LEVELS), np.nan)
    return np.searchsorted(np.sort(levels.to_numpy()), LEVELS, side="right") / len(levels)


def as_deferred(lines: pl.DataFrame) -> Iterator[tuple[float, pl.DataFrame]]:
    """What is left when each share is deferred in the policy's order: novel, then uncertain."""
    # New groups have a threshold of their own, so the scores alone are not that order.
    ordered = lines.sort(pl.col("code").clip(upper_bound=NOVEL), "score", "row")
    for share in CUT_OFF_SHARES:
        if kept := math.ceil((1 - share) * len(ordered) - 1e-9):
            yield share, ordered.head(kept)


def cut_off(lines: pl.DataFrame) -> list[dict[str, float | None]]:
    curve = []
    for share, kept in as_deferred(lines):
        prediction, truth = kept["prediction"].to_numpy(), kept["truth"].to_numpy()
        errors = np.abs(prediction - truth)
        point = {"deferred": share, "rmse": rms(errors), "mae": mean(errors)}
        point["error_95"] = float(np.quantile(errors, 0.95))
        if "mean" in lines.columns:
            point["relative_error"] = mean(relative_errors(prediction, truth))
        if "missed" in lines.columns:
            point["risk"] = mean(kept["missed"].to_numpy())
        curve.append(point)
    return curve


def auroc(ordinary: Floats, unusual: Floats) -> float:
    """The chance that an unusual row scores above an ordinary one."""
    ranks = stats.rankdata(np.concatenate([unusual, ordinary]))[: len(unusual)]
    return float((ranks.mean() - (len(unusual) + 1) / 2) / len(ordinary))


def entropy(spread: Floats) -> Floats:
    """Of a Gaussian with this standard deviation, in nats."""
    return np.log(np.maximum(spread, 1e-300) * math.sqrt(2 * math.pi * math.e))


def mean(values: np.ndarray) -> float | None:
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else None


def rms(values: Floats) -> float | None:
    return float(np.sqrt(np.square(values).mean())) if len(values) else None
