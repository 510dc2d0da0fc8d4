"""A user's own torch Dataset, with their own module or without one."""

import contextlib
import copy
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)

from demur.arrays import Floats, Indices
from demur.errors import DemurError, one_line
from demur.inputs.base import Input
from demur.inputs.columns import Column, NumberColumn, Rows
from demur.inputs.tensors import TensorInput
from demur.manifest import Manifest, Target
from demur.methods import METHODS
from demur.models.tensors import SMALL_INPUT, Body, FrozenBody
from demur.outputs.joints import Joints
from demur.outputs.layouts import Layout, Numbers
from demur.outputs.maps import Map
from demur.training.data.labelled import Labelled
from demur.training.options import FitOptions
from demur.training.tasks import transforms
from demur.training.tasks.base import SAMPLE_ROWS, Architecture, Recipe, row_hash
from demur.training.tasks.keypoints import AXES
from demur.training.tasks.table import TableTask
from demur.training.tasks.tensors import TensorTask

MOST_TARGETS, MOST_JOINTS = 64, 256
BYTES_AT_ONCE = 4 << 20


class UserModule(NamedTuple):
    module: nn.Module
    trained: bool


class DatasetTask(TensorTask):
    input: TensorInput
    label = "the dataset"

    def __init__(
        self,
        sources: list[Any],
        user: UserModule | None,
        names: Sequence[str],
        manifest: Manifest | None,
    ) -> None:
        datasets = list(map(_indexed, sources))
        self._dataset: Any = ConcatDataset(datasets) if len(datasets) > 1 else datasets[0]
        self._user, self.fit_only = user, np.arange(len(self._dataset)) >= len(datasets[0])
        if user is not None and not isinstance(user.module, nn.Module):
            raise DemurError(
                f"the module must be a torch.nn.Module, not {type(user.module).__name__}"
            )
        self._frozen = user is not None and user.trained
        self.numbers = np.arange(len(self._dataset))
        inputs, targets = self._pair(0)
        self._shapes = inputs.shape, targets.shape
        self.layout, count = _layout(targets.shape)
        row_bytes = 4 * inputs.size + 128 * targets.size
        self.rows_at_once = int(np.clip(BYTES_AT_ONCE // row_bytes, 4, 512))
        self.input = TensorInput(shape=inputs.shape)
        self.target_names = list(names or _default_names(self.layout, count))
        if manifest is not None:
            self.target_names = [target.name for target in manifest.targets]
            same_input = manifest.input.interface() == self.input.interface()
            if not same_input or manifest.layout != self.layout:
                raise DemurError(
                    "the dataset's inputs or targets have other shapes than the model's"
                )
        if len(self.target_names) != count:
            raise DemurError(
                f"the dataset has {count} targets, and {len(self.target_names)} are named"
            )
        hashes: list[int] = []
        total = np.zeros(inputs.shape)
        with _same_draws():
            for rows in self.parts(self.numbers):
                read, truth = self.read(rows)
                pairs = zip(read.values, truth, strict=True)
                hashes += (row_hash(x.tobytes(), y.tobytes()) for x, y in pairs)
                total += read.values.sum(axis=0, dtype=np.float64) / len(self)
        self.row_hashes = np.array(hashes, np.uint64)
        means = total.ravel().tolist() if total.size <= SMALL_INPUT else [total.mean()]
        typical = tuple(float(f"{mean:.7g}") for mean in means)
        self.input = TensorInput(shape=inputs.shape, typical=typical)

    def read(self, rows: Indices) -> tuple[Rows, Floats]:
        if type(self._dataset) is TensorDataset:
            inputs, truth = (_as_array(part[rows]) for part in self._dataset.tensors)
        else:
            pairs = list(map(self._pair, rows.tolist()))
            for row, pair in zip(rows, pairs, strict=True):
                if (pair[0].shape, pair[1].shape) != self._shapes:
                    raise DemurError(f"item {row} of the dataset has other shapes than item 0")
            inputs, truth = map(np.stack, zip(*pairs, strict=True))
        read = self.input.rows(inputs.reshape(len(rows), *self.input.shape))  # type: ignore[arg-type]
        for at, problem in read.problems.items():
            raise DemurError(f"item {rows[at]} of the dataset: {problem}")
        truth = truth.reshape(len(rows), *self.layout.axes, len(self.target_names))
        return read, np.where(np.isfinite(truth), truth, np.nan).astype(np.float64)

    def prepare(self, rows: Indices, groups: Indices, options: FitOptions) -> None:
        read, truth = self.read(rows[: min(SAMPLE_ROWS, 16 * self.rows_at_once)])
        if self._frozen:
            self.targets = self._error_scales(read.values, truth, options)
            return
        columns = truth.reshape(-1, truth.shape[-1]).T
        self.targets = [
            transforms.candidates(NumberColumn(name=name), values, options.transform)[0]
            for name, values in zip(self.target_names, columns, strict=True)
        ]
        if isinstance(self.layout, Joints):
            shared = {"scale": max(t.scale for t in self.targets), "floor": None, "cap": None}
            self.targets = [target.model_copy(update=shared) for target in self.targets]

    def build(self, rows: Indices, options: FitOptions) -> Architecture:
        if self._user is None:
            return self.build_around(Body(), rows, options, 64, 3)
        module = self._module()
        with _blaming_the_module():
            example = torch.from_numpy(self.read(rows[:2])[0].values)
            body = FrozenBody(module, example) if self._frozen else Body(module)
            return self.build_around(body, rows, options, 32, 2)

    def recipe(self, rows: int, options: FitOptions) -> Recipe:
        batch = min(rows, 128, max(16, self.rows_at_once))
        most = 1_000 if self._frozen else 10_000
        return Recipe(batch, int(np.clip(30 * rows / batch, 1_000, most)), 4e-3, 2e-3)

    def _module(self) -> nn.Module:
        """A copy, so that the caller's own is left as it was."""
        module = self._user.module if self._user else nn.Identity()
        if isinstance(module, torch.jit.ScriptModule):
            raise DemurError("a TorchScript module cannot be exported; give the torch.nn.Module")
        # Weight normalisation leaves computed tensors on a layer, which deepcopy refuses.
        fields = (value for layer in module.modules() for value in vars(layer).values())
        computed = {id(v): v.detach().clone() for v in fields if isinstance(v, Tensor)}
        return copy.deepcopy(module, computed).cpu().float()

    def _error_scales(self, inputs: np.ndarray, truth: Floats, options: FitOptions) -> list[Target]:
        """A power of two near the usual error: dividing by it and multiplying back is exact."""
        if options.transform not in ("auto", "none") or METHODS[options.method].dropout:
            raise DemurError("wrap keeps the predictions, so it takes no transform and no dropout")
        module = self._module().eval()
        with _blaming_the_module(), torch.no_grad():
            parts = torch.split(torch.from_numpy(inputs), self.rows_at_once)
            predicted = torch.cat([module(part.clone()) for part in parts]).numpy()
        if predicted.size != truth.size:
            raise DemurError(
                f"the module gives {list(predicted.shape[1:])} for an input, and a target is "
                f"{list(self._shapes[1])}"
            )
        errors = np.abs(predicted.reshape(truth.shape) - truth).reshape(-1, truth.shape[-1])
        usual = np.ma.masked_invalid(errors).mean(axis=0).filled(0)
        if not usual.all():
            raise DemurError(
                "the module makes no errors here; give rows that it was not trained on"
            )
        usual = np.full_like(usual, usual.max()) if isinstance(self.layout, Joints) else usual
        return [
            Target(name=name, center=0, scale=2 ** round(math.log2(2 * error)))
            for name, error in zip(self.target_names, usual, strict=True)
        ]

    def _pair(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        item = self._dataset[row]
        try:
            inputs, targets = item if isinstance(item, tuple | list) else ()
            return np.atleast_1d(_as_array(inputs)), _as_array(targets)
        except (ValueError, TypeError) as error:
            raise DemurError(
                f"item {row} of the dataset is not an (input, target) pair of numbers"
            ) from error


def _default_names(layout: Layout, count: int) -> Sequence[str]:
    if isinstance(layout, Joints):
        return AXES[:count]
    return [f"target_{at}" for at in range(count)] if count > 1 else ["target"]


def _layout(shape: tuple[int, ...]) -> tuple[Layout, int]:
    """The layout and the number of targets that a target of this shape stands for."""
    shape = tuple(size for size in shape if size != 1)
    if len(shape) < 2 and math.prod(shape) <= MOST_TARGETS:
        return Numbers(), math.prod(shape)
    if len(shape) == 2 and shape[1] in (2, 3) and shape[0] <= MOST_JOINTS:
        return Joints(names=tuple(f"joint_{at}" for at in range(shape[0]))), shape[1]
    if len(shape) == 2:
        return Map(height=shape[0], width=shape[1]), 1
    raise DemurError(
        f"a target of shape {list(shape)} is none of: up to {MOST_TARGETS} numbers, "
        "[joints, 2 or 3], or [height, width]"
    )


@contextlib.contextmanager
def _blaming_the_module() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, AttributeError, IndexError) as error:
        why = one_line(error)
        raise DemurError(
            f"the module must take a float32 batch and give one tensor: {why}"
        ) from error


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

    def served_input(self) -> Input:
        changes = {"table": self.input, "typical": tuple(self.input.example.values())}
        return self._tensor.model_copy(update=changes)


def is_dataset(data: object) -> bool:
    pair = isinstance(data, tuple) and len(data) == 2
    arrays = pair and all(isinstance(part, Tensor | np.ndarray) for part in data)  # type: ignore[attr-defined]
    return arrays or isinstance(data, Dataset | DataLoader)


def _indexed(data: Any) -> Any:
    if not is_dataset(data):
        raise DemurError("corrections to a dataset must be a dataset too")
    if isinstance(data, tuple):
        if len(data[0]) != len(data[1]):
            raise DemurError(f"there are {len(data[0]):,} inputs and {len(data[1]):,} targets")
        return TensorDataset(*(torch.tensor(_as_array(part)) for part in data))
    dataset = _loaded(data) if isinstance(data, DataLoader) else data
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
        raise DemurError("the dataset needs items and a length, so that some can be held out")
    return dataset


def _loaded(loader: Any) -> Any:
    """The items that the loader would give. A validation loader may sample from all the data."""
    sampler: Any = getattr(loader.batch_sampler, "sampler", None)
    if loader.collate_fn is default_collate:
        if isinstance(sampler, SubsetRandomSampler):
            return Subset(loader.dataset, sorted(map(int, sampler.indices)))
        plain = type(sampler) in (SequentialSampler, RandomSampler)
        if plain and len(sampler) == len(loader.dataset):
            return loader.dataset
    raise DemurError(
        "this DataLoader has its own sampler or collate_fn; give a Dataset of its items"
    )


@contextlib.contextmanager
def _same_draws() -> Iterator[None]:
    """Random augmentation inside a dataset must not make it look like another one."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([]):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = value.float() if value.dtype == torch.bfloat16 else value
    if (array := np.asarray(value)).dtype.kind not in "fiub":
        raise DemurError("the dataset must hold numbers")
    return array
