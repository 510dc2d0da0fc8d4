import json

import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps
from PIL.ImageFilter import GaussianBlur
from scipy.stats import spearmanr

import demur
from demur.io.coco import read_people
from demur.methods import METHODS
from demur.text.summary import joints_line
from demur.training.data import augment
from demur.training.data.skeletons import mirror_order
from demur.training.evaluation.metrics import auroc
from demur.training.fit.novelty import fit_feature_novelty
from demur.training.options import FitOptions
from demur.training.tasks.keypoints import KeypointTask
from tests.figures import JOINTS, TINY, body, saved, scene, write_people
from tests.helpers import run_demur


def changed(pictures, tmp_path, change, name="new-people.json"):
    content = json.loads((pictures / name).read_text())
    change(content)
    (tmp_path / name).write_text(json.dumps(content))
    return tmp_path / name


def test_joints_are_found_and_their_ellipses_hold(pose, pictures):
    found = demur.evaluate(pose, pictures / "new-people.json")
    assert list(pose.manifest.layout.names) == JOINTS == list(found["joints"])
    assert found["pck"] > 0.9 and found["mpjpe"] < 3
    assert 0.84 < found["ellipse_coverage"] < 0.96
    assert all(part["after"] < 0.06 for part in found["calibration_by_part"].values())


def test_the_report_shows_people_and_each_joint(pose, pictures, tmp_path, browser):
    demur.evaluate(pose, pictures / "new-people.json", report=tmp_path / "report.html")
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("img.wide").evaluate("image => image.naturalWidth") > 500
    assert page.locator("tr", has_text="right_shoulder").locator("td").count() == 6


def test_the_figures_are_those_of_the_served_answers(pose, pictures):
    people = read_people(pictures / "new-people.json")
    result = pose.predict(
        [{"image": p, "box": b} for p, b in zip(people.paths, people.boxes, strict=True)]
    )
    found = demur.evaluate(pose, pictures / "new-people.json")
    errors = np.linalg.norm(result.prediction - people.joints, axis=-1)
    torso = np.linalg.norm(people.joints[:, 5] - people.joints[:, 1], axis=-1)[:, None]
    assert found["mpjpe"] == pytest.approx(np.nanmean(errors))
    assert found["pck"] == pytest.approx((errors <= 0.2 * torso)[~np.isnan(errors + torso)].mean())
    assert found["deferred"] == result.defer.mean()

    boxes = np.array(people.boxes)[:, None]
    centres, sides = boxes[..., :2] + boxes[..., 2:] / 2, boxes[..., 2:].max(-1, keepdims=True)
    in_box = (people.joints - centres) / sides
    off = (in_box - np.nanmean(in_box, axis=0)) * sides
    assert found["mpjpe_of_mean_pose"] == pytest.approx(np.nanmean(np.linalg.norm(off, axis=-1)))
    assert found["rmse_of_constant"]["x"] == pytest.approx(np.nanmean(off[..., 0] ** 2) ** 0.5)
    pair = (result.epistemic / sides, np.abs(result.prediction - people.joints) / sides)
    ranked = spearmanr(*(values[..., 0].ravel() for values in pair), nan_policy="omit")[0]
    assert found["spearman_epistemic"]["x"] == pytest.approx(ranked, abs=1e-3)
    assert "beat" not in joints_line(found)
    assert "barely beats" in joints_line(found | {"mpjpe": found["mpjpe_of_mean_pose"] / 1.4})


def test_a_box_picks_the_person_and_answers_scale_with_the_image(pose):
    image, people = scene(np.random.default_rng(5), people=2)
    result = pose.predict([{"image": image, "box": box} for _, box, _ in people])
    assert result.prediction.shape == (2, 7, 2) and result.aleatoric_covariance.shape == (
        2,
        7,
        2,
        2,
    )
    assert np.abs(result.prediction - [flat for flat, _, _ in people]).mean() < 2.5
    large = saved(image.resize((image.width * 20, image.height * 20)), "JPEG", quality=95)
    scaled = pose.predict({"image": large, "box": np.array(people[1][1]) * 20})
    assert np.abs(scaled.prediction[0] / 20 - result.prediction[1]).mean() < 0.5
    assert 15 < scaled.aleatoric.mean() / result.aleatoric[1].mean() < 30


