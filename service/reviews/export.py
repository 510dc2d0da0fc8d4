"""Writes labelled cases in the form that `train` and `calibrate` read."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from demur.errors import DemurError, listed, quoted, suggestion
from demur.io.coco import SOURCE
from demur.io.files import PathLike, atomic_write, check_destination
from demur.manifest import Manifest
from demur.service.reviews.cases import Case
from demur.service.reviews.store import Store


@dataclass
class Exported:
    rows: int = 0
    unanswered: int = 0
    unreadable: int = 0
    audits: int = 0


def export(store: Store, out: PathLike, model: str | None, audits: bool) -> Exported:
    """Images and maps go into a folder beside `out`."""
    check_destination(out, store.database.name)
    model = only_model(store, model)
    version = next(row.version for row in store.versions() if row.name == model)
    manifest, counts, records = store.manifest(model, version), Exported(), []
    write = manifest.layout.export_writer(out)
    files = Path(out).with_name(f"{Path(out).name.partition('.')[0]}-files")
    for row in store.for_export(model, audits):
        if row.label is None:
            counts.unanswered += 1
            continue
        if row.audit and not audits:
            counts.audits += 1
            continue
        try:
            record = _record(Case(store, row), row.content, manifest, files)
        except DemurError:
            counts.unreadable += 1
        else:
            records.append(record | {SOURCE: "audit" if audits else "review", "review_id": row.id})
    if not records:
        what = "labelled audit" if audits else "corrected case, other than its audits"
        raise DemurError(f"{model} has no usable {what}")
    write(records)
    counts.rows = len(records)
    return counts


def only_model(store: Store, name: str | None) -> str:
    names = sorted({row.name for row in store.versions()})
    if not names:
        raise DemurError(f"{store.database.name} has no cases yet")
    if name is None and len(names) > 1:
        raise DemurError(f"choose one of {listed(names)} with --model")
    if name is not None and name not in names:
        raise DemurError(f"no model {quoted(name)} has cases; {suggestion(name, names)}")
    return name or names[0]


def _record(case: Case, image: bytes | None, manifest: Manifest, files: Path) -> dict[str, Any]:
    """In the terms of `manifest`, the newest version's."""
    targets = [target.name for target in manifest.targets]
    if (case.targets, case.layout.interface()) != (targets, manifest.layout.interface()):
        raise DemurError("it has other targets")
    if case.is_invalid:
        raise DemurError("the model could not read it")

    def save(suffix: str, content: bytes) -> str:
        files.mkdir(exist_ok=True)
        with atomic_write(files / f"{case.row.id}.{suffix}") as file:
            file.write(content)
        return f"{files.name}/{case.row.id}.{suffix}"

    inputs = manifest.input.export(case.instance, image, save)
    return inputs | case.layout.export(np.array(json.loads(case.row.label), float), targets, save)
