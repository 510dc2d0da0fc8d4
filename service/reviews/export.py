"""Writes labelled cases in the form that `train` and `calibrate` read."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from demur.arrays import Floats
from demur.errors import DemurError, listed, quoted, suggestion
from demur.inputs.columns import CategoryColumn, Column, as_instance
from demur.io.coco import SOURCE, as_coco
from demur.io.files import PathLike, atomic_write, check_destination
from demur.io.images import Photo
from demur.io.tables.writing import format_of, open_writer
from demur.manifest import Manifest
from demur.outputs.layouts import Joints, Pixels, in_pixels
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
    is_coco = in_pixels(manifest.sites)
    if is_coco and Path(out).suffix.lower() != ".json":
        raise DemurError("joints are written as COCO keypoints, so --out must end in .json")
    form = None if is_coco else format_of(out, None)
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
    if isinstance(manifest.sites, Joints) and is_coco:
        with atomic_write(out) as file:
            file.write(json.dumps(as_coco(records, manifest.sites)).encode())
    else:
        with open_writer(out, form or "") as write:
            write(pl.DataFrame(records, infer_schema_length=None), ())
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
    own, sites = manifest.input, case.manifest.sites
    label = np.array(json.loads(case.row.label), float)
    if case.targets != [t.name for t in manifest.targets] or getattr(
        sites, "names", None
    ) != getattr(manifest.sites, "names", None):
        raise DemurError("it has other targets")
    if case.is_invalid:
        raise DemurError("the model could not read it")
    if own is None:
        record = _cells(manifest.columns, case.cells())
    elif own.kind == "tensor":
        record = own.to_json(case.instance)
    else:
        photo = Photo(image or b"")
        record = {own.name: _saved(files, f"{case.row.id}.{photo.format}", image or b"")}
        if in_pixels(sites):
            return record | {
                "size": photo.upright_size(),
                "box": case.instance.get("box"),
                "joints": label,
            }
    if isinstance(sites, Pixels) and own is not None and own.kind == "image":
        return record | {case.targets[0]: _saved(files, f"{case.row.id}.npy", _npy(label))}
    values = (
        label.reshape(1, -1)[0]
        if sites is None
        else np.moveaxis(label.reshape(sites.count, -1), -1, 0)
    )
    return record | {
        n: None if np.isnan(v).all() else v.tolist()
        for n, v in zip(case.targets, values, strict=True)
    }


def _cells(columns: Sequence[Column], cells: dict[str, Any]) -> dict[str, Any]:
    """Each in one plain spelling. A category keeps its own, since it may be a new one."""
    if any(column.name not in cells for column in columns):
        raise DemurError("it lacks a column")
    values = [column.read(cells[column.name]) for column in columns]
    return as_instance(columns, values) | {
        column.name: str(cells[column.name])
        for column, value in zip(columns, values, strict=True)
        if isinstance(column, CategoryColumn) and value == len(column.levels)
    }


def _npy(values: Floats) -> bytes:
    np.save(file := io.BytesIO(), values.astype(np.float32))
    return file.getvalue()


def _saved(folder: Path, name: str, content: bytes) -> str:
    folder.mkdir(exist_ok=True)
    with atomic_write(folder / name) as file:
        file.write(content)
    return f"{folder.name}/{name}"
