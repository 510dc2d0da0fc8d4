import http.server
import json
import socket
import threading
import time

import numpy as np
import pytest

from demur.loadtest import results
from demur.loadtest.generator import generate
from demur.loadtest.page import write_page
from demur.options import BenchOptions
from demur.text.numbers import number
from tests.helpers import assert_one_line_failure, metric, run_demur
from tests.service.reviews.pages import picture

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


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2


def test_the_page_charts_each_results_rate_and_latency(benched, browser):
    report, html = benched
    page = browser.new_page(viewport={"width": 1_100, "height": 760})
    page.goto(html.as_uri())
    picture(page, "bench")
    assert page.locator(".bar").count() == 4
    assert "ran for 0.2 s with no fixed rate" in page.inner_text("body")
    # The marks are read against the axis's labels, as a person reads them.
    ticks = page.locator(".track span").all()
    values = np.log([float(tick.inner_text().replace(",", "")) for tick in ticks])
    places = list(map(centre, ticks))
    for result in report["results"]:
        label = f"{result['model']} at batch {result['batch_size']} on 4 connections"
        track = page.locator(f".latency > div:text-is('{label}') + .track")
        for name in ("p50", "p95", "p99"):
            read = np.exp(np.interp(centre(track.locator(f".{name}")), places, values))
            assert read == pytest.approx(result[f"{name}_ms"], rel=0.05)


def test_the_table_and_the_page_say_what_was_asked_and_what_failed(slow_url, request, tmp_path):
    # One connection answers at most 50 a second, and the other measurement gets only errors.
    options = BenchOptions(rate=200, seconds=0.2, max_p99=100)
    slow, refused = measured = [
        results.measurement(
            {"name": name, "sampling": "single_pass", "device": "cuda"},
            *(1, connections, options),
            generate(slow_url, {}, [body], connections, options.seconds, options.rate),
        )
        for name, connections, body in [("<b>slow", 1, b"200"), ("refused", 8, b"429")]
    ]
    assert slow.seconds >= 0.8 and slow.requests_per_second == pytest.approx(40 / slow.seconds)
    write_page(tmp_path / "bench.html", measured, options)
    # The browser starts only now, because its event loop and the generator's cannot both run.
    page = request.getfixturevalue("browser").new_page(viewport={"width": 1_100, "height": 760})
    page.goto((tmp_path / "bench.html").as_uri())
    picture(page, "bench-failed")
    table, reached = results.text(measured, options), number(slow.requests_per_second)
    for said in (table, page.inner_text("body")):
        assert "asked for 200 requests a second for 0.2 s" in said
        assert f"had a p99 of {slow.p99_ms:.2f} ms, over --max-p99 100." in said
        assert "Failed: refused at batch 1 on 8 connections had errors: 40 x 429." in said
        assert f"<b>slow at batch 1 on 1 connection reached {reached} of the 200 requests" in said
    printed = dict(zip(*map(str.split, table.splitlines()[:2]), strict=False))
    cells = (page.locator("tr").nth(at).locator("th, td").all_inner_texts() for at in (0, 1))
    shown = dict(zip(*cells, strict=True))
    expected = ["cuda", f"{slow.seconds:.1f}", "200", reached]
    assert [printed[name] for name in ("device", "seconds", "asked/s", "reached/s")] == expected
    names = "Device", "Seconds", "Requests/s asked", "Requests/s reached"
    assert [shown[name] for name in names] == expected
    assert centre(page.locator(".limit").first) < centre(page.locator(".track .p99"))
    assert results.as_json(measured)["results"][1]["failure"] == refused.failure
    page.set_viewport_size({"width": 375, "height": 700})
    picture(page, "bench-phone")
    assert page.evaluate("document.documentElement.scrollWidth") == 375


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
    rate = ("--rate", 200, "--seconds", 0.5, "--concurrency", 8)
    passed = run_demur("bench", url, *rate, "--max-p99", 60_000, "--json")
    (result,) = json.loads(passed.stdout)["results"]
    assert (passed.returncode, result["requests"], result["failure"]) == (0, 100, None)
    failed = run_demur("bench", url, *rate, "--max-p99", 0.001)
    assert_one_line_failure(failed, "over --max-p99")
    assert "Failed: plane at batch 1 on 8 connections had a p99" in failed.stdout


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
