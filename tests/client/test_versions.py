"""The client while its model is swapped, and at each of the service's limits."""

import base64
import io
import json
import shutil

import numpy as np
import polars as pl
import pytest
from PIL import Image

import demur
from demur.client import packed
from demur.client.labels import Labelled
from demur.client.transport import Connection
from demur.inputs.image import MOST_PIXELS_PER_REQUEST
from demur.local_server import local_server
from tests.helpers import ORDINARY, ROOT, assert_same_answers, call, log_records, metric
from tests.service.raw import wait_until

STORED = ROOT / "tests/stored/format-1"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    place = tmp_path_factory.mktemp("served")
    for name in ("braking.onnx", "pose.onnx"):
        shutil.copy(STORED / name, place)
    with local_server([place, "--max-body-mb", 1]) as server:

        def swap(model):
            model.save(place / "braking.onnx")
            path = "/v1/models/braking"
            wait_until(lambda: call(server, path).json()["version"] == model.version)

        yield server, swap


@pytest.fixture(scope="module")
def old():
    return demur.load(STORED / "braking.onnx")


def after_requests(monkeypatch, count, action):
    ask, sent = Connection.ask, []

    def counted(self, path, body=None, *more, **named):
        reply = ask(self, path, body, *more, **named)
        sent.extend([path] * (body is not None))
        if body is not None and len(sent) == count:
            action()
        return reply

    monkeypatch.setattr(Connection, "ask", counted)


def test_a_client_follows_a_swap_between_calls_and_during_one(served, model, fresh, monkeypatch):
    (server, swap), full, table = served, model, fresh.drop("noise_m").head(300)
    sampled = demur.train(table, method="mc-dropout", epochs=1, split_by="none", quiet=True)
    swap(sampled)
    with demur.Client(server.url, "braking") as client:
        assert client.predict(ORDINARY).version == sampled.version
        swap(full)
        result, expected = (each.predict(fresh, max_aleatoric=3) for each in (client, full))
        assert result.version == expected.version == full.version
        assert_same_answers(result, expected)
        swap(sampled)
        assert client.predict(ORDINARY).aleatoric is None
        after_requests(monkeypatch, 1, lambda: swap(full))
        result = client.predict(fresh)
    assert result.version == full.version
    np.testing.assert_allclose(result.uncertainty, full.predict(fresh).uncertainty, 1e-4)


def test_a_file_says_which_version_answered_each_row(
    served, model, old, fresh, monkeypatch, tmp_path, capsys
):
    (server, swap), out = served, tmp_path / "out.parquet"
    monkeypatch.setattr("demur.io.tables.table.BATCH_CELLS", 2_500 * fresh.width)
    swap(model)
    monkeypatch.setattr("demur.scoring.ahead", map)
    send = demur.Client.send

    def send_then_swap(*arguments):
        if len(result := send(*arguments)):
            swap(old)
        return result

    monkeypatch.setattr(demur.Client, "send", send_then_swap)
    scored = demur.score(f"{server.url}/v1/models/braking", fresh, out, quiet=False)
    assert scored.versions == {model.version: 2_500, old.version: 500}
    assert f"{old.version} answered 500 rows" in capsys.readouterr().err
    for each in (model, old):
        part = pl.read_parquet(out).filter(model_version=each.version)
        np.testing.assert_allclose(part["upper"], each.predict(part).upper, 1e-4)
    assert part["mean"].null_count() == len(part) == 500


def test_a_service_of_the_last_release_gets_json(served, old, fresh, monkeypatch):
    server, swap = served
    swap(old)
    ask, bodies = Connection.ask, []

    def without_packed(self, path, body=None, *more):
        reply = ask(self, path, body, *more)
        bodies.extend([json.loads(body)] if body else [])
        return reply if body else reply | {"packed": False}

    monkeypatch.setattr(Connection, "ask", without_packed)
    with demur.Client(server.url, "braking") as client:
        result = client.predict(fresh, keys=range(len(fresh)))
    assert_same_answers(result, old.predict(fresh))
    assert result.version == old.version and bodies[1]["instances"][0]["key"] == "2000"
    assert Labelled.of([{"closed": 2}, {"closed": 1}]) == 3


def test_losing_the_certificate_in_a_swap_is_logged(served, model, fresh):
    server, swap = served
    certified = demur.calibrate(model, fresh, tolerance=15, quiet=True)
    for each in (model, certified, model):
        swap(each)

    def warnings():
        return [r for r in log_records(server) if "certified model was replaced" in r["message"]]

    wait_until(warnings)
    assert [(r["level"], r["replaces"]) for r in warnings()] == [("warning", certified.version)]


def photo(width, height):
    Image.new("RGB", (width, height), "grey").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.mark.parametrize(("fault", "words"), [("gone.png", "gone.png"), (b"junk", "not a whole")])
def test_the_instance_at_fault_is_counted_from_the_start_of_the_call(served, fault, words):
    images = [photo(40, 40)] * 40
    images[35] = fault
    with (
        demur.Client(served[0].url, "pose") as client,
        pytest.raises(demur.DemurError, match=f"instance 35: .*{words}"),
    ):
        client.predict(images, on_invalid="error")


def test_requests_keep_to_the_limits_on_pixels_and_bytes(served, old, fresh):
    server, swap = served
    swap(old)
    file = io.BytesIO()
    Image.new("L", (4_032, 3_024)).save(file, "JPEG", optimize=True)
    assert MOST_PIXELS_PER_REQUEST < 24 * 4_032 * 3_024
    with local_server([STORED / "pose.onnx"]) as roomy, demur.Client(roomy.url) as client:
        assert not client.predict([file.getvalue()] * 24).details
        assert metric(roomy, "demur_request_duration_seconds_count") > 1
    rows = pl.concat([fresh] * 10).with_columns(key=pl.lit("k" * 100), surface=pl.lit("s" * 50))
    with demur.Client(server.url, "braking") as client:
        assert_same_answers(client.predict(rows), old.predict(rows))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"matrix": [50, 0, 0]}, "rows of 4"),
        ({"matrix": [50, 0, 0.5, 6]}, "'surface' cannot hold 0.5"),
        ({"matrix": [50, 0, -1, 6]}, "'surface' cannot hold -1"),
        ({"matrix": [50, 0, 0, np.inf]}, "too large"),
        ({"positions": [1], "instances": [ORDINARY]}, "positions"),
        ({"instances": [ORDINARY]}, "positions"),
        ({"keys": ["a", "b"]}, "2 keys"),
    ],
)
def test_a_faulty_packed_request_is_refused(server, model, change, words):
    body = {"version": model.version, "instances": [], "matrix": [50, 0, 0, 6]} | change
    body["matrix"] = base64.b64encode(np.array(body["matrix"], "<f8").tobytes()).decode()
    reply = call(server, "/v1/models/braking:predict", body, {"Content-Type": packed.MEDIA_TYPE})
    assert reply.status == 422 and words in reply.json()["error"]
