import csv
import gzip
import json

import numpy as np
import polars as pl
import pytest

import demur
from demur.io.tables import delimited
from tests.helpers import FIELDS, ORDINARY, call, run_demur

HEADER = "id,speed_kmh,slope_percent,surface,tread_mm"


def scored(model, tmp_path, *lines, header=HEADER, **options):
    (tmp_path / "in.csv").write_text("\n".join([header, *lines, ""]))
    demur.score(model, tmp_path / "in.csv", tmp_path / "out.csv", **options)
    with (tmp_path / "out.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_cells_stay_as_they_were(model, tmp_path):
    (row,) = scored(model, tmp_path, '007,050.0,-1.50," Dry",NA')
    assert list(row) == [
        *HEADER.split(","),
        *FIELDS,
        "defer",
        "reason",
        "cause",
        "model_version",
        "mean",
    ]
    assert row["model_version"] == model.version
    assert list(row.values())[:5] == ["007", "050.0", "-1.50", " Dry", "NA"]
    assert float(row["prediction"]) == model.predict([[50, -1.5, "dry", None]]).prediction[0]


def test_a_value_means_the_same_in_a_file_in_python_and_over_http(model, server, tmp_path):
    cells = [" 5e1 ", "\N{MINUS SIGN}1,5", "WET ", "?"]
    (row,) = scored(model, tmp_path, "1," + ",".join(f'"{cell}"' for cell in cells))
    (answer,) = call(server, "/v1/models/braking:predict", {"instances": [cells]}).json()[
        "predictions"
    ]
    expected = model.predict([[50, -1.5, "wet", None]]).prediction[0]
    assert float(row["prediction"]) == answer["prediction"] == expected
    assert model.predict([cells]).prediction[0] == expected


def test_unreadable_rows_stay_in_place_across_batches(model, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 2_048)
    faults = {0: "fast,0,dry,6", 1: "50,0,dry", 2: "50,0,dry,6,7"}
    lines = [f"{n},{faults.get(n % 7, '50,0,dry,6')}" for n in range(1_500)]
    rows = scored(model, tmp_path, *lines)
    assert [row["id"] for row in rows] == [str(n) for n in range(1_500)]
    assert [row["reason"] for row in rows] == ["invalid" * (n % 7 < 3) for n in range(1_500)]
    assert [row["cause"] for row in rows[:3]] == [
        "column 'speed_kmh': 'fast' is not a number",
        "it has 4 cells, and the header has 5",
        "it has 6 cells, and the header has 5",
    ]
    assert (rows[2]["tread_mm"], rows[2]["prediction"]) == ("6,7", "")


def test_a_bad_json_line_is_kept_as_an_invalid_row(model, tmp_path):
    good = {"speed_kmh": 50, "slope_percent": 0, "surface": "dry", "tread_mm": 6}
    lines = [json.dumps(good), '{"speed_kmh": 5', json.dumps(good | {"late": "007"})]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    demur.score(model, tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    out = pl.read_ndjson(tmp_path / "out.jsonl")
    assert out["reason"].to_list() == [None, "invalid", None]
    assert '{"speed_kmh": 5' in out["cause"][1]
    assert out["late"].to_list() == [None, None, "007"]


def test_json_lines_keep_their_own_values(model, tmp_path):
    records = [ORDINARY | {"id": 2**64 + 1, "meta": {"a": [1]}}, ORDINARY | {"id": 1.5}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    demur.score(model, tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    out = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [dict(list(row.items())[:-11]) for row in out] == records
    demur.score(model, tmp_path / "in.jsonl", tmp_path / "out.csv")
    assert pl.read_csv(tmp_path / "out.csv", infer_schema=False)["id"][0] == str(2**64 + 1)


def test_only_formulas_get_an_apostrophe(model, tmp_path):
    ids = ["=1+1", "@SUM(A1)", "+cmd|x", "-2+3", "-5", "+3.5", "-1,5", "-", "a=b"]
    lines = (f'"{text}",50,0,dry,6' for text in ids)
    rows = scored(model, tmp_path, *lines, header=HEADER.replace("id", "=id"))
    assert [row["'=id"] for row in rows] == ["'" + text for text in ids[:4]] + ids[4:]
    demur.score(model, tmp_path / "in.csv", tmp_path / "out.parquet")
    assert pl.read_parquet(tmp_path / "out.parquet")["=id"].to_list() == ids


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("out.parquet", pl.read_parquet),
        ("out.jsonl", lambda path: pl.read_ndjson(path, infer_schema_length=None)),
        ("out.tsv", lambda path: pl.read_csv(path, separator="\t")),
        ("OUT.CSV.GZ", lambda path: pl.read_csv(gzip.decompress(path.read_bytes()))),
    ],
)
def test_output_formats(model, fresh, tmp_path, name, read):
    fresh.write_parquet(tmp_path / "in.parquet")
    demur.score(model, tmp_path / "in.parquet", tmp_path / name)
    out = read(tmp_path / name)
    assert out.select(fresh.columns).equals(fresh)
    np.testing.assert_allclose(out["upper"], model.predict(fresh).upper, rtol=1e-5)


def test_deferred_rows_go_to_their_own_file_only(model, fresh, tmp_path):
    summary = demur.score(model, fresh, tmp_path / "out.csv", deferred=tmp_path / "deferred.csv")
    accepted, deferred = pl.read_csv(tmp_path / "out.csv"), pl.read_csv(tmp_path / "deferred.csv")
    assert len(accepted) + len(deferred) == summary.rows == len(fresh)
    assert len(deferred) == deferred["defer"].sum() == summary.deferred.total()
    assert not accepted["defer"].any()


def test_a_table_without_rows_gives_a_header(model, tmp_path):
    assert scored(model, tmp_path) == []
    assert (tmp_path / "out.csv").read_text().startswith(HEADER + ",prediction,")


def test_a_clashing_name_is_refused_until_there_is_a_prefix(model, tmp_path):
    header = HEADER.replace("id", "Reason")
    with pytest.raises(demur.DemurError, match=r"'Reason'.*prefix='model_'"):
        scored(model, tmp_path, "x,50,0,dry,6", header=header)
    (row,) = scored(model, tmp_path, "x,50,0,dry,6", header=header, prefix="m_")
    assert (row["Reason"], row["m_defer"]) == ("x", "false")


def test_the_input_is_never_overwritten(model, tmp_path):
    scored(model, tmp_path, "1,50,0,dry,6")
    (tmp_path / "link.csv").symlink_to(tmp_path / "in.csv")
    with pytest.raises(demur.DemurError, match="also an input"):
        demur.score(model, tmp_path / "in.csv", tmp_path / "link.csv")


def test_a_late_failure_leaves_the_old_output(model, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 2_048)
    before = scored(model, tmp_path, "1,50,0,dry,6"), (tmp_path / "out.csv").read_text()
    with pytest.raises(demur.DemurError, match="opens a quote"):
        scored(model, tmp_path, *["1,50,0,dry,6"] * 2_000, '"2,50,0,dry,6', "3,50,0,dry,6")
    assert (tmp_path / "out.csv").read_text() == before[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]


def test_standard_input_and_output(folder):
    table = f"{HEADER}\n007,50,0,dry,6\n"
    done = run_demur("predict", folder / "braking.onnx", "-", "--format", "jsonl", input=table)
    answer = json.loads(done.stdout)
    assert (answer["id"], answer["defer"]) == ("007", False)
    assert done.stderr == "Scored 1 rows, and deferred 0.\n"


def test_many_rows_read_their_categories_as_few_do(model, fresh):
    spellings = pl.Series(["dry", " Wet", "snow", "ash", None, "NA"] * 20)
    rows = fresh.head(len(spellings)).with_columns(surface=spellings)
    marked = model.manifest.input.with_markers(("wet",))
    for model_input in (model.manifest.input, marked):
        few = [model_input.read(part).values for part in rows.iter_slices(6)]
        np.testing.assert_array_equal(model_input.read(rows).values, np.concatenate(few))
