"""The part of the report where a policy is chosen: its controls, and the words for each choice."""

from typing import Any

from demur.arrays import Floats
from demur.errors import DemurError
from demur.model import Model
from demur.outputs.postprocess import Outputs
from demur.text.numbers import number
from demur.text.summary import percent
from demur.training.evaluation.choices import Choice, budget_is_relative, choices
from demur.training.evaluation.command import Command
from demur.training.options import DEFAULT_RISK, EvaluateOptions
from demur.training.tasks.base import Task

KINDS = {
    "budget": "A workload",
    "relative": "A tolerance in percent",
    "absolute": "A tolerance in the target's units",
}
TARGETS_SHOWN = 5


def chooser(
    options: EvaluateOptions,
    model: Model,
    table: Task,
    answered: tuple[Outputs, Floats] | None,
    deferred: float,
) -> dict[str, Any]:
    try:
        offered = choices(model, table, answered)
    except DemurError as error:
        return {"refusal": str(error)}
    command, own = Command(options, model), model.policy
    risk, kinds = own.risk or DEFAULT_RISK, {choice.kind for choice in offered}

    def distance(choice: Choice) -> tuple[bool, bool, float]:
        """Each slider starts at the model's own policy, or else near the present workload."""
        is_own = (choice.budget, choice.tolerance) == (own.review_budget, own.tolerance)
        return not is_own, bool(choice.refusal), abs(choice.workload - deferred)

    starts = {
        kind: min((c for c in offered if c.kind == kind and c.risk in (None, risk)), key=distance)
        for kind in kinds
    }
    kind = next((k for k, c in starts.items() if c.tolerance == own.tolerance), "budget")
    return {
        "refusal": None,
        "kinds": {kind: words for kind, words in KINDS.items() if kind in kinds},
        "risks": sorted({choice.risk for choice in offered if choice.risk}),
        "start": {"kind": kind, "risk": str(risk)} | {k: starts[k].step for k in sorted(kinds)},
        "command": command,
        "has_new_groups": own.new_group_threshold is not None,
        "rows": offered[0].rows,
        "choices": [_shown(choice, model, command) for choice in offered],
    }


def _shown(choice: Choice, model: Model, command: Command) -> dict[str, Any]:
    if choice.tolerance:
        amount = model.manifest.layout.tolerance_words(choice.tolerance, model.targets)
        missed = choice.missed / choice.judged if choice.judged else None
        figures = [(percent(missed), "of the accepted answers miss the tolerance")]
    else:
        amount, figures = f"{percent(choice.budget)} of cases", []
        terms = zip(model.targets, budget_is_relative(model.manifest), *choice.errors, strict=True)
        for name, relative, total, count in list(terms)[:TARGETS_SHOWN]:
            shown = (percent if relative else number)(total / count if count else None)
            figures.append((shown, f"average {'relative ' * relative}error of accepted {name}"))
    workload = percent(choice.workload), "of cases go to a person"
    return vars(choice) | {
        "amount": amount,
        "figures": [workload, *figures],
        "command": command.of(choice),
    }
