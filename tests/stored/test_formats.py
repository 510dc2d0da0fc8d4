"""What users stored with format 1 opens, whole. The files are simulated; never remake them."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import demur
from demur.simulated import braking
from tests.helpers import call, claim, decide, defer, review, run_demur, with_reviews

STORED = Path(__file__).parent / "format-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_a_model_file_gives_the_answers_that_it_gave(name):
    kept = EXPECTED["models"][name]
    answers = demur.load(STORED / f"{name}.onnx").predict(kept["instances"]).to_dicts()
    for answer, expected in zip(answers, kept["answers"], strict=True):
        for field, value in expected.items():
            if field in ("defer", "reason", "cause"):
                assert answer[field] == value
            else:
                np.testing.assert_allclose(
                    answer[field], value, 2e-3, 0.03 if field == "novelty" else 1e-3
                )


def test_a_model_file_can_be_calibrated_again():
    model = demur.calibrate(
        STORED / "braking.onnx", braking(500, seed=9), review_budget=0.3, quiet=True
    )
    assert 0.2 < model.predict(braking(500, seed=10)).defer.mean() < 0.4


def test_a_review_database_keeps_every_case_and_goes_on_working(tmp_path):
    database = shutil.copy(STORED / "reviews.db", tmp_path)
    with with_reviews(STORED / "braking.onnx", database, "--retention-days", 36_500) as server:
        for case in EXPECTED["reviews"]:
            assert case.items() <= review(server, case["review_id"]).items()
        page = call(server, "/v1/reviews/feed").json()
        assert [d["status"] for d in page["decisions"]] == ["accepted", "corrected", "rejected"]
        assert call(server, "/v1/reviews").json()["audits"][0]["labelled"] == 1
        waiting, (new,) = claim(server)["review_id"], defer(server)
        assert (
            decide(server, waiting, "reject").status == decide(server, new, "accept").status == 200
        )
        assert (
            len(call(server, f"/v1/reviews/feed?after={page['cursor']}").json()["decisions"]) == 2
        )
    run_demur("reviews", "export", database, "--out", tmp_path / "out.csv")
    assert pl.read_csv(tmp_path / "out.csv")["distance_m"].to_list() == [412.5]
