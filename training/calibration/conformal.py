"""Fits scales, intervals and novelty ranks to held-out rows. Arrays in, no model needed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from demur.arrays import Codes, Flags, Floats
from demur.errors import DemurError, quoted
from demur.manifest import Calibration, Target
from demur.outputs.postprocess import Outputs
from demur.outputs.units import Units
from demur.training.data.splitting import CERTIFY, TUNE, rows_for_level

MOST_RANKS, MOST_FITTED = 1_000, 30_000
# A stored threshold is raised by this much, so that rounding cannot carry a tie across it.
TIE_MARGIN = 1 + 1e-4
LEAST_DOF = 2.3
# A t treats a minority as outliers, so where many rows share one value its tail is held light.
LEAST_DOF_PILED = 30.0
# Priors: spreads of the logarithms of the two scales, and of the excess degrees of freedom.
ALEATORIC_PRIOR, EPISTEMIC_PRIOR, DOF_PRIOR = 1.0, 0.5, 1.5


class Spread(NamedTuple):
    aleatoric_scale: float
    epistemic_scale: float
    dof: float


class Calibrated(NamedTuple):
    final: Calibration
    tuned: Calibration
    """The same with scales from the tune rows alone, which is what a certificate may use."""


def residuals(targets: Sequence[Target], outputs: Outputs, truth: Floats) -> Floats:
    """In standard units. Overshooting a bound is no error where the truth sits on that bound."""
    units = Units(targets)
    residual = units.standardise(truth, outputs.windows) - outputs.location
    beyond = ((truth == units.cap) & (residual < 0)) | ((truth == units.floor) & (residual > 0))
    return np.where(beyond, 0.0, residual)


def fit_calibration(
    targets: Sequence[Target],
    outputs: Outputs,
    truth: Floats,
    roles: Codes,
    level: float,
    strict: bool = True,
) -> Calibrated:
    """The tune rows set the balance of the two parts, and the certify rows the interval.

    All rows then refine each target's overall scale and tail, which an interval is blind to.
    """
    residual, ones = residuals(targets, outputs, truth), np.ones(len(targets))
    parts = [outputs.deviation(part, ones) for part in (outputs.aleatoric, outputs.epistemic)]
    variances = np.stack([np.zeros_like(truth) if part is None else part**2 for part in parts])
    roles = outputs.layout.per_site(roles)
    tuned, final, quantiles = [], [], []
    for at, target in enumerate(targets):
        known, errors, variance = ~np.isnan(truth[..., at]), residual[..., at], variances[..., at]
        tune, certify = known & (roles == TUNE), known & (roles >= CERTIFY)
        if strict and _instances(certify) < rows_for_level(level):
            raise DemurError(
                f"{_instances(certify)} held-out rows have a value for {quoted(target.name)}, and "
                f"{level * 100:g}% intervals take {rows_for_level(level)}; "
                "add rows, or lower --level"
            )
        least_dof = LEAST_DOF_PILED if target.piled else LEAST_DOF
        tuned.append(fit_spread(errors[tune], variance[:, tune], least_dof))
        final.append(fit_spread(errors[known], variance[:, known], least_dof, tuned[-1]))
        total = np.sqrt(np.square(final[-1][:2]) @ variance[:, certify])
        quantiles.append(
            conformal_quantile(np.abs(errors[certify]) / total, level, _instances(certify))
        )

    def record(spreads: list[Spread]) -> Calibration:
        return Calibration(
            level=level,
            aleatoric_scale=[spread.aleatoric_scale for spread in spreads],
            epistemic_scale=[spread.epistemic_scale for spread in spreads],
            dof=[spread.dof for spread in spreads],
            quantile=quantiles,
            novelty_ranks=_novelty_ranks(outputs),
            rows=len(truth),
        )

    calibration = record(final)
    radii = ellipse_radii(outputs, residual, calibration)
    if radii is not None:
        certify = (roles >= CERTIFY) & ~np.isnan(radii)
        if _instances(certify) >= (rows_for_level(level) if strict else 1):
            quantile = conformal_quantile(radii[certify], level, _instances(certify))
            calibration = calibration.model_copy(update={"ellipse_quantile": quantile})
    return Calibrated(calibration, record(tuned))


def conformal_quantile(scores: Floats, level: float, instances: int | None = None) -> float:
    """An instance's joints or pixels are not independent, so the margin follows `instances`."""
    margin = len(scores) / (instances or len(scores) or 1)
    rank = min(math.ceil((len(scores) + margin) * level - 1e-9), len(scores))
    return float(np.partition(scores, rank - 1)[rank - 1]) if rank else 0.0


