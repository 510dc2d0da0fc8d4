"""Scoring a large CSV file, beside the bare graph of a released demur on all cores."""

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import common
from benchmarks.commands import run_in
from benchmarks.release import HERE
from benchmarks.scale import BLOCK, write_table

BARE = """import sys, timeit, demur
graph = demur.load(sys.argv[1], "cpu").graph
inputs = graph.runner.probe(20_000)
seconds = timeit.repeat(lambda: graph.runner.run(inputs, graph.output_names), number=1, repeat=15)
print(20_000 / sorted(seconds)[7])"""


def main() -> None:
    arguments = common.parser(__doc__, "a clone at the release")
    arguments.add_argument("--rows", type=int, default=30 * BLOCK)
    arguments.add_argument("--rounds", type=int, default=3)
    args, rates = arguments.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        table, out = write_table(Path(scratch, "table.csv"), BLOCK, 0), Path(scratch, "out.csv")
        sides = [(HERE, Path(scratch, "a.onnx")), (args.data.resolve(), Path(scratch, "b.onnx"))]
        for checkout, model in sides:
            # The graph is that of a whole fit, and its weights do not change its speed.
            run_in(checkout, "-m", "demur", "train", table, "--out", model, "--epochs", 1)
        write_table(table, args.rows, 10**6)
        for _ in range(args.rounds):
            started = time.perf_counter()
            run_in(HERE, "-m", "demur", "predict", sides[0][1], table, "--out", out, "--device=cpu")
            scored = args.rows / (time.perf_counter() - started)
            rates.append([scored, *(float(run_in(at, "-c", BARE, model)) for at, model in sides)])
    scored, own, released = map(statistics.median, zip(*rates, strict=True))
    line = [f"{rate:,.0f}" for rate in (args.rows, scored, own, released)]
    header = [
        "Rows",
        "`demur predict`",
        "Its bare graph",
        "The release's bare graph",
        "Share of that",
    ]
    common.print_table("Rows a second", header, [[*line, f"{scored / released:.0%}"]])


if __name__ == "__main__":
    main()
