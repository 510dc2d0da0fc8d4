"""What the review page shows of one case, and what it asks the reviewer to confirm."""

import json
from typing import Any

import numpy as np
from PIL import Image

from demur.arrays import Floats
from demur.io.images import data_uri
from demur.outputs.layouts import Arrays, ShownCase
from demur.outputs.units import Units
from demur.predictions import COVARIANCES, PER_TARGET
from demur.service.reviews.cases import Case, brief
from demur.service.reviews.database import Row
from demur.text.numbers import number

LONGEST_CELL, MOST_ECHOED = 400, 6
# In standard units: the range that stands in for the training range, where a file has none.
USUAL = 3.0


def page_values(case: Case) -> dict[str, Any]:
    """While an audit is open, nothing here comes from the model's answer."""
    revealed, calibration = not (case.is_blind or case.is_invalid), case.manifest.calibration
    given = {name: value for name, value in case.answer.items() if revealed and value is not None}
    answer: dict[str, np.ndarray] = {
        name: case.numbers(name) for name in PER_TARGET if name in given
    }
    answer |= {name: np.array(given[name]) for name in COVARIANCES if name in given}
    if "doubtful" in given:
        answer["doubtful"] = np.isin(case.layout.named_sites, given["doubtful"])
    causes = given.get("cause", ()) if given.get("reason") == "novel" else ()
    shown = _layout_view(case, answer, picture := _picture(case))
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
        "ranges": _ranges(case).tolist(),
        "is_range_exact": all(target.seen or target.transform for target in case.manifest.targets),
        "value": value_words(case.row),
        "saved": _label_fields(case, shown),
        "history": case.history(),
    } | shown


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
    size = case.input.image_size(case.image)
    return {"uri": data_uri(Image.fromarray(pixels)), "box": box, "size": size}


def exact(value: float) -> str:
    """As the page writes and reads a number, with all its digits."""
    return f"{value:,.12g}"


def value_words(row: Row) -> str:
    """A closed case's value, if it is short enough to read."""
    if row.value is None or row.value.count(",") >= MOST_ECHOED:
        return ""
    values = np.array(json.loads(row.value), float).ravel()
    show = exact if row.status == "corrected" else number
    return "; ".join("not given" if np.isnan(value) else show(value) for value in values)


def far_values(case: Case, value: Any) -> str:
    """Says which typed values are so far outside the training range that they may be slips."""
    if value is None or not _layout_view(case, {}, None)["targets"]:
        return ""
    ranges, typed = _ranges(case), np.array(value, float).ravel()
    # Half of an end's own size is far too: a price of 185 where the lowest was 15,000.
    margins = np.minimum(np.ptp(ranges, axis=1, keepdims=True) / 4, np.abs(ranges) / 2)
    lowest, highest = (ranges + margins * (-1, 1)).T
    return " ".join(
        f"{exact(typed[at])} is far outside the range of {case.targets[at]} in training, "
        f"{number(ranges[at, 0])} to {number(ranges[at, 1])}."
        for at in np.flatnonzero((typed < lowest) | (typed > highest))
    )


def _ranges(case: Case) -> Floats:
    """[targets, 2]"""
    targets = case.manifest.targets
    usual = Units(targets).restore(np.outer([-USUAL, USUAL], np.ones(len(targets)))).T
    known = (t.seen or (t.transform and (t.transform.low, t.transform.high)) for t in targets)
    return np.array([seen or guess for seen, guess in zip(known, usual, strict=True)])


def _layout_view(case: Case, answer: Arrays, picture: dict[str, Any] | None) -> dict[str, Any]:
    calibration, box = case.manifest.calibration, picture["box"] if picture else (0, 0, 1, 1)
    radius = (calibration and calibration.ellipse_quantile) or 2
    shown = case.layout.review_view(ShownCase(answer, case.targets, box, radius, case.label()))
    return {"targets": [], "joints": [], "maps": None} | shown


def _label_fields(case: Case, shown: dict[str, Any]) -> dict[str, str]:
    """A closed case's form, as it was sent."""
    label, fields = case.label(), {"note": case.row.note or ""}
    if label is not None and (shown["targets"] or shown["joints"]):
        for site, at in np.argwhere(~np.isnan(label)).tolist():
            fields[f"value-{site}-{at}"] = exact(label[site, at])
    return fields
