import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

import demur
from demur.local_server import local_server
from tests.helpers import FIELDS, ORDINARY, call, metric

PREDICT = "/v1/models/braking:predict"


@pytest.fixture
def predict(route, server):
    return lambda body, **options: call(server, route(), body, **options)


def test_a_reply_has_the_documented_shape(predict, model):
    rows = [ORDINARY | {"extra": [1]}, [500, 0, "dry", None]]
    reply = predict({"instances": rows}).json()
    answers = model.predict(rows).to_dicts()
    assert reply == {"model": "braking", "version": model.version, "predictions": answers}
    assert list(answers[0]) == [*FIELDS, "defer", "reason", "mean"]
    assert (answers[1]["reason"], answers[1]["cause"]) == ("novel", ["speed_kmh"])


@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "text/plain", None])
def test_any_content_type_is_read_as_json(predict, content_type):
    headers = {"Content-Type": content_type} if content_type else {}
    assert predict({"instances": [ORDINARY]}, headers=headers).status == 200


def with_speed(token):
    body = json.dumps({"instances": [ORDINARY, ORDINARY | {"speed_kmh": "@"}]})
    return body.replace('"@"', token).encode()


@pytest.mark.parametrize(
    "token",
    ["NaN", "Infinity", "1e39", "1e999", "9" * 400, '"fast"', "true", "[1]", "{}", r'"\ud800"'],
    ids=lambda token: token[:10],
)
def test_a_bad_value_names_its_instance_and_column(predict, token):
    reply = predict(with_speed(token))
    assert reply.status == 422
    assert reply.json()["error"].startswith("instance 1, column 'speed_kmh': ")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "not JSON"),
        (b'{"instances": [', 400, "not JSON"),
        (b'{"instances": ["\xff"]}', 400, "not JSON"),
        (b'{"instances": ' + b"[" * 100_000, 400, "nested too deeply"),
        ([ORDINARY], 422, '"instances"'),
        (ORDINARY, 422, "instances"),
        ({"instances": ORDINARY}, 422, "array"),
        ({"instances": []}, 422, "no instances"),
        ({"instances": [5]}, 422, "instance 0: 5 is not an instance"),
        ({"instances": [[1, 2]]}, 422, "has 2 values"),
        ({"instances": [ORDINARY, {"speed_kmh": 5}]}, 422, "instance 1: no column 'slope_percent'"),
        ({"instances": [ORDINARY], "parameters": {"max_epistemc": 1}}, 422, "did you mean"),
        ({"instances": [ORDINARY], "parameters": {"max_epistemic": -1}}, 422, "0 or more"),
        ({"instances": [ORDINARY], "parameters": {"max_epistemic": math.nan}}, 422, "finite"),
        ({"instances": [ORDINARY], "parameters": {"on_invalid": "skip"}}, 422, "on_invalid"),
        ({"instances": [ORDINARY], "max_epistemic": 1}, 422, "out of place"),
        ({"instances": [ORDINARY], "level": 0.99}, 422, "out of place"),
        ({"instances": [ORDINARY], "above": 50}, 422, "out of place"),
        ({"instances": [ORDINARY], "params": {"max_epistemic": 1}}, 422, "out of place"),
        ({"instances": [ORDINARY], "options": {"maxEpistemic": 1}}, 422, "out of place"),
        (b'{"instances": [' + b"[]," * 2_000_000 + b"[]]}", 413, "a million"),
        ({"instances": [[]] * 400_000}, 413, "in parts"),
        (b" " * (17 << 20), 413, "16 MB"),
    ],
    ids=lambda value: ascii(value)[-40:],
)
def test_a_bad_request_says_what_to_change(predict, body, status, words):
    reply = predict(body)
    assert reply.status == status
    assert words in reply.json()["error"]


def test_no_depth_of_nesting_is_a_server_error(predict):
    statuses = {predict(with_speed("[" * n + "]" * n)).status for n in range(940, 1_010)}
    assert statuses <= {400, 422}


def test_parameters(predict):
    request = {"instances": [ORDINARY, ORDINARY | {"speed_kmh": "fast"}], "signature_name": "x"}
    reply = predict(request | {"parameters": {"on_invalid": "defer", "max_aleatoric": 0.01}}).json()
    good, bad = reply["predictions"]
    assert (good["reason"], reply["certified"]) == ("uncertain", False)
    assert (bad["reason"], bad["cause"], bad["prediction"]) == ("invalid", ["speed_kmh"], None)


