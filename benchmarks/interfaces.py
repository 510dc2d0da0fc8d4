"""One job through each interface, small and large."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import demur
from benchmarks.common import RESULTS, parser, print_table, trained
from benchmarks.reviews import simulated_model
from demur.local_server import local_server
from demur.simulated import braking


def seconds(work: Callable[[], object]) -> str:
    """The best of up to three tries, within about two seconds."""
    taken = []
    while len(taken) < 3 and sum(taken) < 2:
        started = time.perf_counter()
        work()
        taken.append(time.perf_counter() - started)
    return f"{min(taken):.3g}"


def command(*arguments: object) -> Callable[[], object]:
    return lambda: subprocess.run(
        [sys.executable, "-m", "demur", *map(str, arguments)], check=True, capture_output=True
    )


def line(name: str, path: Path, rows: object, file: Path) -> list[str]:
    model, out = demur.load(path, "cpu"), ("--out", file.with_name("out.parquet"))
    with local_server([path]) as server, demur.Client(server.url) as client:
        ways = (
            lambda: model.predict(rows),
            lambda: client.predict(rows),
            command("predict", path, file, *out),
            command("predict", server.url, file, *out),
        )
        return [name, *map(seconds, ways)]


def main() -> None:
    data = parser(__doc__, "the folder that holds keypoints/lspet and depth").parse_args().data
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.csv")
        for count in (1, 200_000):
            (rows := braking(count, seed=7).drop("noise_m")).write_csv(file)
            lines.append(line(f"table, {count:,}", simulated_model(), rows, file))
        for name, labelled, pattern in (
            ("pose", "keypoints/lspet/val.json", "keypoints/lspet/images/*"),
            ("depth", "depth/nyu_v2/val.csv", "depth/nyu_v2/images/*"),
        ):
            # The weights do not change a model's speed, so the shortest fit will do.
            trained(model := f"interfaces/{name}", data / labelled, minutes=0.05, quiet=True)
            for count in (1, 200):
                images = sorted(data.resolve().glob(pattern))[:count]
                file.write_text("\n".join(["image", *map(str, images)]))
                lines.append(line(f"{name}, {count}", RESULTS / f"{model}.onnx", images, file))
    header = [
        "Instances",
        "`Model.predict`",
        "`Client.predict`",
        "`demur predict FILE`",
        "`demur predict URL`",
    ]
    print_table("Seconds", header, lines)
    print(f"\ndemur --help: {seconds(command('--help'))} s")


if __name__ == "__main__":
    main()
