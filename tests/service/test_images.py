import json
import select

import numpy as np
import pytest
from PIL import Image

from demur.local_server import local_server
from tests.figures import JOINTS, instance, room, saved, scene
from tests.helpers import call, run_demur
from tests.service.raw import Wire, head

POSE, DEPTH = "/v1/models/pose:predict", "/v2/models/depth/infer"
IMAGE, PEOPLE = scene(np.random.default_rng(8), people=2)


@pytest.fixture(scope="module")
def server(pictures):
    with local_server([pictures]) as running:
        yield running


def test_a_file_or_base64_with_a_box(server, pose):
    content, box = saved(IMAGE), PEOPLE[1][1]
    (raw,) = call(server, POSE, content).json()["predictions"]
    whole, boxed = call(
        server, POSE, {"instances": [instance(content), instance(content, box)]}
    ).json()["predictions"]
    np.testing.assert_allclose(raw["prediction"], whole["prediction"], atol=1e-3)
    expected = pose.predict({"image": IMAGE, "box": box})
    for field in ("prediction", "lower", "epistemic_covariance"):
        np.testing.assert_allclose(boxed[field], getattr(expected, field)[0], 1e-3, 1e-3)
    tensors = [
        {
            "name": "image",
            "shape": [1],
            "datatype": "BYTES",
            "data": [instance(content)["image"]["b64"]],
        },
        {"name": "box", "shape": [1, 4], "datatype": "FP64", "data": box},
    ]
    first = call(server, "/v2/models/pose/infer", {"inputs": tensors}).json()["outputs"][0]
    assert first["shape"] == [1, 7, 2]
    np.testing.assert_allclose(first["data"], expected.prediction.ravel(), atol=1e-3)
    assert call(server, "/v1/models/pose").json()["sites"]["names"] == JOINTS


def test_a_depth_map_comes_as_binary_tensors(server, depth):
    image = room(np.random.default_rng(0))[0]
    reply = call(server, DEPTH, saved(image))
    length = int(reply.headers["inference-header-content-length"])
    first = json.loads(reply.body[:length])["outputs"][0]
    values = np.frombuffer(reply.body, "<f8", 48 * 64, length).reshape(first["shape"])
    np.testing.assert_allclose(values, depth.predict(image).prediction, rtol=1e-4)


def test_bad_images_get_a_4xx_and_no_path_or_url_is_opened(server, pictures):
    named = [str(pictures / "people/0.png"), f"{server.url}/health/live"]
    for body, status, words in [
        (saved(IMAGE, "JPEG")[:900], 422, "cut short"),
        (saved(Image.new("1", (8_100, 8_100))), 422, "limit"),
        (b"--boundary\r\n", 415, "data-binary"),
        *(({"instances": [{"image": name}]}, 422, "never opened") for name in named),
        ({"instances": named}, 422, "never opened"),
        ({"instances": [instance(b"")] * 2_000}, 413, "in parts"),
    ]:
        reply = call(server, POSE, body)
        assert (reply.status, words in reply.json()["error"]) == (status, True), reply.body
    assert call(server, f"{POSE}?box=1,2,30,40", saved(IMAGE)).status == 422
    body = {
        "instances": [instance(b"x"), instance(saved(IMAGE))],
        "parameters": {"on_invalid": "defer"},
    }
    bad, good = call(server, POSE, body).json()["predictions"]
    assert (bad["reason"], bad["prediction"][0], len(good["prediction"])) == (
        "invalid",
        [None] * 2,
        7,
    )


def test_decoding_does_not_hold_up_the_event_loop(server):
    content = saved(Image.new("1", (7_900, 7_900)))
    assert len(content) < 16_000
    with Wire(server) as wire:
        wire.send(head(POSE, f"Content-Length: {len(content)}") + content)
        for _ in range(3):
            assert call(server, "/health/live").status == 200
        assert not select.select([wire.socket], [], [], 0)[0]
        assert wire.read().status == 200


def test_the_documented_examples_and_the_load_test_work(server, pictures):
    for path, operations in call(server, "/openapi.json").json()["paths"].items():
        if path.endswith((":predict", "/infer")):
            example = operations["post"]["requestBody"]["content"]["application/json"]["example"]
            assert call(server, path, example).status == 200
    load = "--seconds", 0.2, "--concurrency", 2, "--json", "--max-p99", 60_000
    done = run_demur("bench", f"{server.url}{POSE}", "--data", pictures / "new-people.json", *load)
    assert done.returncode == 0, done.stderr
