"""Each case as rows to train on and rows to score. The target is last."""

import datetime
from pathlib import Path

import numpy as np
import polars as pl
from scipy import stats

Pair = tuple[pl.DataFrame, pl.DataFrame]
DEPENDENT = ("twice", "panel", "panel without ids", "known people", "known stores")
NOISE = ("300 rows", "1,300 rows", "300 rows twice", "1,300 rows twice")
LOPSIDED, FOLDS = ("credit_card", "doctor_visits", "tariff"), 5
# For each table: the days that are scored after a cut, and the cuts.
DATED = {
    "elecdemand": (61, ("2014-06-01", "2014-08-01", "2014-10-01")),
    "txhousing": (730, ("2009-01-01", "2011-01-01", "2013-01-01")),
    "hour": (92, ("2012-04-01", "2012-07-01", "2012-10-01")),
    "air": (94, ("2004-09-01", "2004-11-01", "2005-01-01")),
}


def read(path: Path) -> pl.DataFrame:
    return pl.read_csv(path, infer_schema_length=None, try_parse_dates=True)


def dependent(data: Path, case: str, seed: int) -> Pair:
    if case == "twice":
        frame = read(data / "uci/concrete.csv").unique(maintain_order=True)
        test = np.random.default_rng(seed).random(len(frame)) < 0.25
        return pl.concat([frame.filter(~test)] * 2), frame.filter(test)
    if case == "known stores":
        return stores(seed, range(40)), stores(seed, range(40, 50))
    frame = read(data / "untidy/wagepan.csv")
    test = frame["year"] > 1985 if case == "known people" else frame["nr"] % 4 == seed % 4
    frame = frame.drop("nr") if case == "panel without ids" else frame
    return frame.filter(~test), frame.filter(test)


def stores(seed: int, weeks: range, count: int = 80) -> pl.DataFrame:
    """Simulated sales, where each store has its own level and its own response to price."""
    levels, slopes = np.random.default_rng(seed).normal(size=(2, count))
    rng, store = np.random.default_rng([seed, weeks.start]), np.tile(range(count), len(weeks))
    price, footfall = rng.normal(size=(2, len(store)))
    sales = levels[store] - (1 + 0.2 * slopes[store]) * price + np.tanh(footfall)
    columns = {"store": [f"S{at}" for at in store], "price": price, "footfall": footfall}
    return pl.DataFrame(columns | {"sales": sales + rng.normal(0, 0.4, len(store))})


def known_noise(data: Path, case: str, seed: int) -> tuple[Pair, np.ndarray, np.ndarray]:
    """Real inputs with a made-up target. Also the scored rows' true means and true noise."""
    frame = read(data / "uci/power.csv").unique(maintain_order=True)
    frame = frame.drop(frame.columns[-1]).sample(fraction=1, shuffle=True, seed=seed)
    x = stats.zscore(frame.to_numpy()).T
    mean, noise = np.sin(1.5 * x[0]) + 0.5 * x[1] * x[2] + 0.5 * x[3], 0.4 * np.exp(0.3 * x[2])
    frame = frame.with_columns(y=np.random.default_rng(seed).normal(mean, noise))
    train = [frame.head(int(case.split()[0].replace(",", "")))] * (1 + case.endswith("twice"))
    return (pl.concat(train), frame.tail(2_000)), mean[-2_000:], noise[-2_000:]


def dated_table(data: Path, table: str) -> pl.DataFrame:
    if table == "hour":
        frame = read(data / "as_published/hour.csv").drop("instant", "yr", "casual", "registered")
    elif table == "air":
        path = data / "as_published/AirQualityUCI.csv"
        frame = pl.read_csv(
            path,
            separator=";",
            decimal_comma=True,
            null_values=["-200", "-200,0"],
            infer_schema_length=None,
        )
        frame = frame.drop_nulls("CO(GT)").select(
            pl.col("Date").str.to_date("%d/%m/%Y"),
            pl.col("Time").str.to_time("%H.%M.%S"),
            *["^PT08.*$", "T", "RH", "AH", "CO(GT)"],
        )
    else:
        frame = read(data / f"untidy/{table}.csv")
    return frame


def dated(data: Path, table: str, cut: str) -> Pair:
    frame = dated_table(data, table)
    days = frame.select(pl.selectors.date() | pl.selectors.datetime()).to_series().cast(pl.Date)
    first = datetime.date.fromisoformat(cut)
    last = first + datetime.timedelta(DATED[table][0])
    return frame.filter(days < first), frame.filter((days >= first) & (days < last))


def lopsided(data: Path, table: str, seed: int, fold: int) -> Pair:
    frame = read(data / f"untidy/{table}.csv")
    test = np.random.default_rng(seed).permutation(len(frame)) % FOLDS == fold
    return frame.filter(~test), frame.filter(test)
