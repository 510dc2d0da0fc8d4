import datetime
import math

import pytest

from demur import DemurError
from demur.inputs.columns import CategoryColumn, DateColumn, NumberColumn, TimeColumn
from demur.io.tables.cells import category_key

NUMBER, DATE = NumberColumn(name="x", missing=("-200", "unknown")), DateColumn(name="d")


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        (" 12.5 ", 12.5),
        ('"12.5"', 12.5),
        ("12,5", 12.5),
        ("0,125", 0.125),
        ("1.234", 1.234),
        ("1,234.5", 1234.5),
        ("1.234,5", 1234.5),
        ("1\N{NARROW NO-BREAK SPACE}234,5", 1234.5),
        ("1'234.5", 1234.5),
        ("1,234,567", 1234567),
        ("12,34,567", 1234567),
        ("1.5E-3", 0.0015),
        ("\N{MINUS SIGN}4", -4),
        ("(1,200.50)", -1200.5),
        ("-$5.25", -5.25),
        ("12,5 €", 12.5),
        ("4.5-", -4.5),
        ("007", 7),
        (".5", 0.5),
        ("\N{FULLWIDTH DIGIT ONE}\N{FULLWIDTH DIGIT TWO}", 12),
    ],
)
def test_spellings_of_a_number(cell, value):
    assert NUMBER.read(cell) == value


@pytest.mark.parametrize(
    "cell", [None, "", " ", "NA", "n/a", "?", "NaN", "-200", -200.0, "Unknown"]
)
def test_spellings_of_a_missing_value(cell):
    assert math.isnan(NUMBER.read(cell))


@pytest.mark.parametrize(
    "cell",
    ["abc", "1_000", "12 5", "1.2.3", "e5", "inf", "1e999", math.inf, True, [1], "5 kg", 10**400,
     "10\N{SUPERSCRIPT TWO}", "1\N{VULGAR FRACTION ONE HALF}"],
    ids=lambda cell: ascii(cell)[:20],
)  # fmt: skip
def test_what_is_not_a_number_is_refused(cell):
    with pytest.raises(DemurError):
        NUMBER.read(cell)


def test_a_percent_sign_needs_a_column_of_percentages():
    assert NumberColumn(name="x", percent=True).read("12,5 %") == 0.125
    with pytest.raises(DemurError, match=r"0\.12 or 12"):
        NUMBER.read("12%")


def test_a_number_with_two_readings_needs_a_convention():
    with pytest.raises(
        DemurError, match=r"1234 or 1\.234; write it without a thousands separator$"
    ):
        NUMBER.read("1,234")
    assert (NUMBER.read("1,234", "."), NUMBER.read("1,234", ",")) == (1234, 1.234)
    assert NUMBER.read("1.234", ",") == 1234


@pytest.mark.parametrize(
    ("cell", "moment"),
    [
        ("2024-01-31", (2024, 1, 31)),
        ("2024/2/1", (2024, 2, 1)),
        ("2024-02", (2024, 2, 1)),
        ("31/01/2024", (2024, 1, 31)),
        ("1/31/24", (2024, 1, 31)),
        ("31.01.2024 18:30", (2024, 1, 31, 18, 30)),
        ("15/03/65", (1965, 3, 15)),
        ("20240131", (2024, 1, 31)),
        ("Sept 2024", (2024, 9, 1)),
        ("2nd January 2024", (2024, 1, 2)),
        ("2 Jan 2024", (2024, 1, 2)),
        ("02-Jan-24", (2024, 1, 2)),
        ("January 2, 2024 6:30 PM", (2024, 1, 2, 18, 30)),
        ("Tue, 2 Jan 2024 12:05:00 am", (2024, 1, 2, 0, 5)),
        ("2024-01-31T18:30:00Z", (2024, 1, 31, 18, 30)),
        ("2024-01-31T18:30:00-02:30", (2024, 1, 31, 21, 0)),
        (datetime.date(2024, 1, 31), (2024, 1, 31)),
        (datetime.datetime(2024, 1, 31, 5), (2024, 1, 31, 5)),
    ],
)
def test_spellings_of_a_date(cell, moment):
    assert DATE.read(cell) == datetime.datetime(*moment, tzinfo=datetime.UTC).timestamp()


@pytest.mark.parametrize(
    "cell", ["2024-02-30", "2024-13-01", "13/13/2024", "may", 45322, "2024-01-31 25:00", "mon 2024"]
)
def test_what_is_not_a_date_is_refused(cell):
    with pytest.raises(DemurError, match="not a date"):
        DATE.read(cell)


def test_a_date_with_two_readings_needs_an_order():
    with pytest.raises(DemurError, match=r"dmy or mdy; write it as YYYY-MM-DD$"):
        DATE.read("01/02/2024")
    assert DATE.read("01/02/2024", "dmy") == DATE.read("2024-02-01")
    assert DATE.read("01/02/2024", "mdy") == DATE.read("2024-01-02")


@pytest.mark.parametrize("cell", ["18:30", "18.30.00", "6:30 pm", datetime.time(18, 30)])
def test_spellings_of_a_time(cell):
    assert TimeColumn(name="t").read(cell) == 18.5 * 3600


@pytest.mark.parametrize("cell", ["12:00-13:00", "24:30:00"])
def test_slots_and_durations_are_not_times(cell):
    with pytest.raises(DemurError, match="not a time"):
        TimeColumn(name="t").read(cell)


def test_a_category_is_the_same_in_any_spelling():
    column = CategoryColumn(name="c", levels=("Near Bay", "7", "Café", "true"))
    cells = [" NEAR  bay ", 7, 7.0, "007", "Cafe\N{COMBINING ACUTE ACCENT}", True, "elsewhere"]
    assert [column.read(cell) for cell in cells] == [0, 1, 1, 1, 2, 3, 4]


def test_different_categories_stay_different():
    assert len(set(map(category_key, ["1", "10", "1.10", "1.1", "1,000", "-1", "1-"]))) == 7
