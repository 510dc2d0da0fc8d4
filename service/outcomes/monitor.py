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

LATEST = 2_000
"""Outcomes that are read at all."""
WINDOW, FEWEST = 300, 30
"""Outcomes that an adjustment follows."""
RISK_WINDOWS = 100, 300, 1_000
"""A threshold must hold in each: the first sees a change soon, and the last discounts luck."""
MOST, EDGE = 0.55, 10
"""A fair sample answers this share of its period, and so do its last few outcomes."""
# Held-out rows fix coverage only so well, so a little more than the promised rate is no drift.
SLACK, DEVIATIONS = 0.2, 1.645
UNFAIR = (
    "Answers are not adjusted from the latest outcomes, because those could be a biased sample, "
    "such as complaints. It takes real values for most predictions of a period, or for most "
    f"audits, and at least {FEWEST}. Reviewers' estimates do not count."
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
    corrected: bool = False,
) -> Monitor:
    """Once values have been `corrected`, an alarm stands only if the outcomes raise it anew."""
    if not len(every):
        return Monitor(before.model, before.version, revision=before.revision + 1)
    state = msgspec.structs.replace(before, alarm=[]) if corrected else before
    promise, judged = Promise.of(manifest), [every]
    real = every[every.real > 0]
    sample = real[_fair(real.number)]
    is_fair = _is_current(sample, every)
    if not is_fair and len(audits := load_audits()):
        # Enough answered audits outweigh whatever else is sent, and a few are not drowned by it.
        judged = [audits] if len(audits[_fair(audits.audit)]) >= WINDOW else [every, audits]
        real = audits[audits.real > 0]
        drawn = real[_fair(real.audit)]
        sample = drawn if _is_current(drawn, audits) else sample
    every, sample = every.distinct(), sample.distinct()
    alarm = sorted({name for part in judged for name in _refuted(part.distinct(), promise, state)})
    adjustment, note = before.adjustment, UNFAIR
    if not alarm:
        adjustment = None
    elif len(sample) and (adjustment is not None or _refuted(sample, promise, state)):
        adjustment = _adjust(sample, promise)
    if adjustment is not None and (is_fair or _is_current(sample, audits)):
        note = ""
    recent, names = every[-WINDOW:], [target.name for target in manifest.targets]
    coverage = 1 - mean_of_known(recent.outside.sum(axis=1))
    return msgspec.structs.replace(
        before,
        recent=len(recent),
        coverage=dict(zip(names, map(_number, coverage), strict=True)),
        risk=_number(mean_of_known(every.missed[every.accepted > 0][-WINDOW:])),
        fair=is_fair,
        alarm=alarm,
        alarm_at=(before.alarm_at or moment(time.time())) if alarm else None,
        adjustment=adjustment,
        note=note if alarm and note else None,
        cleared=int(every.number[-1]) if before.alarm and not alarm else before.cleared,
        revision=before.revision + 1,
    )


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


def _adjust(sample: Evidence, promise: Promise) -> Adjustment:
    """Each end of the interval goes to a quantile of the latest outcomes.

    Outcomes come late, so earlier adjustments missed more or less often than they aimed to.
    This one allows for that.
    """
    targets, side = sample.outside.shape[-1], promise.uncovered / 2
    aims = _aims(side, sample.outside.reshape(len(sample), -1), sample.aims[:, :-1], 2 * side)
    past, moves = sample.past[-WINDOW:], np.zeros((2, targets))
    for end, target in np.ndindex(moves.shape):
        values, aim = past[:, end, :, target], aims[end * targets + target]
        if np.sum(~np.isnan(values).all(axis=1)) >= FEWEST:
            moves[end, target] = np.nanquantile(values, 1 - aim if end else aim, method="weibull")
    moves += np.maximum(moves[0] - moves[1], 0) / 2 * np.array([[-1], [1]])
    threshold, risk_aim = None, 0.0
    if (risk := promise.risk) is not None:
        served = sample[sample.accepted > 0]
        risk_aim = float(_aims(risk, served.missed, served.aims[:, -1], risk))
        trials = sample.trials()
        # It takes 1 / risk trials without a miss to support anything.
        spans = [trials[-max(count, round(4 / risk)) :] for count in RISK_WINDOWS]
        if any(span.missed.sum() > risk * len(span) for span in spans):
            threshold = min(_supported(span, risk_aim) for span in spans)
    lower, upper = moves.round(4).tolist()
    content = lower, np.maximum(lower, upper).tolist(), threshold
    name = hashlib.sha256(msgspec.json.encode(content)).hexdigest()[:8]
    return Adjustment(name, *content, np.append(aims, risk_aim).round(5).tolist())


def _aims(wanted: float, misses: Floats, aimed: Floats, highest: float) -> Floats:
    excess = misses - aimed
    # A few outcomes say little about the excess, so it is shrunk towards none.
    mean = np.nansum(excess, axis=0) / (np.sum(~np.isnan(excess), axis=0) + WINDOW)
    return np.asarray(np.clip(wanted - mean, wanted / 4, highest))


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
