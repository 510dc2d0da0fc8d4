"""The options of training, calibration and evaluation. `demur --help` imports this file."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, Self

from demur.errors import DemurError, errors_at, listed, quoted
from demur.io.files import PathLike
from demur.io.tables.cells import fold, number_readings, settle
from demur.io.tables.options import ReadOptions
from demur.keywords import Options, flag, option
from demur.methods import METHODS, method_named
from demur.options import DeviceOptions, LimitOptions, Verbosity

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch import nn

    from demur.manifest import Manifest, Tolerance
    from demur.model import Model
    from demur.outputs.layouts import Layout

DEFAULT_LEVEL, DEFAULT_BUDGET, DEFAULT_RISK = 0.9, 0.1, 0.05
Names = str | Sequence[str]


def _columns(help: str, **details: Any) -> Any:
    return option((), help, multiple=True, metavar="COL[,COL]", **details)


def _of_methods(keyword: str) -> dict[str, Any]:
    """The methods that take this option, and the default of each."""
    return {name: m.options[keyword] for name, m in METHODS.items() if keyword in m.options}


def _method_option(keyword: str, help: str, **bounds: Any) -> Any:
    defaults = ", ".join(f"{value} for {name}" for name, value in _of_methods(keyword).items())
    return option(None, help, usual=defaults, **bounds)


class SplitOptions(Options, heading="Columns"):
    split_by: str | None = option(
        None,
        "When rows are held out, keep this column's groups together, or hold out its latest dates. "
        "`none` splits at random.",
        usual="found from the data",
        metavar="COL|none",
    )

    @property
    def split_column(self) -> str | None:
        return None if fold(self.split_by or "none") == "none" else self.split_by


class ColumnOptions(SplitOptions, heading="Columns"):
    target: Names = _columns("The columns to predict.", usual="the last column")
    prediction: Names = _columns(
        "The columns with another model's prediction of each target. demur keeps those "
        "predictions, and adds uncertainty."
    )
    ignore: Names = _columns("Columns to leave out.")
    categorical: Names = _columns("Columns whose values are labels, even if they are numbers.")
    numeric: Names = _columns("Columns to use as numbers, even if they look like ids or dates.")
    date: Names = _columns(
        "Columns of dates written as numbers: Unix time, 20240131, spreadsheet serials or years."
    )
    corrections: Any = option(
        (),
        "A file from `demur reviews export`. Its rows are fitted, and never held out.",
        multiple=True,
        metavar="FILE",
    )

    @property
    def more(self) -> list[Any]:
        given = self.corrections
        several = isinstance(given, list | tuple)
        paths = several and all(isinstance(x, str | os.PathLike) for x in given)
        return list(given) if paths else [given]

    def refuse(self, data: str, *options: str) -> None:
        if given := [name for name in ("prediction", *options) if getattr(self, name)]:
            raise DemurError(f"--{given[0]} names a table's columns, and does not apply to {data}")


class MethodOptions(Options, heading="For some methods only"):
    multivariate: bool = option(False, "Also estimate the covariances between the targets.")
    samples: int | None = _method_option("samples", "The number of dropout masks.", ge=2, le=1_024)
    dropout: float | None = _method_option("dropout", "The dropout rate.", gt=0, lt=1)
    dropout_at: Literal["stages", "head"] | None = _method_option(
        "dropout_at", "Where an image model applies dropout: after each stage, or only in the head."
    )
    lambda_: float | None = _method_option(
        "lambda_", "The weight of the evidence regulariser.", ge=0
    )
    evidence: Literal["amini", "meinert"] | None = _method_option(
        "evidence",
        "The regulariser's total evidence: 2 nu + alpha (amini), or nu + 2 alpha (meinert).",
    )
    power: int | None = _method_option(
        "power", "The power of the error in the regulariser.", ge=1, le=2
    )


class ImageOptions(Options, heading="Images"):
    backbone: str | None = option(
        None, "The image network: a timm model's name, or a folder with one."
    )
    pretrained: bool = option(
        True, "Start from the backbone's pretrained weights, which are downloaded."
    )
    learning_rate: float | None = option(
        None, "The learning rate of the backbone.", gt=0, lt=1, usual=0.0006
    )
    image_size: int | tuple[int, int] | None = option(
        None,
        "The longer side of the image that the model sees, in pixels.",
        ge=4,
        le=2_048,
        usual="the data's, up to 256",
        type=int,
    )


class ModuleOptions(Options):
    """For a user's module or dataset, so they have no flags. docs/torch.md describes them."""

    layout: Literal["numbers", "joints", "map"] | None = None
    """What a dataset's targets are. By default they are plain numbers."""
    output: str | Sequence[str | None] | None = None
    """What the module's output is, such as "heatmaps", or a name for each of its parts."""
    mean: float | Sequence[float] | None = None
    """Subtracted from pixels of 0 to 1 before the module sees them: one number, or three."""
    std: float | Sequence[float] | None = None
    """The pixels are then divided by this: one number, or three."""
    box_margin: float | None = None
    """For keypoints: the factor by which a person's box is widened before it is cut out."""
    center_crop: float | None = None
    """Take this share of the image from its middle, and do not stretch it."""

    def refuse_module_options(self, has_module: bool, has_dataset: bool) -> None:
        if self.layout and not has_dataset:
            raise DemurError("layout applies to a dataset; a file says what its targets are")
        for name, value in vars(self.only(ModuleOptions)).items():
            if value is not None and name != "layout" and not has_module:
                raise DemurError(f"{name} describes your own module, and none is given")
        for name, most in (("box_margin", 4), ("center_crop", 1)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and 0 < float(value) <= most):
                raise DemurError(f"{name} must be above 0 and at most {most}, not {quoted(value)}")


