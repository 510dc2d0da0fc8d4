"""The CPU against the GPU by batch size, the crossover, and the GPU memory that it took."""

import subprocess

import demur
from benchmarks import common
from benchmarks.graphs import default_model, seconds_per_call

BATCH_SIZES = (1, 8, 64, 512, 4_096, 32_768)


def used_mib() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split()))


def milliseconds(model: demur.Model, rows: int) -> float:
    runner = model.graph.runner
    inputs = runner.probe(rows)
    return 1_000 * seconds_per_call(lambda: runner.run(inputs, model.graph.output_names))


def main() -> None:
    table = common.simulated_table()
    for name in ("der", "map"):
        path = default_model(table, name)
        before = used_mib()
        cpu, cuda = demur.load(path, "cpu"), demur.load(path, "cuda")
        times = {rows: (milliseconds(cpu, rows), milliseconds(cuda, rows)) for rows in BATCH_SIZES}
        lines = [[rows, f"{a:.3f}", f"{b:.3f}", f"{a / b:.1f}x"] for rows, (a, b) in times.items()]
        common.print_table(name, ["Rows", "CPU (ms)", "GPU (ms)", "GPU's lead"], lines)
        crossover = next((rows for rows, (a, b) in times.items() if b < a), "none of these")
        # ONNX Runtime's arena never shrinks, so what it holds now is its peak.
        print(f"\nSmallest batch where the GPU wins: {crossover}. Peak: {used_mib() - before} MiB.")
        del cuda


if __name__ == "__main__":
    main()
