import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image

import demur
from demur.io.coco import read_people
from demur.io.images import Photo
from demur.io.tables.options import ReadOptions
from demur.training.data.near_duplicates import near_duplicates
from demur.training.options import ColumnOptions, FitOptions
from demur.training.tasks.detect import open_for_training
from tests.figures import JOINTS, room, write_people


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    return write_people(tmp_path_factory.mktemp("labels"), "people", 40, 0)


def opened(data, **reading):
    return open_for_training(
        data, None, ColumnOptions(), FitOptions(), ReadOptions(**reading), print
    )


def rewritten(coco, path, change):
    change(content := json.loads(coco.read_text()))
    path.write_text(json.dumps(content))
    return path


def assert_same_people(task, people):
    assert task.layout.names == tuple(JOINTS)
    assert [path.name for path in task.paths] == [path.name for path in people.paths]
    np.testing.assert_allclose(task.joints, people.joints, atol=1e-6)
    np.testing.assert_allclose(task.boxes, people.boxes, atol=1e-6)


def test_a_yolo_folder_holds_the_same_people(coco, tmp_path):
    people, flips = read_people(coco), [0, 2, 1, 4, 3, 6, 5]
    shutil.copytree(coco.parent / "people", tmp_path / "train/images")
    (tmp_path / "train/labels").mkdir()
    for path, (x, y, across, down), joints in zip(
        people.paths, people.boxes, people.joints, strict=True
    ):
        size = np.array(Photo(path).upright_size())
        box = np.array([[x + across / 2, y + down / 2], [across, down]]) / size
        points = np.nan_to_num(np.c_[joints / size, 2 + 0 * joints[:, 0]])
        with open(tmp_path / f"train/labels/{path.stem}.txt", "a") as file:
            print(0, *box.ravel(), *points.ravel(), file=file)
    settings = f"train: ../train/images\nkpt_shape: [7, 3]\nflip_idx: {flips}\n"
    (tmp_path / "data.yaml").write_text(f"{settings}kpt_names:\n  0: {JOINTS}")
    assert_same_people(opened(tmp_path / "data.yaml"), people)
    (tmp_path / "data.yaml").write_text(settings)
    assert opened(tmp_path / "data.yaml").people.mirror == flips
    assert len(opened(tmp_path)) == len(people.paths)


@pytest.mark.parametrize("spelling", ["{joint}_{axis}", "{axis} {joint}"])
def test_a_table_of_x_and_y_holds_the_same_people(coco, tmp_path, spelling):
    people = read_people(coco)
    columns = {"file": [p.name for p in people.paths], "box": list(map(json.dumps, people.boxes))}
    names = [spelling.format(joint=joint, axis=axis) for joint in JOINTS for axis in "xy"]
    columns |= zip(names, people.joints.reshape(-1, 14).T, strict=True)
    pl.DataFrame(columns).fill_nan(None).write_csv(tmp_path / "joints.csv")
    assert_same_people(opened(tmp_path / "joints.csv", images=coco.parent / "people"), people)


def test_coco_is_taken_as_tools_export_it(coco, tmp_path):
    def as_exported(content):
        for image in content["images"]:
            image.update(file_name=f"C:\\work\\{image['file_name']}", width=str(image["width"]))
        for person in content["annotations"]:
            person.update(
                {n: list(map(str, person[n])) for n in ("bbox", "keypoints")}, iscrowd="0"
            )

    path = rewritten(coco, tmp_path / "exported.json", as_exported)
    assert_same_people(opened(path, images=coco.parent / "people"), read_people(coco))


