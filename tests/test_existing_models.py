"""Each case of two pages of the manual, from the user's model to an answer over HTTP."""

import contextlib
import functools
import json
import re
import shlex
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

import demur
from demur.cli import commands
from demur.simulated import braking
from demur.training import estimator
from demur.training.tasks import pilot, unaided
from tests.helpers import ORDINARY, ROOT, with_reviews

(START, *CASES), (*REGRESSOR, FRAMES) = (
    re.findall(r"(?ms)^```\w+\n(.*?)^```", (ROOT / f"docs/{page}.md").read_text())
    for page in ("existing-models", "notebooks")
)
CASES = dict(
    zip(("guessed", "wrapped", "regressor"), (CASES[:2], CASES[2:], REGRESSOR), strict=True)
)
SHORT = {"epochs": 15, "members": 1, "quiet": True}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The server, and what the last example left in its variables."""
    place = tmp_path_factory.mktemp("manual")
    (place / "demo").mkdir()
    braking(1_200).drop("noise_m").write_csv(place / "demo/braking.csv")
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(place):
        train = functools.partial(lambda real, *a, **k: real(*a, **k | SHORT), demur.train)
        patch.setattr(unaided, "STEPS_SHARE", 0.02)
        patch.setattr(pilot, "STEPS", 30)
        patch.setattr(estimator, "train", train)
        for make, ask in CASES.values():
            exec(START + make, variables := {})
            for line in re.findall(r"(?m)^demur (.*)", ask):
                arguments = [*shlex.split(line), "--epochs=15", "--members=1"]
                CliRunner().invoke(commands, arguments, catch_exceptions=False)
    with with_reviews(place / "models", place / "reviews.db") as server:
        yield server, variables


@pytest.mark.parametrize("name", CASES)
def test_a_case_is_a_dozen_lines_that_end_in_an_answer(served, name):
    make, ask = CASES[name]
    assert len([line for line in (make + ask).splitlines() if line]) <= 12
    ask = ask[ask.index("curl") :].replace("http://127.0.0.1:8000", served[0].url)
    done = subprocess.run(["bash", "-ec", ask], capture_output=True, check=True)
    (answer,) = json.loads(done.stdout)["predictions"]
    assert 5 < answer["lower"] <= answer["prediction"] <= answer["upper"] < 60
    assert name != "guessed" or answer["prediction"] == 24.5


def test_frames_and_pickles(served, monkeypatch, capsys):
    variables = served[1]
    monkeypatch.setattr(demur, "train", lambda X, y: variables["regressor"].model_)
    exec(FRAMES, variables)
    assert "<demur.Predictions of 'distance_m': 100 rows" in capsys.readouterr().out


def test_a_given_prediction_reaches_the_queue_and_a_scored_file(served):
    rows = [ORDINARY | {"guess": guess} for guess in (1 / 3 + 900, None)]
    with demur.Client(served[0].url, "guessed") as client:
        answers = client.predict(rows)
        assert answers.reason.tolist() == ["novel", "invalid"]
        assert client.review(answers.review_id[0])["answer"]["prediction"] == rows[0]["guess"]
        np.testing.assert_equal(demur.score(client, rows)["prediction"][0], rows[0]["guess"])
