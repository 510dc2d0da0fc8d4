"""Where one instance has its targets: once, or at each of many sites, such as joints or pixels.

Arrays are [rows, *axes, targets] until an answer gives them the layout's `shape`.
"""

import itertools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
from PIL import Image
from pydantic import Field, PositiveInt

from demur.arrays import Flags, Floats
from demur.errors import DemurError, quoted, suggestion
from demur.inputs.base import Json, Save
from demur.inputs.columns import NumberColumn, Record
from demur.io.files import PathLike
from demur.io.images import Window
from demur.io.tables.cells import fold

if TYPE_CHECKING:
    from demur.manifest import Tolerance

# Calibration and the policy look at no more of an instance's sites than this.
MOST_SAMPLED = 2_048
# Postprocessing many maps at once would be bound by memory, and on one core.
SITES_AT_ONCE = 30_000

Causes = dict[int, list[str]]
Arrays = Mapping[str, np.ndarray]
"""One instance's answer, by field."""


class ShownCase(NamedTuple):
    answer: Arrays
    """Empty if the reviewer may not see it."""
    targets: Sequence[str]
    box: Sequence[float]
    """The part of any picture that is shown."""
    radius: float
    """Of an ellipse, in standard deviations."""
    label: Floats | None
    """What it was corrected to."""


class Layout(Record):
    """The defaults suit any layout that has many sites."""

    labels_per_request: ClassVar[int] = 8
    """The most that a client sends at once."""
    is_always_kept: ClassVar[bool] = True
    """Whether the review store keeps a keyed answer's numbers even if it makes no case."""

    kind: str

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the sites, in an answer."""
        raise NotImplementedError

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def axes(self) -> tuple[int, ...]:
        """Of the sites, in the graph."""
        return (self.count,) * bool(self.shape)

    @property
    def rows_at_once(self) -> int:
        return max(1, SITES_AT_ONCE // self.count)

    @property
    def stride(self) -> int:
        """Shares no factor with a row's length, so that the sampled pixels form a lattice."""
        least, length = math.ceil(self.count / MOST_SAMPLED), math.prod(self.shape[-1:])
        return next(s for s in itertools.count(least) if math.gcd(s, length) == 1)

    def answer_shape(self, targets: int) -> tuple[int, ...]:
        """Of one instance's prediction."""
        return (*self.shape, targets) if targets > 1 else self.shape

    # Coordinates

    def windows(self, of_inputs: Floats | None) -> Floats | None:
        """The inputs' windows, if the targets are places in them."""
        return None

    def magnitude(self, values: Floats, windows: Floats | None) -> Floats:
        """What a relative tolerance is a share of."""
        return np.abs(values)

    def covariance(self, variances: Floats) -> Floats | None:
        """Of independent targets, if together they are a point, which has an ellipse."""
        return None

    # Reduction to a score

    def per_site(self, by_row: np.ndarray) -> np.ndarray:
        """Makes an array of [rows, ...] broadcast over the sites."""
        return by_row[:, None]

    def subsample(self, values: np.ndarray) -> np.ndarray:
        """The sites that calibration and the policy look at: all, unless there are thousands."""
        return values[:, :: self.stride] if values.shape[1] == self.count else values

    def size(self, values: Floats) -> Floats:
        """The size of each site's error or spread."""
        return values

    def mean(self, values: np.ndarray) -> Floats:
        """Over the sites."""
        return np.asarray(values.mean(axis=1))

    def score(self, spreads: Floats) -> Floats:
        """[rows, scores]: what a threshold applies to."""
        return self.mean(self.size(self.subsample(spreads)))

    def causes(self, spreads: Any, targets: Sequence[str], over: Flags, rows: Flags) -> Causes:
        """What is too uncertain in each flagged row of an estimate or a result."""
        return {}

    def site_scores(self, spreads: Floats) -> Floats | None:
        """[rows, sites], if an answer also names the sites that are doubtful."""
        return None

    @property
    def named_sites(self) -> Sequence[str]:
        return ()

    def names_of(self, flags: Flags) -> list[list[str]]:
        """The flagged sites of each row."""
        return [list(itertools.compress(self.named_sites, row)) for row in flags.tolist()]

    def check_tolerances(self, tolerances: Sequence["Tolerance"]) -> None:
        """Raises for any that the score cannot express."""

    # Describing it

    def column_prefixes(self) -> dict[str, tuple[slice | int, ...]]:
        """For each group of a scored file's columns, its part of an answer's arrays."""
        return {"": (slice(None),)}

    def words(self) -> str:
        """They follow the targets' names."""
        return ""

    def tolerance_words(self, tolerances: Sequence["Tolerance"], targets: Sequence[str]) -> str:
        return " or ".join(f"{t} in {name}" for name, t in zip(targets, tolerances, strict=True))

    def interface(self) -> object:
        """What callers rely on. A served model is replaced only by one that has the same."""
        return self.kind

    def describe(self) -> Json:
        """Its keys in `inspect --json` and in the service's description of a model."""
        return {"sites": self.model_dump(mode="json") if self.shape else None}

    @property
    def is_drawn(self) -> bool:
        """Whether an answer can be shown on its image."""
        return False

    def draw(self, picture: Image.Image, window: Window, answer: Arrays) -> Image.Image:
        """One instance's answer, on a picture of that window of its image."""
        raise NotImplementedError

    # Reviews

    def review_view(self, case: ShownCase) -> Json:
        """Values for the review page's template."""
        raise NotImplementedError

    def read_form(self, form: Mapping[str, str], targets: Sequence[NumberColumn]) -> Any:
        """What a reviewer typed, as `read_label` takes it, or None. The page writes 1,234.5."""
        values = np.empty((self.count, len(targets)))
        for site, at in np.ndindex(values.shape):
            cell = form.get(f"value-{site}-{at}", "").strip()
            values[site, at] = targets[at].read(cell, ".")
            if cell and math.isnan(values[site, at]):
                raise DemurError(f"{quoted(cell)} is not a number")
        return None if np.isnan(values).all() else values.reshape(*self.axes, -1).tolist()

    def read_label(self, value: Any, targets: Sequence[NumberColumn], complete: bool) -> Floats:
        """[count, targets], with NaN for what was left out. A `complete` one has every target."""
        shape = self.answer_shape(len(targets))
        try:
            label = np.array(value, float)
        except (ValueError, TypeError, OverflowError):
            label = np.zeros(0)
        if label.shape != shape:
            raise DemurError(f"value must be {list(shape)} numbers, with null for any not known")
        return label.reshape(self.count, -1)

    def check_fits_image(self, value: Any, size: tuple[int, int]) -> None:
        """Raises if a label, which `read_label` has taken, cannot be of an image of that size."""

    def export(self, label: Floats, targets: Sequence[str], save: Save) -> Json:
        """A label's cells, in a table that training reads."""
        return self.export_numbers(label, targets)

    def export_numbers(self, values: Floats, names: Sequence[str]) -> Json:
        """A cell for each target: a number, or a list over the sites."""
        by_target = zip(names, values.reshape(*self.axes, -1).T, strict=True)
        return {name: None if np.isnan(v).all() else v.tolist() for name, v in by_target}

    def export_writer(self, out: PathLike) -> Callable[[list[Json]], None]:
        """Checks the file's name at once, and writes the exported cases later."""
        import polars as pl

        from demur.io.tables.writing import format_of, open_writer

        form = format_of(out, None)

        def write_table(records: list[Json]) -> None:
            with open_writer(out, form) as write:
                write(pl.DataFrame(records, infer_schema_length=None), ())

        return write_table


