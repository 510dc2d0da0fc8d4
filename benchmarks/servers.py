"""demur beside other model servers: one model file, one core each, all on loopback. Needs wrk."""

import contextlib
import importlib.metadata
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

import demur
from benchmarks import common
from benchmarks.graphs import bare_rows_per_second, default_model
from benchmarks.wrk import CLIENT_CORE, SERVER_CORE, on_core, wrk
from demur.client.transport import Connection
from demur.loadtest import sweep
from demur.options import BenchOptions

PEERS = Path(__file__).parent / "peers"
PREDICTOR_NEEDS = ["loky", "msgspec", "numpy", "pillow", "pydantic"]
PACKAGES = {
    "Mosec": "mosec==0.9.8",
    "KServe": "kserve==0.21.0",
    "MLServer": "mlserver==1.7.1 opentelemetry-instrumentation-fastapi==0.55b1 "
    "opentelemetry-instrumentation-grpc==0.55b1 opentelemetry-exporter-otlp-proto-grpc==1.34.1",
}
V1, V2 = "/v1/models/der:predict", "/v2/models/der/infer"
MOSEC = "--address 127.0.0.1 --port {port} --log-level warning --timeout 20000"
# For each server: its route, and its command in each configuration that is tried.
SERVERS = {
    "demur": (V1, ["-m demur serve {model} --port {port} --device cpu"]),
    "Mosec": ("/inference", [f"with_mosec.py {size} {MOSEC}" for size in (1, 32, 64)]),
    "KServe": (V1, ["with_kserve.py {port}"]),
    "MLServer": (V2, ["with_mlserver.py {port} 0", "with_mlserver.py {port} 64"]),
    "FastAPI": ("/predict", ["with_fastapi.py {port} def", "with_fastapi.py {port} async"]),
}
JSON = {"Content-Type": "application/json"}
METHOD_ROWS = 256


