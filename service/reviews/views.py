"""A case as the page shows it, and the value that its form sends back."""

import base64
import contextlib
import io
import json
import math
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from demur.arrays import Floats
from demur.errors import DemurError, quoted
from demur.inputs.columns import CategoryColumn, Column, NumberColumn
from demur.inputs.encoding import familiar_range
from demur.io.images import Photo, Window
from demur.outputs.ellipses import axes_of
from demur.outputs.layouts import Joints, Pixels
from demur.service.reviews.cases import Case, brief
from demur.text import summary

PICTURE_SIDE, SURROUNDINGS = 720, 1.15
LONGEST_CELL, MOST_EXTRAS = 400, 50


def shown(case: Case) -> dict[str, Any]:
    """While an audit is open, nothing here comes from the model's answer."""
    sites, told = case.manifest.sites, not (case.is_blind or case.is_invalid)
    calibration = case.manifest.calibration
    picture = _picture(case)
    return {
        "review": brief(case.row),
        "blind": case.is_blind,
        "told": told,
        "why": None if case.is_blind else _why(case),
        "level": calibration.level if calibration else None,
        "inputs": _inputs(case),
        "picture": picture,
        "target_names": case.targets,
        "targets": [] if sites else [_target(case, at, told) for at in range(len(case.targets))],
        "joints": _joints(case, sites, picture, told) if isinstance(sites, Joints) else [],
        "limbs": getattr(sites, "skeleton", ()),
        "maps": _maps(case, sites, told) if isinstance(sites, Pixels) else None,
        "value": _text(json.loads(case.row.value)) if case.row.value and not sites else None,
    }


def typed_value(case: Case, form: dict[str, str]) -> Any:
    """None if nothing was typed."""
    sites = case.manifest.sites
    if isinstance(sites, Pixels):
        return {"b64": form["map"]} if form.get("map") else None
    rows = []
    for site in range(sites.count if sites else 1):
        cells = [form.get(f"value-{site}-{at}", "").strip() for at in range(len(case.targets))]
        values = [t.column.read(cell) for t, cell in zip(case.manifest.targets, cells, strict=True)]
        for cell, value in zip(cells, values, strict=True):
            if cell and math.isnan(value):
                raise DemurError(f"{quoted(cell)} is not a number")
        rows.append([None if math.isnan(value) else value for value in values])
    if all(value is None for row in rows for value in row):
        return None
    return rows if sites else rows[0]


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
    noise, doubt = (np.nansum(case.numbers(part) ** 2) for part in ("aleatoric", "epistemic"))
    source = "Cases like it vary a lot" if noise > doubt else "It has seen few cases like it"
    return (
        "The model is too unsure of its answer"
        + f", above all for {cause}" * bool(cause)
        + f". {source}."
    )


def _inputs(case: Case) -> list[dict[str, Any]]:
    cells = case.cells()
    causes = (
        () if case.is_blind or case.answer["reason"] != "novel" else case.answer.get("cause") or ()
    )
    lines = []
    for column in case.manifest.columns:
        absent, cell = column.name not in cells, cells.pop(column.name, None)
        flag = "Not sent" if absent else _oddity(column, cell)
        flag = flag or ("Unusual beside the other inputs" if column.name in causes else "")
        seen = summary.column_words(column).removeprefix("number ").removeprefix("category: ")
        lines.append({"name": column.name, "value": _text(cell), "seen": seen, "flag": flag})
    if case.image is not None:
        cells.pop("box", None)
    extras = list(cells.items())[:MOST_EXTRAS]
    return lines + [
        {"name": n[:LONGEST_CELL], "value": _text(v), "seen": "", "flag": ""} for n, v in extras
    ]


def _oddity(column: Column, cell: Any) -> str:
    try:
        value = column.read(cell)
    except DemurError:
        return "Cannot be read"
    if math.isnan(value):
        return "" if column.optional else "Never missing in training"
    low, high = (
        (column.low, column.high) if isinstance(column, NumberColumn) else familiar_range(column)
    )
    if isinstance(column, CategoryColumn):
        return "Not seen in training" * (value > high)
    return "Below the training data" if value < low else "Above the training data" * (value > high)


