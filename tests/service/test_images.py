import json
import select

import numpy as np
import pytest
from PIL import Image, ImageDraw
from urllib3 import encode_multipart_formdata

import demur
from demur.inputs.image import ImageInput
from demur.inputs.named import NamedImageInput
from demur.inputs.tensors import TensorInput
from demur.local_server import local_server
from demur.service.protocols.instances import decode_upload
from tests.figures import JOINTS, instance, room, saved, scene
from tests.helpers import call, review, run_demur, with_reviews
from tests.service.raw import Wire, head

POSE, DEPTH = "/v1/models/pose:predict", "/v2/models/depth/infer"
JSON_LENGTH = "inference-header-content-length"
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


def form(*fields):
    return encode_multipart_formdata(fields)[0]


def test_a_box_goes_beside_a_file_or_in_a_form(server, pose):
    boxes = [",".join(map(str, box)) for _, box, _ in PEOPLE]
    expected = pose.predict([{"image": IMAGE, "box": box} for _, box, _ in PEOPLE])
    files = [("image", (f"a.{kind}", saved(IMAGE, kind))) for kind in ("TIFF", "BMP")]
    both = form(*files, *(("box", box) for box in boxes), ("max_uncertainty", ""))
    for path, body, rows in [
        (f"{POSE}?box={boxes[1]}", saved(IMAGE), [1]),
        (f"{POSE}?bbox=[{boxes[0]}]", form(files[0]), [0]),
        (POSE, both, [0, 1]),
    ]:
        found = [answer["prediction"] for answer in call(server, path, body).json()["predictions"]]
        np.testing.assert_allclose(found, expected.prediction[rows], atol=1e-3)
    reply = call(server, f"/v2/models/pose/infer?box={boxes[1]}", saved(IMAGE))
    values = np.frombuffer(reply.body, "<f8", 14, int(reply.headers[JSON_LENGTH]))
    np.testing.assert_allclose(values, expected.prediction[1].ravel(), atol=1e-3)


def test_a_models_other_inputs_go_beside_its_image():
    image, age = (
        ImageInput(height=8, width=8, boxed=False),
        TensorInput(name="age", shape=(), typical=(1,)),
    )
    body = form(("image", ("a.png", saved(IMAGE))), ("age", "3.5"))
    decoded = decode_upload({}, body, NamedImageInput(parts=(image, age)), 1)
    assert not decoded.problems and decoded.values["age"] == [3.5]


def test_an_upload_is_reviewed_once_for_each_box_and_never_in_a_dry_run(pictures, tmp_path):
    def review_id(query, body):
        reply = call(server, f"{POSE}?max_uncertainty=0&{query}", body, {"Idempotency-Key": "a"})
        return reply.json()["predictions"][0].get("review_id")

    content = saved(IMAGE, "TIFF")
    with with_reviews(pictures / "pose.onnx", tmp_path / "reviews.db") as server:
        assert review_id("dry_run=true", content) is review_id("dry_run&level=.5", content) is None
        assert review_id("", form(("file", ("a", content)), ("dry_run", "on"))) is None
        left, right = (review_id(f"box={x},5,80,70", content) for x in (5, 100))
        assert left != right and review(server, right)["instance"] == {"box": [100, 5, 80, 70]}
        first, again = (review_id("", form(("image", ("a", content)), ("key", "k"))) for _ in "12")
        assert first == again and review(server, first)["key"] == "k"
        assert call(server, f"/v1/reviews/{first}/image").body == content


def test_doubtful_joints_are_the_same_by_every_way(server, pose):
    ImageDraw.Draw(covered := IMAGE.copy()).circle(tuple(PEOPLE[0][0][3]), 11, "grey")
    given = [{"image": covered, "box": box} for _, box, _ in PEOPLE] + [b"no image"]
    local = pose.predict(given)
    assert "left_hand" in local[0].doubtful and not local.doubtful[:2].all()
    assert local[2].doubtful == JOINTS
    with demur.Client(server.url, "pose") as client:
        assert (client.predict(given).doubtful == local.doubtful).all()
    path, content = f"?box={','.join(map(str, PEOPLE[0][1]))}", saved(covered)
    (answer,) = call(server, POSE + path, content).json()["predictions"]
    assert answer["doubtful"] == local[0].doubtful
    assert call(server, f"/v2/models/pose/infer{path}", content).body[-7:] == bytes(
        local.doubtful[0]
    )
    assert local.to_polars()["doubtful"][0] == ", ".join(local[0].doubtful)


def test_a_depth_map_comes_as_binary_tensors(server, depth):
    image = room(np.random.default_rng(0))[0]
    reply = call(server, DEPTH, saved(image))
    length = int(reply.headers[JSON_LENGTH])
    first = json.loads(reply.body[:length])["outputs"][0]
    values = np.frombuffer(reply.body, "<f8", 48 * 64, length).reshape(first["shape"])
    np.testing.assert_allclose(values, depth.predict(image).prediction, rtol=1e-4)


def test_bad_images_get_a_4xx_and_no_path_or_url_is_opened(server, pictures):
    named = [str(pictures / "people/0.png"), f"{server.url}/health/live"]
    for body, status, words in [
        (saved(IMAGE, "JPEG")[:900], 422, "cut short"),
        (saved(Image.new("1", (8_100, 8_100))), 422, "limit"),
        (b"--boundary\r\n", 400, "curl -F"),
        (form(("image", "photo.jpg")), 422, "has no file"),
        (form(("image", ("a.png", saved(IMAGE))), *[("box", "1,2,30,40")] * 2), 422, "each file"),
        (form(("image", ("a.png", saved(IMAGE))), ("dryrun", "1")), 422, "dry_run"),
        (form(*[("image", ("a.png", b"x"))] * 1_001), 400, "cannot be read"),
        *(({"instances": [{"image": name}]}, 422, "never opened") for name in named),
        ({"instances": named}, 422, "never opened"),
        ({"instances": [instance(b"")] * 2_000}, 413, "in parts"),
    ]:
        reply = call(server, POSE, body)
        assert (reply.status, words in reply.json()["error"]) == (status, True), reply.body
    for query in (
        "box=1,2,30",
        "bounding_box=1,2,30,40",
        "dry_run=maybe",
        "max_epistemic=nan",
        "max_epistemic=",
    ):
        assert call(server, f"{POSE}?{query}", saved(IMAGE)).status == 422
    assert call(server, f"{POSE}?dry_run=1", {"instances": [instance(saved(IMAGE))]}).status == 422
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
    bodies = call(server, "/openapi.json").json()["paths"][POSE]["post"]["requestBody"]["content"]
    assert bodies["multipart/form-data"]["schema"]["properties"].keys() == {"image", "box"}
    load = "--seconds", 0.2, "--concurrency", 2, "--json", "--max-p99", 60_000
    done = run_demur("bench", f"{server.url}{POSE}", "--data", pictures / "new-people.json", *load)
    assert done.returncode == 0, done.stderr
