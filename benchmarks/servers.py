"""demur beside other model servers: one model file, one core each, all on loopback. Needs wrk."""

import contextlib
import importlib.metadata
import json
import os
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
from benchmarks.wrk import CLIENT_CORE, SERVER_CORE, Load, on_core, wrk
from demur.loadtest import sweep, workload
from demur.remote import ask

PEERS = Path(__file__).parent / "peers"
PREDICTOR_NEEDS = ["loky", "msgspec", "numpy", "pydantic"]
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
WORKLOADS = {"busy": (1, 64), "alone": (1, 1), "large": (1_000, 4)}
JSON = {"Content-Type": "application/json"}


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
def running(server: str, command: str, model: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [part.format(model=model, port=port) for part in command.split()]
    variables = {"MODEL": str(model), "PYTHONPATH": f"{PEERS}:{PEERS.parents[1] / 'src'}"}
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


def check_answers(url: str, body: bytes, expected: np.ndarray) -> None:
    """Waits for the server, and makes sure that it does the real work."""
    for _ in range(300):
        with contextlib.suppress(demur.DemurError):
            reply = ask(url, body)
            break
        time.sleep(0.1)
    else:
        raise RuntimeError(f"{url} did not answer; see {common.RESULTS / 'server.log'}")
    answers = [answer["prediction"] for answer in reply.get("predictions", [])]
    np.testing.assert_allclose(answers or reply["outputs"][0]["data"], expected, rtol=1e-4)


def measure(
    server: str, command: str, model: Path, rows: pl.DataFrame, seconds: int
) -> dict[str, Load]:
    route = SERVERS[server][0]
    with running(server, command, model) as base:
        check_answers(
            base + route, body_for(route, rows), demur.load(model).predict(rows).prediction
        )
        # The table's first row is an outlier, and an ordinary one is the fairer single request.
        single = pl.DataFrame(demur.load(model).manifest.example)
        wrk(base + route, body_for(route, single), JSON, 8, 1)
        loads = {
            name: wrk(
                base + route,
                body_for(route, rows if size > 1 else single),
                JSON,
                connections,
                seconds,
            )
            for name, (size, connections) in WORKLOADS.items()
        }
        if server == "demur":
            loads["tensors"] = wrk(base + V2, body_for(V2, rows), JSON, 4, seconds)
            loads["binary"] = wrk(base + V2, *binary_request(rows), 4, seconds)
            compare_with_wrk(base, single, rows, seconds)
    return loads


def compare_with_wrk(base: str, single: pl.DataFrame, rows: pl.DataFrame, seconds: int) -> None:
    """`demur bench` and wrk, sending the same request."""
    lines, data = [], common.RESULTS / "instances.csv"
    for size, connections in WORKLOADS.values():
        frame = rows if size > 1 else single
        frame.write_csv(data)
        theirs = wrk(
            base + V1, workload.bodies(frame.to_dicts(), size)[0], JSON, connections, seconds
        )
        load = {"batch_sizes": [size], "concurrency": [connections], "seconds": seconds}
        with on_core(CLIENT_CORE):
            (ours,) = sweep.run([base], data=str(data), quiet=True, **load)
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
    arguments.add_argument("--seconds", type=int, default=5)
    arguments.add_argument(
        "--peers", nargs="*", default=list(SERVERS)[1:], choices=list(SERVERS)[1:]
    )
    args = arguments.parse_args()
    for peer in args.peers:
        python_for(peer)
    model = default_model(args.data, "der")
    table = pl.read_csv(args.data, infer_schema_length=None)
    rows = table[:, :-1].cast(pl.Float64).sample(1_000, with_replacement=True, seed=0)

    best = {}
    for server in ("demur", *args.peers):
        tried = [
            measure(server, command, model, rows, args.seconds) for command in SERVERS[server][1]
        ]
        best[server] = (
            max(loads["busy"].per_second for loads in tried),
            min(loads["alone"].median_ms for loads in tried),
            max(loads["large"].per_second for loads in tried) * len(rows),
        )
        if server == "demur":
            (own,), bare = tried, bare_rows_per_second(demur.load(model, "cpu"), len(rows))
    busy, alone, large = best["demur"]
    lines = [
        [
            server,
            f"{b:,.0f} ({busy / b:.1f}x)",
            f"{a:.3f} ({a / alone:.1f}x)",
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
        "JSON tensors, as MLServer is sent": own["tensors"].per_second * len(rows),
        "Binary tensors": own["binary"].per_second * len(rows),
        "Bare": bare,
    }
    lines = [[name, f"{rate:,.0f}", f"{rate / bare:.0%}"] for name, rate in rates.items()]
    common.print_table("1,000 rows beside bare ONNX Runtime", ["", "Rows/s", "Of bare"], lines)


if __name__ == "__main__":
    main()
