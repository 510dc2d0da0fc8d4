"""Model files of format 2: groups, dates with units, and a ladder. Simulated; never remake them."""

import json
from pathlib import Path

import pytest

import demur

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
