"""Self-contained HTML pages. Every value is escaped, so users' text stays text."""

from typing import Any

import jinja2

from demur import summary
from demur.files import PathLike, atomic_write


def write_page(path: PathLike, package: str, template: str, **values: Any) -> None:
    loaders = [jinja2.PackageLoader(name, ".") for name in (package, "demur")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(number=summary.number, percent=summary.percent)
    page = environment.get_template(template).render(values)
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace"))
