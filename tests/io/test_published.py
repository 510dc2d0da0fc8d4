"""Tables laid out as people publish them give the clean table."""

import gzip
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet
import pytest
import xlsxwriter

import demur
from demur import DemurError
from demur.io.tables import delimited
from demur.io.tables.options import ReadOptions
from demur.io.tables.source import open_table
from demur.io.tables.table import joined
from demur.simulated import braking
from tests.helpers import run_demur
from tests.io.test_tables import read, saved

STORED = Path(__file__).parents[1] / "stored/format-1/braking.onnx"
NAMES = ["load", "temp", "price"]
ROWS = [[round(0.37 * (n * 7 % 23), 2), 20.5 + n * 11 % 31, 100.25 + n] for n in range(24)]


def lines(separator=",", rows=ROWS, header=NAMES, form="{}"):
    return "".join(separator.join(map(form.format, row)) + "\n" for row in [header, *rows] if row)


def cells(path, **options):
    with open_table(path, ReadOptions(**options)) as table:
        batch = joined(list(table.batches))
    return table.names, [list(row) for row in batch.frame.rows()], table.notices


def assert_is_clean(table, names=NAMES):
    assert [column.name for column in (*table.columns, *table.target_columns)] == names
    assert np.c_[table.values, table.targets].tolist() == ROWS


CLEAN, BODY = lines(), lines(header=None)
NUMBERED = [[n + 1, *row] for n, row in enumerate(ROWS)]
QUOTED = [f'"{name}"' for name in NAMES]
R_ROWS = [[f'"car {n}"', *row] for n, *row in NUMBERED]
ARFF = "% made up\n@RELATION x\n\n@attribute load real\n@attribute 'temp' numeric\n"
LAYOUTS = {
    "spaces": (lines(" "), None),
    "aligned": (lines("", form="{:>9}"), None),
    "left aligned, with CRLF": (lines("", form="{:<9}").replace("\n", "\r\n"), None),
    "runs of tabs": (lines("\t", header=NAMES).replace("5\t", "5\t\t"), None),
    "spaces and a tab": (lines(" ").replace(" 1", "\t1"), None),
    "spaces and decimal commas": (lines("  ").replace(".", ","), None),
    "spaces below a title": ("Wear trials\n\n" + lines(" "), None),
    "comma and space below a title": ("The wear trials\n" + lines(", "), None),
    "comments": ("# north\n# desk, room 2, weekdays\n#\n" + CLEAN, "3 lines starting with #"),
    "many comments": ("#a,b,c\n" * 300 + CLEAN, "300 lines starting with #"),
    "comments among rows": (
        CLEAN.replace("\n0.0,", "\n# new, 2, 3\n#1,2,3\n0.0,") + "#end",
        "5 lines",
    ),
    "comments above spaces": ("# north site\n" + lines(" ") + "# 24 rows\n", "2 lines"),
    "header as a comment": ("# by NumPy\n# " + CLEAN, "1 line "),
    "header as a comment, with spaces": ("# " + lines(" "), None),
    "units": (lines(rows=[["kN", "°C", "EUR"], *ROWS]), "row 2, which holds units"),
    "units in brackets": (lines(rows=[["[-]", "", "(per item)"], *ROWS]), "holds units"),
    "units in words": (lines(rows=[["1", "Fahrenheit", "kilonewtons"], *ROWS]), "holds units"),
    "footnotes": (CLEAN + "\nNotes:\n1. Rounded.\nGenerated 2024-05-01 10:00\n", "from row 27"),
    "printed index": (lines("  ", [[n - 1, *row] for n, *row in NUMBERED]), "Left out 'column_1'"),
    "units with spaces": (lines(" ", [["m/s", "degC", "%"], *ROWS]), "holds units"),
    "source": (CLEAN + "\nSource: Statistics Office\n", "note from row 27: 'Source: Stat"),
    "source without a gap": (CLEAN + "Source: Office, London, 2024\n", "closing note"),
    "padded notes": (CLEAN + ",,\nNotes,,\n* Provisional,,\nEnd,,\n", "note from row 27"),
    "row count": (CLEAN + "(24 rows)\n", "closing note"),
    "totals and a note": (CLEAN + "Total,1,2\n\nAll figures are rounded.\n", "closing note"),
    "a note below spaces": (lines(" ") + "\nSource: the office\n", "closing note"),
    "two rows": ("Conditions,,price\nload,temp,\n" + BODY, "rows 1 and 2 as one header"),
    "two rows and units": ("in,in,out\nload,temp,price\nkN,K,$\n" + BODY, "as one header"),
    "write.table": (lines(" ", R_ROWS, QUOTED), "Left out 'column_1'"),
    "write.table with commas": (lines(",", R_ROWS, QUOTED), "Left out 'column_1'"),
    "write.table without quotes": (lines("\t", NUMBERED), "'column_1': it looks like a row id"),
    "JSON Lines": ("# made up\n" + pl.DataFrame(ROWS, NAMES, orient="row").write_ndjson(), None),
    "arff": (ARFF + "@attribute price{1,2}\n@data\n% rows\n" + lines(", ", header=None), None),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_clean_table_and_says_what_it_skipped(tmp_path, name):
    content, words = LAYOUTS[name]
    notices = []
    assert_is_clean(read(saved(tmp_path, content), notices))
    assert words in " ".join(notices) if words else not notices


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('x name\n1 "a, b"\n2 "say ""hi"""\n', [["1", "a, b"], ["2", 'say "hi"']]),
        ('x  y  name\n1  2\t"ford pinto"\n3  4\t"vw"\n',
         [["1", "2", "ford pinto"], ["3", "4", "vw"]]),
        ("car name   x\nford t   1\nvw  2\nfiat 500 l  3\n",
         [["ford t", "1"], ["vw", "2"], ["fiat 500 l", "3"]]),
        (ARFF + "@data\n'a, b\\'s',?\n", [["a, b's", "?"]]),
        ("x y\n1 100\n2 250\n", [["1", "100"], ["2", "250"]]),
        ("engine power\n74 bhp\n80 bhp\n", [["74 bhp"], ["80 bhp"]]),
        ("start time\n2024-01-01 10:00\n", [["2024-01-01 10:00"]]),
        ("street\n12 High St\n3 Low Rd\n", [["12 High St"], ["3 Low Rd"]]),
        ("store name\tx\nStore 1\t5\nStore 2\t6\n", [["Store 1", "5"], ["Store 2", "6"]]),
        ("id,size in cm\n1,10 x 20\n2,3 x 4\n", [["1", "10 x 20"], ["2", "3 x 4"]]),
        ("a\tb\tc\n1\t\t3\n4\t\t6\n", [["1", None, "3"], ["4", None, "6"]]),
        ("#,x\n1,2\n", [["1", "2"]]),
        ("#id,x\n#1,2\n#2,3\n", [["#1", "2"], ["#2", "3"]]),
        ("colour,x\n#ff0000,1\n#00ff00,\n", [["#ff0000", "1"], ["#00ff00", None]]),
        ("x,y\n1,2\n#DIV/0!,3\n#NV,4\n5,6\n",
         [["1", "2"], ["#DIV/0!", "3"], ["#NV", "4"], ["5", "6"]]),
        ("x,y\nbanana,apple\n1,2\n3,4\n", [["banana", "apple"], ["1", "2"], ["3", "4"]]),
        ("x,y\n1,2\n3,4\nnot a number,5\n", [["1", "2"], ["3", "4"], ["not a number", "5"]]),
        ("x,y\n1,2\n3,4\n5,6\nbanana,\n", [["1", "2"], ["3", "4"], ["5", "6"], ["banana", None]]),
        ("town,x\nA,1\nB,2\nNew York City,\n", [["A", "1"], ["B", "2"], ["New York City", None]]),
        ("town,x\nA,1\nB,2\n\nLeeds,\n", [["A", "1"], ["B", "2"], ["Leeds", None]]),
    ],
    ids=lambda value: ascii(value)[:30],
)  # fmt: skip
def test_cells_that_look_like_layout_stay_cells(tmp_path, content, rows):
    assert cells(saved(tmp_path, content))[1:] == (rows, [])