def test_a_covered_joint_is_the_uncertain_one(pose):
    rng, instances = np.random.default_rng(6), []
    for _ in range(30):
        image, ((flat, box, _),) = scene(rng)
        ImageDraw.Draw(covered := image.copy()).circle(tuple(flat[3]), 11, "grey")
        instances += [{"image": image, "box": box}, {"image": covered, "box": box}]
    result = pose.predict(instances, max_uncertainty=0)
    ratios = np.median(result.uncertainty[1::2] / result.uncertainty[::2], axis=(0, 2))
    assert ratios.argmax() == 3 and ratios[3] > 1.3
    assert sum("left_hand" in (cause or ()) for cause in result.cause[1::2]) > 10
    assert result.doubtful[1::2, 3].mean() > 0.7


def test_a_joint_is_doubtful_in_one_ordinary_picture_of_twenty(pose, pictures):
    people = read_people(pictures / "new-people.json")
    given = [{"image": p, "box": b} for p, b in zip(people.paths, people.boxes, strict=True)]
    assert 0.015 < pose.predict(given).doubtful.mean() < 0.09


def test_blur_is_noise_and_an_unseen_kind_of_image_is_epistemic(pose):
    rng = np.random.default_rng(8)
    scenes = [scene(rng) for _ in range(40)]

    def variances(change):
        result = pose.predict([{"image": change(i), "box": people[0][1]} for i, people in scenes])
        return [np.square(part).sum((1, 2)) for part in (result.aleatoric, result.epistemic)]

    plain, blurred, unseen = map(
        variances, (Image.Image.copy, lambda i: i.filter(GaussianBlur(1.5)), ImageOps.invert)
    )
    assert np.median(blurred[0] / plain[0]) > 1
    assert auroc(blurred[1] / blurred[0], unseen[1] / unseen[0]) > 0.95


def test_leverage_is_the_features_over_the_images_as_in_a_linear_model():
    features = torch.from_numpy(np.random.default_rng(0).normal(size=(4_500, 20))).float()
    for images in (1_000, 4_000):
        novelty = fit_feature_novelty(features[:images], unseen := features[4_000:])
        leverage = novelty.leverage * novelty(unseen)[0].square().mean()
        assert 0.7 < leverage / (20 / images) < 1


def test_pictures_of_no_one_are_deferred(pose):
    rng = np.random.default_rng(7)
    empty = [
        Image.fromarray(rng.integers(40, 110, (5, 6, 3), np.uint8)).resize((96, 80))
        for _ in range(30)
    ]
    empty += [rng.integers(0, 256, (80, 80, 3), np.uint8), Image.new("RGB", (1, 1))]
    assert pose.predict(empty).defer.all()


def test_a_tolerance_is_certified_on_the_mean_error(pose, pictures):
    certified = demur.calibrate(
        pose, pictures / "new-people.json", tolerance="8%", risk=0.2, quiet=True
    )
    assert certified.policy.status == "certified"
    assert demur.evaluate(certified, pictures / "people.json")["risk_accepted"] < 0.2
    with pytest.raises(demur.DemurError, match="cannot certify"):
        demur.calibrate(pose, pictures / "new-people.json", tolerance=0.05, risk=0.2, quiet=True)


def test_fitted_people_are_not_evaluated_on(pose, pictures, tmp_path):
    assert demur.evaluate(pose, pictures / "people.json")["basis"] == "held_out"
    part = changed(
        pictures, tmp_path, lambda c: c.update(annotations=c["annotations"][:99]), "people.json"
    )
    with pytest.raises(demur.DemurError, match="used to fit"):
        demur.evaluate(pose, part, images=pictures)


