"""Replays a year of real drift through a server, with late outcomes, beside MAPIE's ACI."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import polars as pl

import demur
from benchmarks.common import RESULTS, Result, parser, print_table, resumable, trained
from benchmarks.untidy.tables import dated_table
from demur.local_server import local_server
from demur.service.outcomes.alarm import is_refuted
from demur.text.numbers import number

LEVEL, RISK, STREAMS = 0.9, 0.05, 200
# For each: its table, its first year of replay, the tolerance, and whether the date is an input.
CASES = {
    "bike hire": ("hour", 2012, 50, False),
    "bike hire, dated": ("hour", 2012, 50, True),
    "air quality": ("air", 2005, 0.75, False),
    "air quality, dated": ("air", 2005, 0.75, True),
}
DELAYS = {"never": None, "a day late": 1, "a week late": 7}
MAPIE_WINDOW, MAPIE_RATES = 300, (0.0, 0.005, 0.02)


def prepared(data: Path, case: str) -> tuple[Path, list[pl.DataFrame]]:
    """The model of the earlier year, and the later rows day by day."""
    table, year, tolerance, is_dated = CASES[case]
    frame = dated_table(data, table)
    (date,) = frame.select(pl.selectors.date()).columns
    is_later = frame[date].dt.year() >= year
    earlier, later = frame.filter(~is_later), frame.filter(is_later)
    name = f"drift-{table}{'-dated' * is_dated}"
    options = {"tolerance": tolerance, "risk": RISK, "quiet": True}
    if not is_dated:
        # Its rows are taken for independent, so its certificate is one that drift will break.
        earlier, options = earlier.drop(date), options | {"split_by": "none"}
    trained(name, earlier, **options)
    return RESULTS / f"{name}.onnx", later.partition_by(date, maintain_order=True)


def interval_figures(truth: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> Result:
    beyond = np.maximum(lower - truth, 0) + np.maximum(truth - upper, 0)
    score = upper - lower + 2 / (1 - LEVEL) * beyond
    return {"coverage": float(np.mean(beyond == 0)), "score": float(score.mean())}


def with_demur(path: Path, days: list[pl.DataFrame], delay: int | None, tolerance: float) -> Result:
    parts, real = [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        local_server([path, "--reviews", f"{folder}/reviews.db"]) as server,
        demur.Client(server.url) as client,
    ):
        for at, day in enumerate(days):
            if delay is not None and at >= delay:
                assert client.label(real[at - delay]).matched == len(real[at - delay])
            keys = [f"{at}-{row}" for row in range(len(day))]
            parts.append(client.predict(day.drop(day.columns[-1]), keys=keys))
            real.append(dict(zip(keys, day[:, -1], strict=True)))
    result, truth = demur.Predictions.join(parts), pl.concat(days)[:, -1].to_numpy()
    wrong = ~result.defer & (np.abs(result.prediction - truth) > tolerance)
    counts = {"rows": len(truth), "accepted": int(np.sum(~result.defer)), "wrong": int(wrong.sum())}
    return interval_figures(truth, result.lower, result.upper) | counts


def with_mapie(path: Path, days: list[pl.DataFrame], delay: int, rate: float) -> Result:
    """It starts from the errors of the replay's own first rows, which favours it."""
    from mapie.regression import TimeSeriesRegressor
    from sklearn.linear_model import LinearRegression

    warnings.filterwarnings("ignore", module="mapie")
    model = demur.load(path, "cpu")
    pairs = [(model.predict(day).prediction[:, None], day[:, -1].to_numpy()) for day in days]
    guesses, truth = (np.concatenate(part) for part in zip(*pairs, strict=True))
    same = LinearRegression().fit([[0], [1]], [0, 1])
    mapie = TimeSeriesRegressor(same, method="aci", cv="prefit")
    mapie.fit(guesses[:MAPIE_WINDOW], truth[:MAPIE_WINDOW])
    ends = []
    for at, (guess, _) in enumerate(pairs):
        if at >= delay:
            if rate:
                mapie.adapt_conformal_inference(*pairs[at - delay], rate, LEVEL)
            mapie.update(*pairs[at - delay])
        ends.append(mapie.predict(guess, confidence_level=LEVEL, allow_infinite_bounds=True)[1])
    # It is given the range of the true values too, since some of its ends are infinite.
    lower, upper = np.concatenate(ends)[:, :, 0].clip(0, truth.max()).T
    return interval_figures(truth, lower, upper)


def replay(data: Path, case: str, outcomes: str) -> Result:
    (path, days), delay = prepared(data, case), DELAYS[outcomes]
    found = with_demur(path, days, delay, CASES[case][2])
    if delay is not None:
        tried = [with_mapie(path, days, delay, rate) for rate in MAPIE_RATES]
        found["mapie"] = min(tried, key=lambda figures: figures["score"])
    return found


def alarm_figures() -> list[list[object]]:
    """The alarm is read after every outcome of simulated streams."""
    rng = np.random.default_rng(2)
    sound = rng.random((STREAMS, 10_000, 1)) < RISK
    broken = rng.random((STREAMS, 100, 1)) < 6 * RISK
    raised = [sum(is_refuted(misses, RISK) for misses in streams) for streams in (sound, broken)]
    names = "10,000 outcomes at the promised risk", "100 outcomes at six times that risk"
    return [[name, f"{count} of {STREAMS}"] for name, count in zip(names, raised, strict=True)]


def main() -> None:
    data = parser(__doc__, "The folder that holds as_published/.").parse_args().data
    for case in CASES:
        prepared(data, case)
    found = resumable("drift", replay, [(data, case, when) for case in CASES for when in DELAYS])
    lines = []
    for (_, case, when), r in found.items():
        peer = r.get("mapie")
        lines.append(
            [
                case,
                when,
                f"{r['coverage']:.1%}",
                f"{number(r['score'])}",
                f"{peer['coverage']:.1%}, {number(peer['score'])}" if peer else "",
                f"{r['accepted'] / r['rows']:.1%}",
                f"{r['wrong']:,} ({r['wrong'] / max(r['accepted'], 1):.1%})",
            ]
        )
    header = [
        "",
        "Outcomes",
        "Coverage",
        "Interval score",
        "MAPIE's",
        "Accepted",
        "Of those, wrong",
    ]
    print_table("A later year, replayed", header, lines)
    print_table("The alarm", ["Streams", "Raised"], alarm_figures())


if __name__ == "__main__":
    main()
