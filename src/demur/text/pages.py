"""Self-contained HTML pages. Every value is escaped, so users' text stays text."""

import functools
from typing import Any

import jinja2

from demur.io.files import PathLike, atomic_write
from demur.text import summary
from demur.text.numbers import number


def render(package: str, template: str, **values: Any) -> bytes:
    return _environment(package).get_template(template).render(values).encode(errors="replace")


def write_page(path: PathLike, package: str, template: str, **values: Any) -> None:
    page = render(package, template, **values)
    with atomic_write(path) as file:
        file.write(page)


@functools.cache
def _environment(package: str) -> jinja2.Environment:
    loaders = [jinja2.PackageLoader(name, ".") for name in (package, "demur.text")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    words = {"number": number, "percent": summary.percent, "duration": summary.duration}
    environment.filters.update(words)
    environment.globals.update(words)
    return environment
