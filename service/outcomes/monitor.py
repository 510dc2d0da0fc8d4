"""Judges a model version by its latest outcomes: is its promise refuted, and what would mend it?

It starts from the stored outcomes each time, so a corrected value undoes what the wrong one did.
"""

import hashlib
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np

from demur.arrays import Floats
from demur.manifest import Manifest
from demur.service.logs import moment
from demur.service.outcomes.adjustment import Adjustment
from demur.service.outcomes.alarm import is_refuted
from demur.service.outcomes.evidence import Evidence, mean_of_known
from demur.service.outcomes.samples import FEWEST, MOST, WINDOW, Basis, bases_of

LATEST = 2_000
"""Outcomes that are read at all."""
RISK_WINDOWS = 100, 300, 1_000
"""A threshold must hold in each: the first sees a change soon, and the last discounts luck."""
# Held-out rows fix coverage only so well, so a little more than the promised rate is no drift.
SLACK, DEVIATIONS = 0.2, 1.645
ENOUGH_TO_RAISE = 7
"""Misses. Once so many are corrected away, an alarm stands only if the rest raise it anew."""
UNFAIR = (
    "Answers are not adjusted from the latest outcomes, because those could be a biased sample, "
    "such as complaints. It takes real values for most predictions of a period, or for most "
    f"audits, and at least {FEWEST}. Reviewers' estimates do not count."
)
UNSEEN = (
    "The threshold cannot loosen, because most of the cases that were deferred as drift have no "
    "real value. Send theirs too."
)


class Monitor(msgspec.Struct):
    """What outcomes show of one model version."""

    model: str
    version: str
    outcomes: int = 0
    recent: int = 0
    """How many of the latest are behind `coverage` and `risk`, which describe what was served."""
    coverage: dict[str, float | None] = {}
    risk: float | None = None
    fair: bool = False
    """Whether those answer most of the predictions of their period."""
    alarm: list[str] = []
    """The promises that are refuted: `coverage`, `risk`, both or neither."""
    alarm_at: str | None = None
    adjustment: Adjustment | None = None
    note: str | None = None
    """Why answers do not follow the outcomes, in spite of the alarm."""
    cleared: int = 0
    """Predictions up to this number were judged when the last alarm ended."""
    revision: int = 0


class Live(msgspec.Struct):
    """A served version on one replica: its monitor, and the counts that it has yet to store."""

    monitor: Monitor
    predictions: int = 0
    deferred: int = 0
    adjusted: int = 0


class Promise(NamedTuple):
    uncovered: float
    tolerated: float
    """The rate of values outside the interval that the alarm allows."""
    risk: float | None

    @classmethod
    def of(cls, manifest: Manifest) -> "Promise":
        calibration, policy = manifest.calibration, manifest.policy
        if calibration is None or policy is None:
            raise RuntimeError("a model that was served has a calibration and a policy")
        rate = 1 - calibration.level
        error = DEVIATIONS * math.sqrt(rate * (1 - rate) / calibration.rows)
        return cls(rate, min(rate + max(SLACK * rate, error), (1 + rate) / 2), policy.risk)


def assess(
    before: Monitor,
    manifest: Manifest,
    every: Evidence,
    load_audits: Callable[[], Evidence],
    share_answered: Callable[[int, int, bool], float],
    withdrawn: float,
) -> Monitor:
    """`withdrawn` counts the misses that corrected values have just taken back.

    `share_answered` is of the predictions, or the audits, deferred as drift between two numbers.
    """
    if not len(every):
        return Monitor(before.model, before.version, revision=before.revision + 1)
    state = msgspec.structs.replace(before, alarm=[]) if withdrawn >= ENOUGH_TO_RAISE else before
    promise, last = Promise.of(manifest), before.adjustment
    *by_target, whole = bases = bases_of(every, load_audits)

    def refuted(parts: list[Evidence]) -> set[str]:
        unique = {id(part): part for part in parts if len(part)}.values()
        return {name for part in unique for name in _refuted(part, promise, state)}

    alarm = refuted([part for basis in bases for part in basis.judged])
    fairly_refuted, is_unseen = refuted([basis.sample for basis in bases]), False
    if last is not None:
        # What a fair sample began, only a fair sample ends. The accepted cases alone look sound.
        if last.threshold is not None and len(numbers := whole.sample.number[-WINDOW:]):
            is_unseen = share_answered(int(numbers[0]), int(numbers[-1]), whole.is_drawn) < MOST
        alarm |= fairly_refuted
        if not alarm and (is_unseen or _lacks_sample(last, by_target, whole)):
            alarm = set(before.alarm)
    adjustment = None
    if alarm and (last is not None or fairly_refuted):
        adjustment = _adjust(by_target, whole.sample, promise, last, may_loosen=not is_unseen)
    follows = adjustment is not None and all(basis.is_current for basis in bases)
    every = every.distinct()
    recent, names = every[-WINDOW:], [target.name for target in manifest.targets]
    coverage = 1 - mean_of_known(recent.outside.sum(axis=1))
    return msgspec.structs.replace(
        before,
        recent=len(recent),
        coverage=dict(zip(names, map(_number, coverage), strict=True)),
        risk=_number(mean_of_known(every.missed[every.accepted > 0][-WINDOW:])),
        fair=whole.is_current and not whole.is_drawn,
        alarm=sorted(alarm),
        alarm_at=(before.alarm_at or moment(time.time())) if alarm else None,
        adjustment=adjustment,
        note=UNFAIR if alarm and not follows else UNSEEN if is_unseen else None,
        cleared=int(every.number[-1]) if before.alarm and not alarm else before.cleared,
        revision=before.revision + 1,
    )


