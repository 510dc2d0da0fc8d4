"""One page from which someone who is no statistician can choose a threshold."""

from typing import Any

import numpy as np
import polars as pl

from demur.arrays import Floats
from demur.io.files import PathLike
from demur.model import Model
from demur.text import pages, summary
from demur.training.evaluation import metrics, plots, text
from demur.training.tasks import layout_plots
from demur.training.tasks.base import Task

WORST_CASES, FEW_ROWS = 10, 200
IN_UNITS = "in the target's units"


def write_report(
    path: PathLike,
    model: Model,
    table: Task,
    compared: pl.DataFrame,
    figures: dict[str, Any],
    spreads: dict[str, tuple[Floats, Floats]] | None,
    chooser: dict[str, Any],
) -> None:
    by_target = {name: lines for name, lines in metrics.by_target(compared).items() if len(lines)}
    risk, rows = model.policy.risk, _cases(pl.concat(by_target.values()))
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
        chooser=chooser,
        misses_plot=risk and plots.misses(rows, figures["deferred"], risk),
        has_sites=bool(model.manifest.layout.shape),
        targets=[_target(name, lines, model, table, figures) for name, lines in by_target.items()],
        sites=layout_plots.report_section(model.manifest.layout, model, table, compared, figures),
        score_table=text.score_table(figures),
        ood_table=text.ood_table(figures) if spreads else None,
        entropy_plots={name: plots.entropy(*pair) for name, pair in entropies.items()},
    )


def _target(
    name: str, lines: pl.DataFrame, model: Model, table: Task, figures: dict[str, Any]
) -> dict[str, Any]:
    scores, at, layout = (
        text.of_target(figures, name),
        model.targets.index(name),
        model.manifest.layout,
    )
    relative, tolerance = name in figures["relative_targets"], model.policy.tolerance
    whole = "the person's box" if "box" in lines.columns else "the true value"
    words = f"as a share of {whole}" if relative else IN_UNITS
    terms = plots.Terms(relative, words, tolerance[at].amount if tolerance else None)
    cases = _cases(lines).with_columns(off=_share() if relative else "case_error")
    worst = cases.filter(code=0).sort("off", "row", descending=[True, False]).head(WORST_CASES)
    if layout.shape:
        # A tolerance holds for the mean over the sites, and not for each point.
        points = lines.clear(), plots.Terms(relative and "box" not in lines.columns, words, None)
    else:
        points = worst, terms
    # A joint's axes have one error together, which the first of them shows.
    curves = [(cases, terms)] * (at < layout.size(np.zeros(len(model.targets))).size)
    transform = model.manifest.targets[at].transform
    if model.policy.kind == "budget" and transform and transform.power:
        # A root's errors lie between the two kinds, and either curve alone may be flat.
        curves.append((cases.with_columns(off="case_error"), plots.Terms(False, IN_UNITS, None)))
    return {
        "name": name,
        "scores": scores,
        "warning": summary.caution(scores),
        "relative_averages": text.is_relative(figures, name),
        "terms": terms,
        "cut_off_plots": {t.words: plots.cut_off(c, figures["deferred"], t) for c, t in curves},
        "calibration_plot": plots.calibration(lines),
        "scatter_plot": plots.predicted_against_true(lines, *points),
        "worst": [
            case | {"number": table.numbers[case["row"]], "inputs": table.case(case["row"])}
            for case in worst.to_dicts()
        ],
        "group_table": text.group_table(figures, name) if "by" in figures else None,
    }


def _cases(lines: pl.DataFrame) -> pl.DataFrame:
    return lines.unique("row", keep="first", maintain_order=True)


def _share() -> pl.Expr:
    """No error is a share of 0, so such a true value counts as the smallest of the others."""
    share, sizes = pl.col("case_share"), pl.col("truth").abs()
    smallest = sizes.filter(sizes > 0).min().fill_null(1)
    return pl.when(share.is_finite()).then(share).otherwise(pl.col("case_error") / smallest)
