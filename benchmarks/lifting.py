"""Lifting 2D joints to 3D with `der` and the pose paper's four models, on other subjects."""

from pathlib import Path

import demur
from benchmarks.common import parser, print_table, resumable, trained
from benchmarks.pose_methods import HEADER, MODELS, PAPER, file_stem, line

EPOCHS = 30


def lifted(name: str, poses: Path) -> dict[str, object]:
    model, _ = trained(file_stem("lift", name), poses, epochs=EPOCHS, quiet=True, **MODELS[name])
    return demur.evaluate(model, poses, quiet=True)


def main() -> None:
    data = parser(__doc__, "the folder that holds pose3d").parse_args().data
    jobs = [(name, data / "pose3d/cmu_mocap_16j.npz") for name in ("der", *PAPER)]
    lines = [line(job[0], found, 1_000) for job, found in resumable("lift", lifted, jobs).items()]
    print_table("3D lifting, on other subjects", ["Model", "PCK@0.2", "MPJPE (mm)", *HEADER], lines)


if __name__ == "__main__":
    main()
