"""Sets the defer policy from held-out rows: by budget, by certificate, or as given."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from demur.arrays import Codes, Flags, Floats
from demur.manifest import Policy, Split, Target
from demur.outputs.postprocess import Outputs, Postprocessor
from demur.policy import Decider
from demur.training.calibration.certificate import Attempt, certify, risk_bound, rows_for_risk
from demur.training.calibration.conformal import TIE_MARGIN, Calibrated
from demur.training.data.splitting import TRIAL, TUNE
from demur.training.options import DEFAULT_BUDGET, DEFAULT_RISK, PolicyOptions
from demur.training.tasks.layout_metrics import miss_chances

MAX_NOVELTY, FEWEST_FOR_A_BUDGET = 0.99, 10
STALE = (
    "cannot certify: the corrections show that the target has moved since the held-out rows; "
    "calibrate on a random sample of recent cases, such as `reviews export --audits`"
)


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
    split: Split | None = None,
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

    def attempt(case: Flags, guides: Flags) -> Attempt:
        chances = miss_chances(outputs.layout, by_target[guides], excess[guides], dof)
        return certify(
            scores[guides], chances, scores[trials & case], excess[trials & case] > 1, risk
        )

    new = np.zeros(len(roles), bool) if outputs.new_group is None else outputs.new_group
    known = attempt(~new, tune & ~new)
    changes: dict[str, Any] = {"threshold": known.threshold}
    passed = known.certified
    if outputs.new_group is not None:
        # Each case is certified by itself, and one that fails is always deferred. The scores of
        # new groups guide their own test, which takes no label.
        others = attempt(new, new)
        passed |= others.certified
        changes["new_group_threshold"] = others.threshold * others.certified
        changes["threshold"] *= known.certified or not passed
    if outputs.horizon is not None:
        # Scores grow past any that were tried. There, the model's own chance of a miss decides.
        largest = max(scores[np.isfinite(scores)].max(initial=0), 1 / stats.norm.isf(risk / 2))
        changes = {name: min(threshold, float(largest)) for name, threshold in changes.items()}
    stale = split is not None and split.stale and not split.backtest
    status = "backtest" if split is not None and split.backtest else "certified"
    changes["status"] = status if passed and not stale else "uncertified"
    policy, tried = policy.model_copy(update=changes), trials & ~new & (scores <= known.threshold)
    return Outcome(
        policy, STALE if stale else None if passed else _refusal(policy, risk, known, excess[tried])
    )


def _by_budget(
    targets: Sequence[Target], outputs: Outputs, calibrated: Calibrated, budget: float
) -> Policy:
    max_novelty = max(MAX_NOVELTY, 1 - max(budget / 2, 1e-6))
    estimate = Postprocessor(targets, calibrated.final).estimate(outputs)
    policy = Policy(kind="budget", max_novelty=max_novelty, review_budget=budget)
    scores, novel = Decider(policy).scores(estimate).max(axis=1), estimate.novelty > max_novelty

    def threshold(case: Flags) -> float:
        case = case if case.sum() >= FEWEST_FOR_A_BUDGET else np.ones_like(case)
        ordinary = np.sort(scores[case if novel[case].all() else case & ~novel])[::-1]
        # A new row passes the k-th largest of n scores with chance k / (n + 1), for either reason.
        spent = int(novel[case].sum())
        if outputs.horizon is not None:
            # The model knows the periods that were novel to its backtests.
            spent = min(spent, round(budget * case.sum() / 2))
        above = round(budget * (case.sum() + 1)) - spent - 2
        return float(ordinary[np.clip(above, 0, len(ordinary) - 1)]) * TIE_MARGIN

    new = outputs.new_group
    thresholds = {
        "threshold": threshold(np.ones(len(scores), bool) if new is None else ~new),
        "new_group_threshold": None if new is None else threshold(new),
    }
    return policy.model_copy(update=thresholds)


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
