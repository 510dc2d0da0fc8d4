"""A number is never taken for a label, nor a label or a code for a number."""

import datetime

import numpy as np
import polars as pl
import pytest

import demur
from demur import DemurError
from demur.inputs.columns import column_words
from demur.local_server import local_server
from tests.helpers import call
from tests.io.test_tables import read, saved

ROWS = 200
RNG = np.random.default_rng(0)
SIZES, PRICES = RNG.uniform(40, 160, ROWS).round(1), RNG.uniform(1, 9, ROWS).round(2)
TRUTHS = RNG.random(ROWS) < 0.4
HOURS = 1_709_251_200 + 3_600 * np.arange(ROWS)
DAYS = 1_609_459_200 + 86_400 * np.arange(ROWS)


def table(x, name="x", options=None, **columns):
    """The column as it was read, its values and the notices. The column is None if left out."""
    notices = []
    data = {name: x, "other": np.cos(np.arange(ROWS)), "price": PRICES}
    found = read(data, notices, columns, **options or {})
    column = found.columns[0] if found.columns[0].name == name else None
    return column, found.values[:, 0], " ".join(notices)


def spelt(form, values=SIZES, **others):
    """`others` has the cells for the first rows."""
    cells = [form.format(value) for value in values]
    return [*others.get("first", []), *cells[len(others.get("first", [])) :]]


def stamps(seconds, form):
    return [datetime.datetime.fromtimestamp(s, datetime.UTC).strftime(form) for s in seconds]


@pytest.mark.parametrize(
    ("form", "unit"),
    [("{} bhp", "bhp"), ("{}kg", "kg"), ("{} Sq. Ft", "sq. ft"), ("{} m²", "m²"), ("{} m2", "m2"),
     ("{}°C", "°c"), ("{} km/h", "km/h"), ("{} l/100km", "l/100km"), ("Rs. {}", "rs."),
     ("${}", "$"), ("${}/night", "/night"), ("{} EUR", "eur")],
)  # fmt: skip
def test_a_number_keeps_its_unit(form, unit):
    column, values, notices = table(spelt(form))
    assert (column.unit, values.tolist(), notices) == (unit, SIZES.tolist(), "")
    assert column.read(form.format(7).upper()) == column.read("7") == column.read(7.0) == 7
    for cell in ("7 stone", "£7", "banana"):
        with pytest.raises(DemurError):
            column.read(cell)


def test_units_with_separators_plurals_and_bare_numbers():
    assert table([f"{s} kg".replace(".", ",") for s in SIZES])[1].tolist() == SIZES.tolist()
    assert table(spelt("{:,.1f} sqft", SIZES * 100))[1] == pytest.approx(SIZES * 100)
    assert table(["1 year", "2 years", "3 Years", "10 years"] * 50)[1][:4].tolist() == [1, 2, 3, 10]
    assert table(spelt("{} kg", first=spelt("{}")[:120]))[1].tolist() == SIZES.tolist()


def test_small_refunds_in_brackets_are_amounts_too():
    assert table(spelt("${}", first=["($1.50)"] * 40))[1][39:41].tolist() == [-1.5, SIZES[40]]


def test_a_rare_second_unit_is_missing_and_a_common_one_makes_a_category():
    _, values, notices = table(spelt("{} kmpl", first=["17 km/kg"] * 9))
    assert np.isnan(values).tolist() == [True] * 9 + [False] * 191
    assert "9 unreadable cells of 'x' as missing: '17 km/kg'" in notices
    column, _, notices = table([f"{n % 8 + 1} {'kg' if n % 5 else 'lb'}" for n in range(ROWS)])
    assert column.kind == "category"
    assert "mixes the units 'kg', 'lb'" in notices
    assert "Left out 'x': it mixes the units" in table(spelt("{} kg", first=spelt("{} g")[:10]))[2]
    with pytest.raises(DemurError, match=r"'1\.2k' is not a number"):
        table(spelt("{}", first=["1.2k", "90k"] * 15))


