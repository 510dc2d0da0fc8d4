"""Steady mixed load with reviews, scrapes and model swaps: the server's memory, and its errors."""

import collections
import json
import tempfile
from pathlib import Path

import psutil
import urllib3

import demur
from benchmarks.common import RESULTS, parser, print_table
from benchmarks.reviews import simulated_model, tenth_deferred
from demur.client.transport import Connection
from demur.loadtest.generator import generate
from demur.local_server import local_server

RATE, SLICE_SECONDS = 1_000, 10


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--minutes", type=int, default=10)
    minutes, source = arguments.parse_args().minutes, simulated_model()
    rows = tenth_deferred(demur.load(source, "cpu"), 4_000)
    batches = [[row] for row in rows[:500]] + [rows[:32]] * 10 + [rows[:1_000]] + [[{"odd": 1}]] * 5
    bodies = [json.dumps({"instances": batch}).encode() for batch in batches]
    other = demur.calibrate(source, RESULTS / "braking.csv", review_budget=0.11, quiet=True)
    versions, lines, statuses = [demur.load(source, "cpu"), other], [], collections.Counter()
    with tempfile.TemporaryDirectory(dir=RESULTS) as folder:
        versions[0].save(served := Path(folder, "der.onnx"))
        with local_server([served, "--reviews", f"{folder}/reviews.db"]) as server:
            service, process = Connection(server.url, retries=0), psutil.Process(server.process.pid)
            for minute in range(1, minutes + 1):
                for turn in range(60 // SLICE_SECONDS):
                    versions[turn % 2].save(served)
                    load = generate(f"{server.url}/predict", {}, bodies, 32, SLICE_SECONDS, RATE)
                    statuses += load.errors + collections.Counter({"200": len(load.latencies)})
                    case = service.ask("/v1/reviews/claim", b'{"reviewer": "soak"}')["review"]
                    service.ask(
                        f"/v1/reviews/{case['review_id']}/decision",
                        b'{"reviewer": "soak", "decision": "reject"}',
                    )
                    urllib3.request("GET", f"{server.url}/metrics")
                lines.append(
                    [
                        minute,
                        f"{process.memory_info().rss / 1e6:.0f}",
                        process.num_fds(),
                        process.num_threads(),
                    ]
                )
    print_table("The server", ["Minute", "Memory (MB)", "Open files", "Threads"], lines)
    print(f"\nReplies by status, where each 422 was asked for: {dict(statuses)}")


if __name__ == "__main__":
    main()
