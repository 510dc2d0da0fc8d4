import json
import subprocess

import msgspec
import numpy as np
import pytest

import demur
from tests.helpers import ROOT, call

INFER = "/v2/models/plane/infer"
MATRIX = [[0.5, 1, -1], [9, 0, 0]]


def test_the_real_triton_and_kserve_clients(server, folder):
    columns = {
        "speed_kmh": [50, 300],
        "slope_percent": [0, 0],
        "surface": ["dry", "wet"],
        "tread_mm": [6, 3],
    }
    command = [ROOT / ".venv-clients/bin/python", ROOT / "tests/clients/infer.py", server.url]
    printed = subprocess.check_output([*command, json.dumps(columns), json.dumps(MATRIX)])
    results = json.loads(printed.splitlines()[-1])
    assert len(results) == 8
    for result in results:
        rows = columns if result["model"] == "braking" else MATRIX
        expected = demur.load(folder / f"{result['model']}.onnx").predict(rows)
        assert result["prediction"] == pytest.approx(expected.prediction, rel=1e-5)
        assert (result["defer"], result["reason"]) == ([False, True], ["", "novel"])


def tensor(**changes):
    return {"name": "inputs", "shape": [2, 3], "datatype": "FP32", "data": MATRIX} | changes


def outputs(reply):
    assert reply.status == 200, reply.body
    return {output["name"]: output["data"] for output in reply.json()["outputs"]}


def send_binary(server, tensors, data):
    header = json.dumps({"inputs": tensors}).encode()
    return call(server, INFER, header + data, {"Inference-Header-Content-Length": len(header)})


def binary(size, **changes):
    return tensor(data=None, parameters={"binary_data_size": size}, **changes)


def test_nested_flat_and_per_column_tensors_agree(server):
    matrix = np.array(MATRIX)
    by_column = [
        tensor(name=name, shape=[2, 1], data=cells)
        for name, cells in reversed(list(zip("abc", matrix.T.tolist(), strict=True)))
    ]
    forms = [[tensor()], [tensor(data=matrix.ravel().tolist())], by_column]
    first, *others = (outputs(call(server, INFER, {"inputs": form})) for form in forms)
    assert others == [first, first]
    assert (first["defer"], first["cause"]) == ([False, True], ["", "a"])


def test_nan_is_a_missing_value_and_infinity_is_refused(server):
    def send(value):
        return send_binary(server, [binary(24)], np.float32([0, 0, 0, 0, value, 0]).tobytes())

    assert outputs(send(np.nan))["reason"] == ["", "novel"]
    assert "instance 1, column 'b'" in send(np.inf).json()["error"]


def test_an_invalid_rows_numbers_are_nan_and_never_null(server):
    data = [[0, 0, 0], [0, "x", 0]]
    request = {"inputs": [tensor(data=data)], "parameters": {"on_invalid": "defer"}}
    reply = call(server, INFER, request)
    assert b"null" not in reply.body
    numbers = [
        o["data"] for o in msgspec.json.decode(reply.body)["outputs"] if o["datatype"] == "FP64"
    ]
    assert np.isnan(np.array(numbers, float)).tolist() == [[False, True]] * 7


@pytest.mark.parametrize(
    ("name", "kinds", "dims"),
    [("plane", {"TYPE_FP64"}, [3]), ("braking", {"TYPE_FP64", "TYPE_STRING"}, [1])],
)
def test_the_configuration_that_perf_analyzer_asks_for(server, name, kinds, dims):
    config, metadata = (call(server, f"/v2/models/{name}{end}").json() for end in ("/config", ""))
    assert config["max_batch_size"] == call(server, f"/v1/models/{name}").json()["max_instances"]
    assert {each["data_type"] for each in config["input"]} == kinds
    assert config["input"][0]["dims"] == dims
    for kind in ("input", "output"):
        listed = [(each["name"], [-1, *each["dims"]]) for each in config[kind]]
        assert listed == [(each["name"], each["shape"]) for each in metadata[f"{kind}s"]]


def test_id_versions_outputs_and_parameters(server):
    version = call(server, "/v2/models/plane").json()["versions"][0]
    request = {"id": "7", "inputs": [tensor()], "outputs": [{"name": "defer"}]}
    request["parameters"] = {"max_aleatoric": 0.01, "priority": 1}
    reply = call(server, f"/v2/models/plane/versions/{version}/infer", request)
    assert (outputs(reply), reply.json()["id"]) == ({"defer": [True, True]}, "7")
    assert call(server, "/v2/models/plane/versions/old/infer", request).status == 404
    assert call(server, INFER, request | {"id": "\ud800", "client": "x"}).status == 200
    for dropped in ({"parameters": {"maxAleatorc": 0.01}}, {"max_aleatoric": 0.01}, {"params": {}}):
        assert call(server, INFER, request | dropped).status == 422


@pytest.mark.parametrize(
    ("tensors", "data", "words"),
    [
        ([], b"", "no instances"),
        ([tensor(shape=[3, 2])], b"", "send [rows, 3]"),
        ([tensor(shape=[-2, 3])], b"", "shape"),
        ([tensor(data=[1, 2])], b"", "does not have the shape"),
        ([tensor(data=[[1, 2], [3, 4, 5, 6]])], b"", "does not have the shape"),
        ([tensor(data=None)], b"", "neither data"),
        ([tensor(datatype="FP8")], b"", "datatype"),
        ([tensor(), tensor()], b"", "twice"),
        ([tensor(name="a", shape=[2], data=[1, 2])], b"", "no column 'b'"),
        ([binary(24)], b"\0" * 20, "add up to 20"),
        ([binary(20)], b"\0" * 20, "do not make FP32"),
        ([binary(5, datatype="BYTES")], b"\xff\xff\xff\xffx", "length-prefixed"),
        ([binary(6, datatype="BOOL")], b"\1" * 6, "not a number"),
    ],
)
def test_a_bad_tensor_says_what_is_wrong(server, tensors, data, words):
    reply = send_binary(server, tensors, data)
    assert reply.status == 422
    assert words in reply.json()["error"]


def test_damaged_requests_never_get_a_server_error(server):
    rng = np.random.default_rng(0)
    header = json.dumps({"inputs": [binary(24)], "outputs": [{"name": "cause"}]}).encode()
    statuses = set()
    for _ in range(400):
        damaged = np.frombuffer(header + rng.bytes(24), np.uint8).copy()
        damaged[rng.integers(len(damaged))] = rng.choice(list(b'0129-"[]{},\xff'))
        length = {"Inference-Header-Content-Length": len(header) + rng.choice([0, 0, 0, 1, 99])}
        statuses.add(
            call(server, INFER, damaged.tobytes(), {k: str(v) for k, v in length.items()}).status
        )
    assert statuses == {200, 400, 422}