class FitOptions(ModuleOptions, DeviceOptions, ImageOptions, MethodOptions, heading="The fit"):
    method: str = option(
        "der", f"How to estimate uncertainty: {', '.join(METHODS)}.", metavar="NAME"
    )
    transform: Literal["auto", "none", "sqrt", "log"] = option(
        "auto", "Fit the targets' square root or logarithm. `auto` chooses from the data."
    )
    seed: int = option(0, "The random seed for the split and the fit.", ge=0, le=2**32 - 1)
    epochs: int | None = option(
        None, "The number of passes over the data.", ge=1, le=10**6, usual="by the data's size"
    )
    minutes: float | None = option(None, "A time budget for the fit.", gt=0)
    members: int | None = option(None, "The number of networks in the ensemble.", ge=1, le=64)
    width: int | None = option(None, "The number of units in each hidden layer.", ge=4, le=2_048)
    batch_size: int | None = option(
        None, "The number of rows in one step, over all processes.", ge=2, le=65_536
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        takes = method_named(self.method).options
        for keyword, given in vars(self.only(MethodOptions)).items():
            if given is not None and given is not False and keyword not in takes:
                raise DemurError(f"{flag(keyword)} applies to {listed(_of_methods(keyword))} only")
        if "samples" in takes and self.members not in (None, 1):
            raise DemurError(f"{self.method} is one network; --samples sets its number of masks")

    @property
    def masks(self) -> int | None:
        return self.samples or METHODS[self.method].options.get("samples")

    @property
    def dropout_rate(self) -> float:
        return self.dropout or METHODS[self.method].options.get("dropout") or 0.0

    @property
    def seconds(self) -> float:
        return 60 * self.minutes if self.minutes else math.inf

    def refuse_image_options(self, has_module: bool, has_image: bool = False) -> None:
        """For a fit without a backbone of demur's."""
        given = [name for name in ("backbone", "dropout_at") if getattr(self, name)]
        if has_image:
            if given:
                raise DemurError(f"{flag(given[0])} does not apply to your own module")
            return
        of_images = "image_size", "mean", "std", "box_margin", "center_crop"
        given += [name for name in of_images if getattr(self, name) is not None]
        given += ["no_pretrained"] * (not self.pretrained)
        given += ["learning_rate"] * bool(self.learning_rate and not has_module)
        if given:
            hint = "; a dataset gives one as a Pillow image or a Path" * has_module
            raise DemurError(f"{flag(given[0])} applies to images, and this data has none{hint}")


class PolicyOptions(LimitOptions, heading="Intervals and deferral"):
    review_budget: float | None = option(
        None, "The share of ordinary cases to defer to a person.", ge=0, lt=1, usual=DEFAULT_BUDGET
    )
    tolerance: float | str | Mapping[str, float | str] | None = option(
        None,
        "Certify that accepted answers are this close to the truth, such as 5, 10% or "
        "price=10%,days=5.",
    )
    risk: float | None = option(
        None,
        "The share of accepted answers that may miss the tolerance.",
        gt=0,
        lt=1,
        usual=DEFAULT_RISK,
    )
    level: float | None = option(
        None,
        "The share of true values that the intervals should hold.",
        gt=0,
        lt=1,
        usual=DEFAULT_LEVEL,
    )
    new_rows: bool = option(False, "Confirm that the wrapped model was not trained on these rows.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self._kinds()) > 1:
            raise DemurError(
                "the threshold comes from one of --review-budget, --tolerance, "
                "or --max-aleatoric, --max-epistemic and --max-uncertainty; give only one"
            )

    @property
    def kind(self) -> str:
        return next(iter(self._kinds()), "budget")

    def limits(self, targets: Sequence[str], parts: Sequence[str]) -> dict[str, list[float | None]]:
        from demur.policy import limits_for

        return limits_for(targets, parts, **self.maxima)

    def tolerances(self, targets: Sequence[str], layout: "Layout") -> "list[Tolerance] | None":
        from demur.outputs.layouts import per_target

        if self.tolerance is None:
            if self.risk is not None:
                raise DemurError("--risk needs --tolerance: the error that counts as a miss")
            return None
        amounts = per_target(self.tolerance, targets, "--tolerance")
        if absent := [name for name, x in zip(targets, amounts, strict=True) if x is None]:
            raise DemurError(f"--tolerance needs a value for {listed(absent)} too")
        tolerances = [_tolerance(amount) for amount in amounts]
        layout.check_tolerances(tolerances)
        return tolerances

    def or_those_of(self, manifest: "Manifest") -> Self:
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

    def _kinds(self) -> list[str]:
        given = {
            "budget": self.review_budget is not None,
            "tolerance": self.tolerance is not None,
            "thresholds": any(value is not None for value in self.maxima.values()),
        }
        return [kind for kind, is_given in given.items() if is_given]


def _tolerance(value: object) -> "Tolerance":
    from demur.manifest import Tolerance

    if isinstance(value, Tolerance):
        return value
    text = str(value).strip()
    with errors_at("--tolerance"):
        amount = settle(number_readings(text), ".", value, "number or a percentage")
    if not 0 < amount < math.inf:
        raise DemurError(f"--tolerance must be above 0, not {quoted(value)}")
    return Tolerance(amount=amount, relative=text.endswith("%"))


class TrainingOptions(Verbosity, ReadOptions, FitOptions, PolicyOptions, ColumnOptions):
    """What `train` and `wrap` share."""


class TrainOptions(TrainingOptions):
    data: Any = field(kw_only=False)
    out: PathLike | None = field(default=None, kw_only=False)
    trunk: "nn.Module | None" = None
    """A torch module that turns inputs into features. A copy of it is fitted, under the head."""


class WrapOptions(TrainingOptions):
    module: "nn.Module | PathLike | ModelProto | bytes" = field(kw_only=False)
    data: Any = field(kw_only=False)
    out: PathLike | None = field(default=None, kw_only=False)


class CalibrateOptions(Verbosity, DeviceOptions, ReadOptions, SplitOptions, PolicyOptions):
    model: "Model | PathLike" = field(kw_only=False)
    data: Any = field(kw_only=False)
    out: PathLike | None = field(default=None, kw_only=False)


class ByOption(Options):
    by: str | None = option(None, "Also give figures for each value of this column.", metavar="COL")


class CompareOptions(Verbosity, DeviceOptions, ReadOptions, SplitOptions, ByOption):
    old: "Model | PathLike" = field(kw_only=False)
    new: "Model | PathLike" = field(kw_only=False)
    data: Any = field(kw_only=False)
    margin: float | None = option(
        None,
        "Allow the error to rise by this share, such as 0.05.",
        ge=0,
        usual="what two seeds may differ by",
    )


class EvaluateOptions(Verbosity, DeviceOptions, ReadOptions, ByOption):
    model: "Model | PathLike" = field(kw_only=False)
    data: Any = field(kw_only=False)
    ood: Any = option(
        None,
        "Unusual rows. Also measure how well the model tells them from the others.",
        metavar="DATA",
    )
    report: PathLike | None = option(None, "Write a page for choosing a threshold.", metavar="HTML")
