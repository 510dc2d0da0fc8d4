"""The JSON inside a model file: all that is needed, beside the graph, to give an answer."""

import base64
import hashlib
import json
import zlib
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from demur.arrays import Codes
from demur.errors import DemurError, quoted
from demur.inputs.columns import NumberColumn, Record
from demur.inputs.image import ImageInput
from demur.inputs.named import NamedImageInput, NamedInput
from demur.inputs.onnx import OnnxInput
from demur.inputs.table import TableInput
from demur.inputs.tensors import TensorInput
from demur.outputs.joints import Joints
from demur.outputs.layouts import Numbers
from demur.outputs.maps import Map

FORMAT = 2
METADATA_KEY = "demur"
# A model file holds its own SHA-256, because a damaged weight would still load and answer.
SEAL_KEY, BLANK = "demur.sha256", "#" * 64
_LONG_LISTS = "novelty_ranks", "curve", "curve_levels"

Share = Annotated[float, Field(gt=0, lt=1)]
# A new kind of input or layout is registered here.
AnyInput = Annotated[
    TableInput | OnnxInput | ImageInput | TensorInput | NamedInput | NamedImageInput,
    Field(discriminator="kind"),
]
AnyLayout = Annotated[Numbers | Joints | Map, Field(discriminator="kind")]


class Transform(Record):
    """(value + shift) ** power between low and high. A power of 0 means the logarithm."""

    power: float
    shift: float
    low: float
    high: float


class Target(Record):
    """The graph predicts (transform(value) - center) / scale."""

    name: str
    transform: Transform | None = None
    center: float
    scale: PositiveFloat
    floor: float | None = None
    cap: float | None = None
    piled: bool = Field(
        default=False, description="Many training values sit on the floor or the cap."
    )
    lopsided: bool = Field(default=False, description="The graph gives a ladder of quantiles.")
    whole: bool = Field(default=False, description="Its quantiles are rounded to whole numbers.")
    has_mean: bool = Field(default=False, description="Answers give the expected value too.")
    seen: tuple[float, float] | None = Field(default=None, description="Its range in training.")
    missing: tuple[str, ...] = ()
    percent: bool = False
    unit: str | None = None

    @property
    def column(self) -> NumberColumn:
        """Reads this target's cells."""
        return NumberColumn(
            name=self.name, missing=self.missing, percent=self.percent, unit=self.unit
        )


class Split(Record):
    """Which rows of one table were held out, without holding the rows."""

    digest: str
    roles: str = Field(description="A byte per row, in the order of the rows' hashes.")
    folds: str
    hidden: str | None = Field(default=None, description="Rows that stand for a new group.")
    outputs: str | None = Field(default=None, description="For held-out rows, from backtests.")
    by: str | None = Field(default=None, description="The column that the user named.")
    found: str | None = Field(default=None, description="What depends on what, in words.")
    columns: tuple[str, ...] = Field(default=(), description="Those that tie rows together.")
    backtest: bool = False
    period: tuple[str, str] | None = Field(default=None, description="Of a backtest.")
    stale: bool = Field(default=False, description="Corrections contradict the held-out rows.")

    @staticmethod
    def pack(array: np.ndarray) -> str:
        return base64.b64encode(zlib.compress(array.tobytes())).decode()

    @staticmethod
    def unpack(text: str) -> Codes:
        return np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)


class Training(Record):
    seed: int
    rows: int
    fit_rows: int
    steps: int
    split: Split
    fitted_hashes: str = Field(description="The smallest 32-bit hashes of the fitted rows.")
    repeat_share: float = Field(description="Share of held-out rows equal to a fitted row.")
    copy_share: float = Field(default=0, description="Share of all rows equal to another.")


class Calibration(Record):
    """Turns the graph's spreads into standard deviations and intervals. Lists are per target."""

    level: Share
    aleatoric_scale: list[PositiveFloat]
    epistemic_scale: list[PositiveFloat]
    dof: list[Annotated[float, Field(gt=2)]]
    quantile: list[float] = Field(description="Half the interval, in total standard deviations.")
    curve_levels: list[Share]
    curve: list[list[float]] = Field(description="A residual's score at each of those levels.")
    refutes_ladder: bool = Field(
        default=False, description="The curve is far from the ladder's own, so moments follow it."
    )
    new_group_scale: list[PositiveFloat] | None = Field(
        default=None, description="Widens the answers for a group that training did not have."
    )
    drift_scale: list[PositiveFloat] | None = Field(
        default=None, description="Widens all answers, by what backtests showed."
    )
    drift_rate: float = Field(
        default=0, description="Growth of the variance for each second past the training dates."
    )
    ellipse_quantile: float | None = Field(
        default=None, description="The same, as a Mahalanobis radius."
    )
    doubtful_above: list[float] | None = Field(
        default=None, description="For each joint: its total uncertainty, in standard units."
    )
    novelty_ranks: list[float] = Field(min_length=1)
    rows: int
    split: Split | None = None


class Tolerance(Record):
    amount: PositiveFloat
    relative: bool = False

    def __str__(self) -> str:
        amount = self.amount * (100 if self.relative else 1)
        digits = np.format_float_positional(amount, 12, fractional=False, trim="-")
        return digits + "%" * self.relative


class Drivers(Record):
    """The logarithm of the policy's score, as a quadratic in each of the graph's inputs."""

    linear: list[float]
    square: list[float]
    constant: list[float]
    starts: list[int] = Field(description="In the inputs' `order`: where each column's begin.")
    order: list[int]
    names: list[str]
    date: str | None = Field(default=None, description="The column by which answers widen.")


