"""2D pose on LSP-Extended: accuracy, calibration, and how the uncertainties respond."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

import demur
from benchmarks.common import RESULTS, figure, parser, print_table, trained
from benchmarks.pose_methods import first_people
from demur.io.coco import People, read_people
from demur.outputs.joints import PARTS
from demur.training.evaluation.metrics import auroc, spearman

EPOCHS, PEOPLE = 50, 500
BLUR_PIXELS = 2
COVER_SHARE = 0.25


def ceiling(model: demur.Model, result: demur.Predictions, sides: np.ndarray) -> float:
    """Spearman's correlation, if the errors were drawn from the model's own distribution."""
    fitted, spreads = model.manifest.calibration, result.uncertainty / sides
    levels = np.random.default_rng(0).random(spreads.shape)
    found = []
    for axis, curve in enumerate(fitted.curve):
        errors = spreads[..., axis] * np.interp(levels[..., axis], fitted.curve_levels, curve)
        found += map(spearman, spreads[..., axis].T, np.abs(errors).T)
    return float(np.mean(found))


def accuracy(name: str, train: Path, folder: Path) -> tuple[list[str], list[str]]:
    model, seconds = trained(f"pose/{name}", train, epochs=EPOCHS, images=folder)
    found = demur.evaluate(model, folder / "val.json", report=RESULTS / f"pose/{name}.html")
    people, ranked = read_people(folder / "val.json"), found["joint_mean"]
    result = model.predict(in_boxes(people.paths, people.boxes))
    sides = np.array(people.boxes)[:, None, 2:].max(axis=-1, keepdims=True)
    return [
        name,
        f"{seconds / 60:.0f}",
        figure(found["pck"]),
        figure(found["mpjpe"], 1),
        figure(found["mpjpe_of_mean_pose"], 1),
        figure(np.mean(list(found["calibration_error"].values()))),
        f"{found['ellipse_coverage']:.1%}",
        f"{found['deferred']:.1%}",
    ], [
        name,
        figure(ranked["spearman_uncertainty"]),
        figure(ceiling(model, result, sides)),
        *(figure(ranked[f"spearman_{of}"]) for of in ("epistemic", "distance")),
        *(f"{np.median(getattr(result, part) / sides):.2%}" for part in PARTS),
    ]


def in_boxes(images: Sequence[object], boxes: Sequence[object]) -> list[dict[str, object]]:
    return [{"image": image, "box": box} for image, box in zip(images, boxes, strict=True)]


def epistemic_share(result: demur.Predictions) -> np.ndarray:
    """Of each image's variance."""
    return np.square(result.epistemic).sum((1, 2)) / np.square(result.uncertainty).sum((1, 2))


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
        return model.predict(in_boxes(changed, boxes))

    def line(name: str, result: demur.Predictions, where: object = ..., labelled=True) -> list[str]:
        def median(values: np.ndarray) -> float:
            return np.nanmedian(np.linalg.norm(values, axis=-1)[where])

        ratios = [f"{median(getattr(result, p)) / median(getattr(plain, p)):.2f}x" for p in PARTS]
        error = (
            median(result.prediction - truth) / median(plain.prediction - truth) if labelled else 0
        )
        share = epistemic_share(result)
        told = figure(auroc(noisy, share)) if any(result is r for r in unseen.values()) else ""
        shares = f"{np.median(share):.1%}", told, f"{result.defer.mean():.1%}"
        return [name, f"{error:.2f}x" if labelled else "-", *ratios, *shares]

    def unlabelled(pictures: list[Image.Image]) -> demur.Predictions:
        # At the size of the people's own images, so that pixels compare.
        for picture in pictures:
            picture.thumbnail((128, 128))
        return model.predict(pictures)

    def photographs(pattern: str) -> list[Image.Image]:
        return [Image.open(path).convert("RGB") for path in sorted(data.glob(pattern))[:PEOPLE]]

    plain = boxed(images)
    covers = boxed(list(map(covered, images, truth[rows, hidden], boxes)))
    edges = [image.convert("L").filter(ImageFilter.CONTOUR) for image in images]
    colours = [Image.new("RGB", (128, 128), tuple(rng.integers(0, 256, 3))) for _ in range(50)]
    noise = [Image.fromarray(rng.integers(0, 256, (128, 128, 3), np.uint8)) for _ in range(50)]
    blurred = boxed([image.filter(ImageFilter.GaussianBlur(BLUR_PIXELS)) for image in images])
    noisy = np.concatenate([epistemic_share(blurred), epistemic_share(covers)])
    drawings = "people as line drawings"
    unseen = {
        drawings: boxed(edges),
        "no person: rooms": unlabelled(photographs("depth/nyu_v2/images/*.jpg")),
        "no person: streets": unlabelled(photographs("depth/ood_outdoor/images/*.jpg")),
        "no person: flat colours and noise": unlabelled(colours + noise),
    }
    print_table(
        "Medians, relative to the unchanged images",
        ["Change", "Error", "Aleatoric", "Epistemic", "Its share", "AUROC", "Deferred"],
        [
            line("none", plain),
            line("no box", model.predict(images)),
            line("blur", blurred),
            line("a covered joint", covers, ~others),
            line("the other joints", covers, others),
            *(line(name, result, labelled=name == drawings) for name, result in unseen.items()),
        ],
    )
    print(
        f"\nListed as doubtful: {covers.doubtful[~others].mean():.1%} of the covered joints, and "
        f"{plain.doubtful[~others].mean():.1%} of the same joints without the cover."
    )


def main() -> None:
    data = parser(__doc__, "the folder that holds keypoints/lspet and depth").parse_args().data
    folder = data / "keypoints/lspet"
    train = folder / "train.json"
    fits = {"quarter": first_people(train, len(read_people(train).paths) // 4), "all": train}
    errors, ranks = zip(*(accuracy(*fit, folder) for fit in fits.items()), strict=True)
    header = ["People", "Minutes", "PCK@0.2", "MPJPE (px)", "Of the mean pose"]
    print_table("der", [*header, "Calibration error", "In 90% ellipse", "Deferred"], errors)
    header = ["People", "Spearman, by axis", "Its ceiling", "Epistemic alone", "By distance"]
    print_table("In the box", [*header, "Median aleatoric", "Median epistemic"], ranks)
    model = demur.load(RESULTS / "pose/all.onnx", "cpu")
    plausibility(model, read_people(folder / "val.json"), data)


if __name__ == "__main__":
    main()
