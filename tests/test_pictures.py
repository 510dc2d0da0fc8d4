import shutil
from typing import get_args

import numpy as np
import pytest
from PIL import Image, ImageColor, ImageDraw

import demur
from demur.inputs.image import shown
from demur.io.images import Window
from demur.outputs.drawing import DOUBTFUL, JOINT, Ellipses, Style, joint_marks, with_marks
from tests.figures import scene


def test_joints_are_drawn_where_they_were_predicted(pose):
    image, people = scene(np.random.default_rng(5), people=2)
    ImageDraw.Draw(image).circle(tuple(people[1][0][3]), 11, "grey")
    given = [{"image": image, "box": box} for _, box, _ in people]
    result, (picture, window) = pose.predict(given), shown(given, 1)
    assert window.x - window.half_width > people[0][0][:, 0].max() and result.doubtful[1, 3]
    shares = ((result.prediction[1] - window[:2]) / window[2:] + 1) / 2
    across, down = (shares * picture.size).astype(int).T
    expected = [ImageColor.getrgb(DOUBTFUL if flag else JOINT) for flag in result.doubtful[1]]
    for part, row in ((result, 1), (result[1:], 0)):
        np.testing.assert_array_equal(np.asarray(part.draw(row))[down, across], expected)


def test_68_joints_leave_the_picture_visible():
    turn, window = np.linspace(0, 6 * np.pi, 68), Window(50, 50, 50, 50)
    places = 50 + 2 * turn[:, None] * np.c_[np.cos(turn), np.sin(turn)]
    for style in get_args(Style):
        wide = Ellipses(np.tile([12.0, 9.0, 30.0], (68, 1)), "#ff0000", style)
        marks = joint_marks(places, (), [wide], None, 100)
        drawn = np.asarray(with_marks(Image.new("RGB", (400, 400), "lime"), window, marks))
        assert (drawn[..., 0] > 0).mean() > 0.05 and (drawn[100:300, 100:300, 1] > 128).mean() > 0.9


def test_a_folder_is_drawn_but_never_over_its_images(depth, pictures, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    shutil.copy(pictures / "new-rooms/0.png", photos / "frame_10.png")
    (photos / "frame_2.png").write_text("cut short")
    scored = demur.score(depth, photos, f"{tmp_path}/drawn/")
    assert (scored.rows, scored.deferred["invalid"]) == (2, 1) and "frame_2" in scored.first_problem
    (written,) = (tmp_path / "drawn").iterdir()
    with Image.open(written) as drawn:
        np.testing.assert_array_equal(drawn, depth.predict(photos / written.name).draw())
    assert demur.score(depth, photos)["image"].str.contains("frame_2").to_list() == [True, False]
    for data, out in ((photos, photos), (photos / "frame_10.png",) * 2, (photos, photos / "a.png")):
        with pytest.raises(demur.DemurError):
            demur.score(depth, data, out)
