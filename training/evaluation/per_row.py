"""Compares answers with the truth, row by row. Every reported figure starts here."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import special, stats

from demur.arrays import Codes, Floats
from demur.manifest import Calibration, Manifest, Policy
from demur.outputs.answers import Answerer
from demur.outputs.postprocess import Outputs
from demur.training.calibration.conformal import (
    ellipse_radii,
    fit_calibration,
    residuals,
    student_nll,
    total_covariance,
)
from demur.training.calibration.thresholds import fit_policy
from demur.training.data import splitting
from demur.training.options import PolicyOptions

CRPS_LEVELS = (np.arange(100) + 0.5) / 100


@dataclass
class HeldOutRows:
    outputs: Outputs
    truth: Floats
    roles: Codes
    folds: Codes


def compare(
    manifest: Manifest, calibration: Calibration, policy: Policy, outputs: Outputs, truth: Floats
) -> pl.DataFrame:
    """A line for each row, site and target. `row` counts from 0, and `truth` is NaN if unknown."""
    answerer = Answerer(manifest.targets, calibration, policy)
    estimate, codes, _, _ = answerer.decide(outputs)
    units, decider, windows = answerer.postprocessor.units, answerer.decider, outputs.windows
    dof, spread, ones = np.array(calibration.dof), estimate.standard_uncertainty, np.ones(1)
    width = spread * np.sqrt((dof - 2) / dof)
    residual = residuals(manifest.targets, outputs, truth)
    exact = units.standardise(truth, windows) - outputs.location
    jacobian = np.log(units.slope(truth, windows))
    raw = [outputs.deviation(part, ones) for part in (outputs.aleatoric, outputs.epistemic)]
    raw_spread = np.sqrt(sum(part**2 for part in raw if part is not None))

    crps = np.zeros_like(truth)
    for level in CRPS_LEVELS:
        gap = truth - units.restore(outputs.location + stats.t.ppf(level, dof) * width, windows)
        crps += 2 * gap * (level - (gap < 0)) / len(CRPS_LEVELS)

    by_target = {
        "truth": truth,
        "prediction": estimate.prediction,
        "lower": estimate.lower,
        "upper": estimate.upper,
        "aleatoric": estimate.aleatoric,
        "epistemic": estimate.epistemic,
        "uncertainty": estimate.uncertainty,
        "nll": student_nll(exact, spread**2, dof) + jacobian,
        "crps": crps,
        "residual": residual,
        "raw_aleatoric": raw[0],
        "raw_epistemic": raw[1],
        # The smallest central interval that holds the truth, before and after calibration.
        "raw_level": special.erf(np.abs(residual) / raw_spread / np.sqrt(2)),
        "level": 1 - 2 * stats.t.sf(np.abs(residual) / width, dof),
    }
    by_row = {
        "row": np.arange(len(truth)),
        "code": codes,
        "novelty": estimate.novelty,
        "score": decider.scores(estimate).max(axis=1),
    }
    if policy.tolerance:
        excess = decider.excess(estimate.prediction, truth, outputs.layout, outputs.windows)
        by_row["missed"] = np.where(np.isnan(excess), np.nan, excess > 1)
    sites = truth[0, ..., 0].size if len(truth) else 1
    by_site = {"site": np.tile(np.arange(sites), len(truth))}
    total = total_covariance(outputs, calibration)
    radii = ellipse_radii(outputs, residual, calibration)
    if total is not None and radii is not None:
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


def cross_fit(manifest: Manifest, held_out: HeldOutRows) -> pl.DataFrame:
    """Compares each certify row under a calibration and a policy that were fitted without it."""
    options = PolicyOptions().or_those_of(manifest)
    certify = np.flatnonzero(held_out.roles >= splitting.CERTIFY)
    fold = held_out.folds[certify]
    parts = []
    for part in np.unique(fold):
        inside = certify[fold == part]
        others = np.setdiff1d(np.arange(len(held_out.roles)), inside)
        rest = held_out.outputs.take(others), held_out.truth[others], held_out.roles[others]
        calibrated = fit_calibration(manifest.targets, *rest, options.level or 0, strict=False)
        policy, _ = fit_policy(manifest.targets, *rest, calibrated, options)
        outputs, truth = held_out.outputs.take(inside), held_out.truth[inside]
        compared = compare(manifest, calibrated.final, policy, outputs, truth)
        parts.append(compared.with_columns(row=pl.Series(inside[compared["row"].to_numpy()])))
    return pl.concat(parts)


def _joint_nll(residual: Floats, total: Floats, dof: float) -> Floats:
    dims, scatter = residual.shape[-1], total * (dof - 2)
    distance = (np.linalg.solve(scatter, residual[..., None])[..., 0] * residual).sum(axis=-1)
    constant = special.gammaln(dof / 2) - special.gammaln((dof + dims) / 2)
    volume = np.linalg.slogdet(np.pi * scatter)[1] / 2
    return np.asarray(constant + volume + (dof + dims) / 2 * np.log1p(distance))
