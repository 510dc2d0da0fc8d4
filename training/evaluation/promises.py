"""What a model's file promises, and how far two equally good files may differ by their seeds."""

import math
from collections.abc import Iterator

import numpy as np

from demur.manifest import Split
from demur.model import Model
from demur.text.summary import percent
from demur.training.data.splitting import TRIAL

# In standard deviations of the difference between two calibrations.
CALIBRATION_MARGIN = 2.0
# Of the old model's error: this over the root of the fitted rows, and at least the second.
FIT_MARGIN, LEAST_MARGIN = 1.0, 0.01


def dropped(old: Model, new: Model) -> Iterator[str]:
    """The promises that the new file no longer makes, whatever the data."""
    before, after = old.policy, new.policy
    if new.calibration.level < old.calibration.level:
        levels = percent(new.calibration.level), percent(old.calibration.level)
        yield "Its intervals promise {}, where the old model's promise {}.".format(*levels)
    if before.status == "certified" != after.status:
        yield "It is not certified, and the old model is."
    elif before.tolerance and not after.tolerance:
        yield "It has no tolerance, and the old model has."
    if before.tolerance and after.tolerance:
        now = dict(zip(new.targets, after.tolerance, strict=True))
        for target, was in zip(old.targets, before.tolerance, strict=True):
            if now[target].relative != was.relative or now[target].amount > was.amount:
                yield f"Its tolerance for {target} is {now[target]}, and the old model's is {was}."
        if (after.risk or 0) > (before.risk or 0):
            risks = percent(after.risk), percent(before.risk)
            yield "It allows a risk of {}, and the old model allows {}.".format(*risks)
    for part, limits in before.limits.items():
        kept = dict(zip(new.targets, after.limits.get(part, ()), strict=False))
        for target, limit in zip(old.targets, limits, strict=True):
            if limit is not None and ((most := kept.get(target)) is None or most > limit):
                yield f"It does not keep the limit of {limit:g} on the {part} of {target}."


def promises_more(old: Model, new: Model) -> bool:
    """A stricter promise may cost more deferrals."""
    asks_less = any(dropped(old, new))
    stricter = (new.policy.tolerance, new.policy.risk, new.policy.limits)
    return stricter != (old.policy.tolerance, old.policy.risk, old.policy.limits) and not asks_less


def error_margin(old: Model, new: Model, share: float) -> float:
    """As a share of the error, for a group that has this `share` of the rows."""
    rows = max(model.manifest.training.fit_rows for model in (old, new))
    return max(LEAST_MARGIN, FIT_MARGIN / math.sqrt(rows * share))


def share_margin(old: Model, new: Model, share: float) -> float:
    """For a share that calibration sets, such as the coverage."""
    return CALIBRATION_MARGIN * math.sqrt(2 * share * (1 - share) / _trials(old, new))


def deferred_margin(old: Model, new: Model, deferred: float) -> float:
    """A certificate's threshold rests on the few misses, so it varies far more than a budget's."""
    margin, risk = share_margin(old, new, deferred), old.policy.risk
    if old.policy.tolerance and risk:
        misses = risk * (1 - deferred) * _trials(old, new)
        margin += (1 - deferred) / math.sqrt(1 + misses)
    return margin


def _trials(old: Model, new: Model) -> int:
    """The independent rows behind a calibration. Few of them do not excuse the new model."""
    splits = [model.calibration.split or model.manifest.training.split for model in (old, new)]
    return max(1, *(int(np.count_nonzero(Split.unpack(s.roles) == TRIAL)) for s in splits))
