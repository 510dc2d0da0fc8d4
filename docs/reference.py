"""Writes commands.md and python.md from the code. `make reference` runs it."""

import ast
import collections
import dataclasses
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, Literal

import click

import demur
from demur import keywords
from demur.cli import commands
from demur.client.labels import Labelled
from demur.scoring import Scored

Row = tuple[str, ...]
MADE = (
    "<!-- Made from the code by `make reference`. Edit the docstrings and help texts instead. -->"
)
COMMANDS = """\
This page lists every command and option. `demur COMMAND --help` prints the same for one command.
A command that fails says why on standard error, and exits with a status other than 0.
Where an option is followed by a name such as `DEMUR_PORT`, that environment variable sets it too.

`DATA` is one or more files, a folder or a glob. [Your own data](data.md) lists the formats."""
PYTHON = """\
This page lists what `import demur` gives. A keyword means the same as the
[command's option](commands.md) of that name, so `split_by` is `--split-by`. `train`, `wrap`,
`calibrate`, `evaluate`, `compare` and `demur.nn` need the `train` extra."""
DESCRIBED = "Default", "Range", "Meaning"
FIRST = "train", "wrap", "calibrate", "evaluate", "compare", "load", "score", "Model", "Client"
ARRAYS = re.compile("Floats|Singles")
# These are for demur's own modules. Every other name without an underscore is listed.
INTERNAL = {
    "Model": "answer limits query read",
    "Client": "query send unanswered",
    "Predictions": "answers between cause_texts causes codes details distribution given index "
    "indexed_like join layout queried query release_buffer review_ids scores take tightened",
    "AminiLoss": "power",
    "Scored": "count",
    "Labelled": "of",
}


class OptionTables:
    """A group of options is printed once on a page. A later use of it links to the first."""

    def __init__(self, *header: str) -> None:
        self._header = header
        self._first_use: dict[tuple[Row, ...], str] = {}

    def blocks(self, owner: str, options: Sequence[tuple[str, Row]]) -> Iterator[str]:
        sizes = collections.Counter(heading for heading, _ in options)
        groups: dict[str, tuple[Row, ...]] = {"Options": ()}
        for heading, row in options:
            heading = heading if sizes[heading] > 1 else "Options"
            groups[heading] = (*groups.get(heading, ()), row)
        for heading, rows in groups.items():
            first = self._first_use.setdefault(rows, owner)
            if first != owner and heading != "Options":
                names = ", ".join(row[0].split()[0].rstrip("`") + "`" for row in rows)
                yield f"**{heading}:** {names}. See {link(first)} for these."
            elif rows:
                yield from (f"**{heading}**", table(self._header, rows))


def link(heading: str) -> str:
    return f"[{heading}](#{heading.lower().replace(' ', '-')})"


