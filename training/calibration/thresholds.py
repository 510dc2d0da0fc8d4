"""Sets the defer policy from held-out rows: by budget, by certificate, or as given."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from demur.arrays import Codes, Floats
from demur.manifest import Policy, Target
from demur.outputs.postprocess import Outputs, Postprocessor
from demur.policy import Decider
from demur.training.calibration.certificate import Attempt, certify, risk_bound, rows_for_risk
from demur.training.calibration.conformal import TIE_MARGIN, Calibrated
from demur.training.data.splitting import TRIAL, TUNE
from demur.training.options import DEFAULT_BUDGET, DEFAULT_RISK, PolicyOptions
from demur.training.tasks.layout_metrics import miss_chances

MAX_NOVELTY = 0.99


class Outcome(NamedTuple):
    policy: Policy
    refusal: str | None = None
    """Why no threshold could be certified."""


def fit_policy(
    targets: Sequence[Target],
    outputs: Outputs,
    truth: Floats,
    roles: Codes,
    calibrated: Calibrated,
    options: PolicyOptions,
    backtest: bool = False,
) -> Outcome:
    names = [target.name for target in targets]
    tolerance = options.tolerances(names, outputs.layout)
    if options.kind == "thresholds":
        parts = [part for part in ("aleatoric", "epistemic") if getattr(outputs, part) is not None]
        limits = options.limits(names, parts)
        return Outcome(Policy(kind="thresholds", max_novelty=MAX_NOVELTY, limits=limits))
    if tolerance is None:
        budget = DEFAULT_BUDGET if options.review_budget is None else options.review_budget
        return Outcome(_by_budget(targets, outputs, calibrated, budget))

    risk, tuned, final = options.risk or DEFAULT_RISK, calibrated.tuned, calibrated.final
    # The weights undo the part of the scale that the certify rows' labels set.
    weights = (np.array(tuned.aleatoric_scale) / np.array(final.aleatoric_scale)).tolist()
    policy = Policy(
        kind="tolerance", max_novelty=MAX_NOVELTY, tolerance=tolerance, risk=risk, weights=weights
    )
    decider, estimate = Decider(policy), Postprocessor(targets, final).estimate(outputs)
    by_target, dof = decider.scores(estimate), np.array(tuned.dof)
    scores = np.where(estimate.novelty > MAX_NOVELTY, np.inf, by_target.max(axis=1))
    excess = decider.excess(estimate.prediction, truth, outputs.layout, outputs.windows)
    tune, trials = roles == TUNE, (roles == TRIAL) & ~np.isnan(excess)
    chances = miss_chances(outputs.layout, by_target[tune], excess[tune], dof)
    attempt = certify(scores[tune], chances, scores[trials], excess[trials] > 1, risk)
    status = "uncertified" if not attempt.certified else "backtest" if backtest else "certified"
    policy = policy.model_copy(update={"threshold": attempt.threshold, "status": status})
    tried = excess[trials & (scores <= attempt.threshold)]
    return Outcome(policy, None if attempt.certified else _refusal(policy, risk, attempt, tried))


def _by_budget(
    targets: Sequence[Target], outputs: Outputs, calibrated: Calibrated, budget: float
) -> Policy:
    max_novelty = max(MAX_NOVELTY, 1 - max(budget / 2, 1e-6))
    estimate = Postprocessor(targets, calibrated.final).estimate(outputs)
    policy = Policy(kind="budget", max_novelty=max_novelty, review_budget=budget)
    scores, novel = Decider(policy).scores(estimate).max(axis=1), estimate.novelty > max_novelty
    ordinary = np.sort(scores if novel.all() else scores[~novel])[::-1]
    # A new row passes the k-th largest of n scores with chance k / (n + 1), for either reason.
    above = round(budget * (len(scores) + 1)) - int(novel.sum()) - 2
    threshold = float(ordinary[np.clip(above, 0, len(ordinary) - 1)]) * TIE_MARGIN
    return policy.model_copy(update={"threshold": threshold})


def _refusal(policy: Policy, risk: float, attempt: Attempt, excess: Floats) -> str:
    tolerance = policy.tolerance or []
    asked = f"cannot certify a risk of {risk:g} at a tolerance of {', '.join(map(str, tolerance))}"
    if attempt.accepted < rows_for_risk(risk):
        return (
            f"{asked}: it takes at least {rows_for_risk(risk)} accepted held-out rows (or groups), "
            f"and there are {attempt.accepted}; add rows or raise --risk"
        )
    bound = risk_bound(attempt.missed, attempt.accepted)
    supported = [f"--risk {np.ceil(bound * 1000) / 1000:g}"] if bound < 0.999 else []
    allowed = int(stats.binom.ppf(0.05, attempt.accepted, risk)) - 1
    factor = float(np.sort(excess)[::-1][max(allowed, 0)]) * 1.05
    if np.isfinite(factor):
        wider = [
            t.model_copy(update={"amount": float(f"{t.amount * factor:.2g}")}) for t in tolerance
        ]
        supported.append(f"a tolerance of {', '.join(map(str, wider))}")
    return (
        f"{asked}: {attempt.missed} of the {attempt.accepted} most certain held-out rows missed it"
        + (f"; these rows support about {' or '.join(supported)}" if supported else "")
    )