def test_totals_are_not_scored_but_a_brand_called_total_is(tmp_path):
    content = "brand,litres\n" + "Shell,40\nBP,50\n" * 3
    assert cells(saved(tmp_path, content + "Total,60\n"))[1][-1] == ["Total", "60"]
    _, rows, notices = cells(saved(tmp_path, content + "Total,270\n\nSource: receipts\n"))
    assert (len(rows), notices[0]) == (6, "Skipped row 8, which holds totals.")


def test_a_note_is_found_across_batches_and_only_at_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 256)
    note = "Source: the office of statistics\n" * 20
    _, rows, notices = cells(saved(tmp_path, CLEAN + note + BODY + note))
    assert len(rows) == 24 + 20 + 24
    assert notices[0].startswith("Skipped a closing note from row 70")


@pytest.mark.parametrize(
    "header",
    [
        ["2019", "2020", "2021"],
        ["2020", "2010", "2000"],
        ["load", "temp", "2024"],
        ["1/22/20", "1/23/20", "1/24/20"],
    ],
)
def test_a_header_of_years_or_dates(tmp_path, header):
    rows = [[f"Land {n}", *row] for n, *row in NUMBERED]
    content = '"Source","World"\n\n"Updated","2024-06-28"\n\n' + lines(",", rows, ["Land", *header])
    assert_is_clean(read(saved(tmp_path, content), columns={"target": header[-1]}), header)


def test_years_in_rows_are_no_header(tmp_path):
    with pytest.raises(DemurError, match="--no-header"):
        read(saved(tmp_path, "A,2001,2005\nB,1999,2004\nC,2010,2011\n"))


def test_a_comma_too_many_is_not_taken_for_row_names(tmp_path):
    with pytest.raises(DemurError, match="row 2: it has '5' in column 3, which has no name"):
        read(saved(tmp_path, "id,price\n1,3,5\n2,4,7\n3,1,2\n"))


