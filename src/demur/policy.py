"""Decides which instances go to a person."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from demur.arrays import Codes, Flags, Floats
from demur.cells import fold
from demur.errors import DemurError, quoted, suggestion
from demur.finish import Estimate
from demur.manifest import Policy

REASONS = (None, "uncertain", "novel", "invalid")
ACCEPTED, UNCERTAIN, NOVEL, INVALID = range(4)

PerTarget = float | Mapping[str, float]
Limits = Mapping[str, Sequence[float | None]]
"""For any of `aleatoric`, `epistemic` and `uncertainty`: the largest accepted, per target."""


class Decider:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._weights: Floats = np.array(policy.weights or 1.0)
        self._amounts = np.array([tolerance.amount for tolerance in policy.tolerance or []])
        self._relative = np.array([tolerance.relative for tolerance in policy.tolerance or []])

    def allowed_error(self, values: Floats) -> Floats:
        return np.where(self._relative, np.abs(values) * self._amounts, self._amounts)

    def scores(self, estimate: Estimate) -> Floats:
        """[rows, targets]: total uncertainty, relative to the tolerance or the target's spread."""
        if self._policy.tolerance is None:
            return estimate.standard_uncertainty
        return estimate.uncertainty * self._weights / self.allowed_error(estimate.prediction)

    def decide(self, estimate: Estimate) -> tuple[Codes, Flags]:
        """A code from REASONS for each row, and which targets were too uncertain."""
        if self._policy.threshold is None:
            over = exceeded(estimate, self._policy.limits)
        else:
            over = self.scores(estimate) > self._policy.threshold
        codes = np.logical_or.reduce(over, axis=1).view(np.uint8)
        codes[estimate.novelty > self._policy.max_novelty] = NOVEL
        return codes, over


def exceeded(spreads: Any, limits: Limits) -> Flags:
    """[rows, targets]: which of an estimate's or a result's spreads pass their limits."""
    over = np.zeros(spreads.prediction.shape, bool)
    for part, largest in limits.items():
        over |= getattr(spreads, part) > np.array(largest, float)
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


def per_target(value: Any, targets: Sequence[str], option: str) -> list[Any]:
    """One value for all targets, or a mapping by name, as a list with None for the unnamed."""
    if not isinstance(value, Mapping):
        return [value] * len(targets)
    value = {str(name): amount for name, amount in value.items()}
    by_fold = {fold(name): amount for name, amount in value.items()}
    for name in value:
        if fold(name) not in map(fold, targets):
            raise DemurError(f"{option}: {quoted(name)} is no target; {suggestion(name, targets)}")
    return [by_fold.get(fold(target)) for target in targets]
