"""From `demur train` with default options to answers over HTTP, on concrete and housing."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
import psutil

from benchmarks import common
from demur.client.transport import Connection
from demur.local_server import local_server

# Keeps torch to the instructions of an ordinary machine.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def answers(url: str, rows: pl.DataFrame) -> pl.DataFrame:
    reply = Connection(url).ask("/predict", json.dumps({"instances": rows.to_dicts()}).encode())
    return pl.DataFrame(reply["predictions"], infer_schema_length=None)


def far_outside(rows: pl.DataFrame, train: pl.DataFrame) -> pl.DataFrame:
    """Each row with one input a quarter of its range beyond either end of that range."""
    rng = np.random.default_rng(0)
    chosen, up = rng.integers(train.width, size=len(rows)), pl.Series(rng.random(len(rows)) < 0.5)
    changes = []
    for at, column in enumerate(train):
        margin = (column.max() - column.min()) / 4
        far = pl.when(up).then(column.max() + margin).otherwise(column.min() - margin)
        changes.append(
            pl.when(pl.Series(chosen == at)).then(far).otherwise(column.name).alias(column.name)
        )
    return rows.with_columns(changes)


def measure(path: Path, target: str, method: str, scratch: Path) -> list[str]:
    frame = pl.read_csv(path, infer_schema_length=None).sample(fraction=1, shuffle=True, seed=0)
    test, train = frame.head(len(frame) // 5), frame.tail(-(len(frame) // 5))
    train.write_csv(scratch / "train.csv")
    model, started = scratch / "model.onnx", time.perf_counter()
    command = [
        "train",
        scratch / "train.csv",
        "--target",
        target,
        "--method",
        method,
        "--out",
        model,
    ]
    subprocess.run(
        [sys.executable, "-m", "demur", *command],
        env=os.environ | AVX2,
        capture_output=True,
        check=True,
    )
    trained = time.perf_counter()
    with local_server([model]) as server:
        answers(server.url, test.head(1))
        start_up = time.perf_counter() - trained
        megabytes = psutil.Process(server.process.pid).memory_info().rss / 1e6
        given = answers(server.url, test)
        far = answers(
            server.url, far_outside(test, train.drop(target).select(pl.selectors.numeric()))
        )
    errors, deferred = (given["prediction"] - test[target]).abs(), given["defer"]
    return [
        f"{path.stem}, {method}",
        f"{trained - started:.0f}",
        f"{start_up:.2f}",
        f"{megabytes:.0f}",
        f"{((given['lower'] <= test[target]) & (test[target] <= given['upper'])).mean():.1%}",
        f"{deferred.mean():.1%}",
        f"{errors.filter(~deferred).mean():,.1f} / {errors.filter(deferred).mean():,.1f}",
        f"{far['reason'].eq_missing('novel').mean():.1%}",
    ]


def main() -> None:
    arguments = common.parser(__doc__)
    arguments.add_argument("concrete", type=Path)
    arguments.add_argument("housing", type=Path)
    args = arguments.parse_args()
    tables = {args.concrete: "compressive_strength_mpa", args.housing: "median_house_value"}
    with tempfile.TemporaryDirectory() as scratch:
        lines = [
            measure(path, target, method, Path(scratch))
            for path, target in tables.items()
            for method in ("der", "map")
        ]
    header = ["", "Train (s)", "First answer (s)", "Server (MB)", "Coverage", "Deferred"]
    header += ["MAE, accepted / deferred", "Far rows novel"]
    common.print_table("A fifth of each table is kept out of training", header, lines)


if __name__ == "__main__":
    main()