def test_a_unit_after_a_space_is_not_taken_for_row_names(tmp_path):
    with pytest.raises(DemurError, match="row 2: it has '5' in column 4, which has no name"):
        read(saved(tmp_path, "id power price\n1 74 bhp 5\n2 80 bhp 7\n3 90 bhp 2\n"))


def test_two_full_rows_of_names_need_the_option_that_the_message_gives(tmp_path):
    path = saved(tmp_path, "input,climate,result\n" + CLEAN)
    with pytest.raises(DemurError, match="--header-row 2 if this row is the header"):
        read(path, columns={"target": ()})
    assert_is_clean(read(path, header_row=2))


def test_sparse_arff_is_refused(tmp_path):
    with pytest.raises(DemurError, match="row 7 is sparse ARFF"):
        read(saved(tmp_path, ARFF + "@data\n{0 1}\n"))


def test_merged_cells_fill_their_range_but_a_title_and_a_note_do_not(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        for place, text in {
            "B1:F1": "Trials", "B2:B3": "site", "C2:D2": "load", "E2:F2": "temp",
            "B4:B5": "north", "B6:B7": "south", "B9:F9": "Source: the office",
        }.items():  # fmt: skip
            sheet.merge_range(place, text)
        sheet.write_row("C3", ["min", "max", "min", "top"])
        for at in range(4):
            sheet.write_row(at + 3, 2, [at, 2, 3, 4])
    names, rows, notices = cells(tmp_path / "t.xlsx")
    assert names == ["site", "load min", "max", "temp min", "top"]
    assert [row[0] for row in rows] == ["north", "north", "south", "south"]
    assert len(notices) == 2


@pytest.fixture
def parts(tmp_path):
    """The clean table, in files that share nothing but their columns' names."""
    folder, frame = tmp_path / "parts", pl.DataFrame(ROWS, NAMES, orient="row")
    folder.mkdir()
    saved(folder, lines(";", ROWS[:6]).replace(".", ",") + "Total;1;2\n", "part-1.csv")
    frame[6:12].select(NAMES[::-1]).rename(str.upper).write_parquet(folder / "part-2.parquet")
    frame[12:18].write_ndjson(folder / "part-3.jsonl")
    saved(folder, gzip.compress(lines(rows=ROWS[18:]).encode()), "part-10.csv.gz")
    for name in ("README.txt", "_SUCCESS", ".hidden.csv"):
        saved(folder, "not a table", name)
    return folder


def test_files_a_folder_a_glob_and_a_lazy_frame_are_one_table(parts):
    files = [next(parts.glob(f"part-{n}.*")) for n in (1, 2, 3, 10)]
    lazy = pl.LazyFrame(ROWS, NAMES, orient="row")
    for data in (files, tuple(map(str, files)), parts, f"{parts}/part-*", lazy):
        assert_is_clean(read(data))


def test_each_file_has_its_own_decimal_mark(tmp_path):
    saved(tmp_path, "x;price\n1.234;1,5\n", "a.csv")
    saved(tmp_path, "x,price\n1.234,1.5\n", "b.csv")
    assert read(tmp_path).values.tolist() == [[1_234], [1.234]]


def test_a_partition_is_a_column(tmp_path):
    frame = pl.DataFrame(ROWS, NAMES, orient="row").with_columns(site=pl.Series(["a b", "c"] * 12))
    pyarrow.parquet.write_to_dataset(frame.to_arrow(), tmp_path / "data", ["site"])
    assert read(tmp_path / "data").columns[0].levels == ("a b", "c")


def test_a_fault_among_several_files_names_its_file(parts):
    saved(parts, lines(rows=[[1, 2, 3], [1, 2, "high"]]), "part-4.csv")
    with pytest.raises(DemurError, match=r"part-4\.csv, row 3, column 'price'"):
        read(parts)
    saved(parts, "load,price\n1,2\n", "part-4.csv")
    with pytest.raises(DemurError, match=r"part-4\.csv and .* only one of them has 'temp'"):
        read(parts)
    with pytest.raises(DemurError, match="named twice"):
        read([parts, parts / "part-1.csv"])
    with pytest.raises(DemurError, match=r"\*\.tsv: No such file"):
        read(f"{parts}/*.tsv")


def test_several_files_are_scored_in_order_and_never_replaced(tmp_path):
    frame, model = braking(40).drop("noise_m"), demur.load(STORED)
    (folder := tmp_path / "in").mkdir()
    frame[:10].with_columns(pl.col("speed_kmh").cast(int)).write_parquet(folder / "a.parquet")
    saved(folder, frame[10:].write_csv() + "\nSource: a simulation\n", "b.csv")
    done = run_demur("predict", STORED, *sorted(folder.iterdir()), "--out", tmp_path / "o.parquet")
    assert "b.csv: Skipped a closing note" in done.stderr
    scored = pl.read_parquet(tmp_path / "o.parquet")["prediction"]
    np.testing.assert_allclose(scored[10:], model.predict(frame[10:].lazy()).prediction, 1e-6)
    with pytest.raises(DemurError, match="also an input"):
        demur.score(model, folder, folder / "b.csv")
