"""The figures of an evaluation, labelled for people."""

from collections.abc import Callable
from typing import Any

from demur.text.numbers import number
from demur.text.summary import aligned, caution, joints_line, percent

Figures = dict[str, Any]
Row = list[str]
Show = Callable[[float | None], str]

LABELS: dict[str, tuple[str, Show]] = {
    "rmse": ("RMSE", number),
    "rmse_of_constant": ("  of the best constant", number),
    "rmse_accepted": ("  when accepted", number),
    "rmse_deferred": ("  when deferred", number),
    "mae": ("MAE", number),
    "nll": ("NLL", number),
    "crps": ("CRPS", number),
    "coverage": ("Coverage", percent),
    "coverage_accepted": ("  when accepted", percent),
    "interval_width": ("Interval width", number),
    "interval_score": ("Interval score", number),
    "calibration_error": ("Calibration error", number),
    "calibration_error_before": ("  before recalibration", number),
    "spearman_uncertainty": ("Spearman, error with total", number),
    "spearman_aleatoric": ("  with aleatoric", number),
    "spearman_epistemic": ("  with epistemic", number),
}
# What groups are judged by, and the words for the worst of them.
JUDGED: dict[str, tuple[str, Show, str]] = {
    "risk_accepted": ("Accepted, missed", percent, "worst risk"),
    "relative_error_accepted": ("Accepted, rel. error", percent, "worst error"),
    "mae_accepted": ("Accepted, MAE", number, "worst error"),
    "coverage": ("Coverage", percent, "worst coverage"),
}
# With fewer rows, a 90% coverage is unsure by more than 10 points either way.
FEWEST_IN_A_GROUP = 30
SPEARMANS = {
    "spearman_uncertainty": "Spearman: total",
    "spearman_aleatoric": "aleatoric",
    "spearman_epistemic": "epistemic",
}
BASIS = {
    "new": "rows that the model had not seen",
    "held_out": "held-out rows of this data, each scored with a calibration made without it",
    "backtest": "rows of a backtest, each answered by a fit to earlier dates",
}


def of_target(figures: Figures, target: str) -> Figures:
    """The figures with each per-target one reduced to this target's."""
    several = isinstance(figures["rmse"], dict)
    names = (*LABELS, "mae_of_constant", "mae_accepted", "mae_deferred", "cut_off")
    names += (
        "rmse_of_mean",
        "share_at_median",
        "relative_error_accepted",
        "relative_error_deferred",
    )
    return figures | {name: figures[name][target] for name in names if several and name in figures}


def score_table(figures: Figures) -> list[Row]:
    targets = [of_target(figures, target) for target in figures["targets"]]
    rows = [
        [label, *(show(scores[key]) for scores in targets)] for key, (label, show) in LABELS.items()
    ]
    return [["", *figures["targets"]], *rows]


def is_relative(figures: Figures, target: str) -> bool:
    """Whether the target's averages are given as relative errors."""
    return target in figures["relative_targets"] and "relative_error_accepted" in figures


def group_table(figures: Figures, target: str) -> list[Row]:
    """The last column marks the worst groups, and those that are too small to judge."""
    error = "relative_error_accepted" if is_relative(figures, target) else "mae_accepted"
    keys = ["risk_accepted"] * ("risk_accepted" in figures) + [error, "coverage"]
    columns = {key: JUDGED[key][:2] for key in keys}
    columns |= {key: LABELS[key] for key in ("rmse", "mae", "nll", "interval_width")}
    groups = {name: of_target(group, target) for name, group in figures["by"].items()}
    notes = _group_notes(groups, keys)
    title = "Group" if len(figures["targets"]) == 1 else f"Group, for {target}"
    rows = [[title, "Rows", "Deferred", *(label for label, _ in columns.values()), "Note"]]
    for name, group in groups.items():
        shown = (show(group[key]) for key, (_, show) in columns.items())
        counts = f"{group['rows']:,}", percent(group["deferred"])
        rows.append([name, *counts, *shown, ", ".join(notes[name])])
    return rows


