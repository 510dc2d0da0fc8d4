"""What the benchmarks share: results that survive an interruption, and tables."""

import argparse
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import demur
from demur.io.files import atomic_write
from demur.runtime.environment import cpu_limit
from demur.simulated import braking

RESULTS = Path(__file__).parent / "results"
Result = dict[str, Any]


def parser(description: str | None, data: str | None = None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    if data:
        arguments.add_argument("data", type=Path, help=data)
    return arguments


def resumable(
    name: str, measure: Callable[..., Result], jobs: Iterable[tuple[Any, ...]]
) -> dict[tuple[Any, ...], Result]:
    """Runs each job that has no saved result, one on each core. Delete the folder to start over."""
    folder = RESULTS / name
    folder.mkdir(parents=True, exist_ok=True)
    paths = {
        job: folder / ("-".join(str(p) for p in job if not isinstance(p, Path)) + ".json")
        for job in jobs
    }
    workers = cpu_limit()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", LOKY_MAX_CPU_COUNT="1")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context) as pool:
        pending = [(measure, job, path) for job, path in paths.items() if not path.exists()]
        for future in [pool.submit(_save, *task) for task in pending]:
            future.result()
    return {job: json.loads(path.read_text()) for job, path in paths.items()}


def _save(measure: Callable[..., Result], job: tuple[Any, ...], path: Path) -> None:
    result = json.dumps(measure(*job))
    with atomic_write(path) as file:
        file.write(result.encode())


def mean_and_error(values: Sequence[float], digits: int = 2) -> str:
    error = np.std(values, ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan
    return f"{np.mean(values):.{digits}f} ± {error:.{digits}f}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")


def trained(name: str, data: Any, **options: Any) -> tuple[demur.Model, float]:
    """A model and the seconds that training it took. Both are kept, for the next run."""
    path = RESULTS / f"{name}.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.with_suffix(".seconds").exists():
        started = time.monotonic()
        demur.train(data, path, **options)
        path.with_suffix(".seconds").write_text(str(time.monotonic() - started))
    return demur.load(path, "cpu"), float(path.with_suffix(".seconds").read_text())


def figure(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def simulated_table() -> Path:
    RESULTS.mkdir(exist_ok=True)
    braking().drop("noise_m").write_csv(RESULTS / "braking.csv")
    return RESULTS / "braking.csv"