@pytest.mark.parametrize("name", ["braking", "sampled"])
def test_mixed_requests_each_get_their_own_rows(server, folder, fresh, name):
    model = demur.load(folder / f"{name}.onnx")
    rows, expected = fresh.select(model.columns).rows(), model.predict(fresh).prediction

    def ask(number):
        start, size = 7 * number, (1, 2, 5, 40, 900)[number % 5]
        bad = [[1e39 if number % 2 else "x", 0, "dry", 6]] * (number % 3 == 0)
        reply = call(
            server, f"/v1/models/{name}:predict", {"instances": rows[start : start + size] + bad}
        )
        if bad:
            assert f"instance {size}, " in reply.json()["error"]
        else:
            answers = [answer["prediction"] for answer in reply.json()["predictions"]]
            assert answers == pytest.approx(expected[start : start + size], rel=1e-4)

    with ThreadPoolExecutor(24) as pool:
        assert len(list(pool.map(ask, range(150)))) == 150


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/models/brakng:predict", b"{}", 404, "did you mean 'braking'"),
        ("/predict", b"{}", 404, "NAME:predict"),
        (PREDICT, None, 405, "POST"),
        ("/nowhere", None, 404, "/docs"),
    ],
)
def test_a_wrong_route_gets_a_json_error(server, path, body, status, words):
    reply = call(server, path, body)
    assert reply.status == status
    assert words in reply.json()["error"]


def test_models_and_health(server, model):
    listed = {entry["name"]: entry for entry in call(server, "/v1/models").json()["models"]}
    assert (listed["sampled"]["sampling"], listed["braking"]["version"]) == (
        "mc_dropout",
        model.version,
    )
    described = call(server, "/v1/models/braking").json()
    assert [column["name"] for column in described["columns"]] == list(ORDINARY)
    assert "fitted_hashes" not in described["training"]
    assert [call(server, f"/health/{probe}").status for probe in ("live", "ready")] == [200, 200]


def test_the_device_is_in_the_log_the_model_route_and_the_metrics(server, model):
    assert any("Loaded braking" in line and f"on {model.device}" in line for line in server.log)
    assert call(server, "/v1/models/braking").json()["device"] == model.device
    assert metric(server, "demur_model_info", model="braking", device=model.device) == 1


def test_every_example_in_the_api_docs_works(server):
    assert call(server, "/docs").status == 200
    paths = call(server, "/openapi.json").json()["paths"]
    posts = {path: item["post"] for path, item in paths.items() if "post" in item}
    assert len(posts) == 6
    for path, operation in posts.items():
        content = operation["requestBody"]["content"]["application/json"]
        assert call(server, path, content["example"]).status == 200
    schema = posts[PREDICT]["requestBody"]["content"]["application/json"]["schema"]
    assert schema["properties"]["instances"]["items"]["anyOf"][0]["required"] == list(ORDINARY)


def test_metrics_count_what_happened(folder):
    rows = [ORDINARY, ORDINARY | {"surface": "ice"}, ORDINARY | {"speed_kmh": "x"}]
    with local_server([folder / "sampled.onnx"]) as server:
        for dry_run in (False, True):
            parameters = {"on_invalid": "defer", "dry_run": dry_run}
            call(server, "/predict", {"instances": rows, "parameters": parameters})
        call(server, "/predict", {"instances": rows})
        call(server, "/v1/models/other:predict", b"{}")
        labels = {"model": "sampled", "sampling": "mc_dropout"}
        expected = [
            ("demur_predictions_total", {}, 6),
            ("demur_dry_run_predictions_total", {}, 3),
            ("demur_deferred_total", {"reason": "novel"}, 1),
            ("demur_deferred_total", {"reason": "invalid"}, 1),
            ("demur_errors_total", {"status": "422"}, 1),
            ("demur_request_duration_seconds_count", {}, 2),
            ("demur_request_duration_seconds_bucket", {"le": "+Inf"}, 2),
            ("demur_inference_duration_seconds_count", {}, 2),
            ("demur_queue_wait_seconds_count", {}, 2),
            ("demur_batch_size_sum", {}, 6),
        ]
        for name, more, value in expected:
            assert metric(server, name, **labels, **more) == value, name
        assert metric(server, "demur_errors_total", status="404") == 1
        assert metric(server, "demur_busy_seconds_total", **labels) > 0
        text = call(server, "/metrics").body.decode()
        assert 'le="0.0001"' in text
        assert "other" not in text
