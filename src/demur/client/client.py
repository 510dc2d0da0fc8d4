"""`demur.Client`: a served model, used as a loaded one is."""

import hashlib
import math
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self
from urllib.parse import quote, urlencode

import msgspec
import numpy as np
from pydantic import ValidationError, model_validator

from demur.arrays import Floats
from demur.client.transport import Connection, model_path
from demur.errors import DemurError, Unreachable
from demur.inputs.base import Outgoing, collected, is_frame
from demur.inputs.columns import Problem, Record
from demur.inputs.instances import KEY, sendable
from demur.inputs.table import is_columns
from demur.manifest import AnyInput, AnyLayout, Target, from_format_1
from demur.methods import METHODS
from demur.options import PerTarget
from demur.outputs.layouts import Numbers
from demur.policy import INVALID, REASONS, check_defer_or_error, limits_for
from demur.predictions import COVARIANCES, PER_TARGET, Answer, Predictions, PredictReply
from demur.query import Query, query_for

# Room in a body for what surrounds the instances.
ENVELOPE_BYTES = 4_096
_encode = msgspec.json.Encoder(enc_hook=lambda value: value.tolist()).encode


class Described(Record):
    """What the service says of its model."""

    name: str
    method: str
    multivariate: bool
    input: AnyInput
    layout: AnyLayout
    targets: list[Target]
    bytes_per_instance: int
    max_instances: int
    max_body_bytes: int
    reviews: bool

    @model_validator(mode="before")
    @classmethod
    def _with_input_and_layout(cls, described: Any) -> Any:
        return from_format_1(described)

    @property
    def parts(self) -> tuple[str, ...]:
        return METHODS.get(self.method, METHODS["der"]).parts


class Client:
    """`url` is a service's or, if it has several models, one model's. Threads may share it.

    `api_key` defaults to the variable DEMUR_API_KEY. `timeout` is in seconds, for each try.
    When the service cannot be reached, `on_unreachable` chooses between raising
    `demur.Unreachable` and answering every row concerned as deferred.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float = 60,
        retries: int = 4,
        on_unreachable: Literal["error", "defer"] = "error",
    ) -> None:
        check_defer_or_error("on_unreachable", on_unreachable)
        self._connection = Connection(url, api_key, timeout, retries)
        self._connection.named = model or self._connection.named
        self._defers = on_unreachable == "defer"
        self._described: Described | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._connection.close()

    def describe(self) -> Described:
        if self._described is None:
            path = model_path(self._connection.only_model())
            try:
                self._described = Described.model_validate(self._connection.ask(path))
            except (ValidationError, KeyError, TypeError):
                raise Unreachable(
                    f"{self._connection.base} does not describe a demur model"
                ) from None
        return self._described

    def predict(
        self,
        rows: Any,
        *,
        keys: Sequence[Any] | None = None,
        level: float | None = None,
        quantiles: Sequence[float] | Floats | float | None = None,
        above: PerTarget | None = None,
        max_aleatoric: PerTarget | None = None,
        max_epistemic: PerTarget | None = None,
        max_uncertainty: PerTarget | None = None,
        on_invalid: Literal["defer", "error"] = "defer",
        dry_run: bool = False,
        idempotency_key: str | None = None,
    ) -> Predictions:
        """As `Model.predict`, in as many requests as it takes.

        `keys`, or a `key` in each row, name the rows in the review queue. Calling again with the
        same rows and `idempotency_key` creates no second review.
        """
        check_defer_or_error("on_invalid", on_invalid)
        rows = collected(rows)
        try:
            model = self.describe()
        except Unreachable as error:
            return self.unanswered(error, _count(rows), self.query(level, quantiles, above))
        outgoing = model.input.outgoing(rows)
        if keys is not None:
            if len(keys := list(keys)) != len(outgoing.keys):
                raise DemurError(f"there are {len(keys):,} keys for {len(outgoing.keys):,} rows")
            outgoing = outgoing._replace(keys=keys)
        if on_invalid == "error" and outgoing.problems:
            row, problem = min(outgoing.problems.items())
            raise DemurError(problem.at(f"instance {row}"))
        parameters = self.parameters(
            max_aleatoric=max_aleatoric,
            max_epistemic=max_epistemic,
            max_uncertainty=max_uncertainty,
        )
        parameters |= {"dry_run": dry_run, "on_invalid": on_invalid}
        return self.send(outgoing, parameters, self.query(level, quantiles, above), idempotency_key)

    def review(self, review_id: str) -> dict[str, Any]:
        """Its `status` is open, accepted, corrected, rejected or cancelled."""
        return dict(self._connection.ask(f"/v1/reviews/{quote(review_id, safe='')}"))

    def decisions(self, after: int = 0) -> tuple[list[dict[str, Any]], int]:
        """This model's next decisions, and the cursor to pass as `after` next time."""
        query = urlencode({"after": after, "limit": 1_000, "model": self.describe().name})
        page = self._connection.ask(f"/v1/reviews/feed?{query}")
        return page["decisions"], page["cursor"]

    def label(self, values: Mapping[Any, Any]) -> int:
        """Sends real values by key, and returns how many open cases they closed."""
        model = self.describe()
        labels = [{"key": _plain_key(k), "value": v} for k, v in values.items()]
        step = model.layout.labels_per_request
        bodies = (
            _encode({"model": model.name, "labels": labels[at : at + step]})
            for at in range(0, len(labels), step)
        )
        return sum(self._connection.ask("/v1/reviews/labels", body)["closed"] for body in bodies)

    def parameters(self, **limits: PerTarget | None) -> dict[str, Any]:
        """Checked here, because JSON would turn a NaN into no limit at all."""
        model = self.describe()
        limits_for([target.name for target in model.targets], model.parts, **limits)
        given = {name: limit for name, limit in limits.items() if limit is not None}
        return {"on_invalid": "defer"} | given

    def query(self, level: Any, quantiles: Any, above: Any) -> Query | None:
        """Until the service has described its model, any name is taken for a target's."""
        if self._described is not None:
            targets = [target.name for target in self._described.targets]
        else:
            targets = list(map(str, above)) if isinstance(above, Mapping) else ["target"]
        return query_for(targets, level, quantiles, above)

    def send(
        self,
        outgoing: Outgoing,
        parameters: dict[str, Any],
        query: Query | None,
        idempotency_key: str | None,
    ) -> Predictions:
        model, certified = self.describe(), []
        answers: list[Answer] = []
        stem = hashlib.sha256((idempotency_key or uuid.uuid4().hex).encode()).hexdigest()[:32]
        most = min(model.max_instances, model.input.instances_per_request)
        if query is not None:
            parameters = parameters | {k: v for k, v in vars(query).items() if v is not None}
            most = min(most, max(1, query.most_instances(model.layout.count)))
        path, envelope = f"{model_path(model.name)}:predict", _encode(parameters)
        try:
            for chunk in _chunks(outgoing, most, model.max_body_bytes):
                body = b'{"instances":[%s],"parameters":%s}' % (b",".join(chunk), envelope)
                headers = {"Idempotency-Key": f"{stem}-{len(answers)}"}
                reply = self._connection.ask(path, body, headers, PredictReply)
                if len(reply.predictions) != len(chunk):
                    raise Unreachable(f"{self._connection.base} did not answer every instance")
                answers += reply.predictions
                certified.append(reply.certified)
        except Unreachable as error:
            answers += self.unanswered(error, len(outgoing.keys) - len(answers), None).answers()
        for row, problem in outgoing.problems.items():
            answers[row].reason, answers[row].detail = "invalid", str(problem)
            answers[row].cause = [problem.column] if problem.column else None
        return _gathered(answers, model, query, bool(certified) and all(certified))

    def unanswered(self, error: Unreachable, count: int, query: Query | None) -> Predictions:
        if not self._defers:
            raise error
        answer = Answer(None, None, None, None, None, None, True, "invalid", detail=str(error))
        return _gathered([answer] * count, self._described, query, False)


