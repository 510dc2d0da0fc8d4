"""The manifest's record of how a file was made. It has no paths and no clock, so a run repeats."""

import numbers
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import demur
from demur.keywords import Options
from demur.manifest import Manifest, Provenance
from demur.training.tasks.base import Task

# These name files, or change nothing in the model.
UNRECORDED = "corrections", "images", "quiet", "device"


def provenance(command: str, options: Options, task: Task, parent: str | None = None) -> Provenance:
    given = {}
    for declared in fields(options):
        value = getattr(options, declared.name)
        if declared.metadata and declared.name not in UNRECORDED:
            if declared.metadata["click"].get("multiple") and isinstance(value, str | numbers.Real):
                value = [value]
            if declared.name == "backbone" and value:
                value = Path(value.rpartition(":")[2]).name
            if (value := _plain(value)) not in (_plain(declared.default), []):
                given[declared.name] = value
    return Provenance(
        command=command,
        demur_version=demur.__version__,
        options=given,
        data_digest=task.digest(),
        parent=parent,
    )


def unless_unchanged(manifest: Manifest, parent: Manifest) -> Manifest:
    """A calibration that changes nothing leaves the file, and so its version, as it was."""
    before, after = (each.model_dump_json(exclude={"history"}) for each in (parent, manifest))
    return parent if before == after else manifest


def _plain(value: Any) -> Any:
    """As JSON holds it. Of an object or a path, only the kind is kept."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, numbers.Real):
        return int(float(value)) if float(value).is_integer() else float(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return "(a path)" if isinstance(value, os.PathLike) else f"({type(value).__name__})"
