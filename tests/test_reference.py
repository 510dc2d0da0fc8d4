"""The two reference pages say what the code says."""

import pytest

import demur
from docs import reference


def test_the_pages_are_current():
    for path, text in reference.pages().items():
        assert path.read_text() == text, f"{path.name} is stale; run `make reference`"


def test_a_changed_help_text_changes_its_page(monkeypatch):
    (port,) = (p for p in reference.commands.commands["serve"].params if p.name == "port")
    monkeypatch.setattr(port, "help", "Either this | or that.")
    rows = "\n".join(reference.command_page()).splitlines()
    assert (
        "| `--port INTEGER` or `DEMUR_PORT` | 8000 | at least 0 and at most 65,535 | "
        r"Either this \| or that. |"
    ) in rows


def test_a_public_method_needs_a_docstring(monkeypatch):
    monkeypatch.setattr(demur.Model.save, "__doc__", None)
    with pytest.raises(SystemExit, match="save has no docstring"):
        list(reference.class_blocks(demur.Model, "demur."))