LABEL_STUDIO = {"original_width": 96, "value": {"x": 5, "keypointlabels": ["nose"]}}


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("voc/0.xml", "<annotation/>", "Pascal VOC"),
        ("annotations.xml", "<annotations/>", "CVAT"),
        ("mpii.mat", "MATLAB 5.0", "MPII"),
        ("mpii.json", [{"joints_vis": [1], "joints": [[4, 5]], "center": [4, 5]}], "MPII"),
        ("labelme/0.json", {"shapes": [{"shape_type": "point"}], "imagePath": "0.png"}, "LabelMe"),
        ("tasks.json", [{"annotations": [{"result": [LABEL_STUDIO]}]}], "Label Studio"),
        ("CollectedData.csv", "scorer,a,a\nbodyparts,nose,nose\ncoords,x,y\n0.png,4,5", "DeepLab"),
        ("config.yaml", "Task: mice\nscorer: a\nbodyparts:\n- nose", "DeepLabCut"),
        ("CollectedData.h5", "", "DeepLabCut"),
        ("0_keypoints.json", {"people": [{"pose_keypoints_2d": [4, 5, 1]}]}, "OpenPose"),
    ],
)
def test_another_format_gets_a_message_to_export_coco(pose, tmp_path, name, content, words):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    for use in (opened, lambda data: demur.evaluate(pose, data)):
        with pytest.raises(demur.DemurError, match=f"{words}.*export joints as COCO"):
            use(tmp_path / Path(name).parts[0])


def test_a_video_gets_a_message_to_save_its_frames(pose, tmp_path):
    (video := tmp_path / "walk.MOV").write_bytes(b"\0\0\0\x14ftypqt  ")
    for use in (opened, *(partial(command, pose) for command in (demur.evaluate, demur.score))):
        with pytest.raises(demur.DemurError, match="a video; save its frames"):
            use(video)


def test_one_run_lists_every_fault(coco, tmp_path):
    def spoil(content):
        content["annotations"][3]["keypoints"] = [1, 2]
        content["annotations"][8]["keypoints"][:3] = [900, 5, 2]
        content["annotations"][9]["bbox"] = [900, 0, 9, 9]
        content["images"][20]["file_name"] = "gone.png"
        content["images"][21]["file_name"] = "people.json"

    with pytest.raises(demur.DemurError) as raised:
        opened(rewritten(coco, tmp_path / "faulty.json", spoil), images=coco.parent)
    expected = (
        "5 faults",
        "7 joints",
        "'head' is at 900",
        "mostly outside",
        "gone.png",
        "not a whole",
    )
    for words, line in zip(expected, str(raised.value).splitlines(), strict=True):
        assert words in line


def test_boxes_given_as_corners_are_refused(coco, tmp_path):
    def as_corners(content):
        for person in content["annotations"]:
            person["bbox"][2:] = np.add(person["bbox"][:2], person["bbox"][2:]).tolist()

    with pytest.raises(demur.DemurError, match="two corners"):
        opened(rewritten(coco, tmp_path / "corners.json", as_corners), images=coco.parent)


def test_the_frames_of_a_video_stay_together_in_any_order(tmp_path):
    rng, names = np.random.default_rng(0), iter(np.random.default_rng(1).permutation(120))
    rows = []
    for video in range(12):
        scene = Image.fromarray(rng.integers(0, 256, (5, 6, 3), np.uint8)).resize((90, 60))
        for frame in range(10):
            rows.append((f"{next(names)}.png", video))
            scene.crop((2 * frame, 0, 2 * frame + 64, 60)).save(tmp_path / rows[-1][0])
    pl.DataFrame(rows, ["image", "video"], orient="row").write_csv(tmp_path / "frames.csv")
    task = opened(tmp_path / "frames.csv")
    scenes = task.dependence(ColumnOptions(), 0, True).groups.keys.reshape(12, 10)
    assert len(set(scenes.ravel())) == 12 and not np.ptp(scenes, axis=1).any()
    assert task.dependence(ColumnOptions(split_by="none"), 0, True).groups is None


def test_one_cameras_pictures_are_held_out_in_runs_only_if_they_are_a_video():
    rng, paths = np.random.default_rng(0), [Path(f"{at}.png") for at in range(600)]
    pictures = np.stack([np.asarray(room(rng)[0].resize((10, 10))) for _ in paths])
    assert len(set(near_duplicates(pictures, paths, np.arange(600)))) > 590
    video = 128 + 3 * rng.normal(size=(600, 10, 10, 3)).cumsum(axis=0)
    assert (np.diff(near_duplicates(video, paths, np.arange(600))) != 0).sum() in range(30, 60)
