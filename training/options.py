"""Options for fitting and for the policy, checked before any work starts."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from demur.errors import DemurError, listed, quoted, suggestion
from demur.io.tables.cells import number_readings, settle
from demur.keywords import flag
from demur.manifest import Manifest, Tolerance
from demur.methods import METHODS
from demur.outputs.layouts import Joints, Sites
from demur.policy import PerTarget, limits_for, per_target

DEFAULT_LEVEL, DEFAULT_BUDGET, DEFAULT_RISK = 0.9, 0.1, 0.05
DEFAULT_SAMPLES, DEFAULT_DROPOUT = 32, 0.1


@dataclass(frozen=True)
class FitOptions:
    method: str = "der"
    multivariate: bool = False
    seed: int = 0
    epochs: int | None = None
    minutes: float | None = None
    members: int | None = None
    width: int | None = None
    samples: int | None = None
    dropout: float | None = None
    lambda_: float | None = None
    evidence: str | None = None
    power: int | None = None
    transform: str = "auto"
    batch_size: int | None = None
    learning_rate: float | None = None
    backbone: str | None = None
    pretrained: bool = True
    image_size: int | None = None
    dropout_at: str | None = None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise DemurError(f"no method {quoted(self.method)}; {suggestion(self.method, METHODS)}")
        _whole("seed", self.seed, 0, 2**32 - 1)
        _whole("epochs", self.epochs, 1, 10**6)
        _whole("members", self.members, 1, 64)
        _whole("width", self.width, 4, 2048)
        _whole("samples", self.samples, 2, 1024)
        _whole("power", self.power, 1, 2)
        _whole("batch-size", self.batch_size, 2, 65_536)
        _whole("image-size", self.image_size, 32, 2_048)
        _between("learning-rate", self.learning_rate, 0, 1)
        _one_of("dropout-at", self.dropout_at, (None, "stages", "head"))
        _between("minutes", self.minutes, 0, math.inf)
        _between("dropout", self.dropout, 0, 1)
        _between("lambda", self.lambda_, 0, math.inf, zero=True)
        _one_of("evidence", self.evidence, (None, "amini", "meinert"))
        _one_of("transform", self.transform, ("auto", "none", "sqrt", "log"))
        sampled = [name for name, method in METHODS.items() if method.dropout]
        applies_to = {
            "multivariate": [
                name for name, method in METHODS.items() if "multivariate" in method.options
            ],
            "samples": sampled,
            "dropout": sampled,
            "dropout_at": sampled,
            "lambda_": [name for name, method in METHODS.items() if "lambda_" in method.options],
            "evidence": ["der-amini", "der-meinert"],
            "power": ["der-meinert"],
        }
        for option, methods in applies_to.items():
            given = getattr(self, option)
            if given is not None and given is not False and self.method not in methods:
                raise DemurError(f"{flag(option)} applies to {listed(methods)} only")
        if self.method in sampled and self.members not in (None, 1):
            raise DemurError(f"{self.method} is one network; --samples sets its number of masks")

    @property
    def masks(self) -> int | None:
        return (self.samples or DEFAULT_SAMPLES) if METHODS[self.method].dropout else None

    @property
    def dropout_rate(self) -> float:
        return (self.dropout or DEFAULT_DROPOUT) if self.masks else 0.0

    @property
    def seconds(self) -> float:
        return 60 * self.minutes if self.minutes else math.inf

    def refuse_image_options(self, has_trunk: bool) -> None:
        given = [name for name in ("backbone", "image_size", "dropout_at") if getattr(self, name)]
        given += ["no_pretrained"] * (not self.pretrained)
        given += ["learning_rate"] * bool(self.learning_rate and not has_trunk)
        if given:
            raise DemurError(f"{flag(given[0])} applies to images, and this data has none")


@dataclass(frozen=True)
class PolicyOptions:
    level: float | None = None
    review_budget: float | None = None
    tolerance: float | str | Mapping[str, float | str] | None = None
    risk: float | None = None
    max_aleatoric: PerTarget | None = None
    max_epistemic: PerTarget | None = None
    max_uncertainty: PerTarget | None = None

    def __post_init__(self) -> None:
        _between("level", self.level, 0, 1)
        _between("risk", self.risk, 0, 1)
        _between("review-budget", self.review_budget, 0, 1, zero=True)
        if len(self._kinds()) > 1:
            raise DemurError(
                "the threshold comes from one of --review-budget, --tolerance, "
                "or --max-aleatoric, --max-epistemic and --max-uncertainty; give only one"
            )

    @property
    def kind(self) -> str:
        return next(iter(self._kinds()), "budget")

    def limits(self, targets: Sequence[str], parts: Sequence[str]) -> dict[str, list[float | None]]:
        return limits_for(targets, parts, **self._maxima())

    def tolerances(
        self, targets: Sequence[str], sites: Sites | None = None
    ) -> list[Tolerance] | None:
        if self.tolerance is None:
            if self.risk is not None:
                raise DemurError("--risk needs --tolerance: the error that counts as a miss")
            return None
        amounts = per_target(self.tolerance, targets, "--tolerance")
        if absent := [name for name, x in zip(targets, amounts, strict=True) if x is None]:
            raise DemurError(f"--tolerance needs a value for {listed(absent)} too")
        tolerances = [_tolerance(amount) for amount in amounts]
        if isinstance(sites, Joints):
            if len(set(tolerances)) > 1:
                raise DemurError("--tolerance for joints is one distance, for all axes together")
            if tolerances[0].relative and not sites.in_pixels:
                raise DemurError("--tolerance for these joints is a distance, not a percentage")
        return tolerances

    def or_those_of(self, manifest: Manifest) -> Self:
        """Whatever was not given stays as the model has it."""
        policy, names = manifest.policy, [target.name for target in manifest.targets]
        if policy is None or manifest.calibration is None:
            return self
        kept: dict[str, Any] = {"level": self.level or manifest.calibration.level}
        if not self._kinds():
            kept["review_budget"] = policy.review_budget
            if policy.tolerance:
                kept["tolerance"] = dict(zip(names, policy.tolerance, strict=True))
            for part, values in policy.limits.items():
                kept[f"max_{part}"] = dict(zip(names, values, strict=True))
        if self.kind == "tolerance" or "tolerance" in kept:
            kept["risk"] = self.risk or policy.risk
        return replace(self, **kept)

    def _maxima(self) -> dict[str, PerTarget | None]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name.startswith("max_")}

    def _kinds(self) -> list[str]:
        given = {
            "budget": self.review_budget is not None,
            "tolerance": self.tolerance is not None,
            "thresholds": any(value is not None for value in self._maxima().values()),
        }
        return [kind for kind, is_given in given.items() if is_given]


def _tolerance(value: object) -> Tolerance:
    if isinstance(value, Tolerance):
        return value
    text = str(value).strip()
    try:
        amount = settle(number_readings(text), ".", value, "number or a percentage")
    except DemurError as error:
        raise DemurError(f"--tolerance: {error}") from None
    _between("tolerance", amount, 0, math.inf)
    return Tolerance(amount=amount, relative=text.endswith("%"))


def _whole(name: str, value: object, least: int, most: int) -> None:
    if value is not None and not (
        isinstance(value, numbers.Integral) and least <= int(value) <= most
    ):
        raise DemurError(f"--{name} must be a whole number from {least} to {most}, not {value}")


def _between(name: str, value: object, low: float, high: float, zero: bool = False) -> None:
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if value is not None and not (low < number < high or (zero and number == 0)):
        upper = f" and below {high:g}" if high < math.inf else ""
        raise DemurError(
            f"--{name} must be {'at least' if zero else 'above'} 0{upper}, not {value}"
        )


def _one_of(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise DemurError(f"--{name} must be one of {listed(filter(None, choices))}")
