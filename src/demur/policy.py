"""Decides which instances go to a person."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from demur.arrays import Codes, Flags, Floats, compact
from demur.errors import DemurError, quoted
from demur.manifest import Policy
from demur.options import PerTarget
from demur.outputs.layouts import Layout, per_target
from demur.outputs.postprocess import Estimate

REASONS = (None, "uncertain", "novel", "invalid", "drift")
ACCEPTED, UNCERTAIN, NOVEL, INVALID, DRIFT = range(5)

Limits = Mapping[str, Sequence[float | None]]
"""For any of `aleatoric`, `epistemic` and `uncertainty`: the largest accepted, per target."""


class Decider:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._threshold = compact(policy.threshold or 0)
        self._max_novelty = compact(policy.max_novelty)
        self._weights: Floats = np.array(policy.weights or 1.0)
        self._amounts = np.array([tolerance.amount for tolerance in policy.tolerance or []])
        self._relative = np.array([tolerance.relative for tolerance in policy.tolerance or []])

    def allowed_error(self, values: Floats, layout: Layout, windows: Floats | None) -> Floats:
        sizes = layout.magnitude(values, windows)
        return np.where(self._relative, sizes * self._amounts, self._amounts)

    def scores(self, estimate: Estimate) -> Floats:
        """Total uncertainty, relative to the tolerance or the target's spread.

        It is [rows, targets], or [rows, 1] for the mean over joints or pixels.
        """
        scores, layout = estimate.standard_uncertainty, estimate.layout
        if self._policy.tolerance is not None:
            centre, distribution = estimate.prediction, estimate.distribution
            allowed = self.allowed_error(centre, layout, distribution.windows)
            scores = distribution.rough_deviation(centre) * self._weights / allowed
            if distribution.given is not None:
                scores = np.hypot(scores, (distribution.rough_centre() - centre) / allowed)
        return layout.score(scores)

    def ranking(self, estimate: Estimate) -> Floats:
        """[rows]: the higher, the sooner a row is deferred as uncertain."""
        limits = self._policy.limits.items()
        shares = [
            getattr(estimate, part) / np.array(most, float).clip(1e-20) for part, most in limits
        ]
        scores = np.fmax.reduce(shares) if shares else self.scores(estimate)
        return np.asarray(np.fmax.reduce(scores.reshape(len(scores), -1), axis=1))

    def excess(
        self, prediction: Floats, truth: Floats, layout: Layout, windows: Floats | None
    ) -> Floats:
        """[rows]: the error over the tolerance, so above 1 is a miss. NaN without labels."""
        allowed = self.allowed_error(truth, layout, windows)
        return np.asarray(scaled_errors(prediction, truth, allowed, layout).max(axis=1))

    def decide(self, estimate: Estimate) -> tuple[Codes, Flags]:
        """A code from REASONS for each row, and which targets were too uncertain."""
        if self._policy.threshold is None:
            over = exceeded(estimate, self._policy.limits, estimate.prediction.shape[-1])
        else:
            scores, threshold = self.scores(estimate), self._threshold
            if estimate.new_group is None or (other := self._policy.new_group_threshold) is None:
                over = scores > threshold
            else:
                over = scores > np.where(estimate.new_group[:, None], other, threshold)
            estimate.scores = None if self._policy.tolerance is None else scores
        uncertain = over.flatten() if over.shape[1] == 1 else np.logical_or.reduce(over, axis=1)
        codes = uncertain.view(np.uint8)
        codes[estimate.novelty > self._max_novelty] = NOVEL
        return codes, over


def scaled_errors(prediction: Floats, truth: Floats, unit: Floats, layout: Layout) -> Floats:
    """[rows, scores]: errors in this unit, as a mean over the joints or pixels that have labels."""
    errors = np.abs(prediction - truth)
    scaled = layout.size(np.where(errors > 0, errors / unit, errors))
    known = ~np.isnan(scaled)
    return np.asarray(layout.mean(np.where(known, scaled, 0)) / layout.mean(known))


def exceeded(spreads: Any, limits: Limits, targets: int) -> Flags:
    """[rows, targets]: which of an estimate's or a result's spreads pass their limits.

    Over joints or pixels, a limit applies to the mean.
    """
    rows, layout = len(spreads.prediction), spreads.layout
    over = np.zeros((rows, targets), bool)
    for part, largest in limits.items() if rows else ():
        values = getattr(spreads, part).reshape(rows, *layout.axes, targets)
        over |= layout.mean(layout.subsample(values)) > np.array(largest, float)
    return over


def limits_for(
    targets: Sequence[str], parts: Sequence[str], **asked: PerTarget | None
) -> dict[str, list[float | None]]:
    """Checks max_aleatoric, max_epistemic and max_uncertainty against a model."""
    limits = {}
    for option, value in asked.items():
        if value is None:
            continue
        part = option.removeprefix("max_")
        if part != "uncertainty" and part not in parts:
            raise DemurError(f"{option} cannot apply: this model's method gives no {part} part")
        limits[part] = per_target(value, targets, option)
        for limit in limits[part]:
            if limit is not None and not (isinstance(limit, Real) and 0 <= float(limit) < math.inf):
                raise DemurError(f"{option} must be finite and 0 or more, not {quoted(limit)}")
    return limits


def check_defer_or_error(option: str, choice: str) -> None:
    if choice not in ("defer", "error"):
        raise DemurError(f"{option} must be 'defer' or 'error', not {quoted(choice)}")
