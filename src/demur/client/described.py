"""A served model, as far as a client knows it."""

from typing import Any

import numpy as np
from pydantic import model_validator

from demur.inputs.columns import Record
from demur.manifest import AnyInput, AnyLayout, Target, from_format_1
from demur.methods import METHODS
from demur.outputs.layouts import Numbers
from demur.policy import INVALID, REASONS
from demur.predictions import COVARIANCES, PER_TARGET, Answer, Predictions
from demur.query import Query


class Described(Record):
    """What the service says of its model."""

    name: str
    version: str
    method: str
    multivariate: bool
    input: AnyInput
    layout: AnyLayout
    targets: list[Target]
    bytes_per_instance: int
    max_instances: int
    max_body_bytes: int
    reviews: bool
    packed: bool = False
    """It takes the format of `packed.py`. An older service takes only JSON."""
    lists_doubtful: bool

    @model_validator(mode="before")
    @classmethod
    def _with_input_and_layout(cls, described: Any) -> Any:
        limits = (described["calibration"] or {}).get("doubtful_above")
        return from_format_1(described) | {"lists_doubtful": limits is not None}

    @property
    def parts(self) -> tuple[str, ...]:
        return METHODS.get(self.method, METHODS["der"]).parts

    @property
    def target_names(self) -> list[str]:
        return [target.name for target in self.targets]


def unanswered(why: str, count: int, model: Described | None, query: Query | None) -> Predictions:
    answer = Answer(None, None, None, None, None, None, True, "invalid", detail=why)
    return gathered([answer] * count, model, query, None, False)


def gathered(
    answers: list[Answer],
    model: Described | None,
    query: Query | None,
    version: str | None,
    certified: bool,
) -> Predictions:
    """Without the model's description, each field is one NaN for each row."""
    targets = model.target_names if model else ["target"]
    layout = model.layout if model else Numbers()
    parts = model.parts if model else ("aleatoric", "epistemic")
    shape = layout.answer_shape(len(targets))
    codes = np.array(
        [REASONS.index(a.reason) if a.defer == bool(a.reason) else INVALID for a in answers],
        np.uint8,
    )
    valid = np.flatnonzero(codes != INVALID).tolist()
    shapes = dict.fromkeys(("prediction", "lower", "upper", *parts), shape) | {"novelty": ()}
    if model and model.multivariate:
        shapes |= {f"{part}_covariance": (*layout.shape, *[len(targets)] * 2) for part in parts}
    if model is None or model.targets[0].has_mean:
        shapes["mean"] = shape
    if query and query.quantiles:
        shapes["quantiles"] = (*shape, len(query.quantiles))
    if query and query.above:
        shapes["probability_above"] = shape
    numbers: dict[str, Any] = dict.fromkeys((*PER_TARGET, *COVARIANCES))
    for name, axes in shapes.items():
        numbers[name] = np.full((len(answers), *axes), np.nan)
        if valid:
            numbers[name][valid] = [getattr(answers[row], name) for row in valid]
    if model and model.lists_doubtful:
        numbers["doubtful"] = np.ones((len(answers), layout.count), bool)
        for row in valid:
            numbers["doubtful"][row] = np.isin(layout.named_sites, answers[row].doubtful or [])
    return Predictions(
        targets,
        codes=codes,
        causes={row: a.cause for row, a in enumerate(answers) if a.cause},
        details={row: a.detail for row, a in enumerate(answers) if a.detail},
        certified=certified,
        layout=layout,
        review_ids={row: a.review_id for row, a in enumerate(answers) if a.review_id},
        version=version,
        **numbers,
    )