def _group_notes(groups: dict[str, Figures], keys: list[str]) -> dict[str, list[str]]:
    accepted = {name: round(g["rows"] * (1 - g["deferred"])) for name, g in groups.items()}
    notes: dict[str, list[str]] = {name: [] for name in groups}
    for key in keys:
        # Coverage counts every row, and the others only the accepted ones.
        of_all = key == "coverage"
        badness = {
            name: -group[key] if of_all else group[key]
            for name, group in groups.items()
            if (group["rows"] if of_all else accepted[name]) >= FEWEST_IN_A_GROUP
            and group[key] is not None
        }
        if len(set(badness.values())) > 1:
            notes[max(badness, key=badness.__getitem__)].append(JUDGED[key][2])
    for name, group in groups.items():
        if accepted[name] < FEWEST_IN_A_GROUP:
            which = "accepted " * (group["rows"] >= FEWEST_IN_A_GROUP)
            notes[name].append(f"too few {which}rows to judge")
    return notes


def cut_off_table(figures: Figures, target: str) -> list[Row]:
    columns = {"rmse": (f"RMSE of accepted {target}", number), "mae": LABELS["mae"]}
    if is_relative(figures, target):
        columns["relative_error"] = "Relative error", percent
    if "risk_accepted" in figures:
        columns["risk"] = "Missed", percent
    rows = [
        [percent(point["deferred"]), *(show(point[key]) for key, (_, show) in columns.items())]
        for point in of_target(figures, target)["cut_off"]
    ]
    return [["Share deferred", *(label for label, _ in columns.values())], *rows]


def ood_table(figures: Figures) -> list[Row]:
    rows = [["", "AUROC", "Median entropy, ordinary", "unusual"]]
    for name, auroc in figures["ood"]["auroc"].items():
        entropy = figures["ood"]["entropy"].get(name, {})
        rows.append([name, number(auroc), *(number(entropy.get(k)) for k in ("ordinary", "ood"))])
    return rows


def part_table(figures: Figures) -> list[Row]:
    parts = figures["calibration_by_part"].items()
    rows = [[name, number(scores["before"]), number(scores["after"])] for name, scores in parts]
    return [["Calibration error, alone", "Raw", "Recalibrated"], *rows]


def joint_table(figures: Figures) -> list[Row]:
    kinds = [name for name in SPEARMANS if name in figures["joint_mean"]]
    rows = [["Joint", "PCK@0.2", "MPJPE", *(SPEARMANS[kind] for kind in kinds)]]
    for name, scores in [*figures["joints"].items(), ("all", figures | figures["joint_mean"])]:
        spearmans = ("-" if scores[kind] is None else f"{scores[kind]:.2f}" for kind in kinds)
        rows.append([name, percent(scores["pck"]), number(scores["mpjpe"]), *spearmans])
    return rows


def pixel_table(figures: Figures) -> list[Row]:
    curve = figures["pixel_cut_off"]
    rows = [[percent(point["removed"]), number(point["uncertainty"])] for point in curve]
    return [["Most uncertain pixels removed", "RMSE"], *rows]


def overall_lines(figures: Figures) -> list[str]:
    reasons = [f"{percent(n)} {why}" for why, n in figures["deferred_by_reason"].items() if n]
    why = f" ({', '.join(reasons)})" if reasons else ""
    lines = [
        f"Measured on {figures['rows']:,} {BASIS[figures['basis']]}.",
        f"Deferred: {percent(figures['deferred'])}{why}.",
    ]
    if "risk_accepted" in figures:
        missed = percent(figures["risk_accepted"])
        lines.append(f"Accepted answers outside the tolerance: {missed}.")
    if "pck" in figures:
        lines.append(f"{joints_line(figures)}.")
    if "joint_nll" in figures:
        inside = percent(figures["ellipse_coverage"])
        lines.append(f"Joint NLL: {number(figures['joint_nll'])}. Inside the ellipse: {inside}.")
    return lines


def figures_text(figures: Figures) -> str:
    blocks = [overall_lines(figures), aligned(score_table(figures))]
    if "calibration_by_part" in figures:
        by_site = joint_table if "joints" in figures else pixel_table
        blocks += [aligned(part_table(figures)), aligned(by_site(figures))]
    for target in figures["targets"]:
        blocks.append(aligned(cut_off_table(figures, target)))
        if words := caution(of_target(figures, target)):
            blocks.append([f"{target}: {words}"])
        if "by" in figures:
            blocks.append(aligned(group_table(figures, target)))
    if "ood" in figures:
        ood = figures["ood"]
        title = f"Of {ood['rows']:,} unusual rows, {percent(ood['deferred'])} were deferred."
        blocks.append([title, *aligned(ood_table(figures))])
    return "\n\n".join("\n".join(block) for block in blocks)
