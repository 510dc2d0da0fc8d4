"""Spells out the `calibrate` that applies a choice to the files which were evaluated."""

import os
import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any

from demur.io.files import table_files
from demur.io.tables.options import ReadOptions
from demur.keywords import flag
from demur.model import Model
from demur.options import DeviceOptions
from demur.training.evaluation.choices import Choice
from demur.training.options import EvaluateOptions

# These would not survive being copied from a page.
DELIMITERS = {"\t": "tab", " ": "space"}


class Command:
    """For a shell. It is a call in Python if the model or the data has no file name."""

    def __init__(self, options: EvaluateOptions, model: Model) -> None:
        self._targets, self._reading = model.targets, _reading(options)
        given, data = options.model, options.data
        self._model = None if isinstance(given, Model) else os.fspath(given)
        self._data = None
        if table_files(data):
            self._data = list(map(os.fspath, data if isinstance(data, list | tuple) else [data]))
        self._out = os.fspath(Path(self._model or "").parent / f"{model.name}-new.onnx")
        # A shell's lists have commas between their items.
        listed = [*options.names, *(self._targets if len(self._targets) > 1 else ())]
        self.is_shell = bool(self._model and self._data) and "," not in "".join(listed)
        self.is_stream = any(
            path == "-" or Path(path).is_fifo() for path in (self._data or ()) if self.is_shell
        )

    def of(self, choice: Choice) -> str:
        keywords: dict[str, Any] = {"review_budget": choice.budget}
        if choice.tolerance:
            amounts = list(map(str, choice.tolerance))
            each = dict(zip(self._targets, amounts, strict=True))
            keywords = {"tolerance": each if len(set(amounts)) > 1 else amounts[0]}
            keywords["risk"] = choice.risk
        keywords |= self._reading
        return self._shell(keywords) if self.is_shell else self._python(keywords)

    def _shell(self, keywords: dict[str, Any]) -> str:
        paths = [self._model or "", *(self._data or ())]
        words = ["./" * (path.startswith("-") and path != "-") + path for path in paths]
        if self.is_stream:
            words[1:] = ["-"]
        for name, value in (keywords | {"out": self._out}).items():
            if isinstance(value, dict):
                value = ",".join(map("=".join, value.items()))
            elif name == "names":
                value = ",".join(value)
            for each in value if isinstance(value, list) else [value]:
                words += [flag(name), str(each)]
        return shlex.join(["demur", "calibrate", *words])

    def _python(self, keywords: dict[str, Any]) -> str:
        data = self._data and (self._data if len(self._data) > 1 else self._data[0])
        arguments = [repr(self._model) if self._model else "model", repr(data) if data else "data"]
        arguments += [f"{name}={value!r}" for name, value in keywords.items()]
        return f"demur.calibrate({', '.join(arguments)}, out={self._out!r})"


def _reading(options: EvaluateOptions) -> dict[str, Any]:
    """The options that were given, of those that `calibrate` needs to see the same rows."""
    usual = {field.name: field.default for field in (*fields(ReadOptions), *fields(DeviceOptions))}
    # `no_header` has become a `header_row` of 0.
    given = {name: getattr(options, name) for name in usual if name != "no_header"} | {
        "missing": list(options.markers) or (),
        "names": list(options.names) or "",
        "delimiter": DELIMITERS.get(options.delimiter or "", options.delimiter),
        "images": options.images and os.fspath(options.images),
    }
    return {name: value for name, value in given.items() if value != usual[name]}
