"""Small jobs from start to finish, each in a new process, beside a released demur."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import common
from benchmarks.release import HERE
from demur.simulated import braking

WRAP = """import demur, torch
torch.manual_seed(0)
module, inputs = torch.nn.Linear(8, 1), torch.randn(1_000, 8)
targets = module(inputs).detach() + torch.randn(1_000, 1)
demur.wrap(module, torch.utils.data.TensorDataset(inputs, targets), "wrapped.onnx", quiet=True)"""
DEMUR = "-m", "demur"
JOBS = {
    "`train`": (*DEMUR, "train", "old.csv", "--out", "old.onnx"),
    "`train --epochs 1`, which is mostly imports and export": (
        *(*DEMUR, "train", "old.csv", "--out", "short.onnx", "--epochs", "1"),
    ),
    "`calibrate`": (*DEMUR, "calibrate", "old.onnx", "new.csv", "--out", "new.onnx"),
    "`evaluate`": (*DEMUR, "evaluate", "old.onnx", "new.csv"),
    "`demur.wrap`": ("-c", WRAP),
}
NEW_JOBS = {"`compare`": (*DEMUR, "compare", "old.onnx", "old.onnx", "new.csv")}


def run_in(checkout: Path, *arguments: object, cwd: Path | None = None) -> str:
    """Python, with that checkout's demur."""
    variables = os.environ | {"PYTHONPATH": str(checkout / "src")}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(
        command, env=variables, cwd=cwd, stderr=subprocess.PIPE, text=True
    )


def timed(checkout: Path, arguments: tuple[str, ...], folder: Path) -> list[str]:
    """Seconds on the clock and of the processor."""

    def clocks() -> tuple[float, float]:
        return time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = clocks()
    run_in(checkout, *arguments, cwd=folder)
    return [f"{end - start:.1f}" for start, end in zip(before, clocks(), strict=True)]


def main() -> None:
    release = common.parser(__doc__, "a clone at the release").parse_args().data.resolve()
    lines = {name: [name] for name in JOBS | NEW_JOBS}
    for checkout, jobs in ((HERE, JOBS | NEW_JOBS), (release, JOBS)):
        with tempfile.TemporaryDirectory() as scratch:
            for seed, name in enumerate(("old.csv", "new.csv")):
                braking(1_000, seed).drop("noise_m").write_csv(Path(scratch, name))
            for name, line in lines.items():
                line += timed(checkout, jobs[name], Path(scratch)) if name in jobs else ["-", "-"]
    header = ["On 1,000 rows", "Seconds", "Of the processor", "The release's", "Of the processor"]
    common.print_table("From start to finish", header, lines.values())


if __name__ == "__main__":
    main()
