"""What a caller may ask of each row's distribution: a level, quantiles, or a value to exceed."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from demur.errors import DemurError, quoted
from demur.outputs.layouts import per_target

# No table has enough held-out rows to calibrate beyond these levels.
LOWEST_QUANTILE, HIGHEST_QUANTILE, HIGHEST_LEVEL = 0.001, 0.999, 0.998
MOST_QUANTILES = 100
# Instances times joints or pixels times targets times quantiles, in one reply of the service.
MOST_QUANTILES_IN_REPLY = 2_000_000


@dataclass(frozen=True)
class Query:
    """None of it changes a decision. `above` is by the targets' exact names."""

    level: float | None
    quantiles: tuple[float, ...] | None
    above: dict[str, float] | None

    def most_instances(self, values: int) -> int:
        """In one request to the service, if a prediction has this many values."""
        if self.quantiles is None:
            return sys.maxsize
        return MOST_QUANTILES_IN_REPLY // (values * len(self.quantiles))


def query_for(targets: Sequence[str], level: Any, quantiles: Any, above: Any) -> Query | None:
    """Checks a caller's values. None if they ask for nothing."""
    if level is None and quantiles is None and above is None:
        return None
    return Query(
        None if level is None else _level(level),
        None if quantiles is None else _quantiles(quantiles),
        None if above is None else _above(above, targets),
    )


def _level(level: Any) -> float:
    if not (_is_finite(level) and 0 < level <= HIGHEST_LEVEL):
        wanted = f"a number above 0 and at most {HIGHEST_LEVEL}, such as 0.9"
        raise DemurError(f"level must be {wanted}, not {quoted(level)}")
    return float(level)


def _quantiles(given: Any) -> tuple[float, ...]:
    levels = np.atleast_1d(np.asarray(given, object))
    if not 1 <= len(levels) <= MOST_QUANTILES:
        raise DemurError(f"quantiles takes 1 to {MOST_QUANTILES} numbers, not {len(levels):,}")
    for level in levels:
        if not (_is_finite(level) and LOWEST_QUANTILE <= _rounded(level) <= HIGHEST_QUANTILE):
            wanted = f"numbers from {LOWEST_QUANTILE} to {HIGHEST_QUANTILE}"
            raise DemurError(f"quantiles must be {wanted}, not {quoted(level)}")
    return tuple(map(_rounded, levels))


def _above(given: Any, targets: Sequence[str]) -> dict[str, float]:
    for value in given.values() if isinstance(given, Mapping) and given else [given]:
        if not _is_finite(value):
            wanted = "a finite number, or one for each named target"
            raise DemurError(f"above must be {wanted}, not {quoted(value)}")
    by_target = zip(targets, per_target(given, targets, "above"), strict=True)
    return {target: float(value) for target, value in by_target if value is not None}


def _rounded(level: float) -> float:
    """A level from float32 or from `np.arange` then names its column as a typed one does."""
    return round(float(level), 7)


def _is_finite(value: Any) -> bool:
    number = value.item() if isinstance(value, np.generic) else value
    return type(number) in (int, float) and abs(number) <= sys.float_info.max
