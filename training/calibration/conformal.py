"""Fits scales, intervals and novelty ranks to held-out rows. Arrays in, no model needed."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special, stats

from demur.arrays import Codes, Flags, Floats
from demur.errors import DemurError, quoted
from demur.manifest import Calibration, Target, interval_levels
from demur.outputs.distribution import expit, logit, scores_of, widened
from demur.outputs.postprocess import Outputs, Postprocessor
from demur.outputs.units import Units
from demur.training.calibration.curve import (
    conformal_quantile,
    curve_levels,
    fit_curve,
    is_asymmetric,
    student_curve,
)
from demur.training.calibration.few_groups import group_quantile
from demur.training.data.splitting import CERTIFY, TRIAL, TUNE, rows_for_level

MOST_RANKS, MOST_FITTED = 1_000, 30_000
# A stored threshold is raised by this much, so that rounding cannot carry a tie across it.
TIE_MARGIN = 1 + 1e-4
LEAST_DOF = 2.3
# A t treats a minority as outliers, so where many rows share one value its tail is held light.
LEAST_DOF_PILED = 30.0
# Priors: spreads of the logarithms of the scale, the ratio of its parts, and the excess tail.
SCALE_PRIOR, BALANCE_PRIOR, DOF_PRIOR = 0.12, 0.4, 1.5
# The independent periods that a backtest is taken to hold.
DRIFT_PERIODS = 30
# The Cramer-von Mises statistic of a sound ladder passes this with a chance of 0.1%.
REFUTED = 1.17
# A joint is doubtful when it is more uncertain than in this share of the held-out instances.
USUAL_SHARE = 0.95


class Spread(NamedTuple):
    aleatoric_scale: float
    epistemic_scale: float
    dof: float


UNSCALED = Spread(1.0, 1.0, 8.0)


class Calibrated(NamedTuple):
    final: Calibration
    tuned: Calibration
    """The same with scales from the tune rows alone, which is what a certificate may use."""


def residuals(targets: Sequence[Target], outputs: Outputs, truth: Floats) -> Floats:
    """In standard units. Overshooting a bound is no error where the truth sits on that bound."""
    units = Units(targets)
    if targets[0].lopsided:
        places = np.random.default_rng(0).random(truth.shape)
        return np.asarray(units.dequantise(truth, places) - outputs.location)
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
    drift_rate: float = 0,
    new_group_scale: list[float] | None = None,
) -> Calibrated:
    """The tune rows set the balance of the two parts, and the certify rows the curve.

    All rows then refine each target's overall scale and tail, which an interval is blind to.
    Rows of new groups set only their own scale. Without enough of them, or of the others, that
    stays `new_group_scale`. Where the held-out groups are few, intervals get a margin for that.
    """
    residual, levels = residuals(targets, outputs, truth), curve_levels(level)
    drifts, new = outputs.horizon is not None, _new_groups(outputs, roles, level)
    shared: dict[str, Any] = {
        "refutes_ladder": False,
        "drift_rate": drift_rate,
        "new_group_scale": None if new.any() else new_group_scale,
        "drift_scale": [1.0] * len(targets) if drifts else None,
    }
    stretch = outputs.stretch(Calibration.model_construct(**shared))
    errors = residual if stretch is None else residual / stretch
    variances = _variances(outputs)
    roles, ordinary = map(outputs.layout.per_site, (roles, ~new & ~_widened(outputs, roles, level)))
    ladder = None if outputs.ladder is None else widened(outputs.ladder, np.sqrt(variances[1]))
    tuned, final, curves = [], [], []
    for at, target in enumerate(targets):
        known, error, parts = (
            ~np.isnan(truth[..., at]) & ordinary,
            errors[..., at],
            variances[..., at],
        )
        tune, certify = known & (roles == TUNE), known & (roles >= CERTIFY)
        if strict and _instances(certify) < rows_for_level(level):
            raise DemurError(
                f"{_instances(certify)} held-out rows have a value for {quoted(target.name)}, and "
                f"{level * 100:g}% intervals take {rows_for_level(level)}; "
                f"add rows{' with late dates' * drifts}, or lower --level"
            )
        if ladder is None:
            least_dof = LEAST_DOF_PILED if target.piled else LEAST_DOF
            tuned.append(fit_spread(error[tune], parts[:, tune], least_dof))
            final.append(fit_spread(error[known], parts[:, known], least_dof, tuned[-1]))
            every = error / np.sqrt(np.tensordot(np.square(final[-1][:2]), parts, 1))
            scores = every[certify]
            assumed, instances = student_curve(levels, final[-1].dof), _effective(certify, roles)
            signed = not drifts and len(scores) > 0 and is_asymmetric(scores, instances)
        else:
            # A ladder has no scale to tune, so the tune rows join in.
            tuned.append(UNSCALED)
            final.append(UNSCALED)
            scores = scores_of(error[known], error[known], ladder[known, at])
            assumed, signed = logit(levels), not drifts
            instances = _effective(certify, roles) * known.sum() / max(certify.sum(), 1)
            misfit = (
                stats.cramervonmises(expit(scores), "uniform").statistic if len(scores) > 1 else 0
            )
            shared["refutes_ladder"] |= bool(misfit > REFUTED)
        curves.append(fit_curve(scores, levels, instances, signed, assumed))
        if ladder is None and outputs.group is not None:
            ends = np.interp(interval_levels(level), levels, curves[-1])
            needed = np.abs(every / np.where(every < 0, *ends))
            curves[-1] *= max(1, group_quantile(needed, outputs.group, level))

    # A backtest's errors are larger for want of knowledge, and not for more noise.
    excess = np.array([max(1.0, spread.aleatoric_scale) if drifts else 1.0 for spread in final])
    shared |= {"drift_scale": excess.tolist() if drifts else None}

    def record(spreads: list[Spread]) -> Calibration:
        aleatoric, epistemic, dof = np.array(spreads).T
        ends = [np.interp(interval_levels(level), levels, curve) for curve in curves]
        return Calibration(
            level=level,
            aleatoric_scale=(aleatoric / excess).tolist(),
            epistemic_scale=(epistemic / excess).tolist(),
            dof=dof.tolist(),
            quantile=[(high - low) / 2 for low, high in ends],
            curve_levels=levels.tolist(),
            curve=[curve.tolist() for curve in curves],
            novelty_ranks=_novelty_ranks(outputs),
            rows=len(truth),
            **shared,
        )

    calibration = record(final)
    if new.any():
        scales = _new_group_scales(targets, calibration, outputs, residual, roles, new)
        shared["new_group_scale"] = scales
        calibration = record(final)
    radii = ellipse_radii(outputs, residual, calibration)
    if radii is not None:
        shared["doubtful_above"] = _doubtful_above(targets, calibration, outputs, truth)
        calibration = record(final)
        certify = (roles >= CERTIFY) & ~np.isnan(radii)
        if _instances(certify) >= (rows_for_level(level) if strict else 1):
            quantile = conformal_quantile(radii[certify], level, _effective(certify, roles))
            quantile = max(quantile, group_quantile(radii, outputs.group, level))
            calibration = calibration.model_copy(update={"ellipse_quantile": quantile})
    return Calibrated(calibration, record(tuned))


def fit_drift_rate(targets: Sequence[Target], outputs: Outputs, truth: Floats) -> float:
    """How fast the variance grew with the time since a backtest's last date, for each second.

    A backtest holds few independent periods, so the answer stays near doubling over its length.
    """
    if outputs.horizon is None or not outputs.horizon.any():
        return 0.0
    errors, variances = residuals(targets, outputs, truth), _variances(outputs).sum(axis=0)
    known, ages = ~np.isnan(errors), outputs.horizon[:, None] / outputs.horizon.max()

    def cost(free: Floats) -> float:
        grown = variances * np.exp(free[0]) * (1 + np.exp(free[1]) * ages)
        return float(DRIFT_PERIODS * student_nll(errors, grown, 5)[known].mean() + free[1] ** 2 / 2)

    return float(np.exp(optimize.minimize(cost, [0.0, 0.0]).x[1]) / outputs.horizon.max())


def _variances(outputs: Outputs) -> Floats:
    """[aleatoric and epistemic, rows, any sites, targets], before calibration."""
    parts = [outputs.deviation(v, np.ones(1)) for v in (outputs.aleatoric, outputs.epistemic)]
    return np.stack([np.zeros(outputs.location.shape) if p is None else p**2 for p in parts])


def _new_groups(outputs: Outputs, roles: Codes, level: float) -> Flags:
    """The rows of new groups, if there are enough of them and of the others to tell apart."""
    new = np.zeros(len(outputs), bool) if outputs.new_group is None else outputs.new_group
    fewest = min(new.sum(), np.sum(~new & (roles >= CERTIFY)))
    return new & (fewest >= rows_for_level(level))


def _widened(outputs: Outputs, roles: Codes, level: float) -> Flags:
    """Rows that are wide on purpose. Counted in, they would let the others be too narrow."""
    wide = np.zeros(len(outputs), bool) if outputs.widening is None else outputs.widening > 1
    return wide & (np.sum(~wide & (roles >= CERTIFY)) >= 3 * rows_for_level(level))


def _new_group_scales(
    targets: Sequence[Target],
    calibration: Calibration,
    outputs: Outputs,
    residual: Floats,
    roles: Codes,
    new: Flags,
) -> list[float]:
    distribution = Postprocessor(targets, calibration).estimate(outputs).distribution
    ends = distribution.offsets(distribution.curve.scores(interval_levels(calibration.level)))
    needed = np.abs(residual / np.where(residual < 0, *ends))
    # What a large level's renaming needs is not taken back.
    least = 1.0 if np.any(np.asarray(outputs.widening)[new] > 1) else 0.1
    scales = []
    for of_target in needed.T:
        rows = new & np.isfinite(of_target)
        # A new group's rows all miss by its offset, so they are more alike than most.
        instances = _effective(rows, roles, alike=0.75)
        scales.append(max(least, conformal_quantile(of_target[rows], calibration.level, instances)))
    return scales


def _doubtful_above(
    targets: Sequence[Target], calibration: Calibration, outputs: Outputs, truth: Floats
) -> list[float] | None:
    """Only labelled joints count, or one that is often out of the picture would never stand out."""
    spreads = Postprocessor(targets, calibration).estimate(outputs).standard_uncertainty
    if (sizes := outputs.layout.site_scores(spreads)) is None:
        return None
    return [
        conformal_quantile(size[known] if known.any() else size, USUAL_SHARE) * TIE_MARGIN
        for size, known in zip(sizes.T, ~np.isnan(truth[..., 0]).T, strict=True)
    ]


def _effective(flags: Flags, roles: Codes, alike: float = 0.5) -> float:
    """Rows of groups count for more than the groups, and for less than independent rows."""
    return float(
        _instances(flags) ** (1 - alike) * max(1, _instances(flags & (roles == TRIAL))) ** alike
    )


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
    if (stretch := outputs.stretch(calibration)) is not None:
        residual = residual / stretch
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
        ratio = math.exp(free[2]) if balance is None else balance[1] / balance[0]
        return Spread(math.exp(free[1]), math.exp(free[1]) * ratio, least_dof + math.exp(free[0]))

    def cost(free: Floats) -> float:
        fitted = spread(free)
        nll = student_nll(errors, np.square(fitted[:2]) @ variances, fitted.dof).sum()
        # A few rows move the network's own scales little, unless they show them to be far off.
        scales = np.log1p(np.square(free[1:] / [SCALE_PRIOR, BALANCE_PRIOR][: len(free) - 1]))
        tail = np.square((free[0] - start[0]) / DOF_PRIOR) / 2
        return float(nll + scales.sum() + tail) / (len(errors) + 1)

    start = np.array([1.5, 0, 0] if balance is None else [1.5, 0])
    bounds = [(-5.0, 7.0)] + [(-15.0, 15.0)] * (len(start) - 1)
    return spread(optimize.minimize(cost, start, method="L-BFGS-B", bounds=bounds).x)


def _novelty_ranks(outputs: Outputs) -> list[float]:
    by_rule = outputs.novel_by_rule
    scores = np.sort(outputs.novelty if by_rule.all() else outputs.novelty[~by_rule])
    count = min(len(scores), MOST_RANKS)
    picks = np.ceil(np.arange(1, count + 1) * len(scores) / count).astype(int) - 1
    return [float(f"{score * TIE_MARGIN:.7g}") for score in scores[picks]]
