"""The figures of an evaluation, labelled for people."""

from collections.abc import Callable
from typing import Any

from demur.text.numbers import number
from demur.text.summary import aligned, caution, joints_line, percent

Figures = dict[str, Any]
Row = list[str]

LABELS: dict[str, tuple[str, Callable[[float | None], str]]] = {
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
    names += ("rmse_of_mean", "share_at_median")
    return figures | {name: figures[name][target] for name in names if several and name in figures}


def score_table(figures: Figures) -> list[Row]:
    targets = [of_target(figures, target) for target in figures["targets"]]
    rows = [
        [label, *(show(scores[key]) for scores in targets)] for key, (label, show) in LABELS.items()
    ]
    return [["", *figures["targets"]], *rows]


def group_table(figures: Figures, target: str) -> list[Row]:
    keys = ("rmse", "mae", "nll", "coverage", "interval_width")
    title = "Group" if len(figures["targets"]) == 1 else f"Group, for {target}"
    rows = [[title, "Rows", "Deferred", *(LABELS[key][0] for key in keys)]]
    for name, group in figures["by"].items():
        shown = (LABELS[key][1](of_target(group, target)[key]) for key in keys)
        rows.append([name, f"{group['rows']:,}", percent(group["deferred"]), *shown])
    return rows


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
        scores = of_target(figures, target)
        curve = [
            [percent(p["deferred"]), number(p["rmse"]), number(p["mae"])] for p in scores["cut_off"]
        ]
        blocks.append(aligned([["Share deferred", f"RMSE of accepted {target}", "MAE"], *curve]))
        if words := caution(scores):
            blocks.append([f"{target}: {words}"])
        if "by" in figures:
            blocks.append(aligned(group_table(figures, target)))
    if "ood" in figures:
        ood = figures["ood"]
        title = f"Of {ood['rows']:,} unusual rows, {percent(ood['deferred'])} were deferred."
        blocks.append([title, *aligned(ood_table(figures))])
    return "\n\n".join("\n".join(block) for block in blocks)
