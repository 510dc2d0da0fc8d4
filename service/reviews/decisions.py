"""Checks a reviewer's decision against its case, and stores, amends or undoes it."""

from typing import Any, Literal

import msgspec
import numpy as np

from demur.arrays import Floats
from demur.errors import DemurError, quoted
from demur.inputs.encoding import LARGEST_VALUE
from demur.manifest import Manifest
from demur.policy import Decider
from demur.service.errors import Conflict
from demur.service.outcomes.recording import outcomes_of, replace_outcomes
from demur.service.reviews.audits import Score
from demur.service.reviews.capture import audit_key
from demur.service.reviews.cases import Case
from demur.service.reviews.database import Row
from demur.service.reviews.store import PIPELINE, Resolution, Store

Decision = Literal["accept", "correct", "reject"]
LONGEST_NAME, LONGEST_NOTE = 100, 2_000


def reviewer_name(text: str) -> str:
    name = " ".join(text.split())
    if not (0 < len(name) <= LONGEST_NAME and _is_storable(name)):
        raise DemurError(f"the reviewer's name must be 1 to {LONGEST_NAME} characters")
    if name == PIPELINE:
        raise DemurError(
            f"the name {PIPELINE} marks real values; choose another, or send to /v1/reviews/labels"
        )
    return name


def decide(
    store: Store,
    identifier: str,
    reviewer: str,
    decision: Decision,
    value: Any = None,
    note: str | None = None,
    amend: bool = False,
) -> Case:
    """Sending the same decision again changes nothing, so it is safe to retry.

    To `amend` is to replace the reviewer's own decision.
    """
    case, reviewer = Case(store, store.get(identifier)), reviewer_name(reviewer)
    if note is not None and not (len(note) <= LONGEST_NOTE and _is_storable(note)):
        raise DemurError(f"a note is plain text of at most {LONGEST_NOTE:,} characters")
    resolution = _resolution(case, reviewer, decision, value, note or None)
    is_new = (case.row.status, case.row.value, case.row.note) != (
        resolution.status,
        resolution.value,
        resolution.note,
    )
    row = _apply(store, case, resolution, amend and is_new and case.row.decided is not None)
    if row.decided is None:
        raise Conflict(f"{quoted(row.reviewer)} holds this case; claim another")
    if (row.status, row.reviewer, row.value) != (resolution.status, reviewer, resolution.value):
        hint = "; to change your own decision, amend it" * (row.reviewer == reviewer)
        raise Conflict(f"this case was already {row.status} by {quoted(row.reviewer)}{hint}")
    return Case(store, row)


def undo(store: Store, identifier: str, reviewer: str) -> Case:
    """Takes back the reviewer's own decision, so that the case is open again."""
    case = Case(store, store.get(identifier))
    row = _apply(store, case, Resolution("open", reviewer_name(reviewer)), replaces=True)
    if row.decided is not None:
        raise Conflict(
            f"this case was {row.status} by {quoted(row.reviewer)}, so you cannot undo it"
        )
    return Case(store, row)


def _apply(store: Store, case: Case, resolution: Resolution, replaces: bool) -> Row:
    """An audit's value is an outcome too, until a real value takes its place."""
    model, version, identifier = case.row.model, case.row.version, case.row.id
    kept, estimates = [], []
    if case.row.audit:
        found = store.outcomes.with_keys(model, [case.row.key or audit_key(identifier)])
        kept = [row for row in found if row.audit and row.version == version and not row.labelled]
    if kept and resolution.label is not None:
        truth = np.array(msgspec.json.decode(resolution.label), float).reshape(
            -1, len(case.targets)
        )
        estimates = outcomes_of(store, model, [(row, truth) for row in kept], real=False)[version]
    # Nothing is read after the commit, so no failure can be reported for a stored decision.
    with store.deciding(1) as transaction:
        if (
            store.resolve(transaction, [(case.row, resolution)], "own" if replaces else "free")
            and kept
        ):
            numbers = [row.number for row in kept]
            replace_outcomes(store, transaction, (model, version), numbers, estimates)
        return store.get(identifier, transaction)


def read_label(manifest: Manifest, value: Any, complete: bool) -> Floats:
    truth = manifest.layout.read_label(value, [t.column for t in manifest.targets], complete)
    if not (sizes := np.abs(truth[~np.isnan(truth)])).size:
        raise DemurError("it needs a value")
    if sizes.max() > LARGEST_VALUE:
        raise DemurError("the value is too large a number")
    return truth


def correction(case: Case, reviewer: str, truth: Floats, note: str | None = None) -> Resolution:
    # What a reviewer saw and left alone stands in the answer, but is no label.
    merged = (
        truth if case.row.audit else np.where(np.isnan(truth), case.numbers("prediction"), truth)
    )
    score = msgspec.json.encode(_score(case, truth)).decode() if case.row.audit else None
    return Resolution("corrected", reviewer, note, case.as_json(truth), case.as_json(merged), score)


def _resolution(
    case: Case, reviewer: str, decision: Decision, value: Any, note: str | None
) -> Resolution:
    if decision != "correct" and value is not None:
        raise DemurError(
            f"a value was given with {decision}; correct the case, or leave the value out"
        )
    if decision == "reject":
        return Resolution("rejected", reviewer, note)
    if decision == "accept":
        if case.row.audit or case.is_invalid:
            why = "an audit needs a real value" if case.row.audit else "it has no prediction"
            raise DemurError(f"this case cannot be accepted: {why}; correct or reject it")
        return Resolution(
            "accepted", reviewer, note, value=case.as_json(case.numbers("prediction"))
        )
    if value is None:
        raise DemurError("a correction needs a value")
    truth = read_label(case.manifest, value, case.row.audit or case.is_invalid)
    if (size := case.input.image_size(case.image)) is not None:
        case.layout.check_fits_image(value, size)
    return correction(case, reviewer, truth, note)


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
