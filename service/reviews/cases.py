"""A stored case, read in its model's terms, for the API and for the review page."""

import functools
import json
import math
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from demur.arrays import Floats
from demur.io.images import data_uri
from demur.outputs.layouts import ShownCase
from demur.predictions import COVARIANCES, PER_TARGET
from demur.service.logs import moment
from demur.service.reviews.database import Row
from demur.service.reviews.store import Store

LONGEST_CELL = 400


class Review(msgspec.Struct):
    """`value` is the answer to use: the prediction if accepted, or the correction."""

    review_id: str
    model: str
    version: str
    key: str | None
    status: str
    deferred: bool
    audit: bool
    created_at: str
    reviewer: str | None
    lease_until: str | None
    decided_at: str | None
    value: Any
    note: str | None
    instance: Any | msgspec.UnsetType = msgspec.UNSET
    answer: Any | msgspec.UnsetType = msgspec.UNSET
    history: list["Replaced"] | msgspec.UnsetType = msgspec.UNSET


class Replaced(msgspec.Struct):
    """A decision that a later one took the place of."""

    status: str
    reviewer: str
    decided_at: str
    value: Any
    note: str | None


def brief(row: Row) -> Review:
    lease, decided = (None if at is None else moment(at) for at in (row.lease_until, row.decided))
    value = None if row.value is None else msgspec.Raw(row.value)
    identity = row.id, row.model, row.version, row.key, row.status, row.deferred, row.audit
    return Review(*identity, moment(row.created), row.reviewer, lease, decided, value, row.note)


class Case:
    def __init__(self, store: Store, row: Row) -> None:
        self.row, self.manifest, self._store = row, store.manifest(row.model, row.version), store
        self.input, self.layout = self.manifest.input, self.manifest.layout
        self.target_columns = [target.column for target in self.manifest.targets]
        self.targets = [target.name for target in self.manifest.targets]
        self.answer: dict[str, Any] = msgspec.json.decode(row.answer)
        self.is_blind = row.audit and row.decided is None
        self.is_invalid = self.answer["reason"] == "invalid"

    def review(self) -> Review:
        answer = None if self.is_blind else self.answer
        return msgspec.structs.replace(brief(self.row), instance=self.instance, answer=answer)

    def history(self) -> list[Replaced]:
        return [
            Replaced(r.status, r.reviewer, moment(r.decided), json.loads(r.value or "null"), r.note)
            for r in self._store.history(self.row.id)
        ]

    @functools.cached_property
    def instance(self) -> Any:
        """By name where it can be. What JSON cannot carry back is text."""
        stored = json.loads(
            self.row.instance, parse_constant=str, parse_float=_real, parse_int=_whole
        )
        text = json.dumps(stored, ensure_ascii=False).encode(errors="replace")
        return self.input.by_name(json.loads(text))

    def numbers(self, field: str) -> Floats:
        """One of the answer's fields, as [sites, targets]. NaN where there is none."""
        shape = self.layout.count, len(self.targets)
        values = self.answer[field]
        return np.full(shape, np.nan) if values is None else np.array(values, float).reshape(shape)

    def as_json(self, values: Floats) -> str:
        """In the shape of the answer's `prediction`, with null for NaN."""
        shaped = values.reshape(np.shape(self.answer["prediction"]))
        return msgspec.json.encode(shaped.tolist()).decode()

    @functools.cached_property
    def image(self) -> bytes | None:
        return self._store.image(self.row.id) if self.input.media_types else None


def _real(text: str) -> float | str:
    return float(text) if math.isfinite(float(text)) else text


def _whole(text: str) -> int | str:
    return int(text) if len(text) < 19 else text


def page_values(case: Case) -> dict[str, Any]:
    """While an audit is open, nothing here comes from the model's answer."""
    revealed, calibration = not (case.is_blind or case.is_invalid), case.manifest.calibration
    given = {name: value for name, value in case.answer.items() if revealed and value is not None}
    answer = {name: case.numbers(name) for name in PER_TARGET if name in given}
    answer |= {name: np.array(given[name]) for name in COVARIANCES if name in given}
    causes = given.get("cause", ()) if given.get("reason") == "novel" else ()
    picture, radius = _picture(case), (calibration and calibration.ellipse_quantile) or 2
    box = picture["box"] if picture else (0, 0, 1, 1)
    return {
        "review": brief(case.row),
        "blind": case.is_blind,
        "revealed": revealed,
        "why": None if case.is_blind else _why(case),
        "level": calibration.level if calibration else None,
        "inputs": [
            field._replace(name=_text(field.name), value=_text(field.value))
            for field in case.input.review_fields(case.instance, causes)
        ],
        "picture": picture,
        "target_names": case.targets,
        "value": case.row.value and _text(json.loads(case.row.value)),
        "targets": [],
        "joints": [],
        "maps": None,
    } | case.layout.review_view(ShownCase(answer, case.targets, box, radius))


def _why(case: Case) -> str:
    reason, names = case.answer["reason"], case.answer.get("cause") or ()
    cause = ", ".join(names)
    if reason == "invalid":
        return f"The model could not read this case, so it has no answer: {case.answer['detail']}."
    if reason == "novel":
        unlike = "This case is unlike those that the model learnt from"
        return unlike + f", above all in {cause}" * bool(cause) + ". Its answer may be far off."
    if reason == "drift":
        return "The model would have accepted this case, but lately too many like it were wrong."
    if reason is None:
        widened = f" Its range is wider for a rare or new value in {cause}." * bool(cause)
        return f"The model accepted this case. It was picked at random, as a check.{widened}"
    aleatoric, epistemic = (np.nansum(case.numbers(p) ** 2) for p in ("aleatoric", "epistemic"))
    noisy = aleatoric > epistemic
    source = "Cases like it vary a lot" if noisy else "It has seen few cases like it"
    columns = case.input.column_names()
    outputs = ", ".join(name for name in names if name not in columns)
    inputs = ", ".join(name for name in names if name in columns)
    above_all = f", above all for {outputs}" * bool(outputs)
    look_at = f" The inputs that stand out: {inputs}." * bool(inputs)
    return f"The model is too unsure of its answer{above_all}. {source}.{look_at}"


def _text(cell: Any) -> str:
    if cell is None:
        return "missing"
    text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    return text[:LONGEST_CELL] + "..." * (len(text) > LONGEST_CELL)


def _picture(case: Case) -> dict[str, Any] | None:
    """Drawn afresh, so that no byte that a caller sent reaches the browser."""
    if (drawn := case.input.review_picture(case.instance, case.image)) is None:
        return None
    pixels, (x, y, across, down) = drawn
    box = x - across, y - down, 2 * across, 2 * down
    return {"uri": data_uri(Image.fromarray(pixels)), "box": box}
