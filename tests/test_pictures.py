import shutil

import numpy as np
import pytest
from PIL import Image

import demur
from tests.figures import scene


def test_joints_are_drawn_where_they_were_predicted(pose):
    image, people = scene(np.random.default_rng(5), people=2)
    result = pose.predict([{"image": image, "box": box} for _, box, _ in people])
    for part, row in ((result, 1), (result[1:], 0)):
        drawn = np.asarray(part.draw(row))
        across, down = (result.prediction[1] * drawn.shape[1] / image.width).astype(int).T
        assert (drawn[down, across] == (0x2B, 0x6C, 0xB0)).all()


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