def test_scoring_a_coco_file_a_table_and_a_folder(pose, pictures, tmp_path):
    done = run_demur("predict", pictures / "pose.onnx", pictures / "new-people.json")
    scored = pl.read_csv(done.stdout.encode())
    people = read_people(pictures / "new-people.json")
    assert (
        np.nanmean(np.abs(scored["left_hand_y_prediction"].to_numpy() - people.joints[:, 3, 1])) < 3
    )
    table = pl.concat(
        [scored.select("image", "box").head(2), pl.DataFrame({"image": "gone.png", "box": ""})]
    )
    table.write_csv(tmp_path / "list.csv")
    demur.score(pose, tmp_path / "list.csv", tmp_path / "out.csv", images=pictures)
    again = pl.read_csv(tmp_path / "out.csv")
    np.testing.assert_allclose(again["head_x_lower"][:2], scored["head_x_lower"][:2], atol=1e-3)
    assert again["reason"][2] == "invalid" and "gone.png" in again["cause"][2]
    assert demur.score(pose, pictures / "new-people", tmp_path / "all.parquet").rows == 150


def test_augmented_labels_stay_on_their_joints(pictures, monkeypatch):
    for share in ("BLURRED_SHARE", "COVERED_SHARE", "EMPTIED_SHARE"):
        monkeypatch.setattr(augment, share, 0)
    monkeypatch.setattr(augment, "colour_jitter", lambda images, rng: images)
    people = KeypointTask(read_people(pictures / "new-people.json"), FitOptions(), print)
    people.prepare(np.arange(100), np.arange(150), FitOptions())
    images, joints = people.augmented(np.arange(100), np.random.default_rng(0), 9)
    joints = joints * people.targets[0].scale
    rows = np.flatnonzero(np.abs(joints[:, 3]).max(axis=1) < 1)
    across, down = ((joints[rows, 3] + 1) * images.shape[1] / 2).astype(int).T
    assert np.median(images[rows, down, across], axis=0).tolist() == [255, 0, 0]
    # A mirrored person still has the left hand on the picture's right.
    assert np.nanmin(joints[:, 3, 0] - joints[:, 4, 0]) > 0


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (["nose", "left_eye", "right_eye"], [0, 2, 1]),
        (["LWrist", "RWrist", "rhip", "lhip", "knee.L", "knee.R"], [1, 0, 3, 2, 5, 4]),
        (["corner_1", "corner_2"], None),
        (["left_eye", "right_eye", "left_ear"], None),
    ],
)
def test_only_a_skeleton_with_two_sides_is_mirrored(names, order):
    assert mirror_order(names) == order


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda c: c["annotations"][3].update(keypoints=[1, 2]),
            r"annotation 4 \(id 3\).*7 joints",
        ),
        (lambda c: c["annotations"][3].update(image_id=999), "annotation 4.*999"),
        (lambda c: c["annotations"][3].update(bbox=[900, 0, 9, 9]), "annotation 4.*outside"),
        (lambda c: c["images"][2].update(file_name="gone.png"), r"annotation 4.*gone\.png"),
        (lambda c: c["images"][2].update(width=80, height=96), "labelled on 80 x 96"),
        (lambda c: c["categories"][0].pop("keypoints"), "no category"),
        (lambda c: c.pop("annotations"), "not a whole COCO"),
    ],
)
def test_a_faulty_file_is_refused_before_the_fit(pictures, tmp_path, change, words):
    with pytest.raises(demur.DemurError, match=words):
        demur.train(changed(pictures, tmp_path, change), images=pictures, **TINY)


