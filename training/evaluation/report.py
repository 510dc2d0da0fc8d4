"""One page from which someone who is no statistician can choose a threshold."""

from typing import Any

import polars as pl

from demur.arrays import Floats
from demur.io.files import PathLike
from demur.model import Model
from demur.text import pages, summary
from demur.training.evaluation import metrics, plots, text
from demur.training.tasks import layout_plots
from demur.training.tasks.base import Task

WORST_CASES, FEW_ROWS = 10, 200


def write_report(
    path: PathLike,
    model: Model,
    table: Task,
    compared: pl.DataFrame,
    figures: dict[str, Any],
    spreads: dict[str, tuple[Floats, Floats]] | None,
) -> None:
    by_target = metrics.by_target(compared).items()
    entropies = {name: pair for name, pair in (spreads or {}).items() if name != "novelty"}
    pages.write_page(
        path,
        "demur.training.evaluation",
        "report.html",
        figures=figures,
        method=summary.method_line(model.manifest),
        policy=" ".join(
            [
                *summary.split_lines(model.manifest),
                summary.policy_line(model.manifest),
                *summary.leakage_lines(model.manifest),
            ]
        ),
        overall=text.overall_lines(figures),
        few_rows=figures["rows"] < FEW_ROWS,
        targets=[_target(name, lines, table, figures) for name, lines in by_target if len(lines)],
        sites=layout_plots.report_section(model.manifest.layout, model, table, compared, figures),
        score_table=text.score_table(figures),
        ood_table=text.ood_table(figures) if spreads else None,
        entropy_plots={name: plots.entropy(*pair) for name, pair in entropies.items()},
    )


def _target(name: str, lines: pl.DataFrame, table: Task, figures: dict[str, Any]) -> dict[str, Any]:
    scores = text.of_target(figures, name)
    errors = lines.with_columns(error=(pl.col("prediction") - pl.col("truth")).abs())
    worst = errors.filter(pl.col("code") == 0).sort("error", descending=True)
    worst = worst.unique("row", keep="first", maintain_order=True).head(WORST_CASES)
    shares = [abs(point["deferred"] - figures["deferred"]) for point in scores["cut_off"]]
    return {
        "name": name,
        "scores": scores,
        "warning": summary.caution(scores),
        "nearest": shares.index(min(shares)),
        "cut_off_plot": plots.cut_off(scores["cut_off"], figures["deferred"]),
        "calibration_plot": plots.calibration(lines),
        "scatter_plot": plots.predicted_against_true(lines),
        "worst": [
            case | {"number": table.numbers[case["row"]], "inputs": table.case(case["row"])}
            for case in worst.to_dicts()
        ],
        "group_table": text.group_table(figures, name) if "by" in figures else None,
    }
