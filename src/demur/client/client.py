"""`demur.Client`: a served model, used as a loaded one is."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self
from urllib.parse import quote, urlencode

from pydantic import ValidationError

from demur.arrays import Floats
from demur.client.call import Call, Swapped
from demur.client.chunks import Chunker
from demur.client.described import Described, unanswered
from demur.client.labels import Labelled, send_labels
from demur.client.transport import Connection, model_path
from demur.errors import DemurError, Unreachable
from demur.inputs.base import Json, Outgoing, collected, is_frame
from demur.inputs.table import is_columns
from demur.options import PerTarget
from demur.policy import check_defer_or_error, limits_for
from demur.predictions import Predictions
from demur.query import Query, query_for

# A call starts again when the model is swapped. That costs little until some rows are answered.
MOST_STARTS, MOST_RESTARTS = 20, 3

Prepared = tuple[Outgoing, Json, Query | None]
"""A call's rows, parameters and query, for one version of the model."""


class Client:
    """A served model, used as a loaded one is. Threads may share it, and `with` closes it.

    `url` is the service's. If that has several models, name one as `model`, or give its own URL.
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
        """The `name`, `version`, `method`, `targets` and limits of the model that is served now."""
        path = model_path(
            self._described.name if self._described else self._connection.only_model()
        )
        try:
            self._described = described = Described.model_validate(self._connection.ask(path))
        except (ValidationError, KeyError, TypeError):
            raise Unreachable(f"{self._connection.base} does not describe a demur model") from None
        return described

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
        """Works as `Model.predict` does. One version of the model answers all the rows.

        `keys`, or a `key` in each row, name the rows for reviews and outcomes. Calling again with
        the same rows and `idempotency_key` creates no second review. With `dry_run`, the service
        stores nothing.
        """
        check_defer_or_error("on_invalid", on_invalid)
        rows, keys = collected(rows), None if keys is None else list(keys)

        def prepare(model: Described) -> Prepared:
            outgoing = model.input.outgoing(rows)
            if keys is not None:
                if len(keys) != (count := len(outgoing.keys)):
                    raise DemurError(f"there are {len(keys):,} keys for {count:,} rows")
                outgoing = outgoing._replace(keys=keys)
            parameters = checked_parameters(
                model,
                max_aleatoric=max_aleatoric,
                max_epistemic=max_epistemic,
                max_uncertainty=max_uncertainty,
            )
            parameters |= {"dry_run": dry_run, "on_invalid": on_invalid}
            return outgoing, parameters, query_for(model.target_names, level, quantiles, above)

        try:
            result = self.send(prepare, idempotency_key)
        except Unreachable as error:
            result = self.unanswered(error, _count(rows), self.query(level, quantiles, above))
        result.query = self.query(level, quantiles, above)
        return result.indexed_like(rows)

    def review(self, review_id: str) -> dict[str, Any]:
        """One review case. Its `status` is open, accepted, corrected, rejected or cancelled."""
        return dict(self._connection.ask(f"/v1/reviews/{quote(review_id, safe='')}"))

    def decisions(self, after: int = 0) -> tuple[list[dict[str, Any]], int]:
        """The next decisions on this model's cases, and the cursor to pass as `after` next time."""
        query = urlencode({"after": after, "limit": 1_000, "model": self._known().name})
        page = self._connection.ask(f"/v1/reviews/feed?{query}")
        return page["decisions"], page["cursor"]

    def label(self, values: Mapping[Any, Any]) -> Labelled:
        """Sends real values, as a dict from each row's key to its value."""
        return send_labels(self._connection, self._known(), values)

    def query(self, level: Any, quantiles: Any, above: Any) -> Query | None:
        """Until the service has described its model, any name is taken for a target's."""
        if self._described is not None:
            targets = self._described.target_names
        else:
            targets = list(map(str, above)) if isinstance(above, Mapping) else ["target"]
        return query_for(targets, level, quantiles, above)

    def send(
        self, prepare: Callable[[Described], Prepared], idempotency_key: str | None, part: str = ""
    ) -> Predictions:
        """`prepare` is called again for a model that has been swapped in."""
        restarts = 0
        for _ in range(MOST_STARTS):
            model, (outgoing, parameters, query) = self._prepared(prepare)
            call = Call(self._connection, model, query, idempotency_key, part, self._defers)
            try:
                chunks = Chunker(model, outgoing, parameters, query)
                result = call.answers(chunks, len(outgoing.keys))
            except Swapped:
                if (restarts := restarts + call.has_begun) > MOST_RESTARTS:
                    break
                self.describe()
                continue
            for row, problem in outgoing.problems.items():
                result.details[row] = str(problem)
                result.causes.pop(row, None)
                result.causes |= {row: [problem.column]} if problem.column else {}
            return result
        raise Unreachable(f"{self._connection.base} keeps changing the model's version")

    def unanswered(self, error: Unreachable, count: int, query: Query | None) -> Predictions:
        if not self._defers:
            raise error
        return unanswered(str(error), count, self._described, query)

    def _known(self) -> Described:
        return self._described or self.describe()

    def _prepared(self, prepare: Callable[[Described], Prepared]) -> tuple[Described, Prepared]:
        """What an earlier version refuses, the one that is served now may take."""
        model = self._known()
        try:
            return model, prepare(model)
        except DemurError as error:
            try:
                served = self.describe()
            except Unreachable:
                served = model
            if served.version == model.version:
                raise error
        return served, prepare(served)


def checked_parameters(model: Described, **limits: PerTarget | None) -> Json:
    """Checked here, because JSON would turn a NaN into no limit at all."""
    limits_for(model.target_names, model.parts, **limits)
    given = {name: limit for name, limit in limits.items() if limit is not None}
    return {"on_invalid": "defer"} | given


def _count(rows: Any) -> int:
    if is_columns(rows):
        return len(next(iter(rows.values()), ()))
    many = is_frame(rows) or isinstance(rows, list | tuple) or getattr(rows, "ndim", 0) > 1
    return len(rows) if many else 1
