import inspect
import pydoc
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest
from click.testing import CliRunner

import demur
from demur.cli import commands
from demur.cli.options import declared
from demur.keywords import Options, option, takes
from demur.text.progress import notice
from demur.training.options import FitOptions, ModuleOptions, TrainOptions
from tests.helpers import assert_one_line_failure, plane, run_demur

STORED = Path(__file__).parent / "stored/format-1/braking.onnx"
CALLS = """\
import demur
import torch
model = demur.train("a.csv", "m.onnx", target="y", epochs=3, missing=[-200], lambda_=0.1)
demur.train(data="a.csv", out="m.onnx", tolerance={"y": "5%"}).predict([])
demur.wrap(torch.nn.Linear(1, 1), [], "m.onnx", level=0.8)
demur.score(model, "a.csv", "b.csv", max_uncertainty=2, delimiter=";").rows
demur.train("a.csv", epoch=3)  # call-arg
demur.train("a.csv", epochs="3")  # arg-type
demur.wrap(torch.nn.Linear(1, 1), [], transform="cube")  # arg-type
demur.calibrate(model, "a.csv", epochs=3)  # call-arg
demur.evaluate(model, "a.csv", by=3)  # arg-type
demur.score(model)  # call-arg
"""


def test_mypy_catches_a_wrong_keyword_and_a_wrong_type(tmp_path):
    (tmp_path / "calls.py").write_text(CALLS)
    command = [sys.executable, "-m", "mypy", tmp_path / "calls.py"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    errors = [line for line in done.stdout.splitlines() if ": error:" in line]
    found = [(int(line.split(":")[1]), line.rpartition("[")[2][:-1]) for line in errors]
    lines = enumerate(CALLS.splitlines(), 1)
    assert found == [(at, line.partition("# ")[2]) for at, line in lines if "#" in line]


@pytest.mark.parametrize(
    ("name", "command", "positional"),
    [
        ("train", "train", "data out"),
        ("wrap", "wrap", "module data out"),
        ("calibrate", "calibrate", "model data out"),
        ("evaluate", "evaluate", "model data"),
        ("compare", "compare", "old new data"),
        ("score", "predict", "model data out"),
    ],
)
def test_a_signature_has_every_flag_of_its_command(name, command, positional):
    function = getattr(demur, name)
    parameters = inspect.signature(function).parameters
    assert [n for n, p in parameters.items() if p.kind != p.KEYWORD_ONLY] == positional.split()
    flags = {param.name for param in commands.commands[command].params} - {"as_json"}
    assert flags - {"module"} == set(parameters) - {"module", "trunk", *vars(ModuleOptions())}
    assert "sheet: The sheet of a workbook." in pydoc.render_doc(function)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"epoch": 3}, "no option 'epoch'; did you mean 'epochs'"),
        ({"batch_size": 1}, "`batch_size` must be a whole number, at least 2 and at most 65,536"),
        ({"epochs": 2.5}, "`epochs` must be a whole number"),
        ({"minutes": float("nan")}, "`minutes` must be a number above 0, not nan"),
        ({"lambda_": 1}, "`lambda_` applies to 'der-amini'"),
        ({"transform": "--seed"}, "`transform` must be one of .*, not '--seed'"),
        ({"pretrained": False}, "`pretrained=False` applies to images"),
        ({"target": "--seed " * 20}, "`target`: there is no column '--seed --seed "),
    ],
)
def test_an_error_in_python_names_the_keyword(options, words):
    with pytest.raises(demur.DemurError, match=words):
        demur.train(plane(100), quiet=True, **options)


def test_an_error_in_a_shell_names_the_flag():
    done = run_demur("predict", STORED, STORED, "--key", "id")
    assert_one_line_failure(done, "--key, --idempotency-key and --on-unreachable apply")


def test_a_notice_keeps_paths_values_and_commands_as_they_are(capsys):
    kept = "my --seed 1.csv has 'a --level', the data's `train --corrections` and --reviews; "
    say = takes(TrainOptions)(lambda _: notice(kept + "use --header-row 2 or --target", False))
    say("/a/my --seed 1.csv")
    notice("use --target", False)
    assert capsys.readouterr().err.splitlines() == [
        kept + "use `header_row=2` or `target`",
        "use --target",
    ]


def test_numpy_numbers_are_numbers():
    assert FitOptions(epochs=np.int64(3), minutes=np.float32(1)).seconds == 60


def test_help_starts_with_what_a_newcomer_needs():
    sections = CliRunner().invoke(commands, ["train", "--help"]).output.split("\n\n")
    first = next(section for section in sections if section.startswith("Options:"))
    assert all(flag in first for flag in ("--out", "--target", "--review-budget"))
    assert first.count("\n  -") <= 8
    assert any(text.startswith("Images:") and "--backbone" in text for text in sections)


def test_options_can_come_from_the_environment():
    class Settings(Options):
        port: int = option(80, "To listen on.", ge=0)
        key: str = option("", "Lets a caller in.", secret=True)

    @click.command()
    @declared(Settings, env="X_")
    def show(**chosen):
        click.echo(f"{Settings(**chosen)} {chosen['key']}")

    assert CliRunner().invoke(show, env={"X_PORT": "1", "X_KEY": "k"}).output.endswith("=1) k\n")
