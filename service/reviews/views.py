"""A case as the page shows it, and the value that its form sends back."""

import json
from typing import Any

import numpy as np
from PIL import Image

from demur.io.images import data_uri
from demur.outputs.layouts import ShownCase
from demur.predictions import COVARIANCES, PER_TARGET
from demur.service.reviews.cases import Case, brief

LONGEST_CELL = 400


def shown(case: Case) -> dict[str, Any]:
    """While an audit is open, nothing here comes from the model's answer."""
    told, calibration = not (case.is_blind or case.is_invalid), case.manifest.calibration
    given = {name: value for name, value in case.answer.items() if told and value is not None}
    answer = {name: case.numbers(name) for name in PER_TARGET if name in given}
    answer |= {name: np.array(given[name]) for name in COVARIANCES if name in given}
    causes = given.get("cause", ()) if given.get("reason") == "novel" else ()
    picture, radius = _picture(case), (calibration and calibration.ellipse_quantile) or 2
    box = picture["box"] if picture else (0, 0, 1, 1)
    return {
        "review": brief(case.row),
        "blind": case.is_blind,
        "told": told,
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
    reason, cause = case.answer["reason"], ", ".join(case.answer.get("cause") or ())
    if reason == "invalid":
        return f"The model could not read this case, so it has no answer: {case.answer['detail']}."
    if reason == "novel":
        return (
            "This case is unlike those that the model learnt from"
            + f", above all in {cause}" * bool(cause)
            + ". Its answer may be far off."
        )
    if reason is None:
        return "The model accepted this case. It was picked at random, as a check."
    aleatoric, epistemic = (
        np.nansum(case.numbers(part) ** 2) for part in ("aleatoric", "epistemic")
    )
    source = (
        "Cases like it vary a lot" if aleatoric > epistemic else "It has seen few cases like it"
    )
    return (
        "The model is too unsure of its answer"
        + f", above all for {cause}" * bool(cause)
        + f". {source}."
    )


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
