"""Makes a command's flags from its declared options."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import click

from demur import keywords

Decorator = Callable[[Any], Any]


class PerTarget(click.ParamType[Any]):
    """One value, or `name=value` pairs with commas between them."""

    name = "x|target=x,..."

    def __init__(self, each: click.ParamType[Any]) -> None:
        self._each = each

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if "=" not in value:
            return self._each.convert(value, param, ctx)
        pairs = [pair.rpartition("=") for pair in value.split(",")]
        return {name.strip(): self._each.convert(amount, param, ctx) for name, _, amount in pairs}


class CommaSeparated(click.ParamType[Any]):
    name = "n[,n]"

    def __init__(self, each: click.ParamType[Any]) -> None:
        self._each = each

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return tuple(self._each.convert(item, param, ctx) for item in value.split(","))


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                sections.setdefault(getattr(param, "heading", "Options"), []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def declared(kind: type[keywords.Options], first: Sequence[str] = (), env: str = "") -> Decorator:
    """The options named in `first` lead the help. With `env`, each has a variable so prefixed."""

    def add(command: Any) -> Any:
        for field in filter(lambda field: field.metadata, reversed(fields(kind))):
            flag, types = keywords.flag(field.name), keywords.types_of(field)
            each = click.STRING if str in types else click.FLOAT if float in types else None
            details: dict[str, Any] = {"type": int if int in types else each}
            if bool in types:
                details = {"is_flag": True}
            elif choices := keywords.choices_of(field):
                details = {"type": click.Choice(choices)}
            elif tuple in types:
                details = {"type": CommaSeparated(click.INT)}
            elif types.get(Sequence) == (float,):
                details = {"type": CommaSeparated(click.FLOAT)}
            elif each and Mapping in types:
                details = {"type": PerTarget(each)}
            details |= {"default": field.default, "show_default": field.default != ""}
            details |= {"envvar": env + field.name.upper(), "show_envvar": True} if env else {}
            details |= field.metadata["click"] | {"help": field.metadata["help"]}
            flag += f"/--no-{flag[2:]}" if details["default"] is True else ""
            command = click.option(flag, field.name, **details)(command)
            command.__click_params__[-1].bounds = keywords.bounds_of(field)
            if field.name not in first:
                command.__click_params__[-1].heading = field.metadata["heading"]
        return command

    return add


def call(function: Callable[..., Any], options: keywords.Options) -> Any:
    """Skips the layer that serves Python callers, so that messages keep their flags."""
    return inspect.unwrap(function)(options)


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
