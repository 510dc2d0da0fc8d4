"""A user's own torch Dataset, with their own module or without one."""

import contextlib
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from demur.arrays import Floats, Indices
from demur.errors import DemurError, listed
from demur.inputs.base import Input
from demur.inputs.columns import Column, NumberColumn, Rows
from demur.inputs.image import IMAGE, ImageInput
from demur.inputs.instances import KEY
from demur.inputs.named import NamedImageInput, NamedInput, Part
from demur.inputs.tensors import TensorInput, as_numpy
from demur.manifest import Manifest, Target
from demur.models.bodies import SMALL_INPUT, Body, Signature
from demur.outputs.joints import Joints
from demur.outputs.layouts import Numbers
from demur.text.numbers import number
from demur.training.data.labelled import Labelled
from demur.training.data.loader import LoadedTable
from demur.training.options import FitOptions
from demur.training.tasks import dataset_targets, transforms
from demur.training.tasks.base import SAMPLE_ROWS, row_hash
from demur.training.tasks.given_errors import mean_errors
from demur.training.tasks.items import Items, Key, is_image, table_items
from demur.training.tasks.module import ModuleTask, UserModule, WrongInput
from demur.training.tasks.module_images import image_input, pixels_for
from demur.training.tasks.table import TableTask

BYTES_AT_ONCE, PROBED_ROWS = 4 << 20, 16
# More targets than this would make an ensemble's evidence large and its pilot fit slow.
MOST_TABLE_TARGETS = 64
# A longer sequence of ids has one value throughout in the model's example.
LONGEST_EXAMPLE = 8_192


