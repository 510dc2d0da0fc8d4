"""Finds dates that are written as numbers: 20240131, Unix time, serials and decimal years."""

import contextlib
import re

import numpy as np
import polars as pl

from demur.arrays import Floats
from demur.errors import DemurError
from demur.inputs.columns import DateColumn, NumberColumn
from demur.io.tables import cells

_SAMPLE = 400
_DATE_WORD = re.compile(
    r"\w*(?:date|datetime|stamp)\w*|u?time|unix\w*|epoch|ts|dt|day|month|period|when|ymd|yyyymm\w*"
    r"|created|updated|modified|since|at|utc|datum|fecha|zeit"
)
_DURATION_WORD = re.compile(r"elapsed|duration|latency|run|cpu|wall|total|count|updates?")
# The years 1990 to 2040, in Unix seconds. Spreadsheet serials and years get a wider span.
_LIKELY_UNIX, _LIKELY_OTHER = (6.3e8, 2.2e9), (-5.4e9, 4.1e9)
_LIKELY_SERIAL = 20_000


def as_date(series: pl.Series, markers: tuple[str, ...]) -> DateColumn:
    """For a column that is known to hold dates."""
    form = _form(_numbers(series, markers))
    return DateColumn(name=series.name.strip(), missing=markers, numbers=form)


def likelihood(series: pl.Series, markers: tuple[str, ...]) -> str | None:
    """Whether a column of numbers holds dates: "likely", "possible" or None."""
    values = _numbers(series, markers)
    if (form := _form(values)) is None or len(values) < 2:
        return None
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", series.name).lower())
    named = any(map(_DATE_WORD.fullmatch, words)) and not any(map(_DURATION_WORD.fullmatch, words))
    seconds = np.array([cells.number_as_date(value, form) for value in values], float)
    if form == "digits":
        return "likely" if named else "possible"
    if form in cells.PER_SECOND:
        share = np.mean((_LIKELY_UNIX[0] < seconds) & (seconds < _LIKELY_UNIX[1]))
        return "likely" if named and share == 1 else "possible" if named or share > 0.9 else None
    inside = np.all((_LIKELY_OTHER[0] < seconds) & (seconds < _LIKELY_OTHER[1]))
    if form == "years":
        return "possible" if inside and (named or "year" in words) and (values % 1).any() else None
    return "possible" if inside and named and values.min() > _LIKELY_SERIAL else None


def _numbers(series: pl.Series, markers: tuple[str, ...]) -> Floats:
    """A sorted sample of the distinct numbers in a column, with the least and the greatest."""
    column = NumberColumn(name="", missing=markers)
    if series.dtype != pl.String and not series.dtype.is_numeric():
        return np.zeros(0)
    plain = series.cast(pl.Float64, strict=False)
    values = plain.drop_nulls().unique().to_list()
    for cell in (
        series.filter(plain.is_null()).drop_nulls().unique(maintain_order=True).head(_SAMPLE)
    ):
        with contextlib.suppress(DemurError):
            values.append(column.read(cell, "." if "." in cell else ","))
    found = np.unique(column.read_numbers(np.array(values, float)))
    found = found[np.isfinite(found)]
    return np.union1d(found[:: 1 + len(found) // _SAMPLE], found[-1:])


def _form(values: Floats) -> cells.DateForm | None:
    """The forms differ in size, except for digits, which few other numbers spell a date with."""
    size = np.median(np.abs(values)) if len(values) else 0
    if size < 1e5:
        return "serial" if size > 3_000 else "years" if size > 1_000 else None
    if np.mean([cells.number_as_date(value, "digits") is not None for value in values]) >= 0.9:
        return "digits"
    fitting = (
        form for form, per in cells.PER_SECOND.items() if size / per < cells.FURTHEST_SECONDS
    )
    return next(fitting, None) if size > 1e8 else None