def total_covariance(outputs: Outputs, calibration: Calibration) -> Floats | None:
    """In standard units: of a multivariate model, or of a joint's independent axes."""
    scales = map(np.array, (calibration.aleatoric_scale, calibration.epistemic_scale))
    pairs = zip((outputs.aleatoric, outputs.epistemic), scales, strict=True)
    parts = [(variance, scale) for variance, scale in pairs if variance is not None]
    identity = np.eye(len(calibration.dof))
    if parts[0][0].ndim > outputs.location.ndim:
        # Float32 can leave a matrix of all but collinear targets just short of positive.
        return np.asarray(sum(v * np.outer(s, s) for v, s in parts) * (1 + 1e-6 * identity))
    return outputs.layout.covariance(np.sum([v * s * s for v, s in parts], 0))


def ellipse_radii(outputs: Outputs, residual: Floats, calibration: Calibration) -> Floats | None:
    """The Mahalanobis distance of each row or joint, or NaN where it lacks a target."""
    total = total_covariance(outputs, calibration)
    if total is None:
        return None
    solved = np.linalg.solve(total, residual[..., None])[..., 0]
    return np.asarray(np.sqrt((solved * residual).sum(axis=-1)))


def _instances(flags: Flags) -> int:
    return int(np.count_nonzero(flags if flags.ndim == 1 else flags.any(axis=1)))


def student_nll(residual: Floats, variance: Floats, dof: Floats | float) -> Floats:
    """Of a t that has this variance."""
    width = variance * (dof - 2)
    tail = (dof + 1) / 2 * np.log1p(residual**2 / width)
    return np.asarray(special.betaln(dof / 2, 0.5) + np.log(width) / 2 + tail)


def fit_spread(
    errors: Floats, variances: Floats, least_dof: float, balance: Spread | None = None
) -> Spread:
    """By likelihood. Given a `balance`, the two scales keep its ratio."""
    step = 1 + len(errors) // MOST_FITTED
    errors, variances = errors[::step], variances[:, ::step]

    def spread(free: Floats) -> Spread:
        scales = np.exp(free[1:]) if balance is None else np.exp(free[1]) * np.array(balance[:2])
        return Spread(float(scales[0]), float(scales[1]), least_dof + math.exp(free[0]))

    def cost(free: Floats) -> float:
        fitted = spread(free)
        nll = student_nll(errors, np.square(fitted[:2]) @ variances, fitted.dof).sum()
        priors = np.array([DOF_PRIOR, ALEATORIC_PRIOR, EPISTEMIC_PRIOR])[: len(free)]
        return float(nll + np.square((free - start) / priors).sum() / 2) / (len(errors) + 1)

    start = np.array([1.5, 0, 0] if balance is None else [1.5, 0])
    bounds = [(-5.0, 7.0)] + [(-15.0, 15.0)] * (len(start) - 1)
    return spread(optimize.minimize(cost, start, method="L-BFGS-B", bounds=bounds).x)


def _novelty_ranks(outputs: Outputs) -> list[float]:
    by_rule = outputs.novel_by_rule
    scores = np.sort(outputs.novelty if by_rule.all() else outputs.novelty[~by_rule])
    count = min(len(scores), MOST_RANKS)
    picks = np.ceil(np.arange(1, count + 1) * len(scores) / count).astype(int) - 1
    return [float(f"{score * TIE_MARGIN:.7g}") for score in scores[picks]]