@pytest.mark.parametrize(
    "levels",
    [["1st", "2nd", "3rd", "4th"], ["Store 1", "Store 2"], ["A1", "A2"], ["1A", "1B", "2A", "2B"],
     ["2WD", "4WD"] * 9 + ["AWD", "2WD"], ["0"] * 37 + ["a", "b", "c"], ["0-9", "10-19"],
     ["1 year", "2 years", "< 1 year", "10+ years"], ["2021 Q1", "2021 Q2"], ["f", "n", "t", "t"]],
    ids=lambda levels: levels[-1],
)  # fmt: skip
def test_labels_stay_labels(levels):
    column, _, _ = table(levels * (ROWS // len(levels)))
    assert set(column.levels) == set(levels)


@pytest.mark.parametrize("values", [SIZES, np.arange(ROWS) % 3 + 1.0], ids=["many", "few"])
def test_a_few_unreadable_cells_are_missing_in_training_only(values):
    odd = ["#DIV/0!", "***", "30 - 34", "<5", "12Sq. Meter", "tbc", "inf", "#DIV/0!"]
    column, found, notices = table(spelt("{}", values, first=odd))
    np.testing.assert_array_equal(found, [np.nan] * 8 + values[8:].tolist())
    assert "Counted 8 unreadable cells of 'x' as missing: '#DIV/0!', '***', '30 - 34'" in notices
    for cell in odd:
        with pytest.raises(DemurError):
            column.read(cell)


def test_unreadable_cells_do_not_hide_percentages_and_are_no_target():
    assert table(spelt("{}%", first=["10-20"]))[1][1:] == pytest.approx(SIZES[1:] / 100)
    with pytest.raises(DemurError, match="row 0, column 'price': '<5' is not a number"):
        read({"x": PRICES, "price": spelt("{}", first=["<5"])})


@pytest.mark.parametrize(
    ("name", "cells", "seconds"),
    [
        ("timestamp", HOURS, HOURS),
        ("createdAt", HOURS * 1_000, HOURS),
        ("event_time", HOURS * 10**9, HOURS),
        ("ts", spelt("{}.5", HOURS), HOURS + 0.5),
        ("DateKey", list(map(int, stamps(DAYS, "%Y%m%d"))), DAYS),
        ("saledate", list(map(float, stamps(DAYS, "%Y%m%d"))), DAYS),
        ("time", stamps(HOURS, "%Y%m%d%H"), HOURS),
        ("time", stamps(HOURS, "%Y%m%d%H%M%S"), HOURS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_number_is_a_date_where_its_values_and_its_name_agree(name, cells, seconds):
    column, values, notices = table(cells, name)
    assert (column.kind, values.tolist(), notices) == ("date", seconds.tolist(), "")
    assert column.read(cells[0]) == column.read(stamps(seconds[:1], "%FT%T.%f")[0]) == seconds[0]
    assert table(cells, name, numeric=name)[0].kind == "number"


@pytest.mark.parametrize(
    ("name", "cells", "seconds"),
    [
        ("x", HOURS, HOURS),
        ("x", stamps(DAYS, "%Y%m%d"), DAYS),
        ("date", 44_197 + np.arange(ROWS) / 2, DAYS[0] + 43_200 * np.arange(ROWS)),
        ("year", 2021 + np.arange(ROWS) / 365, DAYS),
        ("since", 44_197 + np.arange(ROWS), DAYS),
    ],
    ids=["unix", "digits", "serial", "decimal year", "since"],
)
def test_a_possible_date_gets_a_notice_whose_option_works(name, cells, seconds):
    column, _, notices = table(cells, name)
    assert column is None or column.kind == "number"
    assert f"--date '{name}'" in notices
    assert table(cells, name, date=name)[1].tolist() == seconds.tolist()


def test_numbers_that_are_no_dates():
    for name, cells in {"year": 1980 + TRUTHS, "time": SIZES * 40, "sales": SIZES * 1e7}.items():
        column, _, notices = table(cells, name)
        assert (column.kind, notices) == ("number", "")
    assert table(HOURS, "elapsed_time")[0].kind == "number"
    with pytest.raises(DemurError, match="is not a date"):
        table(SIZES, date="x")


def test_late_rows_can_be_held_out_by_a_numeric_date():
    data = {"x": HOURS, "ts": HOURS * 1_000, "price": PRICES}
    for name in ("x", "ts"):
        found = read(data, columns={"date": "x", "split_by": name})
        assert found.grouped_by(name, "--split-by").levels is None


def test_a_decimal_year_is_printed_as_one():
    column = table(SIZES)[0].model_copy(update={"low": 2012.667, "high": 2016.0})
    assert column_words(column) == "number from 2012.67 to 2016"


@pytest.mark.parametrize(
    "spellings",
    [(0, 1), (0.0, 1.0), (False, True), ("f", "t"), ("No", "Yes"), ("N", "Y"), ("FALSE", "TRUE")],
)
def test_yes_and_no_have_one_meaning_in_any_spelling(spellings):
    column, _, _ = table([spellings[truth] for truth in TRUTHS.tolist()])
    no, yes = map(column.read, spellings)
    assert no != yes
    assert {column.read(cell) for cell in (True, 1, 1.0, "1", "true", "T", "yes")} == {yes}
    assert {column.read(cell) for cell in (False, 0, 0.0, "0", "False", "f", "NO")} == {no}


def test_mixed_spellings_are_two_levels_and_other_columns_take_no_words():
    column, values, _ = table(["true", "1", "yes", "no", "0"] * 40)
    assert (len(column.levels), values[:5].tolist()) == (2, [1, 1, 1, 0, 0])
    with pytest.raises(DemurError, match="not a number"):
        table(np.arange(ROWS) % 3)[0].read(True)


def coded(values, code, rows=8):
    return np.r_[[code] * rows, values[rows:]]


@pytest.mark.parametrize("code", [-200, -999.9, 9_999, 1e30])
def test_a_code_in_several_columns_stops_and_both_remedies_work(code):
    data = {"x": coded(SIZES[::-1], code)[::-1], "price": coded(PRICES, code)}
    with pytest.raises(DemurError, match=r"--missing (\S+) or.* --numeric 'price,x'") as raised:
        read(data)
    marker = str(raised.value).split("--missing ")[1].split()[0]
    found = read(data, missing=[marker])
    assert (len(found.targets), np.isnan(found.values).sum()) == (ROWS - 8, 8)
    assert read(data, columns={"numeric": "price,x"}).targets[0, 0] == code


def test_a_code_in_one_column_gets_a_notice():
    assert "-9 piles up far outside" in table(coded(np.arange(ROWS) % 5 + 1, -9))[2]
    notices = table(coded(coded(SIZES, 9_999, 16), -999))[2]
    assert "--missing -999" in notices
    assert "--missing 9999" in notices


@pytest.mark.parametrize(
    "values",
    [coded(SIZES + 5_000, 0), coded(SIZES, -200, 2), coded(SIZES, 165), coded(SIZES - 100, -70),
     10.0 ** (np.arange(ROWS) % 4), np.arange(ROWS) % 3 - 1.0, TRUTHS * 99.0],
    ids=["zero", "two rows", "a cap", "a floor", "doses", "coded factor", "two values"],
)  # fmt: skip
def test_what_is_no_code(values):
    notices = []
    read({"x": values, "y": values, "price": PRICES}, notices)
    assert not notices


@pytest.mark.parametrize("name", ["", "Unnamed: 0", "__index_level_0__"])
@pytest.mark.parametrize("index", [RNG.permutation(900)[:ROWS], np.arange(ROWS) % 40])
def test_a_saved_index_is_left_out(tmp_path, name, index):
    rows = pl.DataFrame({"i": index, "x": SIZES, "price": PRICES}).write_csv(include_header=False)
    found = read(saved(tmp_path, f"{name},x,price\n{rows}"))
    assert [column.name for column in found.columns] == ["x"]
    unheaded = read(saved(tmp_path, rows), columns={"target": "column_3"}, no_header=True)
    assert len(unheaded.columns) == 2


def test_why_text_is_left_out():
    titles = [f"Flat near stop {n}" for n in range(ROWS)]
    assert "free text" in table(["Cosy flat", "Studio"] * 30 + titles[60:])[2]
    assert "it is mostly empty" in table(titles[:9] + [None] * 191)[2]
    assert table(["gravel", "shed"] * 5 + [None] * 190)[0].levels == ("gravel", "shed")


def test_files_python_the_client_and_http_agree(tmp_path):
    plain = {"power": SIZES, "time": stamps(HOURS, "%FT%T"), "lift": TRUTHS * 1, "price": PRICES}
    plain["pool"] = np.where(TRUTHS[::-1], "yes", "no")
    published = plain | {"power": spelt("{} bhp"), "time": HOURS, "price": spelt("{} lakh", PRICES)}
    options = {"target": "price", "epochs": 1, "members": 1, "quiet": True}
    model, twin = (
        demur.train(published, tmp_path / "m.onnx", **options),
        demur.train(plain, **options),
    )
    assert demur.evaluate(model, published, quiet=True) | {"model": "", "version": ""} == (
        demur.evaluate(twin, plain, quiet=True) | {"model": "", "version": ""}
    )
    row = {"power": 100, "time": "2024-03-02T00:00", "lift": 1, "pool": "yes"}
    same = {"power": "100bhp", "time": 1_709_337_600, "lift": True, "pool": 1}
    rows = [
        row | {"time": 1_709_337_600_000},
        same,
        *(same | {"power": cell} for cell in ("600 bhp", "100 kW", "banana")),
    ]
    expected = twin.predict(row).prediction[0]
    demur.score(model, rows, tmp_path / "out.csv")
    with local_server([tmp_path / "m.onnx"]) as server, demur.Client(server.url) as client:
        for answers in (
            model.predict(rows).to_dicts(),
            pl.read_csv(tmp_path / "out.csv").to_dicts(),
            client.predict(rows).to_dicts(),
            client.predict(pl.read_csv(tmp_path / "out.csv").lazy()).to_dicts(),
            call(
                server, "/predict", {"instances": rows, "parameters": {"on_invalid": "defer"}}
            ).json()["predictions"],
        ):
            assert [a["prediction"] for a in answers[:2]] == pytest.approx([expected] * 2, 1e-5)
            assert [a["reason"] for a in answers[2:]] == ["novel", "invalid", "invalid"]
