"""The figures of a comparison, labelled for people."""

from typing import Any

from demur.text.numbers import number
from demur.text.summary import aligned, percent

LABELS = {
    "mae": "MAE",
    "rmse": "RMSE",
    "mae_accepted": "MAE when accepted",
    "interval_score": "Interval score",
    "coverage": "Coverage",
    "deferred": "Share deferred",
    "risk": "Risk when accepted",
}
SHARES = "coverage", "deferred", "risk"
BASIS = {
    "held_out": "its own held-out rows",
    "backtest": "its backtest, where fits to earlier dates answered",
}


def change_words(name: str, figure: dict[str, Any]) -> str:
    return f"{_shown(name, figure['new'])} against {_shown(name, figure['old'])}"


def comparison_text(result: dict[str, Any]) -> str:
    old, new = (f"{result[side]['model']} {result[side]['version']}" for side in ("old", "new"))
    clusters = f", in {result['clusters']:,} groups or periods" * (
        result["clusters"] < result["rows"]
    )
    lines = [
        f"Old: {old}. New: {new}.",
        f"Measured on {result['rows']:,} rows that neither fitted{clusters}, "
        f"with {percent(result['level'])} intervals.",
    ]
    for side in ("old", "new"):
        if words := BASIS.get(result[side]["basis"]):
            lines.append(f"For the {side} model, these are {words}.")
    blocks = [lines, _table("", result, result)]
    for name, group in result.get("by", {}).items():
        blocks.append(_table(f"{name}, {group['rows']:,} rows", group, result))
    verdict = "may replace the old one." if result["passed"] else "may not replace the old one:"
    failures = [f"  {failure}" for failure in result["failures"]]
    blocks.append([*result["notes"], f"The new model {verdict}", *failures])
    return "\n\n".join("\n".join(block) for block in blocks)


def _table(title: str, figures: dict[str, Any], result: dict[str, Any]) -> list[str]:
    bounds = f"{percent(result['confidence'])} bounds"
    rows = [[title, "Old", "New", "Difference", bounds, "Margin", ""]]
    for name in (name for name in LABELS if name in figures):
        by_target = len(result["targets"]) > 1 and name not in ("deferred", "risk")
        for target, figure in figures[name].items() if by_target else [(None, figures[name])]:
            old, new, margin = (_shown(name, figure[key]) for key in ("old", "new", "margin"))
            gap, low, high = (_signed(name, figure[key]) for key in ("difference", "low", "high"))
            label = LABELS[name] + f", {target}" * by_target
            rows.append(
                [label, old, new, gap, f"{low} to {high}", margin, "worse" * figure["worse"]]
            )
    return aligned(rows)


def _shown(name: str, value: float | None) -> str:
    return percent(value) if name in SHARES else number(value)


def _signed(name: str, value: float | None) -> str:
    return "+" * (value is not None and value > 0) + _shown(name, value)
