"""Fills a new virtual environment from this one, which is far faster than unpacking torch again."""

import importlib.metadata
from pathlib import Path

from packaging.requirements import Requirement


def link_dependencies(project, extra, site):
    """Links every file of what `project[extra]` requires, at any depth, and of nothing else.

    pip then checks these against the requirements, and installs whatever is still missing.
    """
    (installed,) = importlib.metadata.distributions(name=project, path=[str(site)])
    waiting, seen = [(installed, extra)], set()
    while waiting:
        distribution, extra = waiting.pop()
        for needed in map(Requirement, distribution.requires or ()):
            if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                found = importlib.metadata.distribution(needed.name)
                new = {(found.name, each) for each in ("", *needed.extras)} - seen
                seen |= new
                waiting += [(found, each) for _, each in new]
    present = {each.name for each in importlib.metadata.distributions(path=[str(site)])}
    for name in {name for name, _ in seen} - present:
        distribution = importlib.metadata.distribution(name)
        for file in distribution.files:
            source, link = Path(distribution.locate_file(file)), site / file
            if ".." not in file.parts and source.exists() and not link.exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(source)
