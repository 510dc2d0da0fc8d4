"""Real files from skl2onnx, LightGBM and torch. Only the first is fitted, since that is slow."""

import pickle
import warnings

import lightgbm
import numpy as np
import onnx
import onnxmltools
import pandas as pd
import polars as pl
import pytest
import skl2onnx
import torch
from click.testing import CliRunner
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import demur
from demur.cli import commands
from demur.runtime.devices import cpu_session
from demur.training.options import FitOptions, WrapOptions
from demur.training.tasks import pilot, unaided
from demur.training.tasks.onnx import OnnxTask
from tests.helpers import call, decide, defer, plane, with_reviews

# To the user's model, "oak" and "Oak" differ. The rows that demur gets have no "elm".
WOODS = {"oak": 5.0, "Oak": -5.0, "pine": 0.0, "elm": 9.0}
X, Y = plane(200).drop("y").to_numpy().astype(np.float32), plane(200)["y"].to_numpy()


def planks(rows, seed, woods=3):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"length (m)": rng.uniform(1, 4, rows), "knots": rng.integers(0, 5, rows)})
    frame["wood"] = rng.choice(list(WOODS)[:woods], rows)
    price = 10 * frame["length (m)"] - frame["knots"] + frame["wood"].map(WOODS)
    return frame.assign(note="unread", price=price + rng.normal(0, 1, rows))


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory):
    """The user's predictions for a frame, and the folder with the file that demur wrote."""
    place, old = tmp_path_factory.mktemp("onnx"), planks(500, 0, 4)
    inputs = old[["wood", "knots", "length (m)"]].astype({"length (m)": np.float32})
    columns = make_column_transformer((OneHotEncoder(), ["wood"]), remainder="passthrough")
    theirs = skl2onnx.to_onnx(make_pipeline(columns, Ridge()).fit(inputs, old["price"]), inputs[:1])
    onnx.save(theirs, place / "theirs.onnx")
    planks(400, 1).to_csv(place / "new.csv", index=False)
    line = f"wrap {place}/theirs.onnx {place}/new.csv --out {place}/m.onnx --epochs 5 --members 1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unaided, "STEPS_SHARE", 0.15)
        done = CliRunner().invoke(commands, line.split(), catch_exceptions=False)
    assert "Left out 'note'" in done.stderr and "Warning" not in done.stdout
    (place / "theirs.onnx").unlink()
    session = cpu_session(theirs.SerializeToString())

    def predict(rows):
        cells = (rows[[name]].to_numpy(kind) for name, kind in inputs.dtypes.map(_numpy).items())
        feed = dict(zip((tensor.name for tensor in session.get_inputs()), cells, strict=True))
        return session.run(None, feed)[0].ravel().tolist()

    return predict, place


def _numpy(kind):
    return kind if isinstance(kind, np.dtype) else np.dtype(object)


def test_named_and_text_inputs_reach_the_model_as_they_were_sent(wrapped):
    (theirs, place), rows = wrapped, planks(300, 2, 4)
    model = pickle.loads(pickle.dumps(demur.load(place / "m.onnx")))
    assert model.columns == ["length (m)", "knots", "wood"]
    (place / "rows.csv").write_text(rows.to_csv(index=False).replace(",", ", "))
    cells = rows[model.columns]
    for given in (rows, rows.to_dict("records"), cells.to_numpy(), cells.to_numpy().tolist()):
        assert model.predict(given).prediction.tolist() == theirs(rows)
    assert demur.score(model, place / "rows.csv")["prediction"].to_list() == theirs(rows)
    assert demur.evaluate(model, place / "rows.csv", quiet=True)["rows"] == len(rows)
    assert set(model.predict(rows[rows["wood"] == "elm"]).reason) == {"novel"}
    assert 0.83 < demur.evaluate(model, planks(1_000, 3), quiet=True)["coverage"] < 0.97
    assert demur.evaluate(model, place / "new.csv", quiet=True)["basis"] == "held_out"
    assert demur.compare(model, place / "m.onnx", rows, split_by="none", quiet=True)["passed"]


def test_a_row_that_the_model_cannot_take_is_invalid_by_itself(wrapped):
    (theirs, place), rows = wrapped, planks(1, 2)
    row = rows.to_dict("records")[0]
    changes = [{"wood": "OAK"}, {"knots": 1.5}, {"knots": None}, {"length (m)": None}, {}]
    answers = demur.load(place / "m.onnx").predict([row | change for change in changes])
    assert answers.reason[:4].tolist() == ["invalid"] * 4
    for detail, words in zip(answers.detail, ["refused", "1.5", "missing", "finite"], strict=False):
        assert words in detail
    assert answers.prediction[4] == theirs(rows)[0]


