"""Summarises judged rows as figures."""

import math
from typing import Any

import numpy as np
import polars as pl
from scipy import stats

from demur.arrays import Floats
from demur.policy import NOVEL, REASONS

LEVELS = np.arange(1, 20) / 20
CUT_OFF_SHARES = (0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
SPREADS = ("aleatoric", "epistemic", "uncertainty")


def overall(judged: pl.DataFrame) -> dict[str, Any]:
    """The figures that belong to whole instances."""
    rows = judged.unique("row", keep="first", maintain_order=True)
    codes = rows["code"].to_numpy()
    figures: dict[str, Any] = {
        "rows": len(rows),
        "deferred": _mean(codes > 0),
        "deferred_by_reason": {r: _mean(codes == code) for code, r in enumerate(REASONS) if r},
    }
    if "missed" in rows.columns:
        figures["risk_accepted"] = _mean(rows["missed"].to_numpy()[codes == 0])
    if "joint_nll" in rows.columns:
        figures["joint_nll"] = _mean(rows["joint_nll"].to_numpy())
        figures["ellipse_coverage"] = _mean(rows["in_ellipse"].to_numpy())
    return figures


def by_target(judged: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """Each target's lines that have a true value and an answer."""
    known = pl.col("truth").is_not_nan() & pl.col("prediction").is_finite()
    parts = judged.partition_by("target", as_dict=True)
    return {str(name): part.filter(known) for (name,), part in parts.items()}


def target_scores(lines: pl.DataFrame, level: float) -> dict[str, float | None]:
    truth, lower, upper = (lines[name].to_numpy() for name in ("truth", "lower", "upper"))
    errors = np.abs(lines["prediction"].to_numpy() - truth)
    outside = np.maximum(lower - truth, 0) + np.maximum(truth - upper, 0)
    accepted = lines["code"].to_numpy() == 0
    figures = {
        "rmse": _rms(errors),
        "mae": _mean(errors),
        "nll": _mean(lines["nll"].to_numpy()),
        "crps": _mean(lines["crps"].to_numpy()),
        "coverage": _mean(outside == 0),
        "coverage_accepted": _mean(outside[accepted] == 0),
        "interval_width": _mean(upper - lower),
        "interval_score": _mean(upper - lower + 2 / (1 - level) * outside),
        "calibration_error_before": _mean(np.abs(observed(lines["raw_level"]) - LEVELS)),
        "calibration_error": _mean(np.abs(observed(lines["level"]) - LEVELS)),
        "rmse_accepted": _rms(errors[accepted]),
        "rmse_deferred": _rms(errors[~accepted]),
        "mae_accepted": _mean(errors[accepted]),
        "mae_deferred": _mean(errors[~accepted]),
        "rmse_of_constant": _rms(truth - truth.mean()) if len(truth) else None,
        "mae_of_constant": _mean(np.abs(truth - np.median(truth))) if len(truth) else None,
    }
    for name in SPREADS:
        spread = lines[name].to_numpy() if name in lines.columns else errors[:0]
        varies = len(spread) > 2 and np.ptp(spread) > 0 and np.ptp(errors) > 0
        figures[f"spearman_{name}"] = float(stats.spearmanr(spread, errors)[0]) if varies else None
    return figures


def observed(levels: pl.Series) -> Floats:
    """The share of true values inside the central interval, at each of LEVELS."""
    if not len(levels):
        return np.full(len(LEVELS), np.nan)
    return np.searchsorted(np.sort(levels.to_numpy()), LEVELS, side="right") / len(levels)


def cut_off(lines: pl.DataFrame) -> list[dict[str, float | None]]:
    """What is left when each share is deferred in the policy's order: novel, then uncertain."""
    ordered = lines.sort(pl.col("code") >= NOVEL, "score", "row")
    errors = (ordered["prediction"] - ordered["truth"]).abs().to_numpy()
    curve = []
    for share in CUT_OFF_SHARES:
        kept = math.ceil((1 - share) * len(errors) - 1e-9)
        if kept:
            point = {"deferred": share, "rmse": _rms(errors[:kept]), "mae": _mean(errors[:kept])}
            point["error_95"] = float(np.quantile(errors[:kept], 0.95))
            if "missed" in lines.columns:
                point["risk"] = _mean(ordered["missed"].to_numpy()[:kept])
            curve.append(point)
    return curve


def auroc(ordinary: Floats, unusual: Floats) -> float:
    """The chance that an unusual row scores above an ordinary one."""
    ranks = stats.rankdata(np.concatenate([unusual, ordinary]))[: len(unusual)]
    return float((ranks.mean() - (len(unusual) + 1) / 2) / len(ordinary))


def entropy(spread: Floats) -> Floats:
    """Of a Gaussian with this standard deviation, in nats."""
    return np.log(np.maximum(spread, 1e-300) * math.sqrt(2 * math.pi * math.e))


def _mean(values: np.ndarray) -> float | None:
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else None


def _rms(values: Floats) -> float | None:
    return float(np.sqrt(np.square(values).mean())) if len(values) else None
