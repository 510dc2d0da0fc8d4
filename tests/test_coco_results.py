import json

import numpy as np
import polars as pl
import pytest

import demur
from tests.figures import JOINTS


@pytest.fixture
def labels(pictures, tmp_path):
    """With its own ids, its joints in the reverse order, and one image that is missing."""
    content = json.loads((pictures / "new-people.json").read_text())
    content["categories"][0].update(id=7, keypoints=JOINTS[::-1])
    content["annotations"] = content["annotations"][:40]
    content["images"][1]["file_name"] = "gone.png"
    for image in content["images"]:
        image["id"] += 1_000
    for person in content["annotations"]:
        person.update(image_id=str(person["image_id"] + 1_000), category_id=7)
        person["keypoints"] = np.reshape(person["keypoints"], (-1, 3))[::-1].tolist()
    (path := tmp_path / "labels.json").write_text(json.dumps(content))
    return path


def test_results_have_the_ids_and_the_order_of_the_file(pose, pictures, labels, tmp_path):
    scored = demur.score(pose, labels, tmp_path / "results.json", images=pictures)
    assert (scored.rows, scored.deferred["invalid"]) == (40, 1) and "gone" in scored.first_problem
    results = json.loads((tmp_path / "results.json").read_text())
    people = [p for p in json.loads(labels.read_text())["annotations"] if p["image_id"] != "1001"]
    assert [(r["image_id"], r["category_id"]) for r in results] == [
        (int(person["image_id"]), 7) for person in people
    ]
    found = np.reshape([result["keypoints"] for result in results], (39, 7, 3))
    truth = np.array([person["keypoints"] for person in people])
    assert np.abs(found - truth)[truth[..., 2] > 0, :2].mean() < 3
    assert 0 < found[..., 2].min() < found[..., 2].max() <= 1
    assert {(r["defer"], r["score"] > 0.5) for r in results} == {(True, False), (False, True)}


def test_other_outputs_and_models_get_no_results(pose, depth, pictures, labels, tmp_path):
    demur.score(pose, labels, out := tmp_path / "out.json", images=pictures, format="jsonl")
    assert len(pl.read_ndjson(out)) == 40
    for model, to, more, words in [
        (depth, out, {}, "only joints"),
        (pose, labels, {}, "also an input"),
        (pose, out, {"deferred": tmp_path / "rest.csv"}, "`deferred` applies to a table"),
    ]:
        with pytest.raises(demur.DemurError, match=words):
            demur.score(model, labels, to, images=pictures, **more)