def test_the_service_and_the_queue(wrapped):
    (theirs, place), rows = wrapped, planks(40, 2, 4).drop(columns=["note", "price"])
    with (
        with_reviews(place / "m.onnx", place / "r.db") as server,
        demur.Client(server.url) as client,
    ):
        reply = call(server, "/predict", {"instances": rows.to_dict("records")}).json()
        assert [answer["prediction"] for answer in reply["predictions"]] == theirs(rows)
        remote = client.predict(rows)
        assert remote.prediction.tolist() == theirs(rows)
        kinds = {"length (m)": "FP64", "knots": "INT64", "wood": "BYTES"}
        tensors = [
            {"name": name, "shape": [40], "datatype": kind, "data": rows[name].tolist()}
            for name, kind in kinds.items()
        ]
        outputs = call(server, "/v2/models/m/infer", {"inputs": tensors}).json()["outputs"]
        assert outputs[0]["data"] == pytest.approx(theirs(rows))
        keyed = rows[rows["wood"] == "elm"].reset_index(names="key").to_dict("records")
        tries = [defer(server, some, {"Idempotency-Key": "run"}) for some in (keyed, keyed[::-1])]
        assert tries[0] == tries[1][::-1]
        graph = demur.load(place / "m.onnx").manifest.input.wrapped.graph.encode()
        assert graph[:60] not in call(server, "/v1/models/m").body
        case = remote.review_id[rows["wood"].tolist().index("elm")]
        assert decide(server, case, "correct", value=12.5).status == 200
    assert not any(graph[:60] in file.read_bytes() for file in place.glob("r.db*"))
    line = f"reviews export {place}/r.db --out {place}/fixed.csv"
    CliRunner().invoke(commands, line.split(), catch_exceptions=False)
    assert pd.read_csv(place / "fixed.csv")[["wood", "price"]].values.tolist() == [["elm", 12.5]]


def forest(path):
    model = RandomForestRegressor(5, max_depth=4, random_state=0).fit(X, Y)
    onnx.save(skl2onnx.to_onnx(model, X[:1]), path)
    return model.predict(X)


def boosted(path):
    model = lightgbm.LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1).fit(X, Y)
    onnx.save(onnxmltools.convert_lightgbm(model, None, [("X", FloatTensorType([None, 3]))]), path)
    return model.booster_.predict(X)


def network(path):
    """torch's defaults fix the batch size, and put the weights in a second file."""
    module = torch.nn.Sequential(torch.nn.Linear(3, 400), torch.nn.Linear(400, 1)).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.zeros(7, 3),), path, verbose=False)
    return module(torch.from_numpy(X)).detach().numpy()[:, 0]


def opened(model, data, **options):
    return OnnxTask(model, data, WrapOptions(model, data, **options), lambda text: None)


@pytest.mark.parametrize("export", [forest, boosted, network])
def test_one_matrix_takes_the_columns_in_order(export, tmp_path):
    expected = export(tmp_path / "theirs.onnx")
    rows = plane(200).with_row_index("id")
    task = opened(tmp_path / "theirs.onnx", rows, ignore="id")
    np.testing.assert_allclose(task.table.predictions[:, 0], expected, atol=1e-5)
    with pytest.raises(demur.DemurError, match=r"takes 3 values.*4 columns.*--ignore"):
        opened(tmp_path / "theirs.onnx", rows)


def test_a_column_that_names_the_groups_may_be_an_input(tmp_path):
    expected, rows = forest(tmp_path / "theirs.onnx"), plane(200)
    for table, by in ((rows, "a"), (rows.with_row_index("site"), "site")):
        task = opened(tmp_path / "theirs.onnx", table, split_by=by)
        np.testing.assert_allclose(task.table.predictions[:, 0], expected, atol=1e-5)


def prepared(model, rows):
    task, every = opened(model, rows), np.arange(len(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pilot, "STEPS", 1)
        task.prepare(every, every, FitOptions())
    return task


def test_columns_in_another_order_are_pointed_out():
    rows = plane(200).with_columns(c=100 * pl.col("c"))
    theirs = skl2onnx.to_onnx(Ridge().fit(rows.drop("y").to_numpy(), Y), X[:1])
    assert "constant" not in prepared(theirs, rows).summary()
    assert "in their order" in prepared(theirs, rows.select("c", "a", "b", "y")).summary()


def test_an_id_outside_those_seen_is_novel():
    theirs = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        shelves (int64[N, 1] shelf) => (float[N, 1] y) { y = Gather(table, shelf) }""")
    theirs.graph.initializer.append(onnx.numpy_helper.from_array(Y[:40].astype("f"), "table"))
    shelf = np.arange(200) % 40
    served = prepared(
        theirs, pl.DataFrame({"shelf": shelf, "y": Y[shelf] + X[:, 0]})
    ).served_input()
    encoded = served.encode(served.read([[0], [-1], [40]]))
    assert encoded.novel[:2].any(axis=1).tolist() == [False, True] and list(encoded.problems) == [2]


def test_what_cannot_be_wrapped_is_refused_with_advice(wrapped, tmp_path):
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(Ridge()))
    forest(tmp_path / "theirs.onnx")
    cases = {
        "not an ONNX file": tmp_path / "model.pkl",
        "No such file": tmp_path / "absent.onnx",
        "demur wrote it": wrapped[1] / "m.onnx",
        "regression": skl2onnx.to_onnx(LogisticRegression().fit(X, Y > 0), X[:1]),
        "gives 2 numbers": skl2onnx.to_onnx(Ridge().fit(X, X[:, :2]), X[:1]),
        "prediction='guess'": Ridge().fit(X, Y),
    }
    for words, model in cases.items():
        with pytest.raises(demur.DemurError, match=words):
            demur.wrap(model, X, Y, quiet=True)
    with pytest.raises(demur.DemurError, match="is also an input"):
        demur.wrap(tmp_path / "theirs.onnx", X, Y, out=tmp_path / "theirs.onnx")
