"""2D pose on LSP-Extended: accuracy, calibration, and how the uncertainties respond."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

import demur
from benchmarks.common import RESULTS, figure, parser, print_table, trained
from demur.io.coco import People, read_people

RUNS = {"3 epochs": {"epochs": 3}, "default": {}}
PEOPLE = 500
BLUR_PIXELS = 2
COVER_SHARE = 0.25


def accuracy(name: str, folder: Path) -> list[object]:
    model, seconds = trained(f"pose/{name.replace(' ', '-')}", folder / "train.json", **RUNS[name])
    report = RESULTS / f"pose/{model.name}.html"
    found = demur.evaluate(model, folder / "val.json", report=report)
    return [
        name,
        f"{seconds / 60:.1f}",
        figure(found["pck"]),
        figure(found["mpjpe"], 1),
        figure(found["joint_mean"]["spearman_uncertainty"]),
        figure(found["joint_mean"]["spearman_distance"]),
        figure(np.mean(list(found["calibration_error"].values()))),
        " / ".join(figure(part["after"]) for part in found["calibration_by_part"].values()),
        f"{found['ellipse_coverage']:.1%}",
        f"{found['deferred']:.1%}",
    ]


def covered(image: Image.Image, joint: np.ndarray, box: tuple[float, ...]) -> Image.Image:
    half, image = COVER_SHARE * max(box[2:]) / 2, image.copy()
    ImageDraw.Draw(image).rectangle([*(joint - half), *(joint + half)], "grey")
    return image


def plausibility(model: demur.Model, people: People, data: Path) -> None:
    rng, rows = np.random.default_rng(0), np.arange(PEOPLE)
    images = [Image.open(path).convert("RGB") for path in people.paths[:PEOPLE]]
    boxes, truth = people.boxes[:PEOPLE], people.joints[:PEOPLE]
    hidden = np.array([rng.choice(np.flatnonzero(~np.isnan(own[:, 0]))) for own in truth])
    others = np.arange(truth.shape[1]) != hidden[:, None]

    def boxed(changed: list[Image.Image]) -> demur.Predictions:
        return model.predict([{"image": i, "box": b} for i, b in zip(changed, boxes, strict=True)])

    def line(name: str, result: demur.Predictions, where: object = ..., labelled=True) -> list[str]:
        def median(values: np.ndarray) -> float:
            return np.nanmedian(np.linalg.norm(values, axis=-1)[where])

        ratios = [
            f"{median(getattr(result, part)) / median(getattr(plain, part)):.2f}x"
            for part in ("aleatoric", "epistemic")
        ]
        error = (
            median(result.prediction - truth) / median(plain.prediction - truth) if labelled else 0
        )
        return [name, f"{error:.2f}x" if labelled else "-", *ratios, f"{result.defer.mean():.1%}"]

    def unlabelled(name: str, pictures: list[Image.Image]) -> list[str]:
        # At the size of the people's own images, so that pixels compare.
        for picture in pictures:
            picture.thumbnail((128, 128))
        return line(f"{name} ({len(pictures)})", model.predict(pictures), labelled=False)

    def photographs(pattern: str) -> list[Image.Image]:
        return [Image.open(path).convert("RGB") for path in sorted(data.glob(pattern))[:PEOPLE]]

    plain = boxed(images)
    covers = boxed(list(map(covered, images, truth[rows, hidden], boxes)))
    edges = [image.convert("L").filter(ImageFilter.CONTOUR) for image in images]
    colours = [Image.new("RGB", (128, 128), tuple(rng.integers(0, 256, 3))) for _ in range(50)]
    noise = [Image.fromarray(rng.integers(0, 256, (128, 128, 3), np.uint8)) for _ in range(50)]
    print_table(
        "Medians, relative to the unchanged images",
        ["Change", "Error", "Aleatoric", "Epistemic", "Deferred"],
        [
            line("none", plain),
            line("no box", model.predict(images)),
            line("blur", boxed([i.filter(ImageFilter.GaussianBlur(BLUR_PIXELS)) for i in images])),
            line("a covered joint", covers, ~others),
            line("the other joints", covers, others),
            line("people as line drawings", boxed(edges)),
            unlabelled("no person: rooms", photographs("depth/nyu_v2/images/*.jpg")),
            unlabelled("no person: streets", photographs("depth/ood_outdoor/images/*.jpg")),
            unlabelled("no person: flat colours and noise", colours + noise),
        ],
    )


def main() -> None:
    arguments = parser(__doc__, "the folder that holds keypoints/lspet and depth")
    arguments.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    chosen = arguments.parse_args()
    folder = chosen.data / "keypoints/lspet"
    header = ["Fit", "Minutes", "PCK@0.2", "MPJPE (px)", "Spearman, by axis", "by distance"]
    header += ["Calibration error", "aleatoric / epistemic alone", "In 90% ellipse", "Deferred"]
    print_table("der on the validation set", header, [accuracy(n, folder) for n in chosen.runs])
    last = demur.load(RESULTS / f"pose/{chosen.runs[-1].replace(' ', '-')}.onnx", "cpu")
    plausibility(last, read_people(folder / "val.json"), chosen.data)


if __name__ == "__main__":
    main()