def _chunks(outgoing: Outgoing, most: int, max_body_bytes: int) -> Iterator[list[bytes]]:
    room, size = max_body_bytes - ENVELOPE_BYTES, 0
    chunk: list[bytes] = []
    for row, (instance, key) in enumerate(zip(outgoing.instances, outgoing.keys, strict=True)):
        # A column may itself be called key.
        if key is not None and (text := _plain_key(key)) is not None:
            instance.setdefault(KEY, text)
        if len(encoded := _encode(instance)) > room:
            problem = Problem(None, f"it is over the service's limit of {room:,} bytes")
            outgoing.problems[row], encoded = problem, _encode({"unreadable": str(problem)})
        if len(chunk) == most or size + len(encoded) > room:
            yield chunk
            chunk, size = [], 0
        chunk.append(encoded)
        size += len(encoded) + 1
    if chunk:
        yield chunk


def _gathered(
    answers: list[Answer], model: Described | None, query: Query | None, certified: bool
) -> Predictions:
    """Without the model's description, each field is one NaN for each row."""
    targets = [target.name for target in model.targets] if model else ["target"]
    layout = model.layout if model else Numbers()
    parts = model.parts if model else ("aleatoric", "epistemic")
    shape = (*layout.shape, *[len(targets)] * (len(targets) > 1))
    codes = np.array(
        [REASONS.index(a.reason) if a.defer == bool(a.reason) else INVALID for a in answers],
        np.uint8,
    )
    valid = np.flatnonzero(codes != INVALID).tolist()
    shapes = dict.fromkeys(("prediction", "lower", "upper", *parts), shape) | {"novelty": ()}
    if model and model.multivariate:
        shapes |= {f"{part}_covariance": (*shape, len(targets)) for part in parts}
    if model is None or model.targets[0].has_mean:
        shapes["mean"] = shape
    if query and query.quantiles:
        shapes["quantiles"] = (*shape, len(query.quantiles))
    if query and query.above:
        shapes["probability_above"] = shape
    numbers: dict[str, Any] = dict.fromkeys((*PER_TARGET, *COVARIANCES))
    for name, axes in shapes.items():
        numbers[name] = np.full((len(answers), *axes), np.nan)
        # A model that has since been swapped for an older one gives no mean.
        rows = [r for r in valid if answers[r].mean is not None] if name == "mean" else valid
        if rows:
            numbers[name][rows] = [getattr(answers[row], name) for row in rows]
    return Predictions(
        targets,
        codes=codes,
        causes={row: a.cause for row, a in enumerate(answers) if a.cause},
        details={row: a.detail for row, a in enumerate(answers) if a.detail},
        certified=certified,
        layout=layout,
        review_ids={row: a.review_id for row, a in enumerate(answers) if a.review_id},
        **numbers,
    )


def _plain_key(key: Any) -> str | None:
    """A whole number is the same key in a column of floats."""
    if key is None or (isinstance(key, float) and math.isnan(key)):
        return None
    return sendable(str(int(key) if isinstance(key, float) and key.is_integer() else key))


def _count(rows: Any) -> int:
    if is_columns(rows):
        return len(next(iter(rows.values()), ()))
    many = is_frame(rows) or isinstance(rows, list | tuple) or getattr(rows, "ndim", 0) > 1
    return len(rows) if many else 1
