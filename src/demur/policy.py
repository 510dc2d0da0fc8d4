"""Decides which instances go to a person."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from demur.arrays import Codes, Flags, Floats
from demur.errors import DemurError, quoted, suggestion
from demur.inputs.image import BOX_MARGIN
from demur.io.tables.cells import fold
from demur.manifest import Policy
from demur.options import PerTarget
from demur.outputs.layouts import Sites
from demur.outputs.postprocess import Estimate

REASONS = (None, "uncertain", "novel", "invalid")
ACCEPTED, UNCERTAIN, NOVEL, INVALID = range(4)

Limits = Mapping[str, Sequence[float | None]]
"""For any of `aleatoric`, `epistemic` and `uncertainty`: the largest accepted, per target."""


class Decider:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._weights: Floats = np.array(policy.weights or 1.0)
        self._amounts = np.array([tolerance.amount for tolerance in policy.tolerance or []])
        self._relative = np.array([tolerance.relative for tolerance in policy.tolerance or []])

    def allowed_error(self, values: Floats, windows: Floats | None = None) -> Floats:
        """A relative tolerance is a share of the value, or of the longer side of a person's box."""
        sizes = np.abs(values) if windows is None else windows[:, None, 2:3] * (2 / BOX_MARGIN)
        return np.where(self._relative, sizes * self._amounts, self._amounts)

    def scores(self, estimate: Estimate) -> Floats:
        """Total uncertainty, relative to the tolerance or the target's spread.

        It is [rows, targets], or [rows, 1] for the mean over joints or pixels.
        """
        scores, sites = estimate.standard_uncertainty, estimate.sites
        if self._policy.tolerance is not None:
            allowed = self.allowed_error(estimate.prediction, estimate.windows)
            scores = estimate.uncertainty * self._weights / allowed
        return scores if sites is None else np.asarray(sites.size(sites.judged(scores)).mean(1))

    def excess(
        self, prediction: Floats, truth: Floats, sites: Sites | None, windows: Floats | None
    ) -> Floats:
        """[rows]: the error over the tolerance, so above 1 is a miss. NaN without labels."""
        errors = np.abs(prediction - truth)
        excess = np.where(errors > 0, errors / self.allowed_error(truth, windows), errors)
        if sites is not None:
            sizes = sites.size(excess)
            excess = np.nansum(sizes, axis=1) / np.sum(~np.isnan(sizes), axis=1)
        return np.asarray(excess.max(axis=1))

    def decide(self, estimate: Estimate) -> tuple[Codes, Flags]:
        """A code from REASONS for each row, and which targets were too uncertain."""
        if self._policy.threshold is None:
            over = exceeded(estimate, self._policy.limits, estimate.prediction.shape[-1])
        else:
            over = self.scores(estimate) > self._policy.threshold
        codes = np.logical_or.reduce(over, axis=1).view(np.uint8)
        codes[estimate.novelty > self._policy.max_novelty] = NOVEL
        return codes, over


def exceeded(spreads: Any, limits: Limits, targets: int) -> Flags:
    """[rows, targets]: which of an estimate's or a result's spreads pass their limits.

    Over joints or pixels, a limit applies to the mean.
    """
    rows, sites = len(spreads.prediction), spreads.sites
    over = np.zeros((rows, targets), bool)
    for part, largest in limits.items() if rows else ():
        values = getattr(spreads, part).reshape(rows, -1, targets)
        values = values[:, 0] if sites is None else sites.judged(values).mean(axis=1)
        over |= values > np.array(largest, float)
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


def check_defer_or_error(option: str, choice: str) -> None:
    if choice not in ("defer", "error"):
        raise DemurError(f"{option} must be 'defer' or 'error', not {quoted(choice)}")
