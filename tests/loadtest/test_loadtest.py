import http.server
import json
import socket
import threading
import time

import numpy as np
import pytest

from demur.loadtest.generator import generate
from tests.helpers import assert_one_line_failure, metric, run_demur

BRIEF = ("--seconds", 0.2, "--batch-sizes", "1,20", "--concurrency", 4)


@pytest.fixture(scope="module")
def benched(folder, tmp_path_factory):
    files = folder / "braking.onnx", folder / "sampled.onnx"
    html = tmp_path_factory.mktemp("bench") / "bench.html"
    return json.loads(run_demur("bench", *files, *BRIEF, "--json", "--html", html).stdout), html


def test_files_get_a_server_and_single_pass_stands_beside_mc_dropout(benched):
    report, _ = benched
    by_load = {(r["sampling"], r["batch_size"]): r for r in report["results"]}
    for (_, size), result in by_load.items():
        assert result["errors"] == 0
        assert result["rows_per_second"] == pytest.approx(size * result["requests_per_second"])
        assert 0 < result["p50_ms"] <= result["p95_ms"] <= result["p99_ms"]
    single, sampled = (
        by_load[kind, 20]["rows_per_second"] for kind in ("single_pass", "mc_dropout")
    )
    assert report["ratios"][1]["ratio"] == pytest.approx(single / sampled)


def test_the_page_has_a_bar_for_each_result(benched, browser):
    page = browser.new_page()
    page.goto(benched[1].as_uri())
    assert page.locator(".bar").count() == 4


def test_a_url_is_tested_as_a_dry_run(server, folder):
    def counts():
        return [
            metric(server, f"demur_{name}_total") for name in ("deferred", "dry_run_predictions")
        ]

    deferred, dry = counts()
    url = f"{server.url}/v1/models/braking:predict"
    done = run_demur("bench", url, *BRIEF, "--data", folder / "braking.csv")
    assert [line.split()[0] for line in done.stdout.splitlines()[1:3]] == ["braking"] * 2
    assert counts()[0] == deferred
    assert counts()[1] > dry


def test_a_fixed_rate_and_the_latency_gate(server):
    url = f"{server.url}/v1/models/plane"
    rate = ("--rate", 200, "--seconds", 0.5, "--concurrency", 8, "--json")
    passed = run_demur("bench", url, *rate, "--max-p99", 60_000)
    assert (passed.returncode, json.loads(passed.stdout)["results"][0]["requests"]) == (0, 100)
    assert_one_line_failure(run_demur("bench", url, *rate, "--max-p99", 0.001), "over --max-p99")


def test_a_server_that_is_not_there():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        done = run_demur("bench", f"http://127.0.0.1:{reserved.getsockname()[1]}")
    assert_one_line_failure(done, "refused")


class Slow(http.server.BaseHTTPRequestHandler):
    """Takes 20 ms, and replies with the status that the body names."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        status = int(self.rfile.read(3))
        time.sleep(0.02)
        self.wfile.write(b"HTTP/1.1 %d X\r\nContent-Length: 0\r\n\r\n" % status)


@pytest.fixture
def slow_url():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Slow) as slow:
        threading.Thread(target=slow.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{slow.server_port}/"
        slow.shutdown()


def test_latency_counts_from_when_a_request_was_due(slow_url):
    # Forty requests are due within 0.2 s, and one connection needs 0.8 s for them.
    load = generate(slow_url, {}, [b"200"], 1, 0.2, 200)
    assert len(load.latencies) == 40
    assert np.max(load.latencies) > 0.55


def test_a_low_rate_is_reported_as_it_was(slow_url):
    load = generate(slow_url, {}, [b"200"], 1, 0.2, 0.01)
    assert len(load.latencies) / load.seconds == pytest.approx(0.01)


def test_errors_are_counted_apart(slow_url):
    load = generate(slow_url, {}, [b"200", b"429"], 2, 0.2, 100)
    assert (len(load.latencies), load.errors) == (10, {"429": 10})
