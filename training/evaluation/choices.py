"""The policies that a report offers, each with the outcome that `demur calibrate` would have."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from demur.arrays import Flags, Floats
from demur.manifest import Manifest, Tolerance
from demur.model import Model
from demur.outputs.layouts import Layout
from demur.outputs.postprocess import Outputs, Postprocessor
from demur.policy import ACCEPTED, Decider, scaled_errors
from demur.text import summary
from demur.training.calibration.calibrate import Recalibration, held_out_rows, split_to_calibrate
from demur.training.calibration.thresholds import takes_shares
from demur.training.evaluation import metrics
from demur.training.evaluation.per_row import HeldOutRows, folds
from demur.training.options import DEFAULT_RISK, PolicyOptions
from demur.training.tasks.base import Task

RISKS = 0.01, 0.02, DEFAULT_RISK, 0.1, 0.2
USUAL_SHARES = 0.01, 0.02, 0.05, 0.1, 0.2, 0.5
ROUND, ROUNDER = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8), (1, 2, 5)
MOST_STEPS = 16

Kind = Literal["budget", "relative", "absolute"]


@dataclass
class Choice:
    kind: Kind
    step: int
    """Its place on the slider."""
    budget: float | None = None
    tolerance: list[Tolerance] | None = None
    risk: float | None = None
    refusal: str | None = None
    promise: str = ""
    status: str | None = None
    rows: int = 0
    deferred: int = 0
    judged: int = 0
    """The accepted rows that have labels."""
    missed: int = 0
    errors: Floats = field(default_factory=lambda: np.zeros((2, 1)))
    """[sum and count, targets], of the accepted answers."""

    @property
    def workload(self) -> float:
        return self.deferred / max(self.rows, 1)

    def options(self, targets: list[str]) -> PolicyOptions:
        by_target = self.tolerance and dict(zip(targets, self.tolerance, strict=True))
        return PolicyOptions(review_budget=self.budget, tolerance=by_target, risk=self.risk)  # type: ignore[arg-type]


def choices(model: Model, table: Task, answered: tuple[Outputs, Floats] | None) -> list[Choice]:
    """Raises as `calibrate` would, if these rows cannot calibrate the model at all."""
    level = model.calibration.level
    partition, split = split_to_calibrate(model.manifest, table, level, None, lambda text: None)
    held, _ = held_out_rows(model.graph, table, partition, split, answered)
    fitted = Recalibration(model.manifest, held, split, level, new_rows=False)
    offered = list(_offered(model, held, fitted))
    for choice in offered:
        policy, choice.refusal, _ = fitted.fit_policy(choice.options(model.targets))
        choice.status = policy.status
        choice.promise = summary.policy_line(fitted.manifest.model_copy(update={"policy": policy}))
    _cross_fit([choice for choice in offered if choice.refusal is None], fitted.manifest, held)
    return offered


def _cross_fit(offered: list[Choice], manifest: Manifest, held: HeldOutRows) -> None:
    """As `per_row.cross_fit` decides, but each fold's calibration serves all the choices."""
    names, layout = [target.name for target in manifest.targets], manifest.layout
    asked = [choice.options(names) for choice in offered]
    for inside, fitter in folds(manifest, held):
        outputs, truth = held.outputs.take(inside), held.truth[inside]
        estimate = Postprocessor(manifest.targets, fitter.calibration).estimate(outputs)
        errors = _summed_errors(manifest, estimate.prediction, truth)
        for choice, options in zip(offered, asked, strict=True):
            decider = Decider(fitter.fit(options).policy)
            accepted: Flags = decider.decide(estimate)[0] == ACCEPTED
            choice.rows += len(inside)
            choice.deferred += int(np.sum(~accepted))
            choice.errors = choice.errors + errors[:, accepted].sum(axis=1)
            if choice.tolerance:
                excess = decider.excess(estimate.prediction, truth, layout, outputs.windows)
                choice.judged += int(np.sum(accepted & ~np.isnan(excess)))
                choice.missed += int(np.sum(accepted & (excess > 1)))


def _summed_errors(manifest: Manifest, prediction: Floats, truth: Floats) -> Floats:
    """[sum and count, rows, targets], in the terms in which a budget's summary gives them."""
    errors = np.where(
        budget_is_relative(manifest),
        metrics.relative_errors(prediction, truth),
        np.abs(prediction - truth),
    ).reshape(len(truth), -1, len(manifest.targets))
    return np.stack([np.nansum(errors, axis=1), np.isfinite(errors).sum(axis=1)])


def budget_is_relative(manifest: Manifest) -> list[bool]:
    return [target.has_mean and target.transform is not None for target in manifest.targets]


def _offered(model: Model, held: HeldOutRows, fitted: Recalibration) -> Iterator[Choice]:
    """The model's own policy is always one of them."""
    own, layout = model.policy, model.manifest.layout
    for step, budget in enumerate(sorted({*metrics.CUT_OFF_SHARES, own.review_budget or 0})):
        yield Choice("budget", step, budget)
    estimate = Postprocessor(fitted.manifest.targets, fitted.calibration).estimate(held.outputs)
    risks = sorted({*RISKS, own.risk or DEFAULT_RISK})
    for relative in (True, False) if takes_shares(layout) else (False,):
        steps = _tolerances(layout, estimate.prediction, held, relative)
        if own.tolerance and own.tolerance[0].relative == relative and own.tolerance not in steps:
            steps = sorted([*steps, own.tolerance], key=lambda tolerance: tolerance[0].amount)
        for step, tolerance in enumerate(steps):
            for risk in risks:
                yield Choice("relative" if relative else "absolute", step, None, tolerance, risk)


def _tolerances(
    layout: Layout, prediction: Floats, held: HeldOutRows, relative: bool
) -> list[list[Tolerance]]:
    """Round amounts, from one that half of the answers miss to one that hardly any do."""
    truth = held.truth
    unit = layout.magnitude(truth, held.outputs.windows) if relative else np.ones(1)
    errors = scaled_errors(prediction, truth, unit, layout)
    usable = [column[np.isfinite(column) & (column > 0)] for column in errors.T]
    ends = np.array([np.quantile(e, [0.5, 0.995]) if len(e) else (1.0, 1.0) for e in usable])
    if relative:
        amounts = _round_amounts(min(ends[:, 0].min(), 1), min(1.5 * ends[:, 1].max(), 2))
        by_score = np.array(sorted({*amounts, *USUAL_SHARES}))[:, None]
    else:
        # One slider moves all the targets together, each in its own units.
        amounts = _round_amounts(ends[0, 0], 1.5 * ends[0, 1])
        by_score = np.vectorize(_nearest_round)(np.outer(amounts, ends[:, 1] / ends[0, 1]))
    by_target = np.broadcast_to(by_score, (len(by_score), truth.shape[-1])).tolist()
    return [[Tolerance(amount=amount, relative=relative) for amount in row] for row in by_target]


def _round_amounts(low: float, high: float) -> list[float]:
    for digits in ROUND, ROUNDER:
        amounts = _ladder(digits, low, high)
        amounts = [x for x in amounts if _nearest_round(low) <= x <= _nearest_round(high)]
        if len(amounts) <= MOST_STEPS:
            break
    return amounts[-MOST_STEPS:]


def _nearest_round(amount: float) -> float:
    return min(_ladder(ROUND, amount, amount), key=lambda x: abs(np.log(x / amount)))


def _ladder(digits: tuple[float, ...], low: float, high: float) -> list[float]:
    powers = range(int(np.floor(np.log10(low))), int(np.log10(high) // 1) + 2)
    return [float(f"{digit}e{power}") for power in powers for digit in digits]
