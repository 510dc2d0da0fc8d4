"""A stored case, read in its model's terms."""

import functools
import json
import math
from typing import Any

import msgspec
import numpy as np

from demur.arrays import Floats
from demur.service.logs import moment
from demur.service.reviews.database import Row
from demur.service.reviews.store import Store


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
    uncertainty: float | None
    """Half its interval. An open audit hides it."""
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
    uncertainty = None if row.audit and row.decided is None else row.uncertainty or None
    about = row.reviewer, lease, decided, value, row.note, uncertainty
    return Review(*identity, moment(row.created), *about)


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

    def label(self) -> Floats | None:
        """What it was corrected to, in the same shape."""
        if self.row.label is None:
            return None
        return np.array(json.loads(self.row.label), float).reshape(-1, len(self.targets))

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
