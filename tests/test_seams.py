"""Only inputs/, outputs/ and training/tasks/ may ask which kind of input or layout they have."""

import ast
import re
from typing import get_args

import pytest

from demur.manifest import AnyInput, AnyLayout
from tests.helpers import ROOT

KINDS = [kind for union in (AnyInput, AnyLayout) for kind in get_args(get_args(union)[0])]
CLASSES = re.compile(rf"\b({'|'.join(kind.__name__ for kind in KINDS)})\b")
SEAM = re.compile(r"""(\b|_)(input|layout|sites)("]|']|\.kind|\.in_pixels|\.boxed)?$""")
ALLOWED = "src/demur/inputs", "src/demur/outputs", "training/tasks"


def questions(source):
    """The lines that test a kind's class, or compare or test an input, a layout or its kind."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(func=ast.Name("isinstance"), args=[_, classes]) | ast.MatchClass(classes):
                asks = CLASSES.search(ast.unparse(classes))
            case ast.Call(func=ast.Name("getattr" | "hasattr" | "type"), args=[subject, *_]):
                asks = SEAM.search(ast.unparse(subject))
            case ast.Compare(subject) | ast.If(subject) | ast.IfExp(subject) | ast.Match(subject):
                asks = SEAM.search(ast.unparse(subject))
            case _:
                continue
        if asks:
            yield node.lineno


@pytest.mark.parametrize(
    "source",
    [
        "isinstance(x, ImageInput | TensorInput)",
        "manifest.input is None",
        "self._input.kind == 'image'",
        "described['input'] is None",
        "1 if layout.in_pixels else 2",
        "getattr(case.layout, 'names', None)",
    ],
)
def test_a_question_is_noticed(source):
    assert list(questions(source))


def test_nothing_outside_the_seams_asks_for_a_kind():
    files = [p for top in ("src/demur", "service", "training") for p in (ROOT / top).rglob("*.py")]
    outside = [p for p in files if not p.relative_to(ROOT).as_posix().startswith(ALLOWED)]
    assert len(outside) > 100
    assert not [f"{path}:{line}" for path in outside for line in questions(path.read_text("utf-8"))]
