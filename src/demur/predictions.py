"""The answers for a batch of instances."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.arrays import Codes, Flags, Floats, Indices
from demur.errors import DemurError, listed
from demur.inputs.image import shown
from demur.outputs.distribution import Distribution
from demur.outputs.drawing import captioned
from demur.outputs.layouts import Layout
from demur.policy import ACCEPTED, INVALID, REASONS, UNCERTAIN, Limits, exceeded
from demur.query import Query

if TYPE_CHECKING:
    import polars as pl

PER_TARGET = ("prediction", "aleatoric", "epistemic", "lower", "upper")
COVARIANCES = ("aleatoric_covariance", "epistemic_covariance")
NUMBERS = (*PER_TARGET, "novelty", *COVARIANCES)
QUERIED = ("quantiles", "probability_above")
"""The fields that an answer has only when a `Query` asks for them."""
_ARRAYS, _BY_ROW = (
    (*NUMBERS, "mean", *QUERIED, "codes", "scores", "doubtful"),
    ("causes", "details", "review_ids"),
)
_OPTIONAL = (*COVARIANCES, *QUERIED)
_REASONS = np.array(REASONS, object)

Value = float | list[Any] | None
Covariance = list[Any] | None


class Answer(msgspec.Struct, omit_defaults=True, gc=False):
    """One instance's answer. The first five are numbers, lists by target, [joint][axis] or maps.

    So are `mean` and `probability_above`. `quantiles` has a list in place of each number.
    """

    prediction: Value
    aleatoric: Value
    epistemic: Value
    lower: Value
    upper: Value
    novelty: float | None
    defer: bool
    reason: str | None
    mean: Value = None
    cause: list[str] | None = None
    detail: str | None = None
    aleatoric_covariance: Covariance = None
    epistemic_covariance: Covariance = None
    review_id: str | None = None
    quantiles: list[Any] | None = None
    probability_above: Value = None
    doubtful: list[str] | None = None

    def __getitem__(self, name: str) -> Any:
        return msgspec.structs.asdict(self)[name]


class PredictReply(msgspec.Struct, omit_defaults=True, gc=False):
    """`certified` is there for a certified model. Limits in the request or drift make it false."""

    model: str
    version: str
    predictions: list[Answer]
    certified: bool | None = None
    adjustment: str | None = None


@dataclass(repr=False)
class Predictions:
    """The answers that `predict` returns.

    An array has a row for each instance, and then axes for any targets, joints or pixels. A part
    that the method does not estimate is None. An invalid row's numbers are NaN.

    `answers[3]` is one row's answer, with the fields of the HTTP API, and a loop gives each in
    turn. A slice, a mask or a list of positions gives a part, which is a Predictions too.
    """

    targets: Sequence[str]
    """The names of what is predicted."""
    prediction: Floats
    """The median, or a wrapped model's own prediction."""
    aleatoric: Floats | None
    """The standard deviation of the noise. More training data does not reduce it."""
    epistemic: Floats | None
    """The standard deviation of the prediction. More training data near the input reduces it."""
    lower: Floats
    """The lower end of the interval."""
    upper: Floats
    """The upper end of the interval."""
    novelty: Floats
    """The share of held-out instances that are less unusual than this one, from 0 to 1."""
    aleatoric_covariance: Floats | None
    """From a multivariate model: the covariance of the noise between the targets."""
    epistemic_covariance: Floats | None
    """From a multivariate model: the covariance of the predictions."""
    codes: Codes
    """Positions in `demur.policy.REASONS`."""
    causes: dict[int, list[str]]
    details: dict[int, str]
    certified: bool
    """Whether the model's certificate covers these decisions."""
    layout: Layout
    mean: Floats | None = None
    """The expected value, from a table model. `prediction` is the median."""
    distribution: Distribution | None = None
    """Kept only until a query has been answered."""
    quantiles: Floats | None = None
    """The quantiles that were asked for, in that order, on the last axis."""
    probability_above: Floats | None = None
    """The probability that the truth is over the value that was given as `above`."""
    review_ids: dict[int, str] = field(default_factory=dict)
    positions: Indices | None = None
    """In a part, such as `deferred`: the position of each of its rows in the whole."""
    version: str | None = None
    """The version of the model that answered. None if a service gave no answer."""
    adjustment: str | None = None
    """The name of the adjustment from outcomes that a service applied, if any."""
    scores: Floats | None = None
    """[rows, scores]: what a tolerance policy's threshold applies to. A service leaves it out."""
    query: Query | None = None
    """What `quantiles` and `probability_above` answer."""
    index: Any = None
    """Of the pandas frame that was passed."""
    given: Any = None
    """What was passed, if the answers can be drawn on it."""
    doubtful: Flags | None = None
    """True for each joint that is unusually uncertain. One row's answer lists their names."""

    def __len__(self) -> int:
        return len(self.codes)

    def __repr__(self) -> str:
        counts = collections.Counter(filter(None, self.reason))
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common())
        deferred = f"{counts.total():,} deferred" + f" ({reasons})" * bool(counts)
        rows = f"{len(self):,} row{'s' * (len(self) != 1)}"
        return f"<demur.Predictions of {listed(self.targets, 3)}: {rows}, {deferred}>"

    def __iter__(self) -> Iterator[Answer]:
        return iter(self.answers())

    def __getitem__(self, rows: Any) -> Any:
        """One row's `Answer` by its position, or a part by a slice, a mask or several positions.

        A field's name gives that field.
        """
        if isinstance(rows, str):
            if rows not in Answer.__struct_fields__:
                raise KeyError(rows)
            return getattr(self, rows)
        picked = np.arange(len(self))[rows if isinstance(rows, slice | list) else np.asarray(rows)]
        return self.take(picked) if picked.ndim else self.take(picked[None]).answers()[0]

    def indexed_like(self, given: Any) -> Self:
        """Takes the index of a pandas frame, and any images to draw on."""
        self.given = given if self.layout.is_drawn else None
        if hasattr(given, "iloc") and len(given) == len(self):
            self.index = given.index
        return self

    def draw(self, row: int = 0) -> Image.Image:
        """One row's joints and ellipses around its box, or its map beside the uncertainty."""
        if self.given is None:
            raise DemurError("only joints in an image, or an image's map, can be drawn")
        if (row := range(len(self))[row]) in self.details:
            raise DemurError(f"instance {row} has no answer to draw: {self.details[row]}")
        picture, window = shown(self.given, row if self.positions is None else self.positions[row])
        fields = (*NUMBERS, "doubtful")
        answer = {n: values[row] for n in fields if (values := getattr(self, n)) is not None}
        deferred = {f"Deferred: {self.reason[row]}": "#ff6b6b"}
        drawn = self.layout.draw(picture, window, answer)
        return captioned(drawn, deferred if self.defer[row] else {"Accepted": "white"})

    def to_polars(self) -> "pl.DataFrame":
        """A Polars frame of the columns that `demur.score` adds to a table."""
        from demur.outputs.frames import answer_frame

        return answer_frame(self)

    def to_pandas(self) -> Any:
        """The same columns for pandas, with the index of any pandas frame that was passed."""
        frame = self.to_polars().to_pandas()
        index = self.positions if self.index is None else self.index
        return frame if index is None else frame.set_axis(index)

    @property
    def sites(self) -> Layout:
        """Where an instance has its targets. For a pose, `sites.names` lists the joints."""
        return self.layout

    @functools.cached_property
    def defer(self) -> Flags:
        """True for each row that a person should decide."""
        return self.codes.astype(bool)

    @functools.cached_property
    def reason(self) -> NDArray[np.object_]:
        """None for an accepted row, and otherwise "uncertain", "novel", "invalid" or "drift"."""
        return _REASONS[self.codes]

    @functools.cached_property
    def cause(self) -> NDArray[np.object_]:
        """The targets or columns that stand out in a deferral, or that widened an answer."""
        return self._scatter(self.causes)

    @functools.cached_property
    def detail(self) -> NDArray[np.object_]:
        """What is wrong with an invalid row."""
        return self._scatter(self.details)

    @functools.cached_property
    def review_id(self) -> NDArray[np.object_]:
        """The id of a deferred row's case, from a service that has a review queue."""
        return self._scatter(self.review_ids)

    @functools.cached_property
    def accepted(self) -> Self:
        """The rows whose answers may be used as they are."""
        return self.take(np.flatnonzero(~self.defer))

    @functools.cached_property
    def deferred(self) -> Self:
        """The rows that a person should decide."""
        return self.take(np.flatnonzero(self.defer))

    @functools.cached_property
    def uncertainty(self) -> Floats:
        """The total standard deviation, from the aleatoric and the epistemic part."""
        parts = [part for part in (self.aleatoric, self.epistemic) if part is not None]
        return np.asarray(np.hypot.reduce(parts))

    def cause_texts(self) -> dict[int, str]:
        """For formats that hold one string: the names responsible, or what is wrong."""
        return {row: ", ".join(names) for row, names in self.causes.items()} | self.details

    def between(self, start: int, stop: int) -> Self:
        return self if (start, stop) == (0, len(self)) else self.take(np.arange(start, stop))

    def take(self, rows: Indices) -> Self:
        parts: dict[str, Any] = {
            "positions": rows if self.positions is None else self.positions[rows]
        }
        for name in _ARRAYS:
            if (array := getattr(self, name)) is not None:
                parts[name] = array[rows]
        for name in _BY_ROW:
            if by_row := getattr(self, name):
                parts[name] = {
                    new: by_row[old] for new, old in enumerate(rows.tolist()) if old in by_row
                }
        if self.index is not None:
            parts["index"] = self.index[rows]
        if self.distribution is not None:
            parts["distribution"] = self.distribution.take(rows)
        return replace(self, **parts)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        starts = list(itertools.accumulate(map(len, parts), initial=0))
        whole: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in _ARRAYS
            if getattr(parts[0], name) is not None
        }
        for name in _BY_ROW:
            pairs = zip(starts, (getattr(part, name) for part in parts), strict=False)
            whole[name] = {
                start + row: value for start, by_row in pairs for row, value in by_row.items()
            }
        if distributions := [part.distribution for part in parts if part.distribution]:
            whole["distribution"] = _joined(distributions)
        return replace(parts[0], **whole)

    @np.errstate(all="ignore")
    def queried(self, query: Query | None) -> Self:
        """With the interval, quantiles and probabilities that were asked for."""
        if query is None:
            return self
        if (distribution := self.distribution) is None:
            raise RuntimeError("these answers were made without their distribution")
        shape, invalid = self.prediction.shape, self.codes == INVALID
        fields: dict[str, Any] = {}
        if query.level is not None:
            ends = distribution.interval(query.level)
            fields["lower"], fields["upper"] = ends.reshape(2, *shape)
        if query.quantiles is not None:
            values = np.moveaxis(distribution.quantiles(query.quantiles), 0, -1)
            fields["quantiles"] = values.reshape(*shape, len(query.quantiles))
        if query.above is not None:
            values = np.array([query.above.get(target, np.nan) for target in self.targets])
            fields["probability_above"] = distribution.probability_above(values).reshape(shape)
        for values in fields.values():
            values[invalid] = np.nan
        return replace(self, distribution=None, query=query, **fields)

    def release_buffer(self) -> None:
        """These fields start as views of one array, which may hold a hundred more numbers a row."""
        self.prediction = self.prediction.copy()
        self.lower, self.upper = self.lower.copy(), self.upper.copy()
        self.mean = None if self.mean is None else self.mean.copy()

    def tightened(self, limits: Limits) -> Self:
        """Also defers what passes the limits. That voids the certificate: risk is not monotone."""
        if not limits:
            return self
        over = exceeded(self, limits, len(self.targets))
        newly = over.any(axis=1) & (self.codes == ACCEPTED)
        causes = dict(self.causes)
        for row, names in self.layout.causes(self, self.targets, over, newly).items():
            causes[row] = names + causes.get(row, [])
        codes = np.where(newly, UNCERTAIN, self.codes).astype(np.uint8)
        return replace(self, codes=codes, causes=causes, certified=False)

    def answers(self) -> list[Answer]:
        nothing = itertools.repeat(None)
        codes = self.codes.tolist()
        answers = list(
            map(
                Answer,
                self.prediction.tolist(),
                nothing if self.aleatoric is None else self.aleatoric.tolist(),
                nothing if self.epistemic is None else self.epistemic.tolist(),
                self.lower.tolist(),
                self.upper.tolist(),
                self.novelty.tolist(),
                map(bool, codes),
                map(REASONS.__getitem__, codes),
                nothing if self.mean is None else self.mean.tolist(),
            )
        )
        for row, cause in self.causes.items():
            answers[row].cause = cause
        for row, detail in self.details.items():
            answers[row].detail = detail
        for row, review_id in self.review_ids.items():
            answers[row].review_id = review_id
        for name in _OPTIONAL:
            if (values := getattr(self, name)) is not None:
                for answer, value in zip(answers, values.tolist(), strict=True):
                    setattr(answer, name, value)
        if self.doubtful is not None:
            for answer, names in zip(answers, self.layout.names_of(self.doubtful), strict=True):
                answer.doubtful = names
        return answers

    def to_dicts(self) -> list[dict[str, Any]]:
        """The answers as the HTTP API gives them."""
        return msgspec.json.decode(msgspec.json.encode(self.answers()), type=list[dict[str, Any]])

    def _scatter(self, by_row: dict[int, Any]) -> NDArray[np.object_]:
        values = np.full(len(self), None, object)
        for row, value in by_row.items():
            values[row] = value
        return values


def _joined(parts: Sequence[Distribution]) -> Distribution:
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in Distribution.BY_ROW
        if getattr(parts[0], name) is not None
    }
    return replace(parts[0], **arrays)
