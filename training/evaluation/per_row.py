"""Compares answers with the truth, row by row. Every reported figure starts here."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import special

from demur.arrays import Codes, Floats, Indices
from demur.manifest import Calibration, Manifest, Policy
from demur.outputs.answers import Answerer
from demur.outputs.distribution import Curve, Distribution, expit
from demur.outputs.postprocess import Outputs
from demur.policy import Decider, scaled_errors
from demur.training.calibration.conformal import (
    ellipse_radii,
    fit_calibration,
    residuals,
    student_nll,
    total_covariance,
)
from demur.training.calibration.curve import curve_levels, student_curve
from demur.training.calibration.thresholds import PolicyFitter
from demur.training.data import splitting
from demur.training.options import PolicyOptions

CRPS_LEVELS = (np.arange(100) + 0.5) / 100
STEP = 1e-4


@dataclass
class HeldOutRows:
    outputs: Outputs
    truth: Floats
    roles: Codes
    folds: Codes


class Standard(NamedTuple):
    """What two models are both held to: one level of the intervals, and one policy's tolerance."""

    level: float
    policy: Policy
    targets: list[str]
    """The order of that policy's lists."""

    def policy_for(self, manifest: Manifest) -> Policy:
        order = [self.targets.index(target.name) for target in manifest.targets]
        tolerance = self.policy.tolerance and [self.policy.tolerance[at] for at in order]
        return self.policy.model_copy(update={"tolerance": tolerance})


def compare(
    manifest: Manifest,
    calibration: Calibration,
    policy: Policy,
    outputs: Outputs,
    truth: Floats,
    standard: Standard | None = None,
) -> pl.DataFrame:
    """A line for each row, site and target. `row` counts from 0, and `truth` is NaN if unknown."""
    answerer = Answerer(manifest.targets, calibration, policy)
    estimate, codes, _, _ = answerer.decide(outputs)
    units, decider, windows = answerer.postprocessor.units, answerer.decider, outputs.windows
    dof, ones, distribution = np.array(calibration.dof), np.ones(1), estimate.distribution
    if len(calibration.curve_levels) == 2:
        # Format 1 calibrated one interval, and left the rest to a t.
        levels = curve_levels(calibration.level)
        curves = {"curve_levels": levels, "curve": [student_curve(levels, each) for each in dof]}
        distribution.curve = Curve(calibration.model_copy(update=curves))
    lower, upper = estimate.lower, estimate.upper
    if standard is not None and standard.level != calibration.level:
        lower, upper = distribution.interval(standard.level)
    residual = residuals(manifest.targets, outputs, truth)
    scores = distribution.scores(residual + outputs.location)
    exact = units.standardise(truth, windows) - outputs.location
    jacobian = np.log(units.slope(truth, windows))
    raw = [outputs.deviation(part, ones) for part in (outputs.aleatoric, outputs.epistemic)]
    raw_spread = np.sqrt(sum(part**2 for part in raw if part is not None))
    if distribution.ladder is None:
        nll = student_nll(exact, distribution.spread**2, dof) + jacobian
        raw_level = special.erf(np.abs(residual) / raw_spread / np.sqrt(2))
    else:
        nll, raw_level = _ladder_nll(distribution, truth, jacobian), np.abs(2 * expit(scores) - 1)

    crps = np.zeros_like(truth)
    for level, score in zip(CRPS_LEVELS, distribution.curve.scores(CRPS_LEVELS), strict=True):
        gap = truth - distribution.at(score[None])[0]
        crps += 2 * gap * (level - (gap < 0)) / len(CRPS_LEVELS)

    by_target = {
        "truth": truth,
        "prediction": estimate.prediction,
        "mean": estimate.mean,
        "lower": lower,
        "upper": upper,
        "aleatoric": estimate.aleatoric,
        "epistemic": estimate.epistemic,
        "uncertainty": estimate.uncertainty,
        "nll": nll,
        "crps": crps,
        "residual": residual,
        "raw_aleatoric": raw[0],
        "raw_epistemic": raw[1],
        # The smallest central interval that holds the truth, before and after calibration.
        "raw_level": raw_level,
        "level": np.abs(2 * distribution.curve.levels(scores) - 1),
    }
    # Of the whole instance, as an absolute and a relative tolerance measure them.
    for name, unit in (
        ("case_error", ones),
        ("case_share", outputs.layout.magnitude(truth, windows)),
    ):
        errors = scaled_errors(estimate.prediction, truth, unit, outputs.layout)
        by_target[name] = np.broadcast_to(outputs.layout.per_site(errors), truth.shape)
    by_row: dict[str, np.ndarray] = {
        "row": np.arange(len(truth)),
        "code": codes,
        "novelty": estimate.novelty,
        "score": decider.ranking(estimate),
    }
    if windows is not None:
        # Pixels of images of mixed size do not compare, so figures also need the box.
        by_row["box"] = np.broadcast_to(outputs.layout.magnitude(truth, windows), truth.shape)[
            :, 0, 0
        ]
        by_target["in_box"] = exact + outputs.location
        by_target["pixels_per_unit"] = np.broadcast_to(units.slope(truth, windows), truth.shape)
    if outputs.new_group is not None:
        by_row["new_group"] = outputs.new_group
    promised = policy if standard is None else standard.policy_for(manifest)
    if promised.tolerance:
        excess = Decider(promised).excess(
            estimate.prediction, truth, outputs.layout, outputs.windows
        )
        by_row["missed"] = np.where(np.isnan(excess), np.nan, excess > 1)
    sites = truth[0, ..., 0].size if len(truth) else 1
    by_site = {"site": np.tile(np.arange(sites), len(truth))}
    total = total_covariance(outputs, calibration)
    radii = ellipse_radii(outputs, residual, calibration)
    if total is not None and radii is not None:
        if (stretch := outputs.stretch(calibration)) is not None:
            total = total * (stretch[..., None] * stretch[..., None, :])
        by_site["joint_nll"] = _joint_nll(exact, total, dof.mean()) + (jacobian + 0 * truth).sum(-1)
        inside = radii <= (calibration.ellipse_quantile or np.nan)
        known = ~np.isnan(radii) & (calibration.ellipse_quantile is not None)
        by_site["in_ellipse"] = np.where(known, inside, np.nan)
    shared = {name: values.repeat(sites) for name, values in by_row.items()}
    shared |= {name: values.ravel() for name, values in by_site.items()}
    return pl.concat(
        pl.DataFrame(
            shared | {name: v[..., at].ravel() for name, v in by_target.items() if v is not None}
        ).with_columns(target=pl.lit(target.name))
        for at, target in enumerate(manifest.targets)
    )