class DatasetTask(ModuleTask):
    label = "the dataset"

    def __init__(
        self,
        sources: list[Any],
        user: UserModule | None,
        names: Sequence[str],
        using: FitOptions | Manifest,
    ) -> None:
        """The first source is the data, and any others hold corrections.

        Where the inputs are already known, a source may be a `LoadedTable`. `using` is the
        options for a new model, or the manifest of an existing one.
        """
        self.user, is_new, data = user, isinstance(using, FitOptions), sources[0]
        if isinstance(using, Manifest):
            names = [target.name for target in using.targets]
            model_input: Any = using.input
            self.input, self._parts = (
                model_input,
                list(getattr(model_input, "parts", [model_input])),
            )
            if isinstance(data, LoadedTable):
                self.label, keys = data.table.label, [part.name for part in self._parts]
                data = table_items(
                    data, self._parts, keys, names, using.layout.answer_shape(len(names))
                )
        self._items = Items(data, names, several=user is not None or not is_new)
        shape = self._items.target_shape
        if isinstance(using, Manifest):
            self.layout, self.target_names = using.layout, list(names)
            self._match_keys()
        else:
            self.layout, self.target_names = dataset_targets.described(shape, using.layout, names)
            signature = self._choose_input(using)
        for more in sources[1:]:
            if isinstance(more, LoadedTable):
                more = table_items(more, self._parts, self._keys, self.target_names, shape)
            self._items.add_corrections(more)
        self.numbers, self.fit_only = np.arange(len(self._items)), self._items.is_correction
        row_bytes = sum(4 * math.prod(part.shape) for part in self._parts) + 128 * math.prod(shape)
        self.rows_at_once = int(np.clip(BYTES_AT_ONCE // row_bytes, 4, 512))
        with _same_draws():
            if isinstance(using, FitOptions):
                self._connect(signature, using)
                if user is not None and user.trained:
                    self._check_precision(user)
                self._describe_tensors()
            self._survey(is_new)

    @property
    def is_table(self) -> bool:
        """Its rows are a few numbers with plain targets, and there is no module."""
        is_small = (
            isinstance(self.input, TensorInput) and math.prod(self.input.shape) <= SMALL_INPUT
        )
        is_plain = isinstance(self.layout, Numbers) and len(self.target_names) <= MOST_TABLE_TARGETS
        return is_small and is_plain and self.user is None

    def read(self, rows: Indices) -> tuple[Rows, Floats]:
        batches, truth = self._items.read(rows, self._keys)
        instances = batches[0]
        if isinstance(self.input, NamedInput):
            names = self.input.column_names()
            instances = [dict(zip(names, row, strict=True)) for row in zip(*batches, strict=True)]
        elif self._parts[0].shape == (1,):
            instances = [np.atleast_1d(value) for value in instances]
        read = self.input.rows(instances)
        for at, problem in sorted(read.problems.items()):
            raise DemurError(problem.at(f"item {rows[at]} of the dataset"))
        truth = truth.reshape(len(rows), *self.layout.axes, len(self.target_names))
        return read, np.where(np.isfinite(truth), truth, np.nan).astype(np.float64)

    def prepare(self, rows: Indices, groups: Indices, options: FitOptions) -> None:
        if self.wraps:
            super().prepare(rows, groups, options)
            return
        truth = self.read(rows[: min(SAMPLE_ROWS, 16 * self.rows_at_once)])[1]
        columns = truth.reshape(-1, truth.shape[-1]).T
        self.targets = [
            transforms.candidates(NumberColumn(name=name), values, options.transform)[0]
            for name, values in zip(self.target_names, columns, strict=True)
        ]
        if isinstance(self.layout, Joints):
            shared = {"scale": max(t.scale for t in self.targets), "floor": None, "cap": None}
            self.targets = [target.model_copy(update=shared) for target in self.targets]

    def _choose_input(self, options: FitOptions) -> Signature:
        """The inputs go to the module as a DataLoader's batch of them would."""
        first, takes = self._items.first, self.user.parameters if self.user else []
        named = [p.name for p in takes if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        is_open = len(named) < len(takes)
        keys, keywords = list(first), [key for key in first if isinstance(key, str)]
        if keywords and set(named) & set(keywords) and not is_open:
            keys = keywords = [key for key in keywords if key in named]  # type: ignore[assignment]
        if not keys:
            raise DemurError("item 0 of the dataset has no input")
        fits = set(keywords) <= set(named) if keywords else len(keys) <= len(named)
        packed = not fits and len(named) == 1
        names = keywords or [*named[: len(keys) * fits]] or [f"input_{key}" for key in keys]
        names = ["inputs"] if keys == [None] else names
        images = [at for at, key in enumerate(keys) if is_image(first[key])]
        if len(images) > 1:
            raise DemurError("a model takes one image; give any others as tensors")
        options.refuse_image_options(self.user is not None, has_image=bool(images))
        self._keys: list[Key] = keys
        self._set_parts(
            [
                image_input(self.user, options, False)
                if at in images
                else _tensor_input(name, first[key], alone=len(keys) == 1)
                for at, (name, key) in enumerate(zip(names, keys, strict=True))
            ]
        )
        return Signature(tuple(keywords), packed, next(iter(images), None))

    def _match_keys(self) -> None:
        """Finds an existing model's inputs in the items."""
        first = self._items.first
        self._keys = list(first)
        if any(isinstance(key, str) for key in first):
            image = next((key for key, value in first.items() if is_image(value)), IMAGE)
            self._keys = [image if isinstance(p, ImageInput) else p.name for p in self._parts]
            self._keys = list(first) if len(first) == len(self._parts) == 1 else self._keys
        wanted = self.layout.answer_shape(len(self.target_names))
        same_target = dataset_targets.fits(self._items.target_shape, wanted)
        if len(self._keys) != len(self._parts) or not same_target:
            raise DemurError("the dataset's inputs or targets have other shapes than the model's")

    def _set_parts(self, parts: list[Part]) -> None:
        self._parts, names = parts, [part.name for part in parts]
        if KEY in names or len(set(names)) < len(names):
            raise DemurError(
                f"the inputs are {listed(names)}, and a request keeps {KEY!r} for the review queue "
                f"and {IMAGE!r} for its picture; rename the input"
            )
        kind = NamedImageInput if any(isinstance(p, ImageInput) for p in parts) else NamedInput
        self.input = kind(parts=tuple(parts)) if len(parts) > 1 else parts[0]

    def _connect(self, signature: Signature, options: FitOptions) -> None:
        """One input goes as float32, unless the module does better with it in its own type."""
        pixels = None if signature.image is None else pixels_for(self.user, options)

        def error_with(parts: list[Part]) -> float:
            self._set_parts(parts)
            try:
                self.connect(signature, pixels, options)
            except WrongInput:
                return math.inf
            return float(mean_errors(*self._some_predictions()).sum()) if self.wraps else 0

        if isinstance(self.input, TensorInput) and self.input.dtype != "float32":
            own = self._parts
            floats: list[Part] = [self.input.model_copy(update={"dtype": "float32"})]
            # A module may take both, and scale only bytes. Rounding must not decide.
            error = error_with(floats)
            is_own = error == math.inf or (error and error_with(own) < 0.99 * error)
            self._set_parts(own if is_own else floats)
        self.connect(signature, pixels, options)

    def _some_predictions(self) -> tuple[Floats, Floats]:
        return self.predictions_and_truth(self.numbers[:PROBED_ROWS])

    @torch.no_grad()
    def _check_precision(self, user: UserModule) -> None:
        """The graph is float32, which loses the seconds of a Unix time, say."""
        rows = self.numbers[:PROBED_ROWS]
        batches = self._items.read(rows, self._keys)[0]
        doubles = [at for at, b in enumerate(batches) if getattr(b[0], "dtype", None) == np.float64]
        if not doubles or "prediction" not in self.body.signature.roles:
            return
        arguments = self.body.arguments(self.examples(rows))
        for at in doubles:
            arguments[at] = torch.from_numpy(np.stack(batches[at])).reshape(arguments[at].shape)
        try:
            theirs = Body(user.copy(), self.body.signature).outputs(arguments)["prediction"]
        except (RuntimeError, ValueError):
            # It does not take float64, so its callers convert too.
            return
        predicted, truth = self._some_predictions()
        exact = theirs.double().numpy().reshape(truth.shape)
        change, error = mean_errors(predicted, exact), mean_errors(exact, truth)
        if (lost := change > 0.1 * error).any() and error[lost].all():
            raise DemurError(
                f"in float32, the module's predictions would change by {number(change.max())}; "
                "centre its large numbers, or wrap its ONNX file, which may keep float64"
            )

    def _describe_tensors(self) -> None:
        samples = self.sample_inputs()
        self._set_parts(
            [
                p.model_copy(update={"typical": _typical(rows)})
                if isinstance(p, TensorInput)
                else p
                for p, rows in zip(self.bounded(self._parts, samples), samples, strict=True)
            ]
        )

    def _survey(self, is_new: bool) -> None:
        """Reads every item now, so that a bad one is not found an hour into the fit."""
        hashes: list[int] = []
        shapes: list[float] = []
        for rows in self.parts(self.numbers):
            read, truth = self.read(rows)
            pairs = zip(read.values, truth, strict=True)
            hashes += (row_hash(x.tobytes(), y.tobytes()) for x, y in pairs)
            shapes += () if read.windows is None else list(np.divide(*read.windows.T[2:]))
        self.row_hashes = np.array(hashes, np.uint64)
        if shapes and is_new:
            seen = {"narrowest": float(min(shapes)), "widest": float(max(shapes))}
            self._set_parts(
                [p.model_copy(update=seen) if isinstance(p, ImageInput) else p for p in self._parts]
            )


def _tensor_input(name: str, value: Any, alone: bool) -> TensorInput:
    try:
        array = np.asarray(as_numpy(value))
    except (ValueError, TypeError, RuntimeError):
        # Reading the item says what is wrong with it.
        array = np.zeros(1)
    own = array.dtype.name in ("bool", "uint8", "int32")
    dtype: Any = array.dtype.name if own else "int64" if array.dtype.kind in "iu" else "float32"
    return TensorInput(name=name, shape=array.shape or (1,) * alone, dtype=dtype)


def _typical(sample: np.ndarray) -> tuple[float, ...]:
    """A blend of the rows, since the model file may hold none of them."""
    rows = sample.reshape(len(sample), -1).astype(np.float64)
    if sample.dtype.kind == "f":
        means = rows.mean(axis=0) if rows.shape[1] <= SMALL_INPUT else [rows.mean()]
        return tuple(float(f"{mean:.7g}") for mean in means)
    rows = rows if rows.shape[1] <= LONGEST_EXAMPLE else rows.reshape(-1, 1)
    return tuple(np.quantile(rows, 0.5, axis=0, method="higher").tolist())


class ArrayTask(TableTask):
    """Small arrays with no module: fitted as a table's columns, and served as a tensor."""

    def __init__(
        self, dataset: DatasetTask, columns: list[Column], targets: list[Target] | None = None
    ) -> None:
        """`columns` and `targets` are an existing model's."""
        self._tensor, (read, truth) = dataset.input, dataset.read(dataset.numbers)
        values = read.values.reshape(len(truth), -1).astype(np.float64)
        # Padded, because the encoder orders columns by name.
        names = (f"input_{at:0{len(str(values.shape[1]))}}" for at in range(values.shape[1]))
        columns = columns or [NumberColumn(name=name) for name in names]
        named = [NumberColumn(name=name) for name in dataset.target_names]
        rest = dataset.numbers, dataset.grouped_by, dataset.fit_only
        # A tensor holds only numbers, so none of its columns may become a category.
        numeric = [column.name for column in columns]
        table = Labelled(dataset.label, columns, values, named, truth, *rest, numeric=numeric)
        super().__init__(table, targets)
        self.layout = dataset.layout

    def served_input(self) -> Input:
        changes = {"table": self.input, "typical": tuple(self.input.example.values())}
        return self._tensor.model_copy(update=changes)


@contextlib.contextmanager
def _same_draws() -> Iterator[None]:
    """Random augmentation inside a dataset must not make it look like another one."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([]):
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(0)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