def _lacks_sample(last: Adjustment, by_target: list[Basis], whole: Basis) -> bool:
    """Whether some part of the adjustment has nothing to be judged by."""
    moved = zip(by_target, last.lower, last.upper, strict=True)
    needed = [basis for basis, *ends in moved if any(ends)] + [whole] * (last.threshold is not None)
    return not all(len(basis.sample) for basis in needed)


def _refuted(outcomes: Evidence, promise: Promise, before: Monitor) -> list[str]:
    """An alarm lasts until the latest outcomes keep the promise."""
    tests = [("coverage", outcomes, outcomes.uncovered(), promise.uncovered, promise.tolerated)]
    if promise.risk is not None:
        trials = outcomes.trials()
        tests.append(("risk", trials, trials.missed[:, None], promise.risk, promise.risk))
    return [
        name
        for name, part, misses, promised, tolerated in tests
        if is_refuted(misses[-WINDOW:], tolerated)
        or (
            (mean_of_known(misses[-WINDOW:]) > promised).any()
            and (
                name in before.alarm or is_refuted(misses[part.number > before.cleared], tolerated)
            )
        )
    ]


def _adjust(
    by_target: list[Basis],
    whole: Evidence,
    promise: Promise,
    last: Adjustment | None,
    may_loosen: bool,
) -> Adjustment:
    """Each end of the interval goes to a quantile of the latest outcomes.

    Outcomes come late, so earlier adjustments missed more or less often than they aimed to.
    This one allows for that. A part that has no sample stays as it is.
    """
    targets, side, risk = len(by_target), promise.uncovered / 2, promise.risk
    moves, aims = np.zeros((3, targets)), np.array([side] * 2 * targets + [risk or 0])
    threshold = None
    if last is not None:
        moves[:], aims[:], threshold = (
            (last.lower, last.upper, last.median),
            last.aims,
            last.threshold,
        )
    for target, sample in enumerate(basis.sample for basis in by_target):
        if len(sample) >= FEWEST:
            for end, at in enumerate((target, targets + target)):
                aims[at] = _aim(side, sample.outside[:, end, target], sample.aims[:, at], 2 * side)
            for mark, level in enumerate((aims[target], 1 - aims[targets + target], 0.5)):
                if not np.isnan(values := sample.past[-WINDOW:, mark, :, target]).all():
                    moves[mark, target] = np.nanquantile(values, level, method="weibull")
    moves[:2] += np.maximum(moves[0] - moves[1], 0) / 2 * np.array([[-1], [1]])
    if risk is not None and len(whole):
        served, trials = whole[whole.accepted > 0], whole.trials()
        aims[-1] = _aim(risk, served.missed, served.aims[:, -1], risk)
        # It takes 1 / risk trials without a miss to support anything.
        spans = [trials[-max(count, round(4 / risk)) :] for count in RISK_WINDOWS]
        limits = [] if may_loosen or threshold is None else [threshold]
        if any(span.missed.sum() > risk * len(span) for span in spans):
            limits += [_supported(span, aims[-1]) for span in spans]
        threshold = min(limits, default=None)
    lower, upper, median = moves.round(4).tolist()
    content = lower, np.maximum(lower, upper).tolist(), median, threshold
    name = hashlib.sha256(msgspec.json.encode(content)).hexdigest()[:8]
    return Adjustment(name, *content, aims.round(5).tolist())


def _aim(wanted: float, misses: Floats, aimed: Floats, highest: float) -> float:
    excess = misses - aimed
    # A few outcomes say little about the excess, so it is shrunk towards none.
    mean = np.nansum(excess) / (np.sum(~np.isnan(excess)) + WINDOW)
    return float(np.clip(wanted - mean, wanted / 4, highest))


def _supported(trials: Evidence, aim: float) -> float:
    """The loosest threshold under which so few of the trials missed, or 0."""
    order = np.argsort(trials.score)
    scores, misses = trials.score[order], trials.missed[order].cumsum()
    supported = (misses + 1) / (np.arange(len(scores)) + 2) <= aim
    # A threshold accepts every case that ties with it.
    supported[:-1] &= scores[:-1] < scores[1:]
    return float(scores[supported].max(initial=0))


def _number(value: Floats) -> float | None:
    return None if np.isnan(value) else float(value)