def cross_fit(
    manifest: Manifest, held_out: HeldOutRows, standard: Standard | None = None
) -> pl.DataFrame:
    """Compares each certify row under a calibration and a policy that were fitted without it."""
    options, parts = PolicyOptions().or_those_of(manifest), []
    for inside, fitter in folds(manifest, held_out):
        fitted = fitter.calibration, fitter.fit(options).policy
        outputs, truth = held_out.outputs.take(inside), held_out.truth[inside]
        compared = compare(manifest, *fitted, outputs, truth, standard)
        parts.append(compared.with_columns(row=pl.Series(inside[compared["row"].to_numpy()])))
    return pl.concat(parts)


def folds(manifest: Manifest, held_out: HeldOutRows) -> Iterator[tuple[Indices, PolicyFitter]]:
    """Each fold of the certify rows, and what fits a policy to all the other held-out rows."""
    certify = np.flatnonzero(held_out.roles >= splitting.CERTIFY)
    fold, whole = held_out.folds[certify], manifest.calibration
    assert whole is not None
    kept = whole.drift_rate, whole.new_group_scale
    for part in np.unique(fold):
        inside = certify[fold == part]
        others = np.setdiff1d(np.arange(len(held_out.roles)), inside)
        rest = held_out.outputs.take(others), held_out.truth[others], held_out.roles[others]
        calibrated = fit_calibration(manifest.targets, *rest, whole.level, False, *kept)
        yield inside, PolicyFitter(manifest.targets, *rest, calibrated)


def _ladder_nll(distribution: Distribution, truth: Floats, jacobian: Floats) -> Floats:
    """Of the ladder as the graph gives it: the chance of a whole number or a pile, or a density."""
    units = distribution.units
    low, high = (units.dequantise(truth, place) for place in (0, 1))
    is_point = high > low
    low, high = (
        distribution.scores(end + ~is_point * step) for end, step in ((low, -STEP), (high, STEP))
    )
    low, high = (
        np.where(truth <= units.floor, -np.inf, low),
        np.where(truth >= units.cap, np.inf, high),
    )
    # The logarithm of expit(high) - expit(low), which keeps its digits far out in a tail.
    log_chance = special.log_expit(high) + special.log_expit(-low) + np.log(-np.expm1(low - high))
    return np.asarray(np.where(is_point, 0, jacobian + np.log(2 * STEP)) - log_chance)


def _joint_nll(residual: Floats, total: Floats, dof: float) -> Floats:
    dims, scatter = residual.shape[-1], total * (dof - 2)
    distance = (np.linalg.solve(scatter, residual[..., None])[..., 0] * residual).sum(axis=-1)
    constant = special.gammaln(dof / 2) - special.gammaln((dof + dims) / 2)
    volume = np.linalg.slogdet(np.pi * scatter)[1] / 2
    return np.asarray(constant + volume + (dof + dims) / 2 * np.log1p(distance))
