"""Writes labelled cases in the form that `train` and `calibrate` read, or the outcomes by key."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from demur.errors import DemurError, errors_at, listed, quoted, suggestion
from demur.inputs.columns import DateColumn
from demur.io.coco import EXPORTED, SOURCE
from demur.io.files import PathLike, atomic_write, check_destination
from demur.manifest import Manifest
from demur.outputs.layouts import Numbers
from demur.service.logs import moment
from demur.service.outcomes.kept import read_numbers
from demur.service.reviews.cases import Case
from demur.service.reviews.store import Store

Period = tuple[float, float]


@dataclass
class Exported:
    rows: int = 0
    unanswered: int = 0
    unreadable: int = 0
    audits: int = 0


def period(since: str | None, until: str | None) -> Period:
    """A time without a zone is in UTC."""

    def seconds(option: str, text: str | None, otherwise: float) -> float:
        with errors_at(option):
            if text is not None and math.isnan(otherwise := DateColumn(name=option).read(text)):
                raise DemurError(f"{quoted(text)} is not a date")
        return otherwise

    between = seconds("--since", since, -math.inf), seconds("--until", until, math.inf)
    if between[0] >= between[1]:
        raise DemurError("--until must be later than --since; it is itself left out")
    return between


def export(
    store: Store, out: PathLike, model: str | None, audits: bool, between: Period
) -> Exported:
    """Images and maps go into a folder beside `out`."""
    check_destination(out, store.database.name)
    model = only_model(store, model)
    version = next(row.version for row in store.versions() if row.name == model)
    manifest, counts, records = store.manifest(model, version), Exported(), []
    write = manifest.layout.export_writer(out)
    files = Path(out).with_name(f"{Path(out).name.partition('.')[0]}-files")
    for row in store.for_export(model, audits, between):
        if row.label is None:
            counts.unanswered += 1
            continue
        if row.audit and not audits:
            counts.audits += 1
            continue
        case = Case(store, row)
        try:
            record = _record(case, row.content, manifest, files)
        except DemurError:
            counts.unreadable += 1
            continue
        # An input may itself be called review_id.
        record |= {SOURCE: "audit" if audits else "review"} | {"review_id": row.id} | record
        predicted = case.answer["prediction"] if case.layout.is_always_kept else None
        about = row.key, moment(row.created), moment(row.decided), row.version, row.reviewer
        records.append(record | dict(zip(EXPORTED, (*about, predicted), strict=True)))
    if not records:
        what = "labelled audit" if audits else "corrected case, other than its audits"
        raise DemurError(f"{model} has no usable {what}{_within(between)}")
    write(records)
    counts.rows = len(records)
    return counts


def export_outcomes(store: Store, out: PathLike, model: str | None, between: Period) -> int:
    """The inputs were not kept, so the rows are for joining to them by key."""
    check_destination(out, store.database.name)
    model, write, records = only_model(store, model), Numbers().export_writer(out), []
    for row in store.outcomes.for_export(model, between):
        manifest, served = store.manifest(model, row.version), read_numbers(row.numbers).served
        record = {"key": row.key, "created_at": moment(row.created)}
        record |= {"labelled_at": moment(row.received), "version": row.version}
        record |= {"adjustment": row.adjustment, "reason": row.reason}
        if manifest.layout.is_always_kept:
            names, targets = ("value", "prediction", "lower", "upper"), manifest.targets
            for name, values in zip(names, (json.loads(row.label), *served), strict=True):
                columns = [f"{t.name}_{name}" if len(targets) > 1 else name for t in targets]
                by_site = np.array(values, float).reshape(-1, len(targets))
                record |= manifest.layout.export_numbers(by_site, columns)
        records.append(record)
    if not records:
        raise DemurError(f"{model} has no real value for a keyed prediction{_within(between)}")
    write(records)
    return len(records)


def _within(between: Period) -> str:
    return " in that period" * any(map(math.isfinite, between))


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
