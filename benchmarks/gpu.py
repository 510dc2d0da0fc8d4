"""Training and inference on a GPU, beside the CPU, plain `session.run` and eager torch.

It needs no data and no network. Each part runs in a new process, so that its memory is its own.
"""

import contextlib
import functools
import importlib
import multiprocessing
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import demur
from benchmarks import common
from benchmarks.graphs import seconds_per_call
from demur.runtime import devices
from demur.simulated import braking
from tests.figures import TINY, write_people

# Speed does not depend on the weights, so the fits are short and the backbone is not pretrained.
TASKS = {
    "table": ({"epochs": 1_000}, (1, 8, 64, 512, 4_096, 32_768)),
    "pose": ({"epochs": 200, "image_size": 256, "pretrained": False}, (1, 4, 16)),
}
REHEARSED = {
    "table": ({"epochs": 5, "width": 8}, (1, 8)),
    "pose": (TINY | {"epochs": 2, "image_size": 32}, (1, 4)),
}
METHODS = "der", "map"
FIT_SECONDS = 6


class Fitted(NamedTuple):
    rows_per_second: list[float]
    """On the CPU, and on the GPU."""
    peak_mib: float
    eager: list[float]
    """Seconds for each batch size."""


class Served(NamedTuple):
    seconds: list[list[float]]
    """For each batch size: the CPU, plain `session.run` on the GPU, and demur on the GPU."""
    load_seconds: float
    peak_mib: float
    placement: str


class Timed(Exception):
    pass


def fit(
    data: Path, path: Path, options: dict[str, Any], sizes: tuple[int, ...], gpu: str
) -> Fitted:
    """`gpu` is the device that stands for the GPU."""
    import torch

    from demur.training.fit import devices as torch_devices
    from demur.training.fit.driver import Driver
    from demur.training.tasks.pilot import PilotTask

    real_fit, drivers, rates = Driver.fit, [], []

    def timed_fit(driver: Driver, *arguments: Any) -> Any:
        if type(driver._task) is PilotTask:
            return real_fit(driver)
        times: list[float] = []
        progress = real_fit(driver, lambda done: times.append(time.perf_counter()))
        rates.append(driver.batch_size / np.median(np.diff(times) if times[1:] else np.nan))
        drivers.append(driver)
        if len(drivers) == 1:
            raise Timed
        return progress

    # The GPU gets longer, since its first steps load kernels.
    minutes = (FIT_SECONDS if gpu == "cuda" else 1) / 60
    train = functools.partial(demur.train, data, path, **options | {"quiet": True})
    with mock.patch.object(Driver, "fit", timed_fit):
        with contextlib.suppress(Timed):
            train(device="cpu", minutes=minutes)
        model = train(device=gpu, minutes=2 * minutes)
    peak = torch.cuda.max_memory_allocated() / 2**20
    network = drivers[-1].network
    torch_devices.move(network, drivers[-1].device)

    @torch.inference_mode()
    def eager(inputs: np.ndarray) -> None:
        outputs = network(torch.from_numpy(inputs).to(gpu))
        for name in model.graph.output_names:
            outputs[name].cpu()

    batches = (model.graph.runner.probe(rows)["inputs"] for rows in sizes)
    return Fitted(rates, peak, [seconds_per_call(functools.partial(eager, x)) for x in batches])


def serve(path: Path, sizes: tuple[int, ...], gpu: str) -> Served:
    used_mib: Callable[[], float] = nvidia_used_mib
    if gpu == "cuda":
        # Where ONNX Runtime's CUDA libraries are those of torch, this loads them.
        importlib.import_module("torch")
    else:
        hollow = importlib.import_module("tests.runtime.hollow").HollowGpu()
        used_mib = lambda: hollow.counts()["bytes"] / 2**20  # noqa: E731
    before, started = used_mib(), time.perf_counter()
    cuda = demur.load(path, "cuda").graph.runner
    load_seconds, batches = time.perf_counter() - started, list(map(cuda.probe, sizes))
    ours = [seconds_per_call(functools.partial(cuda.run, x, cuda.served)) for x in batches]
    # The arena never shrinks, so what it holds now is its peak.
    peak = used_mib() - before
    cpu = demur.load(path, "cpu").graph.runner
    plain = devices.onnxruntime().InferenceSession(cuda.content, providers=[devices.CUDA])
    seconds = [
        [
            seconds_per_call(functools.partial(cpu.run, inputs, cuda.served)),
            seconds_per_call(functools.partial(plain.run, cuda.served, inputs)),
            on_gpu,
        ]
        for inputs, on_gpu in zip(batches, ours, strict=True)
    ]
    return Served(seconds, load_seconds, peak, demur.load(path).graph.runner.placement())


def nvidia_used_mib() -> float:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split()))


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def report(name: str, sizes: tuple[int, ...], fitted: Fitted, served: Served) -> None:
    lines = [
        [rows, *(f"{1e3 * s:.3f}" for s in (ours, cpu, plain, eager))]
        + [f"{s / ours:.1f}x" for s in (cpu, plain, eager)]
        for rows, (cpu, plain, ours), eager in zip(sizes, served.seconds, fitted.eager, strict=True)
    ]
    others = "CPU", "plain session.run", "eager torch"
    header = ["Rows", "GPU", *others, *(f"Lead over {other}" for other in others)]
    common.print_table(f"{name}: milliseconds for a batch, with its copies", header, lines)
    on_cpu, on_gpu = fitted.rows_per_second
    print(
        f"\nThe crossover: with auto, it runs on {served.placement}."
        f"\nLoading takes {served.load_seconds:.1f} s."
        f" Serving's peak is {served.peak_mib:,.0f} MiB, with the CUDA context."
        f"\nTraining fits {on_gpu:,.0f} rows a second, and {on_cpu:,.0f} on the CPU."
        f" Its tensors' peak is {fitted.peak_mib:,.0f} MiB.",
        flush=True,
    )


def main() -> None:
    arguments = common.parser(__doc__)
    arguments.add_argument(
        "--rehearse", action="store_true", help="run every step, small and without a GPU"
    )
    tasks, gpu = (REHEARSED, "cpu") if arguments.parse_args().rehearse else (TASKS, "cuda")
    if gpu == "cpu":
        print("This is a rehearsal without a GPU, so none of its figures means anything.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        data = {"table": folder / "table.csv", "pose": write_people(folder, "people", 200, 0)}
        braking().drop("noise_m").write_csv(data["table"])
        for task, (options, sizes) in tasks.items():
            on_gpu = []
            for method in METHODS:
                path, chosen = folder / f"{task}-{method}.onnx", options | {"method": method}
                fitted = in_new_process(fit, data[task], path, chosen, sizes, gpu)
                served = in_new_process(serve, path, sizes, gpu)
                report(f"{task}, {method}", sizes, fitted, served)
                on_gpu.append(np.array(served.seconds)[:, -1])
            leads = [[f"{lead:.1f}x" for lead in on_gpu[1] / on_gpu[0]]]
            title = f"{task}: a single pass's lead over MC dropout on the GPU, by rows"
            common.print_table(title, list(map(str, sizes)), leads)


if __name__ == "__main__":
    main()
