"""How much two fits on the same cores slow each other: the whole command, alone and in a pair."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import common

# The second has the width that a table of over 30,000 rows gets, whose fit uses every core.
FITS = {"default": [], "wide": ["--width", "128", "--epochs", "60"]}


def seconds(at_once: int, table: Path, options: list[str]) -> float:
    variables = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-m", "demur", "train", table, "--device", "cpu", "--quiet"]
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        fits = [
            subprocess.Popen(
                [*command, *options, "--out", f"{folder}/{at}.onnx"],
                env=variables,
                stdout=subprocess.DEVNULL,
            )
            for at in range(at_once)
        ]
        if any([fit.wait() for fit in fits]):  # noqa: C419
            sys.exit("a fit failed")
        return time.perf_counter() - started


def main() -> None:
    arguments = common.parser(__doc__)
    arguments.add_argument("--epochs", help="for a shorter run")
    epochs, table, lines = arguments.parse_args().epochs, common.simulated_table(), []
    for name, options in FITS.items():
        options = [*options, "--epochs", epochs] if epochs else options
        alone, paired = (seconds(at_once, table, options) for at_once in (1, 2))
        lines.append([name, f"{alone:.1f}", f"{paired:.1f}", f"{paired / alone:.2f}x"])
    common.print_table("Seconds", ["Fit", "Alone", "Two at once", "Slower by"], lines)


if __name__ == "__main__":
    main()
