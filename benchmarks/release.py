"""Training time and serving speed beside a released demur, in alternating rounds."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import common, servers
from benchmarks.wrk import wrk

HERE = Path(__file__).parents[1]


def train(checkout: Path, table: Path, model: Path) -> list[float]:
    """The whole command, in seconds."""
    model.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "demur", "train", table, "--out", model, "--quiet"]
    variables, started = os.environ | {"PYTHONPATH": str(checkout / "src")}, time.perf_counter()
    subprocess.run(command, env=variables, check=True, capture_output=True)
    return [time.perf_counter() - started]


def serve(checkout: Path, table: Path, model: Path) -> list[float]:
    rows = pl.read_csv(table, infer_schema_length=None)[:, :-1]
    rows = rows.sample(1_000, with_replacement=True, seed=0)
    singles = [servers.body_for(servers.V1, rows[at]) for at in range(len(rows))]
    with servers.running("demur", servers.SERVERS["demur"][1][0], model, checkout) as base:
        url, many = base + servers.V1, servers.body_for(servers.V1, rows)
        servers.first_reply(url, many)
        wrk(url, singles, servers.JSON, 8)
        return [
            wrk(url, singles, servers.JSON, 64).per_second,
            1_000 / wrk(url, singles, servers.JSON, 1).median_ms,
            wrk(url, many, servers.JSON, 4).per_second,
        ]


def main() -> None:
    arguments = common.parser(__doc__)
    arguments.add_argument("checkout", type=Path, help="a clone at the release to compare with")
    arguments.add_argument("tables", type=Path, nargs="+", help="CSV files, with the target last")
    arguments.add_argument("--trainings", type=int, default=3)
    arguments.add_argument("--rounds", type=int, default=7, help="of serving, which is noisier")
    args, lines = arguments.parse_args(), []
    checkouts = {"this": HERE, "released": args.checkout.resolve()}
    for table in args.tables:
        models = {name: common.RESULTS / name / "der.onnx" for name in checkouts}
        ratios = []
        for measure, rounds in (train, args.trainings), (serve, args.rounds):
            pairs = [
                [measure(checkout, table, models[name]) for name, checkout in checkouts.items()]
                for _ in range(rounds)
            ]
            ratios += np.median([np.divide(*pair) for pair in pairs], axis=0).tolist()
        lines.append([table.stem, *(f"{ratio:.2f}" for ratio in ratios)])
    header = ["Table", "Training time", "1 row, 64 connections", "1 row, alone", "1,000 rows"]
    common.print_table("Over the release's; the last three are rates", header, lines)


if __name__ == "__main__":
    main()