class Policy(Record):
    """When to defer. Lists are per target."""

    kind: Literal["budget", "tolerance", "thresholds"]
    max_novelty: float
    threshold: float | None = Field(default=None, description="Largest score that is accepted.")
    new_group_threshold: float | None = None
    drivers: Drivers | None = None
    review_budget: float | None = None
    tolerance: list[Tolerance] | None = None
    risk: Share | None = None
    weights: list[PositiveFloat] | None = Field(
        default=None, description="Of each target in the score."
    )
    status: Literal["certified", "backtest", "uncertified"] | None = None
    limits: dict[str, list[float | None]] = Field(default_factory=dict)


class HeldOut(Record):
    """Scores on rows that neither the weights nor their own calibration had seen."""

    rows: int
    deferred: float
    risk_accepted: float | None = None
    targets: dict[str, dict[str, float | None]]
    joints: dict[str, float | None] | None = None
    groups: dict[str, dict[str, float | None]] | None = Field(
        default=None, description="For known and for new groups, apart."
    )


class Provenance(Record):
    """One command that made this file, or a file that it came from."""

    command: str
    demur_version: str
    options: dict[str, Any] = Field(description="Those that differ from that version's defaults.")
    data_digest: str
    parent: str | None = Field(default=None, description="The version that it started from.")

    def __str__(self) -> str:
        source = f" from version {self.parent}" * (self.parent is not None)
        given = ", ".join(f"{name}={json.dumps(value)}" for name, value in self.options.items())
        made = f"`{self.command}` of demur {self.demur_version}{source}"
        return f"Made by {made}, on data {self.data_digest[:8]}, with {given or 'the defaults'}."


class Leakage(Record):
    """Whether the rows may have trained the wrapped model. Lists are per target."""

    own_error: list[float] = Field(description="Mean absolute error of a fit without that model.")
    error: list[float] = Field(default=[], description="The same of the model's predictions.")
    suspected: bool = False
    new_rows: bool = Field(default=False, description="The user affirmed that they did not.")


class Manifest(Record):
    format: int = FORMAT
    method: str
    sampling: Literal["single_pass", "mc_dropout"]
    members: PositiveInt = Field(description="Networks in the ensemble, or dropout masks.")
    multivariate: bool
    bytes_per_instance: PositiveInt = Field(description="Of the graph's widest layer.")
    input: AnyInput
    layout: AnyLayout = Numbers()
    targets: list[Target] = Field(min_length=1)
    training: Training
    calibration: Calibration | None = None
    policy: Policy | None = None
    held_out: HeldOut | None = None
    history: tuple[Provenance, ...] = ()
    leakage: Leakage | None = None

    @model_validator(mode="after")
    def _one_value_per_target(self) -> Self:
        lists: list[list[Any] | None] = []
        if fitted := self.calibration:
            lists += [fitted.aleatoric_scale, fitted.epistemic_scale, fitted.dof, fitted.quantile]
            lists += [fitted.curve, fitted.new_group_scale, fitted.drift_scale]
        if self.policy:
            lists += [self.policy.tolerance, self.policy.weights, *self.policy.limits.values()]
        if any(values is not None and len(values) != len(self.targets) for values in lists):
            raise ValueError("the calibration or the policy does not match the targets")
        if fitted and len(fitted.doubtful_above or ()) not in (0, self.layout.count):
            raise ValueError("the calibration does not match the joints")
        return self

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            stored = json.loads(text)
            if stored["format"] == 1:
                stored = from_format_1(stored)
            if stored["format"] != FORMAT:
                raise DemurError(
                    f"it has format {quoted(stored['format'])}, and this demur reads formats "
                    f"up to {FORMAT}; upgrade demur"
                )
            return cls.model_validate(stored)
        except (ValidationError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise DemurError("its manifest is damaged; copy or train the model again") from error

    def describe(self) -> dict[str, Any]:
        """The manifest for people: without row hashes and long tables of numbers."""
        packed = {"roles", "folds", "hidden", "outputs", "digest"}
        described = self.model_dump(
            mode="json",
            exclude={
                "input": True,
                "layout": True,
                "training": {"split": packed, "fitted_hashes": True},
                "calibration": {"split": packed} | dict.fromkeys(_LONG_LISTS, True),
                "policy": {"drivers"},
            },
        )
        return described | self.input.describe() | self.layout.describe()


def from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had a table's columns at the top, and no layout for plain numbers.

    `Manifest.describe` still gives these keys, which clients of every version read.
    """
    table = {"kind": "table", "columns": stored["columns"], "example": stored["example"]}
    table["given"] = stored.get("prediction_columns", ())
    model_input, layout = stored["input"] or table, stored["sites"] or {"kind": "numbers"}
    if layout["kind"] == "pixels":
        layout = {"depth": model_input["kind"] == "image"} | layout
    if calibration := stored["calibration"]:
        # It knew the two ends of one interval.
        calibration["curve_levels"] = interval_levels(calibration["level"])
        calibration["curve"] = [[-half, half] for half in calibration["quantile"]]
    return stored | {"format": FORMAT, "input": model_input, "layout": layout}


def interval_levels(level: float) -> list[float]:
    return [(1 - level) / 2, (1 + level) / 2]


def sealed(content: bytes) -> bytes:
    """`content` has BLANK where the hash goes, and nowhere after that."""
    before, _, after = content.rpartition(BLANK.encode())
    return before + hashlib.sha256(content).hexdigest().encode() + after


def check_seal(content: bytes, seal: str) -> None:
    if hashlib.sha256(content.replace(seal.encode(), BLANK.encode())).hexdigest() != seal:
        raise DemurError("it has been damaged or edited since it was written; copy it again")
