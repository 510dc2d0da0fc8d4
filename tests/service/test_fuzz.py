"""Generated requests: each gets an answer or a 4xx, and a faulty instance is never accepted."""

import contextlib
import io
import json
import math
import os
import subprocess
import sys
import warnings
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from demur.service import batches
from demur.service.jobs import Job
from demur.service.outcomes.monitor import Live, Monitor
from demur.service.protocols.instances import InstancesCodec
from demur.service.protocols.open_inference import DTYPES, JSON_LENGTH, InferenceCodec, pack_string
from demur.service.reviews.capture import Capture
from demur.service.settings import Settings
from tests.figures import saved, scene
from tests.helpers import ORDINARY, with_reviews

seeded = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 300)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(), max_size=8)
    | st.sampled_from(["dry", "1,5", "NA", "1e999"])
)
anything = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=5) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)
changes = st.dictionaries(st.sampled_from([*ORDINARY, "key", "Surface"]), anything, max_size=2)
instances = changes.map(ORDINARY.__or__) | st.lists(scalars, min_size=4, max_size=4) | anything
edits = st.lists(
    st.tuples(st.integers(0, 10**5), st.integers(0, 4), st.binary(max_size=4)), max_size=3
)
PICTURE, EXIF = scene(np.random.default_rng(0))[0], Image.Exif()
EXIF[0x0112] = 6


def answered(model, codec, body, headers=None):
    job = Job(codec, headers or {}, body, None, 0)
    batches.decode(model, job)
    batches.answer(model, Capture(model, Settings(audit_share=1), Live(Monitor("", ""))), [job])
    assert job.reply.status < 500
    msgspec.json.encode(job.cases)
    return job.reply


def edited(content, changes):
    for at, length, new in changes:
        at %= len(content) + 1
        content = content[:at] + new + content[at + length :]
    return content


@seeded
@given(st.lists(instances, min_size=1, max_size=3))
def test_the_quick_and_the_general_decoder_agree(model, rows):
    codec, body = (
        InstancesCodec(model, True),
        {"instances": rows, "parameters": {"on_invalid": "defer"}},
    )
    # An unknown key sends a request to the general decoder.
    quick, general = (
        [
            a | {"review_id": None}
            for a in json.loads(answered(model, codec, content).body)["predictions"]
        ]
        for content in (json.dumps(body).encode(), json.dumps(body | {"x": 1}).encode())
    )
    assert quick == general
    for answer in quick:
        assert answer["defer"] or (math.isfinite(answer["upper"]) and "detail" not in answer)


@seeded
@given(edits)
def test_damaged_json(model, changes):
    body = json.dumps({"instances": [ORDINARY | {"key": "k"}, list(ORDINARY.values())]}).encode()
    reply = answered(model, InstancesCodec(model, True), edited(body, changes))
    assert ("error" in json.loads(reply.body)) == (reply.status != 200)


@pytest.fixture(scope="module")
def codec(model):
    return InferenceCodec(model, True)


@seeded
@given(st.data(), edits)
def test_damaged_binary_tensors(model, codec, data, changes):
    tensors, binary, rows = [], b"", data.draw(st.integers(1, 3))
    for name in data.draw(st.sampled_from([[*ORDINARY], [*ORDINARY, "key"], ["inputs"]])):
        datatype, count = (
            data.draw(st.sampled_from([*DTYPES, "BYTES"])),
            rows * (4 if name == "inputs" else 1),
        )
        size = count * DTYPES.get(datatype, DTYPES["INT8"]).itemsize
        part = (
            pack_string("6") * count
            if datatype == "BYTES"
            else data.draw(st.binary(min_size=size, max_size=size))
        )
        shape = data.draw(
            st.sampled_from(
                [[rows, count // rows]] * 12 + [[count], [rows, 0], [2**31, 2**31], [rows, 1, 1]]
            )
        )
        tensors.append(
            {
                "name": name,
                "datatype": datatype,
                "shape": shape,
                "parameters": {"binary_data_size": len(part)},
            }
        )
        binary += part
    header = json.dumps({"inputs": tensors, "parameters": {"on_invalid": "defer"}}).encode()
    body = data.draw(
        st.sampled_from([header + edited(binary, changes), edited(header + binary, changes)])
    )
    reply = answered(model, codec, body, {JSON_LENGTH: b"%d" % len(header)})
    assert reply.status != 200 or json.loads(reply.body)["outputs"][0]["shape"][0] >= 1


def pillow_reads(content):
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        ImageOps.exif_transpose(Image.open(io.BytesIO(content))).load()
        return True
    return False


# Pillow warns of a damaged EXIF tag and skips it. Outside pytest, that is no exception.
@pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")
@seeded
@given(
    st.sampled_from(["JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF"]),
    edits,
    st.sampled_from([200, 10**5]),
    st.sampled_from([1, 0.6]),
)
def test_damaged_images(pose, kind, changes, reach, kept):
    content = saved(PICTURE, kind, exif=EXIF)
    body = content[: int(kept * len(content))]
    body = edited(body, [(at % reach, *rest) for at, *rest in changes])
    reply = answered(pose, InstancesCodec(pose, True), body)
    if body == content:
        assert reply.status == 200
    elif (kept < 1 and not changes) or not pillow_reads(body):
        assert reply.status >= 400 and json.loads(reply.body)["error"]
    if reply.status == 200:
        (answer,) = json.loads(reply.body)["predictions"]
        assert answer["defer"] or np.isfinite(np.array(answer["upper"], float)).all()


def test_the_service_keeps_to_its_openapi_document(folder, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    checks += ",response_schema_conformance"
    options = (
        f"--checks={checks}",
        "--max-examples=25",
        "--seed=0",
        "--phases=examples,coverage,fuzzing",
        "--generation-database=none",
    )
    with with_reviews(folder / "braking.onnx", tmp_path / "reviews.db", audits=0.5) as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
            *options,
        ]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout[-6_000:] + done.stderr
