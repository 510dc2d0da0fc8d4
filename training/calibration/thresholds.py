"""Sets the defer policy from held-out rows: by budget, by certificate, or as given."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from demur.arrays import Codes, Flags, Floats
from demur.errors import DemurError
from demur.manifest import Policy, Split, Target, Tolerance
from demur.outputs.layouts import Layout
from demur.outputs.postprocess import Outputs, Postprocessor
from demur.policy import Decider
from demur.training.calibration.certificate import Attempt, Candidates, risk_bound, rows_for_risk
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
    hint: str = ""
    """Follows the refusal, for someone who typed the tolerance."""


class _Trials(NamedTuple):
    """What the held-out rows show about one tolerance, whatever the risk."""

    tolerance: list[Tolerance] | None
    scores: Floats
    excess: Floats
    counted: Flags
    """The trials, without those of new groups."""
    known: Candidates
    new: Candidates | None


class PolicyFitter:
    """Fits any number of policies to the same rows. It keeps the latest tolerance's work."""

    def __init__(
        self,
        targets: Sequence[Target],
        outputs: Outputs,
        truth: Floats,
        roles: Codes,
        calibrated: Calibrated,
        split: Split | None = None,
    ) -> None:
        self._names, self._split = [target.name for target in targets], split
        self._outputs, self._truth, self._roles = outputs, truth, roles
        self._tuned, self.calibration = calibrated.tuned, calibrated.final
        self.estimate = Postprocessor(targets, self.calibration).estimate(outputs)
        self._latest: _Trials | None = None

    def fit(self, options: PolicyOptions) -> Outcome:
        outputs = self._outputs
        if (tolerance := options.tolerances(self._names, outputs.layout)) is not None:
            return self._by_tolerance(tolerance, options.risk or DEFAULT_RISK)
        if options.kind == "thresholds":
            parts = [p for p in ("aleatoric", "epistemic") if getattr(outputs, p) is not None]
            limits = options.limits(self._names, parts)
            return Outcome(Policy(kind="thresholds", max_novelty=MAX_NOVELTY, limits=limits))
        budget = DEFAULT_BUDGET if options.review_budget is None else options.review_budget
        return Outcome(self._by_budget(budget))

    def _by_tolerance(self, tolerance: list[Tolerance], risk: float) -> Outcome:
        # The weights undo the part of the scale that the certify rows' labels set.
        weights = np.divide(self._tuned.aleatoric_scale, self.calibration.aleatoric_scale).tolist()
        policy = Policy(
            kind="tolerance",
            max_novelty=MAX_NOVELTY,
            tolerance=tolerance,
            risk=risk,
            weights=weights,
        )
        if self._latest is None or self._latest.tolerance != tolerance:
            self._latest = self._trials(policy)
        trials, scores, split = self._latest, self._latest.scores, self._split
        known = trials.known.certify(risk)
        changes: dict[str, Any] = {"threshold": known.threshold}
        passed = known.certified
        if trials.new is not None:
            # Each case is certified by itself, and one that fails is always deferred.
            others = trials.new.certify(risk)
            passed |= others.certified
            changes["new_group_threshold"] = others.threshold * others.certified
            changes["threshold"] *= known.certified or not passed
        if self._outputs.horizon is not None:
            # Scores grow past any that were tried. There, the model's own chance of a miss decides.
            largest = max(scores[np.isfinite(scores)].max(initial=0), 1 / stats.norm.isf(risk / 2))
            changes = {name: min(threshold, float(largest)) for name, threshold in changes.items()}
        stale = split is not None and split.stale and not split.backtest
        status = "backtest" if split is not None and split.backtest else "certified"
        changes["status"] = status if passed and not stale else "uncertified"
        policy = policy.model_copy(update=changes)
        if stale or passed:
            return Outcome(policy, STALE if stale else None)
        tried = trials.excess[trials.counted & (scores <= known.threshold)]
        hint = _share_hint(tolerance, self._outputs.layout)
        return Outcome(policy, _refusal(policy, risk, known, tried), hint)

    def _trials(self, policy: Policy) -> _Trials:
        outputs, estimate, decider = self._outputs, self.estimate, Decider(policy)
        by_target, dof = decider.scores(estimate), np.array(self._tuned.dof)
        scores = np.where(estimate.novelty > MAX_NOVELTY, np.inf, by_target.max(axis=1))
        excess = decider.excess(estimate.prediction, self._truth, outputs.layout, outputs.windows)
        tune, trials = self._roles == TUNE, (self._roles == TRIAL) & ~np.isnan(excess)

        def candidates(case: Flags, guides: Flags) -> Candidates:
            chances = miss_chances(outputs.layout, by_target[guides], excess[guides], dof)
            return Candidates(
                scores[guides], chances, scores[trials & case], excess[trials & case] > 1
            )

        new = outputs.new_group
        known = np.ones(len(scores), bool) if new is None else ~new
        # The scores of new groups guide their own test, which takes no label.
        cases = candidates(known, tune & known), None if new is None else candidates(new, new)
        return _Trials(policy.tolerance, scores, excess, trials & known, *cases)

    def _by_budget(self, budget: float) -> Policy:
        max_novelty = max(MAX_NOVELTY, 1 - max(budget / 2, 1e-6))
        policy = Policy(kind="budget", max_novelty=max_novelty, review_budget=budget)
        scores = Decider(policy).scores(self.estimate).max(axis=1)
        novel = self.estimate.novelty > max_novelty

        def threshold(case: Flags) -> float:
            case = case if case.sum() >= FEWEST_FOR_A_BUDGET else np.ones_like(case)
            ordinary = np.sort(scores[case if novel[case].all() else case & ~novel])[::-1]
            # A new row passes the k-th largest of n scores with chance k / (n + 1), for either
            # reason.
            spent = int(novel[case].sum())
            if self._outputs.horizon is not None:
                # The model knows the periods that were novel to its backtests.
                spent = min(spent, round(budget * case.sum() / 2))
            above = round(budget * (case.sum() + 1)) - spent - 2
            return float(ordinary[np.clip(above, 0, len(ordinary) - 1)]) * TIE_MARGIN

        new = self._outputs.new_group
        thresholds = {
            "threshold": threshold(np.ones(len(scores), bool) if new is None else ~new),
            "new_group_threshold": None if new is None else threshold(new),
        }
        return policy.model_copy(update=thresholds)


def takes_shares(layout: Layout) -> bool:
    try:
        layout.check_tolerances([Tolerance(amount=1, relative=True)])
    except DemurError:
        return False
    return True


def _share_hint(tolerance: Sequence[Tolerance], layout: Layout) -> str:
    """For a percentage that was typed without its sign, or as a fraction."""
    amounts = [t.amount for t in tolerance if not t.relative and t.amount <= 100]
    if not amounts or not takes_shares(layout):
        return ""
    share = Tolerance(amount=amounts[0] / (100 if amounts[0] >= 1 else 1), relative=True)
    return f". {amounts[0]:g} is in the target's own units; for a percentage, write {share}"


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