class Numbers(Layout):
    """One value of each target. The arrays have no axis of sites, so most steps do nothing."""

    labels_per_request: ClassVar[int] = 1_000
    shape: ClassVar[tuple[int, ...]] = ()
    rows_at_once: ClassVar[int] = sys.maxsize

    kind: Literal["numbers"] = "numbers"
    arranged: tuple[PositiveInt, ...] = Field(
        default=(), description="The shape that an answer gives the targets, if not one list."
    )

    def answer_shape(self, targets: int) -> tuple[int, ...]:
        return self.arranged or super().answer_shape(targets)

    def interface(self) -> object:
        return self.kind, self.arranged

    def describe(self) -> Json:
        return {"sites": self.model_dump(mode="json") if self.arranged else None}

    def per_site(self, by_row: np.ndarray) -> np.ndarray:
        return by_row

    def subsample(self, values: np.ndarray) -> np.ndarray:
        return values

    def mean(self, values: np.ndarray) -> Floats:
        return values

    def score(self, spreads: Floats) -> Floats:
        return spreads

    def causes(self, spreads: Any, targets: Sequence[str], over: Flags, rows: Flags) -> Causes:
        if len(targets) == 1:
            return {}
        return {
            row: list(itertools.compress(targets, flags))
            for row, flags in zip(np.flatnonzero(rows).tolist(), over[rows].tolist(), strict=True)
        }

    def review_view(self, case: ShownCase) -> Json:
        shown = [{"name": n} | _interval(case.answer, at) for at, n in enumerate(case.targets)]
        return {"targets": shown}

    def read_label(self, value: Any, targets: Sequence[NumberColumn], complete: bool) -> Floats:
        names, cells = [t.name for t in targets], value if isinstance(value, list) else [value]
        if isinstance(value, Mapping):
            cells = per_target(value, names, "value")
        elif self.arranged and cells and isinstance(cells[0], list):
            cells = super().read_label(value, targets, complete)[0].tolist()
        if len(cells) != len(targets):
            raise DemurError(f"value must have one number for each of {', '.join(names)}")
        label = np.array([[t.read(cell) for t, cell in zip(targets, cells, strict=True)]])
        if complete and 0 < np.isnan(label).sum() < len(targets):
            raise DemurError(f"this case needs a value for each of {', '.join(names)}")
        return label


def per_target(value: Any, targets: Sequence[str], option: str) -> list[Any]:
    """One value for all targets, or a mapping by name, as a list with None for the unnamed."""
    if not isinstance(value, Mapping):
        return [value] * len(targets)
    value = {str(name): amount for name, amount in value.items()}
    by_fold = {fold(name): amount for name, amount in value.items()}
    for name in value:
        if fold(name) not in map(fold, targets):
            raise DemurError(f"{option}: {quoted(name)} is no target; {suggestion(name, targets)}")
    return [by_fold.get(fold(target)) for target in targets]


def _interval(answer: Arrays, at: int) -> Json:
    if not answer:
        return {}
    values = {name: answer[name][0, at] for name in ("lower", "prediction", "upper")}
    lower, prediction, upper = values.values()
    # Enough digits to tell the three apart, whatever their offset.
    digits = max(0, 2 - math.floor(math.log10(upper - lower))) if upper > lower else 2
    share = (prediction - lower) / (upper - lower) if upper > lower else 0.5
    return {"share": share} | {name: f"{value:,.{digits}f}" for name, value in values.items()}
