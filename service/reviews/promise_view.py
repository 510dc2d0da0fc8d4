"""What the review page says of each model version's promise."""

import math
from collections.abc import Sequence
from typing import Any

from demur.service.outcomes import trend
from demur.service.outcomes.monitor import Monitor
from demur.service.reviews.audits import Summary, latest_versions
from demur.service.reviews.store import Store

# It takes about this many promised misses for their absence, or an excess, to mean anything.
ENOUGH_MISSES = 10
# Fewer cases than this in a period would draw mostly noise.
FEWEST_DRAWN = 5


def promises(store: Store, summary: Summary) -> list[dict[str, Any]]:
    audits = {(each.model, each.version): each for each in summary.audits}
    monitors = {(each.model, each.version): each for each in summary.outcomes}
    shown = []
    for version in latest_versions(store.versions()):
        manifest, monitor = store.manifest(*version), monitors.get(version, Monitor(*version))
        level = manifest.calibration.level if manifest.calibration else 0
        risk = manifest.policy.risk if manifest.policy else None
        periods = trend.periods(store.database, version)
        deferred = manifest.held_out.deferred if manifest.held_out else None
        charts = [
            _chart("Inside the interval", periods, "coverage", "outcomes", level),
            _chart("Accepted and outside the tolerance", periods, "risk", "outcomes", risk),
            _chart("Deferred", periods, "deferred", "predictions", deferred),
        ]
        shown.append(
            {
                "monitor": monitor,
                "audit": audits.get(version),
                "level": level,
                "risk": risk,
                "needed": math.ceil(round(ENOUGH_MISSES / min(1 - level, risk or 1), 6)),
                "periods": periods,
                "charts": [chart for chart in charts if chart["points"]],
            }
        )
    return shown


def _chart(
    title: str, periods: Sequence[trend.Period], share: str, count: str, promised: float | None
) -> dict[str, Any]:
    points = [
        {"at": at, "value": value, "count": getattr(period, count), "start": period.start}
        for at, period in enumerate(periods)
        if (value := getattr(period, share)) is not None and getattr(period, count) >= FEWEST_DRAWN
    ]
    highest = max([promised or 0, *(getattr(period, share) or 0 for period in periods)])
    top = next(top for top in (0.1, 0.25, 0.5, 1) if highest <= 0.9 * top or top == 1)
    return {"title": title, "points": points, "promised": promised, "top": top}
