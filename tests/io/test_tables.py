"""A table as people save it reads as the clean one does, or gets a message that says why."""

import csv
import datetime
import gzip
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from demur import DemurError
from demur.io.tables.options import ReadOptions
from demur.training.data.labelled import read_for_training
from demur.training.data.loader import LoadedTable
from demur.training.options import ColumnOptions

HEADER = ["day", "town", "size", "price"]
ROWS = [
    [
        datetime.date(2024, 1, 1) + datetime.timedelta(3 * n),
        town,
        None if n == 3 else n * 1.25,
        950.5 + 37 * n,
    ]
    for n, town in enumerate(["Málaga", "Köln, Altstadt"] * 10)
]


def text(cell=lambda value: value, header=HEADER, rows=ROWS, **dialect):
    buffer = io.StringIO()
    lines = [header, *([None if value is None else cell(value) for value in row] for row in rows)]
    csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows(filter(None, lines))
    return buffer.getvalue()


def numbers(spell):
    return lambda value: spell(value) if isinstance(value, float) else value


def dates(form):
    return lambda value: value.strftime(form) if isinstance(value, datetime.date) else value


def german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def read(data, notices=None, columns=None, **options):
    asked = ColumnOptions(**{"target": "price"} | (columns or {}))
    say = print if notices is None else notices.append
    return read_for_training(LoadedTable(data, ReadOptions(**options), say), [], asked)


