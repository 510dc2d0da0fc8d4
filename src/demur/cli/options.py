"""Options that several commands share."""

import functools
from collections.abc import Callable
from typing import Any

import click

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


def together(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda f, add: add(f), reversed(decorators), command)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were set, under the names that the Python functions take."""
    options = dict(options)
    if options.pop("no_header", False):
        options["header_row"] = 0
    if options.get("names"):
        options["names"] = options["names"].split(",")
    if options.get("delimiter") in ("tab", "\\t"):
        options["delimiter"] = "\t"
    return {name: value for name, value in options.items() if value not in (None, ())}


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
quiet = click.option("--quiet", is_flag=True, help="Print no progress or notices.")
device = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    envvar="DEMUR_DEVICE",
    help="auto (the default) takes CUDA if it works, and otherwise the CPU.",
)
reading = together(
    click.option("--missing", multiple=True, help="A value that means missing. Can be repeated."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The file's decimal mark."),
    click.option(
        "--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="Of day, month and year."
    ),
    click.option("--header-row", type=click.IntRange(1), help="The row with the column names."),
    click.option("--no-header", is_flag=True, help="The columns are column_1, column_2 and so on."),
    click.option("--names", metavar="A,B,...", help="Column names, in place of the file's."),
    click.option("--delimiter", help="The character between cells, or `tab`."),
    click.option("--encoding", help="The text encoding, such as cp1250."),
    click.option("--sheet", help="The sheet of a workbook."),
    click.option("--images", metavar="FOLDER", help="Where the images that DATA names are."),
)
limits = together(
    *(
        click.option(f"--max-{name}", type=PerTarget(click.FLOAT), help=f"Defer above this {what}.")
        for name, what in (
            ("aleatoric", "noise"),
            ("epistemic", "model uncertainty"),
            ("uncertainty", "total uncertainty"),
        )
    )
)
policy = together(
    click.option("--review-budget", type=float, help="Share of cases to defer.  [default: 0.1]"),
    click.option(
        "--tolerance",
        type=PerTarget(click.STRING),
        help="Certify that accepted answers are this close: 5, 10% or price=10%,days=5.",
    ),
    click.option("--risk", type=float, help="Share that may miss it.  [default: 0.05]"),
    limits,
    click.option("--level", type=float, help="Coverage of the intervals.  [default: 0.9]"),
    click.option("--split-by", metavar="COL", help="Keep groups together, or hold out late dates."),
)
