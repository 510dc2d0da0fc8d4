import contextlib
import http.client
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np
import polars as pl
import pytest
from prometheus_client.parser import text_string_to_metric_families

from demur.local_server import local_server

ROOT = Path(__file__).parents[1]
ORDINARY = {"speed_kmh": 50, "slope_percent": 0, "surface": "dry", "tread_mm": 6}
WILD = ORDINARY | {"speed_kmh": 320}
FIELDS = ("prediction", "aleatoric", "epistemic", "lower", "upper", "novelty")


def run_demur(*arguments, **options):
    command = [sys.executable, "-m", "demur", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def assert_one_line_failure(done, *words):
    assert done.returncode != 0
    assert len(done.stderr.strip().splitlines()) == 1, done.stderr
    for word in words:
        assert word in done.stderr


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


def connect(server):
    return http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)


def call(server, path, body=None, headers=None, method=None):
    if body is not None and not isinstance(body, bytes):
        body = json.dumps(body).encode()
    connection = connect(server)
    try:
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
        reply = connection.getresponse()
        return Response(reply.status, reply.headers, reply.read())
    finally:
        connection.close()


def metric(server, name, **labels):
    """The sum of the samples that have these labels."""
    families = text_string_to_metric_families(call(server, "/metrics").body.decode())
    samples = [s for family in families for s in family.samples if s.name == name]
    assert samples, f"no metric {name}"
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


def plane(rows, seed=0):
    """Three numeric inputs, and a target of either sign with noise of 0.3."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.uniform(-2, 2, (3, rows))
    return pl.DataFrame({"a": a, "b": b, "c": c, "y": 2 * a - b + rng.normal(0, 0.3, rows)})


def assert_same_answers(first, second, rtol=1e-4):
    for field in FIELDS[:-1]:
        np.testing.assert_allclose(getattr(first, field), getattr(second, field), rtol, 1e-4)
    np.testing.assert_allclose(first.novelty, second.novelty, atol=0.02)
    assert first.reason.tolist() == second.reason.tolist()


def with_reviews(model, database, *options, audits=0):
    return local_server([model, "--reviews", database, "--audit-share", audits, *options])


def defer(server, instances=(WILD,), headers=None, path="/predict", **parameters):
    """Each instance's review id."""
    reply = call(server, path, {"instances": list(instances), "parameters": parameters}, headers)
    assert reply.status == 200, reply.body
    return [answer.get("review_id") for answer in reply.json()["predictions"]]


def claim(server, reviewer="ada", **filters):
    reply = call(server, "/v1/reviews/claim", {"reviewer": reviewer} | filters)
    assert reply.status == 200, reply.body
    return reply.json()["review"]


def decide(server, review_id, decision, reviewer="ada", **more):
    body = {"reviewer": reviewer, "decision": decision} | more
    return call(server, f"/v1/reviews/{review_id}/decision", body)


def review(server, review_id):
    return call(server, f"/v1/reviews/{review_id}").json()


def log_records(server):
    return [json.loads(line) for line in server.log]


def assert_no_exception_logged(server):
    assert not [record for record in log_records(server) if "traceback" in record]


def program(name):
    """CI installs every program that the tests use, so there a missing one is a failure."""
    found = shutil.which(name)
    if found is None and not os.environ.get("CI"):
        pytest.skip(f"{name} is not on PATH")
    assert found, f"{name} is not on PATH"
    return found


@contextlib.contextmanager
def background(command, log, **options):
    with (
        open(log, "w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, **options) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
