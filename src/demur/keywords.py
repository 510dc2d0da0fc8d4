"""Options are declared once, as dataclass fields. Signatures and flags are made from them."""

import functools
import inspect
import numbers
import operator
import os
import re
import typing
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import Field, dataclass, field, fields
from types import MappingProxyType, NoneType, UnionType
from typing import Any, ClassVar, Literal, ParamSpec, TypeVar, cast

from demur.errors import DemurError, listed, quoted, suggestion

P = ParamSpec("P")
Result = TypeVar("Result")
Kind = TypeVar("Kind", bound="Options")

_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_QUOTED = r"""(?<!\w)(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")"""
_FLAG = rf"(?<![^\s(])--([a-z]+(?:-[a-z]+)*)(?![\w-]|\.\w)(?: (-?\d+(?:\.\d+)?|\w+|{_QUOTED}))?"

spelling: ContextVar[Callable[[str], str]] = ContextVar("spelling", default=str)
"""Messages are written with flags. During a call from Python, this turns them into keywords."""


def option(default: Any, help: str, /, usual: object = None, **details: Any) -> Any:
    """`usual` says what applies when the default is None.

    `details` are the bounds gt, ge, lt and le, `secret`, or arguments for `click.option`.
    """
    help += "" if usual is None else f"  [default: {usual}]"
    bounds = {name: details.pop(name) for name in _BOUNDS if name in details}
    metadata = {"help": help, "bounds": bounds, "click": details}
    return field(default=default, repr=not details.pop("secret", False), metadata=metadata)


@typing.dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(field,))
class Options:
    """A subclass is a frozen dataclass, and one group of options under its heading in --help."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def __init_subclass__(cls, heading: str = "Options") -> None:
        dataclass(cls, frozen=True, kw_only=True)
        for declared in fields(cls):
            if declared.metadata and "heading" not in declared.metadata:
                declared.metadata = MappingProxyType({**declared.metadata, "heading": heading})

    def __post_init__(self) -> None:
        for declared in fields(self):
            if declared.metadata:
                value = getattr(self, declared.name)
                is_several = tuple in types_of(declared) and isinstance(value, tuple | list)
                for each in value if is_several and value else [value]:
                    _check(declared, each)

    def only(self, kind: type[Kind]) -> Kind:
        return kind(**{declared.name: getattr(self, declared.name) for declared in fields(kind)})


def _check(declared: Field[Any], value: Any) -> None:
    types, bounds, choices = types_of(declared), declared.metadata["bounds"], choices_of(declared)
    if value is None and NoneType in types:
        return
    if choices and value not in choices:
        wanted = f"one of {listed(choices)}"
    elif bounds and not (
        isinstance(value, numbers.Real if float in types else numbers.Integral)
        and all(getattr(operator, name)(value, at) for name, at in bounds.items())
        and value != float("inf")
    ):
        limits = bounds_of(declared)
        wanted = f"a number {limits}" if float in types else f"a whole number, {limits}"
    else:
        return
    raise DemurError(f"{flag(declared.name)} must be {wanted}, not {quoted(value)}")


def types_of(declared: Field[Any]) -> dict[Any, tuple[Any, ...]]:
    """The members of a field's union, each with its arguments."""
    is_union = typing.get_origin(declared.type) in (typing.Union, UnionType)
    members = typing.get_args(declared.type) if is_union else [declared.type]
    return {typing.get_origin(member) or member: typing.get_args(member) for member in members}


def choices_of(declared: Field[Any]) -> tuple[str, ...]:
    return types_of(declared).get(Literal, ())


def bounds_of(declared: Field[Any]) -> str:
    bounds = declared.metadata["bounds"]
    return " and ".join(f"{_BOUNDS[name]} {at:,}" for name, at in bounds.items())


def flag(keyword: str) -> str:
    return "--" + keyword.strip("_").replace("_", "-")


def takes(kind: Callable[P, Kind]) -> Callable[[Callable[[Kind], Result]], Callable[P, Result]]:
    """Gives a function of one options object the signature of that object's class."""
    known = vars(kind)["__dataclass_fields__"]
    positional = [name for name, declared in known.items() if not declared.kw_only]

    def decorate(function: Callable[[Kind], Result]) -> Callable[P, Result]:
        @functools.wraps(function, assigned=("__module__", "__name__", "__qualname__"))
        def call(*args: P.args, **kwargs: P.kwargs) -> Result:
            apart = [kwargs.pop(name) for name in ("X", "y") if name in kwargs and "data" in known]
            if unknown := [name for name in kwargs if name not in known]:
                raise DemurError(f"no option {quoted(unknown[0])}; {suggestion(unknown[0], known)}")
            given = _paired((*args, *apart), positional)
            spell = functools.partial(_with_keywords, known, [*args, *kwargs.values()])
            token = spelling.set(spell)
            try:
                return function(cast(Any, kind)(*given, **kwargs))
            except DemurError as error:
                error.args = (spell(str(error)),)
                raise
            finally:
                spelling.reset(token)

        described = (f"{name}: {d.metadata['help']}" for name, d in known.items() if d.metadata)
        call.__doc__ = "\n    ".join([f"{inspect.getdoc(function)}\n\nOptions:", *described])
        returns = inspect.signature(function).return_annotation
        vars(call)["__signature__"] = inspect.signature(kind).replace(return_annotation=returns)
        return call

    return decorate


def _paired(args: tuple[Any, ...], names: list[str]) -> tuple[Any, ...]:
    """Targets that follow `data`, as in `train(X, y)`, join it as a pair. No path is an array."""
    at = names.index("data") if "data" in names else len(args)
    if len(args) > at + 1 and (hasattr(y := args[at + 1], "shape") or isinstance(y, list | tuple)):
        return *args[:at], args[at : at + 2], *args[at + 2 :]
    return args


def _with_keywords(known: Mapping[str, Field[Any]], arguments: list[Any], message: str) -> str:
    """Leaves alone quoted values, commands in backticks, and the caller's own paths."""
    by_flag = {flag(name): declared for name, declared in known.items()}

    def respell(match: re.Match[str]) -> str:
        name, word = match[1] or "", match[2] or ""
        rest = f" {word}" if word else ""
        if (declared := by_flag.get(f"--{name}") or by_flag.get(f"-{name[2:]}")) is None:
            return match[0]
        if declared.type is bool:
            return f"`{declared.name}={f'--{name}' in by_flag}`{rest}"
        if word in choices_of(declared) or word.endswith("_"):
            word = repr(word)
        is_value = re.match(r"""[-\d'"]""", word)
        return f"`{declared.name}={word}`" if is_value else f"`{declared.name}`{rest}"

    texts = [str(given) for given in arguments if isinstance(given, str | os.PathLike)]
    paths = [re.escape(t) for text in texts for t in (text, os.path.basename(text)) if "--" in t]
    return re.sub("|".join([*paths, _QUOTED, "`[^`]*`", _FLAG]), respell, message)