def table(header: Row, rows: Sequence[Row]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ((" ".join(cell.split()).replace("|", r"\|") for cell in line) for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def described(help: str, default: str, bounds: str) -> Row:
    """The cells under DESCRIBED. A help text may end with a default in words."""
    meaning, _, usual = help.partition("  [default: ")
    return usual.removesuffix("]") or default, bounds, meaning


def command_page() -> Iterator[str]:
    def with_subcommands(context: click.Context) -> Iterator[click.Context]:
        for name, command in getattr(context.command, "commands", {}).items():
            yield (child := click.Context(command, context, name))
            yield from with_subcommands(child)

    contexts = list(with_subcommands(click.Context(commands, info_name="demur")))
    summaries = [(link(c.command_path), c.command.get_short_help_str(200)) for c in contexts]
    yield from ("# Command reference", MADE, COMMANDS, table(("Command", "Purpose"), summaries))
    tables = OptionTables("Option", *DESCRIBED)
    for context in contexts:
        command, name = context.command, context.command_path
        yield f"## {name}"
        yield f"```text\n{name} {' '.join(command.collect_usage_pieces(context))}\n```"
        yield inspect.cleandoc(command.help or "")
        options = (param for param in command.params if isinstance(param, click.Option))
        yield from tables.blocks(name, [flag_row(option, context) for option in options])


def flag_row(option: click.Option, context: click.Context) -> tuple[str, Row]:
    usage, _ = option.get_help_record(context) or ("", "")
    names = f"`{usage}`" + f" or `{option.envvar}`" * bool(option.envvar)
    default = option.get_help_extra(context).get("default", "required" * option.required)
    row = names, *described(option.help, default, getattr(option, "bounds", ""))
    return getattr(option, "heading", "Options"), row


def python_page() -> Iterator[str]:
    names = dict.fromkeys([*FIRST, "Predictions", "Regressor", *demur.__all__])
    public = [*(getattr(demur, name) for name in names), Scored, Labelled]
    summaries = [(link(each.__name__), docstring(each).partition("\n")[0]) for each in public]
    summaries.append((link("nn"), docstring(demur.nn).partition("\n")[0]))
    yield from ("# Python reference", MADE, PYTHON, table(("Name", "Purpose"), summaries))
    tables = OptionTables("Keyword", "Type", *DESCRIBED)
    for each in public:
        yield f"## {each.__name__}"
        if inspect.isclass(each):
            yield from class_blocks(each, "demur.")
        else:
            yield from function_blocks(each, tables)
    yield from ("## nn", docstring(demur.nn))
    for each in vars(demur.nn).values():
        if getattr(each, "__name__", None) in demur.nn.__all__:
            yield f"### {each.__name__}"
            yield from class_blocks(each, "demur.nn.")


def function_blocks(function: Any, tables: OptionTables) -> Iterator[str]:
    inner = inspect.unwrap(function)
    kind = inner.__annotations__.get("options")
    yield signature(f"demur.{function.__name__}", function, with_keywords=kind is None)
    yield docstring(inner)
    if kind is not None:
        notes = {name: text for base in kind.__mro__[:-1] for name, text in attributes(base)}
        options = (field for field in dataclasses.fields(kind) if field.kw_only)
        yield from tables.blocks(function.__name__, [keyword_row(f, notes) for f in options])


def keyword_row(field: dataclasses.Field[Any], notes: dict[str, str]) -> tuple[str, Row]:
    """An option that has no flag is described by the docstring under its field."""
    types = []
    for kind, arguments in keywords.types_of(field).items():
        if kind is Literal:
            types += map(repr, arguments)
        elif kind is not NoneType:
            types.append(getattr(kind, "__name__", kind))
    help, bounds = field.metadata.get("help"), keywords.bounds_of(field) if field.metadata else ""
    rest = described(help or notes[field.name], f"`{field.default!r}`", bounds)
    row = f"`{field.name}`", ", ".join(f"`{name}`" for name in types), *rest
    return field.metadata.get("heading", "For your own torch module"), row


def class_blocks(kind: type, module: str) -> Iterator[str]:
    name = kind.__name__
    # A Model and the results are made by demur, and not by its users.
    if module == "demur.nn." or name in ("Client", "Regressor"):
        yield signature(module + name, kind)
    yield docstring(kind)
    members = dict(attributes(kind)) if not issubclass(kind, tuple) else {}
    members |= {n.name: getattr(kind, n.name) for n in source(kind).body if hasattr(n, "args")}
    for hidden in [*INTERNAL.get(name, "").split(), "forward"]:
        members.pop(hidden, None)
    public = {key: member for key, member in members.items() if not key.startswith("_")}
    methods = {key: member for key, member in public.items() if inspect.isfunction(member)}
    rows = [(f"`{key}`", docstring(public[key], key)) for key in public if key not in methods]
    if rows:
        yield table(("Attribute", "Meaning"), rows)
    for key, method in methods.items():
        yield from (f"### {name}.{key}", signature(key, method), docstring(method, key))


def source(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def attributes(kind: type) -> Iterator[tuple[str, str]]:
    """A class's annotated attributes, each with the docstring under it."""
    for node, after in itertools.pairwise([*source(kind).body, None]):
        if isinstance(node, ast.AnnAssign):
            yield node.target.id, after.value.value if isinstance(after, ast.Expr) else ""


def docstring(thing: Any, name: str = "") -> str:
    text = thing if isinstance(thing, str) else inspect.unwrap(thing).__doc__
    if not text:
        raise SystemExit(f"{name or thing} has no docstring; write one, or add it to INTERNAL")
    return inspect.cleandoc(text)


def signature(name: str, callable_: Any, with_keywords: bool = True) -> str:
    parts = []
    for each in inspect.signature(callable_).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not with_keywords:
            parts.append("**options")
            break
        if each.kind is each.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        if each.name != "self":
            parts.append(str(each.replace(annotation=each.empty)))
    line = f"{name}({', '.join(parts)})"
    if returns := getattr(source(callable_), "returns", None):
        line += " -> " + ARRAYS.sub("ndarray", ast.unparse(returns)).strip("'")
    lines = textwrap.wrap(line, 100, subsequent_indent="    ")
    return "\n".join(["```text", *lines, "```"])


def pages() -> dict[Path, str]:
    made = {"commands.md": command_page(), "python.md": python_page()}
    return {Path(__file__).with_name(name): "\n\n".join(made[name]) + "\n" for name in made}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
