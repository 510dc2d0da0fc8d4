"""Keyword arguments of the Python functions, which mirror the commands' options."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from demur.errors import DemurError, quoted, suggestion


def sort_options(options: Mapping[str, Any], *kinds: Any) -> list[Any]:
    """Hands keyword arguments to the option classes that they belong to."""
    known = {field.name: kind for kind in kinds for field in fields(kind)}
    for name in options:
        if name not in known:
            raise DemurError(f"no option {quoted(name)}; {suggestion(name, known)}")
    return [kind(**{k: v for k, v in options.items() if known[k] is kind}) for kind in kinds]


def flag(keyword: str) -> str:
    return "--" + keyword.strip("_").replace("_", "-")