def test_3d_joints_in_any_frame_are_answered_in_pixels(tmp_path):
    data = write_people(tmp_path, "solid", 120, 0, solid=True)
    model = demur.train(
        data,
        epochs=3,
        image_size=32,
        method="map",
        samples=4,
        multivariate=True,
        split_by="video",
        **TINY,
    )
    image, ((flat, box, solid), _) = scene(np.random.default_rng(0), people=2)
    depths = KeypointTask(read_people(data), FitOptions(), print).joints[0, :, 2]
    scale = np.ptp(flat[:, 0]) / np.ptp(solid[:, 0])
    np.testing.assert_allclose(depths - depths[0], (solid[:, 2] - solid[0, 2]) * scale, atol=1e-6)
    alone, among = (
        model.predict({"image": image, "box": box}),
        model.predict([image, {"image": image, "box": box}]),
    )
    assert alone.epistemic_covariance.shape == (1, 7, 3, 3) and alone.epistemic.min() > 0
    np.testing.assert_allclose(alone.epistemic[0], among.epistemic[1], rtol=1e-3)


def test_the_default_backbone_is_pretrained_and_exports(pictures, tmp_path):
    out, options = (
        tmp_path / "out.onnx",
        ("--epochs", 1, "--image-size", 32, "--method", "der-amini"),
    )
    done = run_demur("train", pictures / "new-people.json", "--out", out, *options)
    assert done.returncode == 0, done.stderr
    assert "PCK@0.2" in done.stdout and "convnext_atto" in run_demur("inspect", out).stdout


@pytest.fixture(scope="module")
def poses(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("poses") / "poses.npz"
    joints, subject = (
        np.array([body(rng) for _ in range(1_200)]) * [1, -1, -1],
        np.arange(1_200) // 100,
    )
    np.savez(path, joints=joints, joint_names=JOINTS, subject=subject, is_val=subject > 9)
    return path


@pytest.mark.parametrize(
    ("method", "multivariate"),
    [
        ("der", False),
        ("der-amini", True),
        ("map", False),
        ("map-aleatoric", False),
        ("mc-dropout", False),
    ],
)
def test_lifting_joints_to_3d(poses, method, multivariate):
    model = demur.train(
        poses,
        method=method,
        multivariate=multivariate,
        epochs=40,
        batch_size=64,
        width=48,
        quiet=True,
    )
    found = demur.evaluate(model, poses, quiet=True)
    assert (found["rows"], found["basis"], model.manifest.training.split.by) == (
        200,
        "new",
        "subject",
    )
    assert found["rmse"]["x"] < 0.4 * found["rmse_of_constant"]["x"]
    # Only two subjects are held out, so the intervals keep a margin.
    assert 0.88 < found["ellipse_coverage"] < 0.98
    assert tuple(found["calibration_by_part"]) == METHODS[method].parts
    flat = body(np.random.default_rng(1))[:, :2]
    result = model.predict([flat, flat * 80 + 300, flat * 0, flat[:3]])
    np.testing.assert_allclose(result.prediction[0], result.prediction[1], atol=1e-3)
    assert result.reason[2:].tolist() == ["invalid"] * 2


def test_coco_as_tools_write_it(pictures, tmp_path, pose):
    def loosen(content):
        people = content["annotations"]
        people[3]["bbox"], people[4]["iscrowd"] = [5, 5, 1.5, 0], 1
        for person in people[:3]:
            del person["bbox"]
        people[5]["keypoints"] = [[-1, -1], *[[9, 9]] * 6]

    people = read_people(changed(pictures, tmp_path, loosen), pictures)
    assert [box is None for box in people.boxes[:3]] == [False, False, True]
    assert np.isnan(people.joints[5, :, 0]).tolist() == [True] + [False] * 6
    assert len(people.labelled(print).paths) == len(people.paths) - 2

    def round_boxes(content):
        for person in content["annotations"]:
            person["bbox"] = list(map(round, person["bbox"]))

    rounded = changed(pictures, tmp_path, round_boxes, "people.json")
    assert demur.evaluate(pose, rounded, images=pictures)["basis"] == "held_out"
    (tmp_path / "phone.HEIC").write_bytes(b"heic")
    assert demur.score(pose, tmp_path, tmp_path / "out.csv").deferred == {"invalid": 1}
