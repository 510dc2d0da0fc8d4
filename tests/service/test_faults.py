"""Shutdown, a failing device and overload, each on a real process."""

import sys

import psutil
import pytest

from demur.loadtest.generator import generate
from demur.local_server import local_server
from tests.helpers import ORDINARY, WILD, call, log_records, metric, with_reviews
from tests.service.crowd import crowd
from tests.service.raw import body, wait_until

# Stands in for a device: it fails on any speed far below the data, and on all once a file exists.
FAULTY = """
import os, sys
from demur import cli
from demur.runtime import runner
run, dead = runner.Runner._run, sys.argv.pop(1)
def faulty(self, inputs, names):
    if os.path.exists(dead) or inputs["inputs"].min() < -8:
        raise RuntimeError("device lost" if os.path.exists(dead) else "private value")
    return run(self, inputs, names)
runner.Runner._run = faulty
cli.main()
"""


@pytest.mark.parametrize("drain", [0, 0.5])
def test_sigterm_under_load_loses_no_request(folder, tmp_path, drain):
    content = body(200).replace(b"[50,", b"[320,", 1)
    database = tmp_path / "reviews.db"
    with with_reviews(folder / "sampled.onnx", database, "--drain-seconds", drain) as server:
        with crowd(server, "/predict", content, 8) as outcomes:
            wait_until(lambda: outcomes.total() > 50)
            server.process.terminate()
            if drain:
                wait_until(lambda: call(server, "/health/ready").status == 503)
            assert server.process.wait(30) == 0
        (version,) = outcomes
    with with_reviews(folder / "sampled.onnx", database) as server:
        assert metric(server, "demur_review_backlog") == outcomes[version]


def test_an_inference_error_is_its_own_and_a_dead_device_fails_liveness(folder, tmp_path):
    command = [sys.executable, "-c", FAULTY, str(dead := tmp_path / "dead")]
    with local_server([folder / "braking.onnx"], command=command) as server:
        with crowd(server, "/predict", body()) as outcomes:
            for _ in range(30):
                failed = call(server, "/predict", {"instances": [ORDINARY | {"speed_kmh": -9_999}]})
                assert failed.status == 500 and call(server, "/health/live").status == 200
        assert len(outcomes) == 1 and 500 not in outcomes
        dead.touch()
        assert call(server, "/predict", {"instances": [WILD]}).status == 500
        assert call(server, "/health/live").status == call(server, "/health/ready").status == 503
    logged = [
        r for r in log_records(server) if r.get("request_id") == failed.headers["x-request-id"]
    ]
    assert logged[0]["exception"] == "RuntimeError" and "private" not in "".join(server.log)
    assert "device lost" in "".join(server.log)


def test_ten_times_its_load_is_shed_and_it_recovers(folder):
    with local_server([folder / "sampled.onnx", "--max-queue-mb", 1]) as server:
        url, bodies = f"{server.url}/predict", [body(1_000)]
        carried = generate(url, {}, bodies, 4, 1)
        memory = (process := psutil.Process(server.process.pid)).memory_info().rss
        flood = generate(url, {}, bodies, 256, 3, 10 * len(carried.latencies) / carried.seconds)
        assert set(flood.errors) == {"429"} and flood.errors["429"] > len(flood.latencies) > 0
        assert process.memory_info().rss < memory + (150 << 20)
        assert (
            call(server, "/health/live").status == call(server, "/predict", bodies[0]).status == 200
        )
