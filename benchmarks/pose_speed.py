"""Training and inference speed of the models that `pose_methods` made, and pose over HTTP."""

import contextlib
import functools
import time
from pathlib import Path

import numpy as np

import demur
from benchmarks.commands import run_in
from benchmarks.common import RESULTS, parser, print_table
from benchmarks.graphs import bare_rows_per_second, seconds_per_call
from benchmarks.pose_methods import MODELS, VAL_PEOPLE, file_stem, first_people
from benchmarks.wrk import SERVER_CORE, on_core, wrk
from demur.io.coco import read_people
from demur.local_server import local_server
from demur.training.data.splitting import FIT, TUNE
from demur.training.fit.driver import Driver
from demur.training.options import FitOptions
from demur.training.tasks.keypoints import KeypointTask

WARM_UP_STEPS, TIMED_STEPS, BATCH = 4, 16, 32


class Timed(Exception):
    pass


def training_rate(name: str, folder: Path) -> float:
    """Images a second on both cores, with decoding and augmentation."""
    options, times = FitOptions(batch_size=BATCH, epochs=1_000, **MODELS[name]), []
    people = KeypointTask(
        read_people(first_people(folder / "val.json", VAL_PEOPLE), folder), options, print
    )

    def after_a_step(done: float) -> None:
        times.append(time.perf_counter())
        if len(times) > WARM_UP_STEPS + TIMED_STEPS:
            raise Timed

    roles = np.where(np.arange(len(people)) < 8, TUNE, FIT)
    rows = np.arange(len(people))
    people.prepare(rows, rows, options)
    with contextlib.suppress(Timed):
        Driver(people, roles, rows, options).fit(after_a_step)
    return BATCH / np.median(np.diff(times[WARM_UP_STEPS:]))


def beside_the_release(model: demur.Model, release: Path, folder: Path) -> None:
    """A graph's weights do not change its speed, so one epoch will do."""
    path, people = RESULTS / "pose-methods/released.onnx", first_people(folder / "val.json", 300)
    if not path.exists():
        options = "--images", folder, "--epochs", 1, "--out", path
        run_in(release, "-m", "demur", "train", people, *options)
    released, runner = demur.load(path, "cpu"), model.graph.runner
    lone = functools.partial(runner.run, runner.probe(1), runner.served)
    rounds = [
        [*map(bare_images_per_second, (model, released)), 1 / seconds_per_call(lone)]
        for _ in range(7)
    ]
    own, theirs, alone = np.median(rounds, axis=0)
    print(f"\nOne core: {own:.0f} a second, {own / theirs:.2f}x the release's {theirs:.0f}.")
    print(f"One image at a time, on all cores: {alone:.0f} a second.")


def main() -> None:
    arguments = parser(__doc__, "the folder that holds keypoints/lspet")
    arguments.add_argument("release", type=Path, help="a clone at the release")
    chosen = arguments.parse_args()
    folder = chosen.data / "keypoints/lspet"
    paths = {name: RESULTS / f"{file_stem('pose-methods', name)}.onnx" for name in MODELS}
    bare = {name: bare_images_per_second(demur.load(path, "cpu")) for name, path in paths.items()}
    lines = [
        [name, f"{training_rate(name, folder):.0f}", f"{rate:.1f}", f"{bare['der'] / rate:.1f}x"]
        for name, rate in bare.items()
    ]
    header = ["Model", "Training, two cores", "Inference, one core", "der's lead"]
    print_table("Images a second", header, lines)

    beside_the_release(demur.load(paths["der"], "cpu"), chosen.release.resolve(), folder)

    photo = read_people(folder / "val.json").paths[0].read_bytes()
    with on_core(SERVER_CORE), local_server([paths["der"], "--device", "cpu"]) as server:
        rounds = [
            (
                wrk(f"{server.url}/predict", photo, {}, 16, 3).per_second,
                bare_images_per_second(demur.load(paths["der"], "cpu")),
            )
            for _ in range(3)
        ]
    served, alone = np.median(rounds, axis=0)
    print(f"\nOne core, one JPEG a request: {served:.0f} a second, {served / alone:.0%} of bare.")


def bare_images_per_second(model: demur.Model) -> float:
    sizes = (1,) if model.manifest.sampling == "mc_dropout" else (1, 8)
    return max(bare_rows_per_second(model, rows) for rows in sizes)


if __name__ == "__main__":
    main()