def saved(tmp_path, content, name="table.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def assert_reads_as_clean(table):
    order = np.argsort([HEADER.index(column.name.lower()) for column in table.columns])
    epoch = datetime.date(1970, 1, 1)
    expected = [
        [(day - epoch).total_seconds(), town == "Málaga", np.nan if size is None else size]
        for day, town, size, _ in ROWS
    ]
    np.testing.assert_array_equal(table.values[:, order], expected)
    np.testing.assert_array_equal(table.targets[:, 0], [row[3] for row in ROWS])
    assert table.columns[order[1]].levels[1].lower() == "málaga"


CLEAN = text()
VARIATIONS = {
    "clean": CLEAN,
    "tabs": text(delimiter="\t"),
    "pipes": text(delimiter="|"),
    "decimal commas": text(numbers(german), delimiter=";"),
    "quoted decimal commas": text(numbers(german)),
    "thousands": text(numbers("{:,}".format)),
    "currency": text(numbers("${:,.2f}".format)),
    "padded": text(lambda value: f" {value} "),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "crlf": text(lineterminator="\r\n"),
    "cr": text(lineterminator="\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.encode("cp1252"),
    "utf-16": text(delimiter="\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "title": "Sales, north\n\n" + CLEAN,
    "padded title": "Sales,,,\nExported,2024-05-01,,\n,,,\n" + CLEAN,
    "group names": "where,,what,\n" + CLEAN,
    "separator line": "sep=;\n" + text(delimiter=";"),
    "empty rows": CLEAN.replace("\n2024-01-07", "\n\n  \n,,,\n2024-01-07") + ",,,\n\n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "trailing separators on rows only": CLEAN.replace("5\n", "5,\n"),
    "totals": CLEAN + "Total,,237.5,26040\n",
    "NA": CLEAN.replace('",,', '",NA,'),
    "question mark": CLEAN.replace('",,', '",?,'),
    "names in capitals": text(header=[f" {name.upper()} " for name in HEADER]),
    "categories in capitals": CLEAN.replace("Málaga", " MÁLAGA", 3),
    "reordered": text(header=HEADER[::-1], rows=[row[::-1] for row in ROWS]),
    "pandas index": text(header=["", *HEADER], rows=[[n, *row] for n, row in enumerate(ROWS)]),
    "day first": text(dates("%d/%m/%Y")),
    "month first": text(dates("%m/%d/%y")),
    "month names": text(dates("%d %b %Y")),
    "timestamps": text(dates("%Y-%m-%d 00:00:00")),
}


@pytest.mark.parametrize("name", VARIATIONS)
def test_ordinary_variation_reads_as_the_clean_file(tmp_path, name):
    assert_reads_as_clean(read(saved(tmp_path, VARIATIONS[name])))


def workbook(path, *sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        book.add_worksheet("Übersicht")
        book.add_worksheet("notes").write_column(0, 0, ["From the survey", "Prices in euros"])
        for name in sheets:
            sheet = book.add_worksheet(name)
            sheet.write(0, 1, "Sales")
            for at, row in enumerate([HEADER, *ROWS]):
                sheet.write_row(at + 2, 1, row)
    return path


def test_every_format_and_frame_reads_alike(tmp_path):
    frame = pl.DataFrame(ROWS, HEADER, orient="row")
    frame.write_parquet(tmp_path / "t.parquet")
    frame.write_ndjson(tmp_path / "t.jsonl")
    files = [tmp_path / "t.parquet", tmp_path / "t.jsonl", workbook(tmp_path / "t.xlsx", "data")]
    for data in (
        *files,
        frame,
        frame.to_pandas(),
        frame.to_dicts(),
        frame.to_dict(as_series=False),
    ):
        assert_reads_as_clean(read(data))


def test_a_workbook_with_two_tables_needs_a_sheet(tmp_path):
    path = workbook(tmp_path / "t.xlsx", "north", "south")
    with pytest.raises(DemurError, match=r"'north', 'south'.*--sheet"):
        read(path)
    assert_reads_as_clean(read(path, sheet="south"))


def test_an_accent_far_into_a_windows_file(tmp_path):
    content = "town,price\n" + "Leeds,1\n" * 50_000 + "Málaga,2\n" * 5
    assert read(saved(tmp_path, content.encode("cp1252"))).columns[0].levels == ("Leeds", "Málaga")


AMBIGUOUS = {
    "no header": (text(header=None), r"row 1 .*--no-header", {"header_row": 0, "names": HEADER}),
    "duplicate names": (
        text(header=["day", "size", "size", "price"]),
        r"columns 2, 3 .*'size'.*--names",
        {"names": HEADER},
    ),
    "a word in many rows of numbers": (
        CLEAN.replace('",,', '",pending,') + "2024-05-01,Leeds,pending,\n" * 3,
        r"row 5, column 'size': 'pending' is not a number.*--missing",
        {"missing": ["pending"]},
    ),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_an_ambiguous_file_names_the_place_and_the_option(tmp_path, name):
    content, message, options = AMBIGUOUS[name]
    with pytest.raises(DemurError, match=r"table\.csv.*" + message):
        read(saved(tmp_path, content))
    assert_reads_as_clean(read(saved(tmp_path, content), **options))


@pytest.mark.parametrize(
    ("content", "message", "options", "first"),
    [
        (
            "d,price\n01/02/1970,1\n03/04/1970,2\n",
            "row 2, column 'd'.*--date-order",
            {"date_order": "mdy"},
            86_400,
        ),
        ("x;price\n1.234;1\n2.500;2\n", "row 2, column 'x'.*--decimal", {"decimal": ","}, 1234),
        ("x\tprice\n1,234\t1\n2,500\t2\n", "row 2, column 'x'.*--decimal", {"decimal": ","}, 1.234),
        (
            "d,price\n24-01-31,1\n",
            "row 2, column 'd'.*dmy or ymd",
            {"date_order": "ymd"},
            1_706_659_200,
        ),
    ],
)
def test_values_with_two_readings_are_never_guessed(tmp_path, content, message, options, first):
    with pytest.raises(DemurError, match=message):
        read(saved(tmp_path, content))
    assert read(saved(tmp_path, content), **options).values[0, 0] == first


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("size,price\n", "has no rows"),
        (CLEAN + "2024-05-01,Leeds,3\n", "row 22: it has 3 cells"),
        (CLEAN + "2024-05-01,Leeds,3,1,200\n", "row 22: it has 5 cells"),
        ('a,b,price\n1,"open,2\n3,x,4\n5,y,6\n', "row 2 opens a quote"),
        ('price,note\n1,ok\n2,"open\n3,x\n4,y\n', "row 3 opens a quote"),
        ('price,note,x\n1,"big,0.1\n2,ok,0.2\n4,pipe 5",0.4\n', "row 2 opens a quote"),
        ("d,price\n13/01/1970,1\n01/14/1970,2\n", "'01/14/1970', which does not fit"),
        (CLEAN.replace("950.5", "inf"), "row 2, column 'price'"),
        (CLEAN.replace("price", "prize"), "did you mean 'prize'"),
        ("size,price\n1,low\n2,high\n", "does not hold numbers"),
        (gzip.compress(CLEAN.encode())[:80], "table.csv"),
        (b"PK\x03\x04 broken", "not a whole xlsx"),
        (b"PAR1 broken", "table.csv"),
        (bytes(range(256)) * 8, "table.csv"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_a_broken_file_gets_its_cause(tmp_path, content, message):
    with pytest.raises(DemurError, match=message):
        read(saved(tmp_path, content))


def test_percentages_are_fractions_unless_the_column_mixes_spellings(tmp_path):
    content = "rate,price\n12.5%,1\n0,2\nNA,3\n"
    assert read(saved(tmp_path, content)).values[:2, 0].tolist() == [0.125, 0]
    with pytest.raises(DemurError, match=r"row 2, column 'rate': '12\.5%' could be"):
        read(saved(tmp_path, content + "8,4\n"))


def test_stored_numbers_keep_their_point_beside_decimal_commas(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        for at, row in enumerate([["a", "b", "price"], [1.125, "2,5", 1], [2.375, "1.250", 2]]):
            sheet.write_row(at, 0, row)
    assert read(tmp_path / "t.xlsx").values.tolist() == [[1.125, 2.5], [2.375, 1_250]]


def test_na_can_be_a_name_or_a_category(tmp_path):
    path = saved(tmp_path, "Na,price\n" + "NA,1\nEU,2\n,3\n" * 5)
    assert read(path).columns[0].levels == ("EU",)
    table = read(path, columns={"categorical": "Na"})
    assert table.columns[0].levels == ("EU", "NA")
    np.testing.assert_array_equal(table.values[:3, 0], [1, 0, np.nan])


def test_a_cell_with_line_breaks_and_commas_is_one_cell(tmp_path):
    path = saved(tmp_path, "price,address\n" + '1,"12 High St\nLeeds, UK"\n' * 5)
    assert read(path).columns[0].levels == ("12 High St\nLeeds, UK",)


def test_pandas_own_types():
    frame = pd.DataFrame(
        {
            "band": pd.cut(np.arange(20), 2),
            "wait": pd.to_timedelta(np.arange(20) * 1.5, "s"),
            "month": pd.period_range("1970-01", periods=20, freq="M"),
            "price": np.arange(20.0),
        },
        index=pd.date_range("1970-01-01", periods=20, name="day"),
    )
    table = read(frame)
    assert [column.kind for column in table.columns] == ["date", "category", "number", "date"]
    assert table.values[1].tolist() == [86_400, 0, 1.5, 31 * 86_400]


def test_a_sensor_log_with_every_quirk_at_once(tmp_path):
    lines = ["Date;Time;CO(GT);T;;"]
    lines += [
        f"{d}/03/2004;{d}.00.00;{'-200' if d == 12 else f'{d},5'};{'-200,0' if d == 11 else d};;"
        for d in range(10, 15)
    ]
    notices = []
    path = saved(tmp_path, "\r\n".join([*lines, ";;;;;", ""]))
    table = read(path, notices, {"target": "CO(GT)"}, missing=[-200])
    assert [column.kind for column in table.columns] == ["date", "time", "number"]
    assert table.targets[:, 0].tolist() == [10.5, 11.5, 13.5, 14.5]
    assert table.values[0, 0] == datetime.datetime(2004, 3, 10, tzinfo=datetime.UTC).timestamp()
    np.testing.assert_array_equal(table.values[:2, 1:], [[36_000, 10], [39_600, np.nan]])
    assert notices == ["Skipped 1 rows without a target."]


def test_ids_and_free_text_are_left_out_with_a_notice_and_options_override():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {
            "instant": np.arange(5_001, 5_101),
            "customerId": rng.permutation(100) * 7 + 1_000,
            "remark": [f"said {n} things" for n in range(100)],
            "year": np.arange(1900, 2000),
            "zone": rng.integers(1, 4, 100),
            "price": rng.normal(size=100),
        }
    )
    notices = []
    assert [column.name for column in read(frame, notices).columns] == ["year", "zone"]
    assert [notice.split("'")[1] for notice in notices] == ["instant", "customerId", "remark"]
    table = read(frame, columns={"numeric": "instant", "categorical": "zone", "ignore": "year"})
    assert [(c.name, c.kind) for c in table.columns] == [
        ("instant", "number"),
        ("zone", "category"),
    ]
