"""Each case of docs/torch.md, from the user's model to an answer over HTTP, with one server."""

import contextlib
import functools
import json
import re
import shlex
import subprocess
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from torchvision.transforms import v2

import demur
from demur.cli import commands
from demur.io.tables.options import ReadOptions
from demur.training.options import ColumnOptions, FitOptions
from demur.training.tasks import unaided
from demur.training.tasks.detect import open_for_training
from demur.training.tasks.module import UserModule
from tests.figures import instance, write_people, write_rooms
from tests.helpers import ROOT, assert_same_answers, call, decide, defer, with_reviews

IMPORTS, *BLOCKS = re.findall(r"(?ms)^```\w+\n(.*?)^```", (ROOT / "docs/torch.md").read_text())
CASES = {
    re.search(r"models/(\w+)\.onnx", make)[1]: (make, ask)
    for make, ask in zip(BLOCKS[::2], BLOCKS[1::2], strict=True)
}
TINY_VIT = "test_vit --no-pretrained --epochs 1 --image-size 32"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The folder, and what each example left in its variables. Fits are short."""
    place, left = tmp_path_factory.mktemp("manual"), {}
    write_people(place, "people", 110, 0)
    rooms = pl.read_csv(write_rooms(place, "rooms", 130, 0))
    columns = {"area": "left", "floor": pl.col("left") % 5, "price": pl.col("distance") / 1_000}
    rooms.select("image", **columns).write_csv(place / "photos.csv")
    Image.open(place / "people/1.png").save(place / "person.jpg")
    Image.open(place / "rooms/1.png").resize((640, 480)).save(place / "photo.jpg")
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(place):
        patch.setattr(unaided, "STEPS_SHARE", 0.01)
        patch.setattr(demur, "wrap", functools.partial(demur.wrap, epochs=10, quiet=True))
        for name, (make, _) in CASES.items():
            torch.manual_seed(0)
            if make.startswith("demur train"):
                arguments = shlex.split(make.replace("vit_tiny_patch16_224", TINY_VIT))[1:]
                CliRunner().invoke(commands, arguments, catch_exceptions=False)
                continue
            exec(IMPORTS + make.replace("trunk=trunk", "trunk=trunk, epochs=1"), variables := {})
            left[name] = SimpleNamespace(**variables, model=demur.load(f"models/{name}.onnx"))
    return SimpleNamespace(place=place, **left)


@pytest.fixture(scope="module")
def served(made):
    with with_reviews(made.place / "models", made.place / "reviews.db") as server:
        yield server


def exported(made, model, out):
    arguments = "reviews", "export", made.place / "reviews.db", "--model", model, "--out", out
    CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("name", CASES)
def test_a_case_is_a_dozen_lines_that_end_in_an_answer(made, served, name):
    make, ask = CASES[name]
    assert len([line for line in (make + ask).splitlines() if line]) <= 12
    ask = ask.replace("http://127.0.0.1:8000", served.url)
    done = subprocess.run(["bash", "-ec", ask], cwd=made.place, capture_output=True, check=True)
    (answer,) = json.loads(done.stdout)["predictions"]
    assert np.all(np.less(answer["lower"], answer["upper"])), answer


def test_a_forecast_keeps_its_shape_and_each_number_its_own_scale(made, served, tmp_path):
    case, inputs = made.forecast, made.forecast.inputs[:200]
    result = case.model.predict(inputs)
    np.testing.assert_allclose(result.prediction, case.module(inputs).detach(), atol=1e-6)
    assert np.median(result.uncertainty, (0, 1)) == pytest.approx([1, 0.1, 30], rel=0.2)
    demur.score(case.model, inputs, tmp_path / "out.csv")
    scored = pl.read_csv(tmp_path / "out.csv")["wind_23_upper"]
    np.testing.assert_allclose(scored, result.upper[:, 23, 1], atol=1e-5)
    with demur.Client(served.url, "forecast") as client:
        assert_same_answers(client.predict(inputs, dry_run=True), result)
        review_id = client.predict([[90, 0, 0]]).review_id[0]
    label = np.arange(72.0).reshape(24, 3).tolist()
    assert decide(served, review_id, "correct", value=label).json()["value"] == label


def test_named_inputs_mean_the_same_by_every_way_in(made, served, tmp_path):
    case = made.reader
    batch = {name: tensor[:5].numpy().copy() for name, tensor in case.inputs.items()}
    own = case.module(*map(torch.from_numpy, batch.values())).detach()[:, 0]
    batch["ids"][1, 2], batch["ids"][3, 0] = 100, -1
    result = case.model.predict(batch)
    np.testing.assert_allclose(result.prediction[::2], own[::2], atol=1e-6)
    assert result.reason[[1, 3]].tolist() == ["invalid"] * 2 and result.cause[1] == ["ids"]
    assert "100 at [2]" in result.detail[1] and "0 to 99" in result.detail[1]

    np.savez(tmp_path / "rows.npz", **batch)
    cells = {name: list(map(json.dumps, array.tolist())) for name, array in batch.items()}
    pl.DataFrame(cells).write_csv(tmp_path / "rows.csv")
    with demur.Client(served.url, "reader") as client:
        assert_same_answers(client.predict(batch, dry_run=True), result)
        for scorer, name in [
            (case.model, "rows.npz"),
            (case.model, "rows.csv"),
            (client, "rows.csv"),
        ]:
            demur.score(scorer, tmp_path / name, tmp_path / "out.parquet")
            upper = pl.read_parquet(tmp_path / "out.parquet")["upper"].to_numpy()
            np.testing.assert_allclose(upper, result.upper, atol=1e-5)

    tensors = call(served, "/v2/models/reader").json()["inputs"]
    assert [(t["name"], t["datatype"]) for t in tensors] == [("ids", "INT64"), ("mask", "BOOL")]
    tensors = [t | {"shape": [5, 4], "data": batch[t["name"]].tolist()} for t in tensors[::-1]]
    body = {"inputs": tensors, "parameters": {"on_invalid": "defer"}}
    outputs = call(served, "/v2/models/reader/infer", body).json()["outputs"]
    outputs = {output["name"]: output["data"] for output in outputs}
    np.testing.assert_allclose(np.array(outputs["upper"], float), result.upper, atol=1e-5)
    stored = call(served, f"/v1/reviews/{outputs['review_id'][1]}").json()["instance"]
    assert stored == {name: array[1].tolist() for name, array in batch.items()}


def test_exported_cases_of_named_inputs_are_labelled_data(made, served, tmp_path):
    case, sent = made.reader, {"ids": [99] * 4, "mask": [False] * 4}
    (review_id,) = defer(served, [sent], path="/v1/models/reader:predict", max_uncertainty=0)
    assert decide(served, review_id, "correct", value=3).status == 200
    exported(made, "reader", tmp_path / "more.csv")
    data = tuple(case.inputs.values()), case.targets
    asked = ColumnOptions(corrections=tmp_path / "more.csv")
    module = UserModule(case.module, True)
    task = open_for_training(data, module, asked, FitOptions(), ReadOptions(), print)
    read, truth = task.read(np.flatnonzero(task.fit_only))
    assert (read.values["ids"].tolist(), truth.tolist()) == ([sent["ids"]], [[3]])

    cells = {name: tensor.tolist() for name, tensor in case.inputs.items()}
    table = pl.DataFrame(cells | {"target": case.targets[:, 0].double().numpy()})
    from_table, from_arrays = (demur.evaluate(case.model, d, quiet=True) for d in (table, data))
    assert from_table == from_arrays


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        ({"ids": [1, 2, 3, 4]}, "'mask': it is missing"),
        ({"ids": [1, 2, 3, 4.5], "mask": [1] * 4}, "cannot hold 4.5"),
        ({"ids": [1, 2, 3, 1e30], "mask": [1] * 4}, "cannot hold 1e+30"),
        ({"ids": [1, 2, 3, 4], "mask": [2] * 4}, "cannot hold 2"),
        ({"ids": [1, 2], "mask": [1] * 4}, "[4] whole numbers, not [2]"),
        ([[1, 2, 3, 4], [1] * 4], 'an instance is {"ids": [...], "mask": [...]}'),
    ],
)
def test_a_faulty_instance_is_told_why(served, sent, words):
    reply = call(served, "/v1/models/reader:predict", {"instances": [sent]})
    assert reply.status == 422 and words in reply.json()["error"]


def pixels(path, size, mean, std):
    steps = v2.Resize(size), v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(mean, std)
    return v2.Compose(steps)(Image.open(path))[None]


def test_an_image_model_gets_what_torchvision_would_give_it(made):
    case, photo = made.price, made.place / "photo.jpg"
    own = case.module.eval()(pixels(photo, (32, 32), **case.imagenet)).item()
    assert case.model.predict(photo).prediction[0] == pytest.approx(own, abs=1e-5)
    assert demur.evaluate(case.model, made.place / "photos.csv", quiet=True)["basis"] == "held_out"


def test_an_image_with_a_table_goes_round_the_review_loop(made, served, tmp_path):
    case, photo = made.flat, made.place / "photo.jpg"
    own = case.module(pixels(photo, (32, 32), [0], [1]), torch.tensor([[900.0, 2]])).item()
    with demur.Client(served.url, "flat") as client:
        result = client.predict({"floor": 2, "image": str(photo), "area": 900})
    assert result.prediction[0] == pytest.approx(own, rel=1e-5)
    assert (result.reason[0], result.cause[0]) == ("novel", ["area"])
    cells = {"image": instance(photo.read_bytes())["image"]["b64"], "area": 900, "floor": 2}
    tensors = call(served, "/v2/models/flat").json()["inputs"]
    body = {"inputs": [t | {"shape": [1], "data": [cells[t["name"]]]} for t in tensors]}
    outputs = call(served, "/v2/models/flat/infer", body).json()["outputs"]
    assert outputs[0]["data"] == pytest.approx([own], rel=1e-5)

    cookie = call(served, "/review/sign-in", b"name=Ada").headers["set-cookie"]
    signed_in = {"Cookie": cookie.partition(";")[0]}
    page = call(served, f"/review/{result.review_id[0]}", headers=signed_in).body.decode()
    assert "data:image/jpeg" in page and "<b>900.0</b>" in page
    assert decide(served, result.review_id[0], "correct", value=3).status == 200
    exported(made, "flat", tmp_path / "more.csv")
    demur.score(case.model, tmp_path / "more.csv", tmp_path / "out.csv")
    again = pl.read_csv(tmp_path / "out.csv").select("price", "prediction").row(0)
    assert again == pytest.approx((3, own), rel=1e-5)
    assert demur.evaluate(case.model, made.place / "photos.csv", quiet=True)["basis"] == "held_out"


def test_heatmaps_give_joints_in_the_pixels_that_were_sent(made):
    """With its margin, this box is 48 x 64 pixels from (20, 8), so nothing is resampled."""
    case, photo = made.joints, Image.open(made.place / "people/1.png")
    crop = v2.functional.to_image(photo.crop((20, 8, 68, 72)))[None] / 255
    cells = case.module((crop - 0.5) / 0.25)[0].flatten(1).argmax(1)
    own = torch.stack([cells % 12, cells // 12], 1) * 4 + 2 + torch.tensor([20, 8])
    result = case.model.predict({"image": photo, "box": [34, 14.4, 20, 51.2]})
    np.testing.assert_allclose(result.prediction[0], own, atol=1e-3)


def test_a_models_own_distribution_is_kept_and_calibrated(made):
    case, inputs = made.evidential, torch.linspace(-2, 2, 500)[:, None]
    with torch.no_grad():
        own, head, result = case.module(inputs), case.model.head(inputs), case.model.predict(inputs)
    for name, values in own._asdict().items():
        np.testing.assert_allclose(head[name].ravel(), values.ravel(), 1e-4, 1e-6)
    for part in ("aleatoric", "epistemic"):
        factors = getattr(result, part) / getattr(own, f"{part}_variance").sqrt().numpy()[:, 0]
        np.testing.assert_allclose(factors, factors[0], 1e-3)
    truth = inputs.sin() + 0.1 * torch.randn(500, 1, generator=torch.Generator().manual_seed(1))
    assert 0.85 < demur.evaluate(case.model, (inputs, truth))["coverage"] < 0.96

    case = made.gaussian
    result = case.model.predict(case.inputs)
    np.testing.assert_allclose(result.aleatoric, (case.log_variance / 2).exp(), 0.1)
    assert result.epistemic is None and case.model.predict([[0, 30, 0]]).reason[0] == "novel"
