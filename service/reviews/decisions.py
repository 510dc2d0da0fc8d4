"""Checks a decision or a real value against its case, and closes the case."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
import numpy as np

from demur.arrays import Floats
from demur.errors import DemurError, quoted
from demur.inputs.encoding import LARGEST_VALUE
from demur.inputs.image import from_base64
from demur.io.depth import at_size, read_map
from demur.outputs.layouts import Pixels, in_pixels
from demur.policy import Decider, per_target
from demur.service.errors import Conflict
from demur.service.reviews.audits import Score
from demur.service.reviews.cases import Case
from demur.service.reviews.sent import key_text
from demur.service.reviews.store import Outcome, Store

Decision = Literal["accept", "correct", "reject"]
LONGEST_NAME, LONGEST_NOTE = 100, 2_000


def reviewer_name(text: str) -> str:
    name = " ".join(text.split())
    if not (0 < len(name) <= LONGEST_NAME and _is_storable(name)):
        raise DemurError(f"the reviewer's name must be 1 to {LONGEST_NAME} characters")
    return name


def decide(
    store: Store, identifier: str, reviewer: str, decision: Decision, value: Any, note: str | None
) -> Case:
    """Sending the same decision again changes nothing, so it is safe to retry."""
    case, reviewer = Case(store, store.get(identifier)), reviewer_name(reviewer)
    if note is not None and not (len(note) <= LONGEST_NOTE and _is_storable(note)):
        raise DemurError(f"a note is plain text of at most {LONGEST_NOTE:,} characters")
    outcome = _outcome(case, reviewer, decision, value, note or None)
    store.decide([(case.row, outcome)])
    row = store.get(identifier)
    if row.decided is None:
        raise Conflict(f"{quoted(row.reviewer)} holds this case; claim another")
    if (row.status, row.reviewer, row.value) != (outcome.status, reviewer, outcome.value):
        raise Conflict(f"this case was already {row.status} by {quoted(row.reviewer)}")
    return Case(store, row)


def label(store: Store, model: str, labels: Sequence[tuple[Any, Any]]) -> int:
    """Closes the open cases that have these keys, or none of them if a value is at fault."""
    if model not in {row.name for row in store.versions()}:
        return 0
    values: dict[str, Any] = {}
    for key, value in labels:
        if values.setdefault(key_text(key) or "", value) != value:
            raise DemurError(f"key {quoted(key)} is given two different values")
    outcomes = []
    for row in store.open_with_keys(model, list(values)):
        try:
            outcomes.append(
                (row, _outcome(Case(store, row), "pipeline", "correct", values[row.key], None))
            )
        except DemurError as error:
            raise DemurError(f"key {quoted(row.key)}: {error}") from None
    return store.decide(outcomes, overrule=True)


def _outcome(
    case: Case, reviewer: str, decision: Decision, value: Any, note: str | None
) -> Outcome:
    if decision != "correct" and value is not None:
        raise DemurError(
            f"a value was given with {decision}; correct the case, or leave the value out"
        )
    if decision == "reject":
        return Outcome("rejected", reviewer, note)
    predicted = case.numbers("prediction")
    if decision == "accept":
        if case.row.audit or case.is_invalid:
            why = "an audit needs a real value" if case.row.audit else "it has no prediction"
            raise DemurError(f"this case cannot be accepted: {why}; correct or reject it")
        return Outcome("accepted", reviewer, note, value=case.as_json(predicted))
    truth = _read_value(case, value)
    if np.isnan(truth).all():
        raise DemurError("a correction needs a value")
    if (
        (case.row.audit or case.is_invalid)
        and case.manifest.sites is None
        and np.isnan(truth).any()
    ):
        raise DemurError(f"this case needs a value for each of {', '.join(case.targets)}")
    # What a reviewer saw and left alone stands in the answer, but is no label.
    merged = truth if case.row.audit else np.where(np.isnan(truth), predicted, truth)
    score = msgspec.json.encode(_score(case, truth)).decode() if case.row.audit else None
    return Outcome("corrected", reviewer, note, case.as_json(truth), case.as_json(merged), score)


def _read_value(case: Case, value: Any) -> Floats:
    """[sites or 1, targets], with NaN for what was left out."""
    sites, columns = case.manifest.sites, [target.column for target in case.manifest.targets]
    shape = np.shape(case.answer["prediction"])
    if sites is None:
        cells = value if isinstance(value, list) else [value]
        if isinstance(value, Mapping):
            cells = per_target(value, case.targets, "value")
        if len(cells) != len(columns):
            raise DemurError(f"value must have one number for each of {', '.join(case.targets)}")
        truth = np.array([[c.read(cell) for c, cell in zip(columns, cells, strict=True)]])
    elif isinstance(sites, Pixels) and isinstance(value, Mapping):
        stored = read_map(from_base64(str(value.get("b64", ""))))
        truth = at_size(stored, sites.shape, columns[0]).reshape(-1, 1)
    else:
        try:
            truth = np.array(value, float)
        except (ValueError, TypeError, OverflowError):
            truth = np.zeros(0)
        if truth.shape != shape:
            raise DemurError(f"value must be {list(shape)} numbers, with null for any not known")
        if (
            isinstance(sites, Pixels)
            and case.manifest.input
            and case.manifest.input.kind == "image"
        ):
            truth = at_size(truth, sites.shape, columns[0])
        truth = truth.reshape(sites.count, -1)
        if (np.isnan(truth[:, :2]).any(axis=1) & ~np.isnan(truth).all(axis=1)).any():
            raise DemurError("a joint needs both its x and its y")
    if (np.abs(truth) > LARGEST_VALUE).any():
        raise DemurError("the value is too large a number")
    return truth


def _score(case: Case, truth: Floats) -> Score:
    predicted, lower, upper = map(case.numbers, ("prediction", "lower", "upper"))
    inside = np.where(np.isnan(truth), np.nan, (lower <= truth) & (truth <= upper))
    policy, sites = case.manifest.policy, case.manifest.sites
    with np.errstate(all="ignore"):
        counts = np.sum(~np.isnan(truth), axis=0)
        covered, error = (np.nansum(part, axis=0) / counts for part in (inside, predicted - truth))
        missed = 1 - np.nanmean(inside)
        if policy is not None and policy.tolerance is not None:
            windows = np.array([case.window()]) if in_pixels(sites) else None
            pair = (predicted, truth) if sites is None else (predicted[None], truth[None])
            excess = Decider(policy).excess(*pair, sites, windows)[0]
            missed = missed if np.isnan(excess) else excess > 1
    return Score(covered.tolist(), error.tolist(), float(missed))


def _is_storable(text: str) -> bool:
    return "\0" not in text and text.encode(errors="ignore").decode() == text
