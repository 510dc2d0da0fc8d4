"""A load test's figures as a page. Its charts are plain HTML, since serving has no matplotlib."""

import math
from collections.abc import Sequence

from demur.io.files import PathLike
from demur.loadtest import results
from demur.options import BenchOptions
from demur.text import pages


class LogAxis:
    """Runs between the powers of ten that enclose the values."""

    def __init__(self, values: Sequence[float]) -> None:
        self._low = math.floor(math.log10(min(values)))
        self._high = math.floor(math.log10(max(values))) + 1
        steps = (1, 2, 5) if self._high - self._low <= 2 else (1,)
        self.ticks = [s * 10.0**power for power in range(self._low, self._high) for s in steps]
        self.ticks.append(10.0**self._high)

    def percent(self, value: float) -> float:
        return round(100 * (math.log10(value) - self._low) / (self._high - self._low), 2)


def write_page(
    path: PathLike, measured: Sequence[results.Measurement], options: BenchOptions
) -> None:
    charted = [ms for m in measured for ms in (m.p50_ms, m.p99_ms, options.max_p99) if ms]
    pages.write_page(
        path,
        "demur.loadtest",
        "results.html",
        rows=results.side_by_side(measured),
        ratios=results.ratios(measured),
        load_asked=results.load_asked(options),
        verdicts=results.verdicts(measured, options),
        limited=results.LIMITED,
        options=options,
        axis=LogAxis(charted) if charted else None,
    )