def _text(cell: Any) -> str:
    text = (
        "missing"
        if cell is None
        else cell
        if isinstance(cell, str)
        else json.dumps(cell, ensure_ascii=False)
    )
    return text[:LONGEST_CELL] + "..." * (len(text) > LONGEST_CELL)


def _target(case: Case, at: int, told: bool) -> dict[str, Any]:
    if not told:
        return {"name": case.targets[at]}
    lower, prediction, upper = (case.numbers(n)[0, at] for n in ("lower", "prediction", "upper"))
    # Enough digits to tell the three apart, whatever their offset.
    digits = max(0, 2 - math.floor(math.log10(upper - lower))) if upper > lower else 2
    texts = {
        n: f"{v:,.{digits}f}"
        for n, v in zip(("lower", "prediction", "upper"), (lower, prediction, upper), strict=True)
    }
    share = (prediction - lower) / (upper - lower) if upper > lower else 0.5
    return {"name": case.targets[at], "share": share} | texts


def _picture(case: Case) -> dict[str, Any] | None:
    """Drawn afresh, so that no byte that a caller sent reaches the browser."""
    if case.image is None:
        return None
    with contextlib.suppress(DemurError):
        photo = Photo(case.image)
        width, height = photo.upright_size()
        window = Window(width / 2, height / 2, width / 2, height / 2)
        if isinstance(case.manifest.sites, Joints):
            with contextlib.suppress(DemurError):
                window = case.window().widened(SURROUNDINGS)
        x, y, across, down = window
        size = [max(1, round(PICTURE_SIDE * half / max(across, down))) for half in (down, across)]
        uri = _uri(Image.fromarray(photo.pixels(window, *size)))
        return {"uri": uri, "box": (x - across, y - down, 2 * across, 2 * down)}
    return None


def _joints(
    case: Case, sites: Joints, picture: dict[str, Any] | None, told: bool
) -> list[dict[str, Any]]:
    if not told:
        # They wait along the top edge until they are placed.
        left, top, side, _ = picture["box"] if picture else (0, 0, 1, 1)
        places = [
            (left + side * (at + 0.5) / sites.count, top + side / 30) for at in range(sites.count)
        ]
        return [
            {"name": n, "place": p, "ellipse": None}
            for n, p in zip(sites.names, places, strict=True)
        ]
    spread = np.hypot(*(np.nan_to_num(case.numbers(part)) for part in ("aleatoric", "epistemic")))
    matrices = [case.answer.get(f"{part}_covariance") for part in ("aleatoric", "epistemic")]
    shapes = axes_of(spread, None if None in matrices else np.add(*map(np.array, matrices)))
    shapes[:, :2] *= (case.manifest.calibration and case.manifest.calibration.ellipse_quantile) or 2
    rows = zip(sites.names, case.numbers("prediction").tolist(), shapes.tolist(), strict=True)
    return [{"name": name, "place": place, "ellipse": ellipse} for name, place, ellipse in rows]


def _maps(case: Case, sites: Pixels, told: bool) -> list[dict[str, Any]]:
    titles = {
        "prediction": "Prediction",
        "aleatoric": "Noise",
        "epistemic": "The model's own doubt",
    }
    fields = [field for field in titles if told and case.answer[field] is not None]
    return [{"title": titles[f]} | _coloured(case.numbers(f).reshape(sites.shape)) for f in fields]


def _coloured(values: Floats) -> dict[str, Any]:
    low, high = np.quantile(values, [0.01, 0.99])
    grey = Image.fromarray(
        (255 * np.clip((values - low) / (high - low or 1), 0, 1)).astype(np.uint8)
    )
    return {
        "uri": _uri(ImageOps.colorize(grey, "#2a1458", "#fde725", "#21918c")),
        "low": low,
        "high": high,
    }


def _uri(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "JPEG", quality=92)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
