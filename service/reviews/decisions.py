"""Checks a decision or a real value against its case, and closes the case."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import numpy as np

from demur.arrays import Floats
from demur.errors import DemurError, errors_at, quoted
from demur.inputs.encoding import LARGEST_VALUE
from demur.policy import Decider
from demur.service.errors import Conflict
from demur.service.reviews.audits import Score
from demur.service.reviews.capture import key_text
from demur.service.reviews.cases import Case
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
        with errors_at(f"key {quoted(row.key)}"):
            outcome = _outcome(Case(store, row), "pipeline", "correct", values[row.key], None)
        outcomes.append((row, outcome))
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
    truth = case.layout.read_label(value, case.target_columns, case.row.audit or case.is_invalid)
    if (np.abs(truth) > LARGEST_VALUE).any():
        raise DemurError("the value is too large a number")
    if np.isnan(truth).all():
        raise DemurError("a correction needs a value")
    # What a reviewer saw and left alone stands in the answer, but is no label.
    merged = truth if case.row.audit else np.where(np.isnan(truth), predicted, truth)
    score = msgspec.json.encode(_score(case, truth)).decode() if case.row.audit else None
    return Outcome("corrected", reviewer, note, case.as_json(truth), case.as_json(merged), score)


def _score(case: Case, truth: Floats) -> Score:
    predicted, lower, upper = map(case.numbers, ("prediction", "lower", "upper"))
    inside = np.where(np.isnan(truth), np.nan, (lower <= truth) & (truth <= upper))
    policy, layout = case.manifest.policy, case.layout
    with np.errstate(all="ignore"):
        counts = np.sum(~np.isnan(truth), axis=0)
        covered, error = (np.nansum(part, axis=0) / counts for part in (inside, predicted - truth))
        missed = 1 - np.nanmean(inside)
        if policy is not None and policy.tolerance is not None:
            windows = layout.windows(case.input.review_windows(case.instance, case.image))
            guess, real = (values.reshape(1, *layout.axes, -1) for values in (predicted, truth))
            excess = Decider(policy).excess(guess, real, layout, windows)[0]
            missed = missed if np.isnan(excess) else excess > 1
    return Score(covered.tolist(), error.tolist(), float(missed))


def _is_storable(text: str) -> bool:
    return "\0" not in text and text.encode(errors="ignore").decode() == text