def python_for(server: str) -> str:
    """Peers pin libraries of their own, so each gets an environment, with demur's predictor."""
    if server not in PACKAGES:
        return sys.executable
    environment = PEERS.parents[1] / f".venv-{server.lower()}"
    python = str(environment / "bin" / "python")
    if not (environment / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        packages = [*PACKAGES[server].split(), "httptools", "uvloop", *PREDICTOR_NEEDS]
        install = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([*install, *packages], check=True)
        # The same ONNX Runtime for all. Inference needs none of the libraries that it pins.
        runtime = f"onnxruntime-gpu=={importlib.metadata.version('onnxruntime-gpu')}"
        subprocess.run([*install, "--no-deps", runtime], check=True)
        (environment / "installed").touch()
    return python


@contextlib.contextmanager
def running(
    server: str, command: str, model: Path, checkout: Path = PEERS.parents[1]
) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [part.format(model=model, port=port) for part in command.split()]
    variables = {"MODEL": str(model), "PYTHONPATH": f"{PEERS}:{checkout / 'src'}"}
    variables |= {"DO_NOT_TRACK": "1", "OTEL_SDK_DISABLED": "true", "OPENBLAS_NUM_THREADS": "1"}
    if arguments[0].endswith(".py"):
        arguments[0] = str(PEERS / arguments[0])
    with (common.RESULTS / "server.log").open("w") as log, on_core(SERVER_CORE):
        process = subprocess.Popen(
            [python_for(server), *arguments],
            cwd=common.RESULTS,
            env=os.environ | variables,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def body_for(route: str, rows: pl.DataFrame) -> bytes:
    if route != V2:
        return json.dumps({"instances": rows.to_dicts()}).encode()
    tensor = {"name": "inputs", "datatype": "FP64", "shape": rows.shape}
    return json.dumps({"inputs": [tensor | {"data": rows.to_numpy().ravel().tolist()}]}).encode()


def first_reply(url: str, body: bytes) -> dict:
    """Waits for the server."""
    base, path = re.match(r"(http://[^/]+)/(.*)", url).groups()
    for _ in range(300):
        with contextlib.suppress(demur.DemurError):
            return Connection(base, retries=0).ask("/" + path, body)
        time.sleep(0.1)
    raise RuntimeError(f"{url} did not answer; see {common.RESULTS / 'server.log'}")


def check_answers(url: str, body: bytes, expected: np.ndarray) -> None:
    """Makes sure that the server does the real work."""
    reply = first_reply(url, body)
    answers = [answer["prediction"] for answer in reply.get("predictions", [])]
    np.testing.assert_allclose(answers or reply["outputs"][0]["data"], expected, rtol=1e-4)


def measure(
    server: str, command: str, model: Path, single: pl.DataFrame, rows: pl.DataFrame
) -> dict[str, float]:
    """One round: a new process, a second of warm-up, and a second for each workload."""
    route, loaded = SERVERS[server][0], demur.load(model, "cpu")
    one, many = body_for(route, single), body_for(route, rows)
    with running(server, command, model) as base:
        check_answers(base + route, many, loaded.predict(rows).prediction)
        wrk(base + route, one, JSON, 8)
        figures = {
            "busy": wrk(base + route, one, JSON, 64).per_second,
            "alone": wrk(base + route, one, JSON, 1).median_ms,
            "large": wrk(base + route, many, JSON, 4).per_second * len(rows),
        }
        if server == "demur":
            figures["tensors"] = wrk(base + V2, body_for(V2, rows), JSON, 4).per_second * len(rows)
            figures["binary"] = wrk(base + V2, *binary_request(rows), 4).per_second * len(rows)
            figures["bare"] = bare_rows_per_second(loaded, len(rows))
    return figures


def released_model(checkout: Path, data: Path) -> demur.Model:
    """The default model, as the release trains and exports it."""
    path = common.RESULTS / data.stem / "released.onnx"
    if not path.exists():
        command = [sys.executable, "-m", "demur", "train", data, "--out", path, "--quiet"]
        variables = os.environ | {"PYTHONPATH": str(checkout.resolve() / "src")}
        subprocess.run(command, env=variables, check=True, capture_output=True)
    return demur.load(path, "cpu")


def methods_over_http(models: dict[str, Path], rows: pl.DataFrame) -> dict[str, float]:
    """One round of rows per second, for each method."""
    rates, body = {}, body_for(V1, rows[:METHOD_ROWS])
    for name, model in models.items():
        with running("demur", SERVERS["demur"][1][0], model) as base:
            first_reply(url := f"{base}/predict", body)
            wrk(url, body, JSON, 4)
            rates[name] = wrk(url, body, JSON, 4).per_second * METHOD_ROWS
    return rates


def compare_with_wrk(base: str, single: pl.DataFrame, rows: pl.DataFrame, seconds: int) -> None:
    """`demur bench` and wrk, sending the same request."""
    lines, data = [], common.RESULTS / "instances.csv"
    for size, connections in ((1, 64), (1, 1), (len(rows), 4)):
        frame = rows if size > 1 else single
        frame.write_csv(data)
        theirs = wrk(
            base + V1, sweep.request_bodies(frame.to_dicts(), size)[0], JSON, connections, seconds
        )
        load = {"batch_sizes": [size], "concurrency": [connections], "seconds": seconds}
        with on_core(CLIENT_CORE):
            (ours,) = sweep.run([base], BenchOptions(data=str(data), quiet=True, **load))
        ratios = ours.requests_per_second / theirs.per_second, ours.p50_ms / theirs.median_ms
        lines.append([size, connections, *(f"{r:.2f}" for r in ratios), ours.generator_limited])
    header = ["Rows", "Connections", "Requests/s", "Median latency", "Flagged as a bottleneck"]
    common.print_table("demur bench over wrk", header, lines)


def binary_request(rows: pl.DataFrame) -> tuple[bytes, dict[str, str]]:
    data = rows.to_numpy().astype("<f4").tobytes()
    tensor = {"name": "inputs", "datatype": "FP32", "shape": rows.shape}
    tensor["parameters"] = {"binary_data_size": len(data)}
    header = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return header + data, {"Inference-Header-Content-Length": str(len(header))}


def main() -> None:
    arguments = common.parser(__doc__, "a CSV file of numbers, with the target last")
    arguments.add_argument("--rounds", type=int, default=5)
    arguments.add_argument(
        "--peers", nargs="*", default=list(SERVERS)[1:], choices=list(SERVERS)[1:]
    )
    arguments.add_argument("--release", type=Path, help="a clone, whose bare graph is timed too")
    args = arguments.parse_args()
    for peer in args.peers:
        python_for(peer)
    models = {name: default_model(args.data, name) for name in ("der", "map")}
    model, released = models["der"], args.release and released_model(args.release, args.data)
    table = pl.read_csv(args.data, infer_schema_length=None)
    rows = table[:, :-1].cast(pl.Float64).sample(1_000, with_replacement=True, seed=0)

    single = pl.DataFrame(demur.load(model).manifest.input.example)

    # The servers take turns, so that a slow spell of the machine falls on all of them.
    setups = [(name, command) for name in ("demur", *args.peers) for command in SERVERS[name][1]]
    runs = []
    for _ in range(args.rounds):
        beside = methods_over_http(models, rows)
        if released:
            beside["released"] = bare_rows_per_second(released, len(rows))
        for name, command in setups:
            figures = measure(name, command, model, single, rows)
            runs.append({"server": name, "command": command} | figures | beside)
    medians = pl.DataFrame(runs).group_by("server", "command", maintain_order=True).median()
    own = medians.row(0, named=True)
    bests = medians.group_by("server", maintain_order=True).agg(
        pl.max("busy"), pl.min("alone"), pl.max("large")
    )
    best = {name: figures for name, *figures in bests.rows()}
    busy, alone, large = best["demur"]
    lines = [
        [
            server,
            f"{b:,.0f} ({busy / b:.2f}x)",
            f"{a:.3f} ({a / alone:.2f}x)",
            f"{n:,.0f} ({large / n:.2f}x)",
        ]
        for server, (b, a, n) in best.items()
    ]
    header = [
        "1 row, 64 connections (requests/s)",
        "1 row, alone (median ms)",
        "1,000 rows (rows/s)",
    ]
    common.print_table("Each at its best, with demur's lead", ["Server", *header], lines)
    rates = {
        "JSON instances": large,
        "JSON tensors, as MLServer is sent": own["tensors"],
        "Binary tensors": own["binary"],
        "Bare": own["bare"],
    }
    bares = {"Of bare": own["bare"]}
    if released:
        rates["The release's, bare"] = bares["Of the release's"] = own["released"]
    lines = [
        [name, f"{rate:,.0f}", *(f"{rate / bare:.0%}" for bare in bares.values())]
        for name, rate in rates.items()
    ]
    common.print_table("1,000 rows beside bare ONNX Runtime", ["", "Rows/s", *bares], lines)
    line = [f"{own['der']:,.0f}", f"{own['map']:,.0f}", f"{own['der'] / own['map']:.1f}x"]
    common.print_table(f"{METHOD_ROWS} rows as JSON (rows/s)", ["der", "map", "der / map"], [line])
    with running(*setups[0], model) as base:
        check_answers(base + V1, body_for(V1, rows), demur.load(model).predict(rows).prediction)
        compare_with_wrk(base, single, rows, args.rounds)


if __name__ == "__main__":
    main()
