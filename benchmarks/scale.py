"""Time and memory to train on, and to score, large simulated tables of 30 columns. Needs Linux."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

import demur
from benchmarks import common
from benchmarks.graphs import seconds_per_call

BLOCK = 100_000
LEVELS = (3, 5, 12, 50, 2_000)


def block(seed: int) -> pl.DataFrame:
    """24 numbers, 5 categories and a date, then the target, whose noise is 0.5."""
    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=(BLOCK, 24))
    levels = [rng.integers(count, size=BLOCK) for count in LEVELS]
    target = np.sin(2 * numbers[:, 0]) + numbers[:, 1] * numbers[:, 2] + np.cos(levels[-1])
    numbers[rng.random(BLOCK) < 0.02, 3] = np.nan
    return pl.DataFrame(
        {f"number_{at}": column.round(4) for at, column in enumerate(numbers.T)}
        | {f"kind_{at}": "k" + pl.Series(level).cast(pl.String) for at, level in enumerate(levels)}
        | {"day": pl.Series(rng.integers(19_000, 20_000, BLOCK)).cast(pl.Date)}
        | {"target": (target + rng.normal(0, 0.5, BLOCK)).round(4)},
        nan_to_null=True,
    )


def write_table(path: Path, rows: int, first_seed: int) -> Path:
    with path.open("wb") as file:
        for at in range(rows // BLOCK):
            block(first_seed + at).write_csv(file, include_header=not at)
    return path


def timed(*arguments: object) -> tuple[float, float]:
    """A demur command's seconds and peak megabytes."""
    started, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "demur", *map(str, arguments), "--quiet"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            # getrusage would count this process's own peak, which a child inherits.
            with contextlib.suppress(OSError, TypeError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1])
            time.sleep(0.05)
    if process.returncode:
        raise SystemExit(process.returncode)
    return time.perf_counter() - started, peak * 1_024 / 1e6


def main() -> None:
    common.parser(__doc__).parse_args()
    rows, lines = 10 * BLOCK, []
    common.RESULTS.mkdir(exist_ok=True)
    model = common.RESULTS / "scale.onnx"
    with tempfile.TemporaryDirectory() as scratch:
        table, out = Path(scratch, "table.csv"), Path(scratch, "scored.csv")
        for count in (rows // 10, rows):
            seconds, megabytes = timed("train", write_table(table, count, 0), "--out", model)
            rmse = demur.evaluate(model, block(10**6), quiet=True)["rmse"]
            lines.append(
                ["train", f"{count:,}", f"{seconds:.0f}", f"{megabytes:,.0f}", f"RMSE {rmse:.3f}"]
            )
        graph = demur.load(model, "cpu").graph
        inputs = graph.runner.probe(20_000)
        bare = 20_000 / seconds_per_call(lambda: graph.runner.run(inputs, graph.output_names))
        for count in (rows, 10 * rows):
            write_table(table, count, 10**6)
            seconds, megabytes = timed("predict", model, table, "--out", out, "--device", "cpu")
            rate = f"{count / seconds:,.0f} rows/s, {count / seconds / bare:.0%} of {bare:,.0f}"
            lines.append(["predict", f"{count:,}", f"{seconds:.0f}", f"{megabytes:,.0f}", rate])
    title = "Scoring is beside the bare graph on all cores"
    common.print_table(title, ["Command", "Rows", "Seconds", "Peak MB", ""], lines)


if __name__ == "__main__":
    main()
