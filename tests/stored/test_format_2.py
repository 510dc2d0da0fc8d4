"""Format 2: models with groups, dates or a ladder, and a review database. Never remake them."""

import json
import shutil
from pathlib import Path

import pytest

import demur
from tests.helpers import ORDINARY, call, review, with_reviews

STORED = Path(__file__).parent / "format-2"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_model_file_gives_the_answers_that_it_gave(name):
    kept, model = EXPECTED[name], demur.load(STORED / f"{name}.onnx")
    answers = model.predict(kept["instances"], **kept["query"]).to_dicts()
    for answer, expected in zip(answers, kept["answers"], strict=True):
        for field, value in expected.items():
            if field in ("defer", "reason", "cause") or value is None:
                assert answer[field] == value
            elif field != "detail":
                margin = 0.03 if field == "novelty" else 1e-3
                assert answer[field] == pytest.approx(value, 2e-3, margin)


def test_a_review_database_keeps_its_history_its_outcomes_and_its_adjustment(tmp_path):
    kept, database = json.loads((STORED / "reviews.json").read_text()), STORED / "reviews.db"
    served = STORED.with_name("format-1") / "braking.onnx"
    with with_reviews(
        served, shutil.copy(database, tmp_path), "--retention-days", 36_500
    ) as server:
        for case in kept["reviews"]:
            assert case.items() <= review(server, case["review_id"]).items()
        assert call(server, "/v1/reviews/trend").json() == kept["trend"]
        reply = call(server, "/predict", {"instances": [ORDINARY]}).json()
        assert reply["adjustment"] == kept["outcomes"]["adjustment"]["id"]
        with demur.Client(server.url) as client:
            assert client.label({"waiting": 31, "open": 400, 0: 50}).matched == 3
        found = call(server, "/v1/models/braking").json()["outcomes"]
        assert found["outcomes"] == kept["outcomes"]["outcomes"] + 2 and found["adjustment"]
