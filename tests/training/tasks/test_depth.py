import numpy as np
import polars as pl
import pytest
from PIL import Image

import demur
from tests.figures import TINY, room, scene


def test_depth_is_learnt_through_holes_and_its_uncertainty_ranks_the_error(
    depth, pictures, tmp_path
):
    rng = np.random.default_rng(3)
    for at in range(10):
        scene(rng, (64, 48))[0].save(tmp_path / f"{at}.png")
    found = demur.evaluate(
        depth, pictures / "new-rooms.csv", ood=tmp_path, report=tmp_path / "r.html"
    )
    assert found["rmse"] < 0.4 * found["rmse_of_constant"] and 0.85 < found["coverage"] < 0.95
    curve = [point["uncertainty"] for point in found["pixel_cut_off"]]
    assert curve[5] < curve[2] < curve[0] and curve[5] < curve[0] / 3
    assert found["ood"]["deferred"] == 1 and found["ood"]["auroc"]["novelty"] > 0.98
    assert "Error as uncertain pixels are removed" in (tmp_path / "r.html").read_text()
    image, truth, _ = room(rng)
    result = depth.predict(image)
    assert result.prediction.shape == result.epistemic.shape == (1, 48, 64)
    assert np.median(np.abs(result.prediction[0] / truth - 1)[:16, :24]) < 0.06


def test_another_size_is_answered_and_another_shape_is_novel(depth):
    image = room(np.random.default_rng(4))[0]
    result = depth.predict([image, image.resize((640, 480)), image.resize((64, 24))])
    assert np.median(np.abs(result.prediction[1] / result.prediction[0] - 1)) < 0.02
    assert (result.reason[2], result.cause[2]) == ("novel", ["image"])
    assert "no box" in depth.predict({"image": image, "box": [0, 0, 9, 9]}).detail[0]


def test_many_maps_are_each_their_own(depth, pictures):
    images = [pictures / f"new-rooms/{at}.png" for at in range(30)]
    images[25] = b"cut short"
    result = depth.predict(images)
    assert list(result.details) == [25] and result.reason[25] == "invalid"
    np.testing.assert_allclose(result.upper[29], depth.predict(images[29]).upper[0], rtol=1e-4)


def with_maps(pictures, tmp_path, write):
    table = pl.read_csv(pictures / "new-rooms.csv")
    maps = [np.asarray(Image.open(pictures / name)) for name in table["depth"]]
    paths = [str(write(tmp_path / str(at), stored)) for at, stored in enumerate(maps)]
    return table.with_columns(depth=pl.Series(paths))


def as_npy(path, stored):
    np.save(
        path,
        np.where(stored, stored, np.nan).astype(np.float32).repeat(2, 0).repeat(2, 1)[..., None],
    )
    return path.with_suffix(".npy")


def test_npy_maps_with_nan_equal_png_maps_with_zeros(depth, pictures, tmp_path):
    found = demur.evaluate(depth, with_maps(pictures, tmp_path, as_npy), images=pictures)
    assert found["rmse"] == pytest.approx(demur.evaluate(depth, pictures / "new-rooms.csv")["rmse"])


def as_png(change):
    def write(path, stored):
        Image.fromarray(change(stored)).save(path.with_suffix(".png"))
        return path.with_suffix(".png")

    return write


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (as_png(lambda stored: stored.T.copy()), "same view"),
        (as_png(lambda s: np.dstack([s, s // 2, s * 0]).astype(np.uint8)), "no colours"),
        (lambda p, s: (as_npy if p.name == "7" else as_png(np.copy))(p, s), "differ in unit"),
        (lambda path, stored: path.with_suffix(".png"), "cannot open"),
    ],
)
def test_maps_that_would_mislead_are_refused(pictures, tmp_path, write, words):
    with pytest.raises(demur.DemurError, match=words):
        demur.train(with_maps(pictures, tmp_path, write), images=pictures, **TINY)


def test_maps_are_written_whole(depth, pictures, tmp_path):
    demur.score(depth, pictures / "new-rooms.csv", tmp_path / "out.parquet")
    written = pl.read_parquet(tmp_path / "out.parquet")
    expected = depth.predict(pictures / written["image"][5]).upper[0]
    np.testing.assert_allclose(written["upper"].to_numpy()[5], expected, rtol=1e-4)


def test_numbers_are_read_from_whole_images(pictures):
    model = demur.train(pictures / "rooms.csv", target="left,distance", epochs=12, **TINY)
    found = demur.evaluate(model, pictures / "new-rooms.csv")
    for target in ("left", "distance"):
        assert found["rmse"][target] < 0.4 * found["rmse_of_constant"][target]
    assert model.predict(pictures / "new-rooms/0.png").prediction.shape == (1, 2)


def test_a_transformer_gets_a_size_that_it_takes(pictures):
    options = TINY | {"backbone": "test_vit", "image_size": 72, "epochs": 1}
    options |= {"method": "map", "samples": 2}
    assert demur.train(pictures / "new-rooms.csv", **options).manifest.input.shape == (64, 64, 3)
    with pytest.raises(demur.DemurError, match="dropout_at='head'"):
        demur.train(pictures / "new-rooms.csv", dropout_at="stages", **options)
