"""The pose paper's four models and two ablations beside `der`, on equal and short budgets."""

import json
from pathlib import Path

import numpy as np

import demur
from benchmarks.common import RESULTS, figure, parser, print_table, resumable, trained

PAPER = {
    "der-amini": {"method": "der-amini"},
    "der-amini, multivariate": {"method": "der-amini", "multivariate": True},
    "map": {"method": "map"},
    "map, multivariate": {"method": "map", "multivariate": True},
}
OTHERS = {"map-aleatoric": {"method": "map-aleatoric"}, "mc-dropout": {"method": "mc-dropout"}}
HEAD_ONLY = {"map, dropout in the head": {"method": "map", "dropout_at": "head"}}
MODELS = {"der": {}} | PAPER | OTHERS | HEAD_ONLY
TRAIN_PEOPLE, EPOCHS, VAL_PEOPLE = 2_400, 3, 300
HEADER = [
    "Spearman, aleatoric / epistemic",
    "Calibration error, each alone",
    "Coverage",
    "In ellipse",
]


def file_stem(task: str, name: str) -> str:
    return f"{task}/{name.replace(',', '').replace(' ', '-')}"


def first_people(source: Path, count: int) -> Path:
    content = json.loads(source.read_text())
    path = RESULTS / "pose-methods" / f"{source.stem}-{count}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content | {"annotations": content["annotations"][:count]}))
    return path


def in_2d(name: str, train: Path, val: Path, images: Path) -> dict[str, object]:
    options = {"epochs": EPOCHS, "images": images, "quiet": True} | MODELS[name]
    model, _ = trained(file_stem("pose-methods", name), train, **options)
    return demur.evaluate(model, val, images=images, quiet=True)


def line(name: str, found: dict, unit: float) -> list[str]:
    parts, spearman = ("aleatoric", "epistemic"), found["joint_mean"]
    errors = [found["calibration_by_part"].get(part, {}).get("after") for part in parts]
    return [
        name,
        figure(found["pck"]),
        figure(found["mpjpe"] * unit, 1),
        " / ".join(figure(spearman.get(f"spearman_{part}"), 2) for part in parts),
        " / ".join(map(figure, errors)),
        f"{np.mean(list(found['coverage'].values())):.1%}",
        f"{found['ellipse_coverage']:.1%}",
    ]


def main() -> None:
    data = parser(__doc__, "the folder that holds keypoints/lspet").parse_args().data
    folder = data / "keypoints/lspet"
    files = (
        first_people(folder / "train.json", TRAIN_PEOPLE),
        first_people(folder / "val.json", VAL_PEOPLE),
    )
    found = resumable("pose-methods", in_2d, [(name, *files, folder) for name in MODELS])
    lines = [line(job[0], own, 1) for job, own in found.items()]
    print_table("2D pose", ["Model", "PCK@0.2", "MPJPE (px)", *HEADER], lines)


if __name__ == "__main__":
    main()
