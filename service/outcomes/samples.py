"""Finds the outcomes that can stand for all predictions, and so are no biased sample."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from demur.arrays import Floats
from demur.service.outcomes.evidence import Evidence

WINDOW, FEWEST = 300, 30
"""Outcomes that an adjustment follows."""
MOST, EDGE = 0.55, 10
"""A fair sample answers this share of its period, and so do its last few outcomes."""


class Basis(NamedTuple):
    judged: list[Evidence]
    """What may raise the alarm."""
    sample: Evidence
    """The latest real values that are fair, which answers may follow. There may be none."""
    is_current: bool
    is_drawn: bool
    """The sample is of audits."""


def basis_of(every: Evidence, load_audits: Callable[[], Evidence]) -> Basis:
    real, judged, is_drawn = every[every.real > 0], [every], False
    sample = real[_fair(real.number)]
    is_current = _is_current(sample, every)
    if not is_current and len(audits := load_audits()):
        # Enough answered audits outweigh whatever else is sent, and a few are not drowned by it.
        judged = [audits] if len(audits[_fair(audits.audit)]) >= WINDOW else [every, audits]
        real = audits[audits.real > 0]
        if _is_current(drawn := real[_fair(real.audit)], audits):
            sample, is_current, is_drawn = drawn, True, True
    return Basis([part.distinct() for part in judged], sample.distinct(), is_current, is_drawn)


def bases_of(every: Evidence, load_audits: Callable[[], Evidence]) -> list[Basis]:
    """One for each target, and then one of the outcomes that have them all.

    A pipeline may learn one target long after another, or hear of it only in complaints.
    """
    targets = range(every.outside.shape[-1])
    if len(complete := every.complete()) == len(every):
        return [basis_of(every, lambda: load_audits().complete())] * (len(targets) + 1)
    audits = load_audits()

    def of_target(at: int) -> Basis:
        return basis_of(every.of_target(at), lambda: audits.of_target(at))

    return [*map(of_target, targets), basis_of(complete, audits.complete)]


def _fair(numbers: Floats) -> slice:
    """The latest run of outcomes that answer most of the predictions numbered between them."""
    if len(numbers) < FEWEST:
        return slice(0)
    size = min(WINDOW, len(numbers))

    def is_dense(count: int) -> np.ndarray:
        """For each window: whether its last `count` outcomes are."""
        first = numbers[size - count : len(numbers) - count + 1]
        return np.asarray(count >= MOST * (numbers[size - 1 :] - first + 1))

    dense = is_dense(size)
    if not len(fair := np.flatnonzero(dense & is_dense(EDGE))):
        return slice(0)
    return slice(np.flatnonzero(~dense[: fair[-1]]).max(initial=-1) + 1, fair[-1] + size)


def _is_current(sample: Evidence, outcomes: Evidence) -> bool:
    """Outcomes that are still trickling in may follow it, but not a whole window of them."""
    return len(sample) > 0 and bool(np.sum(outcomes.number > sample.number[-1]) < WINDOW)
