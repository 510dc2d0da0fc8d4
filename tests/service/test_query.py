"""`mean`, `level`, `quantiles` and `above` over HTTP."""

import json

import numpy as np
import pytest

import demur
from demur import query
from demur.service import batches
from demur.service.jobs import Job
from demur.service.outcomes.monitor import Live, Monitor
from demur.service.protocols.instances import InstancesCodec
from demur.service.protocols.open_inference import InferenceCodec
from demur.service.reviews.capture import Capture
from demur.service.settings import Settings
from tests.helpers import ORDINARY, ROOT, WILD, call, plane
from tests.postgres import free_port

ASKED = {"level": 0.5, "quantiles": [0.99, 0.1], "above": 1}
FIELDS = ("lower", "upper", "mean", "quantiles", "probability_above")
MATRIX = plane(3).drop("y").to_numpy()
INPUTS = [{"name": "inputs", "shape": [3, 3], "datatype": "FP64", "data": MATRIX.tolist()}]


def in_one_batch(model, *bodies):
    codec = InstancesCodec(model, True)
    jobs = [Job(codec, {}, json.dumps(body).encode(), None, 0) for body in bodies]
    for job in jobs:
        batches.decode(model, job)
    batches.answer(model, Capture(model, Settings(audit_share=1), Live(Monitor("", ""))), jobs)
    return jobs


def infer(server, parameters, outputs=()):
    body = {"inputs": INPUTS, "parameters": parameters, "outputs": [{"name": n} for n in outputs]}
    return call(server, "/v2/models/plane/infer", body)


def test_requests_in_one_batch_get_their_own_and_cases_keep_the_models_interval(model):
    rows = [ORDINARY, WILD]
    each = [{}, ASKED, {"level": 0.99, "max_aleatoric": 0.01}, {"quantiles": [0.3], "above": 20}]
    jobs = in_one_batch(model, *({"instances": rows, "parameters": asked} for asked in each))
    for job, asked in zip(jobs, each, strict=True):
        answers = json.loads(job.reply.body)["predictions"]
        for answer, expected in zip(answers, model.predict(rows, **asked).to_dicts(), strict=True):
            assert bool(answer.pop("review_id", None)) == expected["defer"]
            assert list(answer) == list(expected)
            for field in set(FIELDS) & set(expected):
                assert answer[field] == pytest.approx(expected[field], rel=1e-4)
        stored, usual = json.loads(job.cases[0].answer), model.predict(ORDINARY)
        for field in FIELDS[:3]:
            assert stored[field] == pytest.approx(getattr(usual, field)[0], rel=1e-4)


def test_the_client_sends_as_many_requests_as_the_quantiles_need(server, model, fresh, monkeypatch):
    rows = [*fresh[:40].to_dicts(), ORDINARY | {"speed_kmh": "fast"}]
    monkeypatch.setattr(query, "MOST_QUANTILES_IN_REPLY", 30)
    with demur.Client(server.url, "braking") as client:
        result, expected = client.predict(rows, **ASKED), model.predict(rows, **ASKED)
        with pytest.raises(demur.DemurError, match="level must be"):
            client.predict(rows, level=np.nan)
    for field in FIELDS:
        np.testing.assert_allclose(getattr(result, field), getattr(expected, field), 1e-4)
    bodies = ({"instances": rows[:count], "parameters": ASKED} for count in (15, 16))
    allowed, refused = (job.reply for job in in_one_batch(model, *bodies))
    assert (allowed.status, refused.status) == (200, 413) and b"at most 15 inst" in refused.body


def test_an_unreachable_service_still_gives_the_fields():
    client = demur.Client(f"http://127.0.0.1:{free_port()}", retries=0, on_unreachable="defer")
    result = client.predict([ORDINARY] * 3, quantiles=[0.1, 0.9], above={"distance_m": 1})
    assert result.quantiles.shape == (3, 2)
    assert all(np.isnan(getattr(result, field)).all() for field in FIELDS)


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"level": 0.999}, "at most 0.998"),
        ({"level": "0.8"}, "level"),
        ({"quantiles": [0.5, True]}, "quantiles"),
        ({"quantiles": "low"}, "quantiles"),
        ({"above": float("nan")}, "finite"),
        ({"above": {"z": 1}}, "no target"),
    ],
)
def test_a_bad_value_is_a_422(server, parameters, words):
    body = {"instances": MATRIX.tolist(), "parameters": parameters}
    for reply in call(server, "/v1/models/plane:predict", body), infer(server, parameters):
        assert reply.status == 422 and words in reply.json()["error"]


def test_other_keys_are_still_ignored(server):
    body = {"instances": MATRIX.tolist()}
    path, usual = "/v1/models/plane:predict", infer(server, {}).json()
    assert call(server, path, body | {"level": 3}).json() == call(server, path, body).json()
    assert infer(server, {"level": "debug", "level_of_detail": 2}).json() == usual
    misspelt = call(server, path, body | {"parameters": {"quantile": [0.5]}})
    assert "did you mean 'quantiles'" in misspelt.json()["error"]


def test_open_inference_gives_the_same_numbers_as_json_and_as_bytes(server, folder):
    expected = demur.load(folder / "plane.onnx").predict(MATRIX, **ASKED)
    outputs = {output["name"]: output for output in infer(server, ASKED).json()["outputs"]}
    assert list(outputs)[-4:] == ["cause", *FIELDS[2:]]
    for field in FIELDS:
        values = np.reshape(outputs[field]["data"], outputs[field]["shape"])
        np.testing.assert_allclose(values, getattr(expected, field), 1e-4, strict=True)
    as_text = ASKED | {"quantiles": "0.99, 0.1", "binary_data_output": True}
    reply = infer(server, as_text, ["quantiles"])
    data = reply.body[int(reply.headers["inference-header-content-length"]) :]
    assert np.frombuffer(data).tolist() == outputs["quantiles"]["data"]


def test_open_inference_lists_the_outputs_that_need_a_parameter(server):
    listed = {o["name"]: o["shape"] for o in call(server, "/v2/models/plane").json()["outputs"]}
    assert [listed[field] for field in FIELDS[2:]] == [[-1], [-1, -1], [-1]]
    assert infer(server, {}, listed).json() == infer(server, {}).json()
    assert "needs the parameter 'above'" in infer(server, {}, FIELDS[4:]).json()["error"]


def test_a_file_of_format_1_offers_nothing_new():
    old = demur.load(ROOT / "tests/stored/format-1/braking.onnx")
    assert InferenceCodec(old, False).metadata()["outputs"][-1]["name"] == "cause"
    (job,) = in_one_batch(old, {"instances": [ORDINARY], "parameters": {"level": 0.5}})
    assert job.reply.status == 422 and b"demur calibrate" in job.reply.body


def test_openapi_names_them(server):
    schemas = call(server, "/openapi.json").json()["components"]["schemas"]
    assert set(ASKED) < set(schemas["Parameters"]["properties"])
    assert set(FIELDS) < set(schemas["Answer"]["properties"])
