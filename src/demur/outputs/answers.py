"""Puts estimates and decisions together, and says what caused each deferral."""

import itertools
from collections.abc import Sequence

import numpy as np

from demur.arrays import Codes, Flags
from demur.inputs.base import GRAPH_INPUT
from demur.manifest import Calibration, Policy, Target
from demur.outputs.drivers import Explainer
from demur.outputs.postprocess import Estimate, Outputs, Postprocessor
from demur.policy import INVALID, NOVEL, UNCERTAIN, Decider
from demur.predictions import NUMBERS, Predictions

# An input is named as a cause when its score is unusual, and this close to the row's highest.
UNUSUAL, STANDS_OUT = 1.2, 0.8
# The date is named once the time since training has added this share to the variance.
AGED = 0.25


class Answerer:
    def __init__(
        self,
        targets: Sequence[Target],
        calibration: Calibration,
        policy: Policy,
        columns: Sequence[str] = (),
        novelty_names: Sequence[str] = (),
    ) -> None:
        """`novelty_names` names the column behind each of the graph's per-input novelty scores."""
        self.postprocessor = Postprocessor(targets, calibration)
        self.decider = Decider(policy)
        self._targets = [target.name for target in targets]
        self._columns, self._novelty_names = columns, novelty_names
        self._explainer = None if policy.drivers is None else Explainer(policy.drivers)
        # A budget ranks rows without regard to their age, so there it is never the reason.
        self._date = policy.drivers.date if policy.drivers and policy.kind != "budget" else None
        self._rate = calibration.drift_rate
        self._certified = policy.status == "certified"
        limits = calibration.doubtful_above
        self._doubtful_above = None if limits is None else np.array(limits)

    def decide(self, outputs: Outputs) -> tuple[Estimate, Codes, Flags, dict[int, str]]:
        """The numbers and decisions behind an answer. Evaluation measures these."""
        estimate = self.postprocessor.estimate(outputs)
        codes, over = self.decider.decide(estimate)
        return estimate, codes, over, _void_invalid(outputs, estimate, codes)

    def answer(self, outputs: Outputs) -> Predictions:
        estimate, codes, over, details = self.decide(outputs)
        causes = self._causes(outputs, estimate, codes, over) if np.count_nonzero(codes) else {}
        if outputs.unseen_cells is not None and np.count_nonzero(outputs.unseen_cells):
            self._name_unseen(outputs.unseen_cells, codes, causes)
        shape = (len(codes), *outputs.layout.answer_shape(len(self._targets)))
        result = Predictions(
            self._targets,
            estimate.prediction.reshape(shape),
            None if estimate.aleatoric is None else estimate.aleatoric.reshape(shape),
            None if estimate.epistemic is None else estimate.epistemic.reshape(shape),
            estimate.lower.reshape(shape),
            estimate.upper.reshape(shape),
            estimate.novelty,
            estimate.aleatoric_covariance,
            estimate.epistemic_covariance,
            codes,
            causes,
            details,
            self._certified,
            outputs.layout,
            None if estimate.mean is None else estimate.mean.reshape(shape),
            estimate.distribution,
            scores=estimate.scores,
        )
        if self._doubtful_above is not None:
            scores = np.asarray(outputs.layout.site_scores(estimate.standard_uncertainty))
            result.doubtful = (scores > self._doubtful_above) | (codes == INVALID)[:, None]
        return result

    def _name_unseen(self, cells: Flags, codes: Codes, causes: dict[int, list[str]]) -> None:
        """An accepted answer names them too, since they are why it is wide."""
        for row, at in zip(*(axis.tolist() for axis in cells.nonzero()), strict=True):
            if codes[row] != INVALID and self._columns[at] not in causes.setdefault(row, []):
                causes[row].append(self._columns[at])

    def _causes(
        self, outputs: Outputs, estimate: Estimate, codes: Codes, over: Flags
    ) -> dict[int, list[str]]:
        causes = outputs.layout.causes(estimate, self._targets, over, codes == UNCERTAIN)
        if self._explainer is not None and outputs.inputs is not None:
            (uncertain,) = (codes == UNCERTAIN).nonzero()
            for row, names in self._explainer.names(outputs.inputs[GRAPH_INPUT], uncertain):
                causes[row] = causes.get(row, []) + names
            if self._date is not None and outputs.horizon is not None:
                for row in uncertain[outputs.horizon[uncertain] * self._rate > AGED].tolist():
                    causes[row] = list(dict.fromkeys([*causes[row], self._date]))
        (novel,) = (codes == NOVEL).nonzero()
        if len(novel) and outputs.input_novelty is not None:
            scores = outputs.input_novelty[novel]
            flagged = scores >= np.maximum(STANDS_OUT * scores.max(axis=1, keepdims=True), UNUSUAL)
            for row, flags in zip(novel.tolist(), flagged.tolist(), strict=True):
                if names := list(dict.fromkeys(itertools.compress(self._novelty_names, flags))):
                    causes[row] = names
        if len(novel) and outputs.novel_cells is not None:
            for row, flags in zip(novel.tolist(), outputs.novel_cells[novel].tolist(), strict=True):
                if names := list(itertools.compress(self._columns, flags)):
                    causes[row] = names
        for row, problem in outputs.problems.items():
            if problem.column is not None:
                causes[row] = [problem.column]
        return causes


def _void_invalid(outputs: Outputs, estimate: Estimate, codes: Codes) -> dict[int, str]:
    """Leaves no number in a row that could not be read or computed, and returns why."""
    details = {row: str(problem) for row, problem in outputs.problems.items()}
    sums = estimate.prediction + estimate.uncertainty
    finite = np.isfinite(sums + outputs.layout.per_site(outputs.novelty[:, None].astype(float)))
    if np.count_nonzero(finite) < finite.size:
        failed = np.flatnonzero(~finite.reshape(len(codes), -1).all(axis=1)).tolist()
        details = dict.fromkeys(failed, "the model's output is not finite") | details
    if details:
        rows = list(details)
        codes[rows] = INVALID
        for name in (*NUMBERS, "mean"):
            if (values := getattr(estimate, name)) is not None:
                values[rows] = np.nan
    return details
