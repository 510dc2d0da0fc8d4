"""What the review queue costs in throughput, and how quick it is among a million cases."""

import contextlib
import itertools
import json
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np

import demur
from benchmarks.common import RESULTS, parser, print_table, simulated_table
from benchmarks.graphs import default_model
from benchmarks.wrk import wrk
from demur.client.transport import Connection
from demur.local_server import local_server
from demur.service.jobs import NewCase
from demur.service.reviews.store import Store
from demur.simulated import braking
from tests.postgres import Postgres

ROUNDS, SECONDS, STORED, REPEATS = 3, 2, 1_000_000, 100
REQUESTS = {
    "A claim": ("claim", b'{"reviewer": "benchmark"}'),
    "The 100 most uncertain": ("cases?order=uncertain", None),
    "A search by key": ("cases?search=run-76543", None),
    "Who holds what": ("cases?status=held", None),
}
KEYS = {"ordered": lambda at: f"order-{at:07d}", "random": lambda at: uuid.uuid4().hex}
NONE_DEFERRED = "1 row, with random keys and none deferred"
WORKLOADS = {
    "1 row, 64 connections": (1, 64, None),
    "The same, with ordered keys": (1, 64, "ordered"),
    "The same, with random keys": (1, 64, "random"),
    NONE_DEFERRED: (1, 64, "random"),
    "1 row alone, with random keys": (1, 1, "random"),
    "1,000 rows, 4 connections": (1_000, 4, None),
    "The same 1,000, with ordered keys": (1_000, 4, "ordered"),
}


def simulated_model() -> Path:
    return default_model(simulated_table(), "der")


def tenth_deferred(model: demur.Model, count: int) -> list[dict]:
    rows = braking(4 * count, seed=1).select(model.columns)
    deferred = model.predict(rows).defer
    chosen = [
        *np.flatnonzero(deferred)[: count // 10],
        *np.flatnonzero(~deferred)[: count - count // 10],
    ]
    return rows[np.random.default_rng(0).permutation(chosen)].to_dicts()


def request_bodies(rows: list[dict], size: int, keys: str | None) -> list[bytes]:
    if keys is not None:
        rows = [row | {"key": KEYS[keys](at)} for at, row in enumerate(rows * 20)]
    return [
        json.dumps({"instances": rows[at : at + size]}).encode() for at in range(0, len(rows), size)
    ]


def rates(path: Path, bodies: list[list[bytes]], *options: str) -> list[float]:
    with local_server([path, "--device", "cpu", *options]) as server:
        return [
            size * wrk(f"{server.url}/predict", sent, {}, connections, SECONDS).per_second
            for (size, connections, _), sent in zip(WORKLOADS.values(), bodies, strict=True)
        ]


def queue_milliseconds(path: Path, database: str, row: dict) -> list[str]:
    """All of the cases are open, and the requests come over HTTP."""
    model, rng = demur.load(path, "cpu"), np.random.default_rng(0)
    texts = json.dumps(row), json.dumps(model.predict(row).to_dicts()[0])
    with contextlib.closing(Store(database)) as store:
        store.register(model.name, model.version, model.manifest)
        for start in range(0, STORED, 10_000):
            origin = model.name, model.version, time.time()
            cases = [
                NewCase(f"{at:032x}", *origin, f"run-{at}", True, False, *texts, uncertainty)
                for at, uncertainty in enumerate(rng.random(10_000).tolist(), start)
            ]
            with store.database.writing() as connection:
                store.add(connection, cases, {})
    with local_server([path, "--reviews", database]) as server:
        service, found = Connection(server.url), []
        for route, body in REQUESTS.values():
            taken = []
            for _ in range(REPEATS):
                started = time.perf_counter()
                assert any(service.ask(f"/v1/reviews/{route}", body).values())
                taken.append(1_000 * (time.perf_counter() - started))
            found.append("{:.1f} and {:.1f}".format(*np.quantile(taken, [0.5, 0.99])))
    return found


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--skip-claims", action="store_true")
    chosen, path = arguments.parse_args(), simulated_model()
    rows = tenth_deferred(model := demur.load(path, "cpu"), 4_000)
    accepted = list(itertools.compress(rows, ~model.predict(rows).defer))
    bodies = [
        request_bodies(accepted if name == NONE_DEFERRED else rows, size, keys)
        for name, (size, _, keys) in WORKLOADS.items()
    ]
    with tempfile.TemporaryDirectory(dir=RESULTS) as folder, Postgres() as postgres:
        stores = {
            "SQLite": lambda: f"{folder}/{uuid.uuid4().hex}.db",
            "PostgreSQL": postgres.new_database,
        }
        rounds = [
            [
                rates(path, bodies),
                *(rates(path, bodies, "--reviews", new()) for new in stores.values()),
            ]
            for _ in range(ROUNDS)
        ]
        lines = [
            [name, f"{plain:,.0f}", *(f"{rate:,.0f} ({rate / plain:.0%})" for rate in queued)]
            for name, (plain, *queued) in zip(WORKLOADS, np.median(rounds, axis=0).T, strict=True)
        ]
        print_table(
            "Rows a second, with 10% deferred and 1% audited", ["", "No queue", *stores], lines
        )
        if not chosen.skip_claims:
            times = [queue_milliseconds(path, new(), rows[0]) for new in stores.values()]
            title = "Among a million open cases: median and p99, in ms"
            print_table(title, ["", *stores], zip(REQUESTS, *times, strict=True))


if __name__ == "__main__":
    main()
