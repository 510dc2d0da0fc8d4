"""A user's torch Datasets, loaders and arrays, as items with named inputs and a target."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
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

from demur.arrays import Indices
from demur.errors import DemurError, errors_at, listed
from demur.inputs.base import Input, cell_numbers
from demur.inputs.columns import NumberColumn, match_names
from demur.inputs.image import IMAGE
from demur.inputs.tensors import as_numpy, is_array
from demur.training.data.loader import LoadedTable

TARGET_KEYS = "target", "targets", "label", "labels", "y"
Key = str | int | None
"""Of an input in an item: its name, its position, or None if it is the only one."""


class Items:
    def __init__(self, data: Any, targets: Sequence[str], several: bool) -> None:
        """An item of three or more parts is taken only by a model that has `several` inputs."""
        self._dataset = _indexed(data)
        self.is_correction = np.zeros(len(self._dataset), bool)
        stems = (re.sub(r"(_\d+)+$", "", name) for name in targets)
        self._targets, self._candidates = list(targets), [*stems, *TARGET_KEYS]
        self._several = several
        inputs, target = self._split(0, self._dataset[0])
        self.target_shape = _numbers(target, 0).shape
        self.first: dict[Key, Any] = {None: inputs}
        """The first item's inputs."""
        if isinstance(inputs, Mapping):
            self.first = {key: value for key, value in inputs.items() if not isinstance(value, str)}
        elif isinstance(inputs, _Parts) or any(map(_is_part, _listed(inputs))):
            self.first = dict(enumerate(inputs))

    def __len__(self) -> int:
        return len(self._dataset)

    def add_corrections(self, data: Any) -> None:
        self._dataset = ConcatDataset([self._dataset, added := _indexed(data)])
        self.is_correction = np.append(self.is_correction, np.ones(len(added), bool))

    def read(self, rows: Indices, keys: Sequence[Key]) -> tuple[list[Any], np.ndarray]:
        """A batch of each of these inputs, and the targets."""
        if type(self._dataset) in (TensorDataset, _Arrays):
            inputs, truth = self._split(0, self._dataset[rows])
            return [_numbers(_input(inputs, key, 0), 0) for key in keys], _numbers(truth, 0)
        batches: list[list[Any]] = [[] for _ in keys]
        truths = []
        for row in rows.tolist():
            inputs, target = self._split(row, self._dataset[row])
            truths.append(_numbers(target, row))
            if truths[-1].shape != self.target_shape:
                raise DemurError(f"item {row} of the dataset has other shapes than item 0")
            for batch, key in zip(batches, keys, strict=True):
                value = _input(inputs, key, row)
                batch.append(value if is_image(value) else _numbers(value, row))
        return batches, np.stack(truths)

    def _split(self, row: int, item: Any) -> tuple[Any, Any]:
        if isinstance(item, Mapping):
            if self._targets and all(name in item for name in self._targets):
                keys = self._targets
            elif not (keys := [key for key in self._candidates if key in item][:1]):
                raise DemurError(
                    f"item {row} of the dataset has {listed(item)}; name the target with --target"
                )
            parts = [_numbers(item[key], row) for key in keys]
            inputs = {key: value for key, value in item.items() if key not in keys}
            return inputs, np.stack(parts, -1) if len(parts) > 1 else parts[0]
        if (
            not isinstance(item, tuple | list)
            or len(item) < 2
            or (len(item) > 2 and not self._several)
        ):
            raise _no_pair(row)
        return item[0] if len(item) == 2 else _Parts(item[:-1]), item[-1]


class _Parts(tuple[Any, ...]):
    """Inputs by position, even if each is one number."""


class _Arrays(Dataset[Any]):
    def __init__(self, inputs: Any, targets: Any) -> None:
        self._names = list(inputs) if isinstance(inputs, Mapping) else None
        self._is_one = is_array(inputs)
        self._inputs, self._targets = list(map(as_numpy, _batches(inputs))), as_numpy(targets)
        for batch in self._inputs:
            if len(batch) != len(targets):
                raise DemurError(f"there are {len(batch):,} inputs and {len(targets):,} targets")

    def __len__(self) -> int:
        return len(self._targets)

    def __getitem__(self, at: Any) -> tuple[Any, Any]:
        parts = _Parts(batch[at] for batch in self._inputs)
        inputs = dict(zip(self._names, parts, strict=True)) if self._names else parts
        return parts[0] if self._is_one else inputs, self._targets[at]


def table_items(
    loaded: LoadedTable,
    parts: Sequence[Input],
    keys: Sequence[Key],
    targets: Sequence[str],
    shape: tuple[int, ...],
) -> Dataset[Any]:
    """Of a table with a column for each input and target, as `reviews export` writes it.

    The items have the inputs under these `keys`, and a target of this `shape`.
    """
    frame, items = loaded.batch.frame, []
    with errors_at(loaded.table.label):
        columns = match_names([*(part.name for part in parts), *targets], frame.columns)
    cells = [
        part.frame_instances(frame[[column]], [column], loaded.folder)
        for part, column in zip(parts, columns, strict=False)
    ]
    labels = frame[columns[len(parts) :]].rows()
    if math.prod(shape) == len(targets):
        labels = loaded.read([NumberColumn(name=name) for name in targets])[0].tolist()
    for row, (label, *values) in enumerate(zip(labels, *cells, strict=True)):
        with errors_at(loaded.table.place(loaded.batch, row)):
            for part, value in zip(parts, values, strict=True):
                for problem in part.rows([value]).problems.values():
                    raise DemurError(problem.message)
            try:
                target = np.array(list(map(cell_numbers, label)), float).T.reshape(shape)
            except (ValueError, TypeError):
                raise DemurError(f"{listed(targets)} must hold {list(shape)} numbers") from None
        inputs = {
            key: value[IMAGE] if isinstance(value, Mapping) else np.asarray(value)
            for key, value in zip(keys, values, strict=True)
        }
        items.append((inputs.get(None, inputs), target))
    return ConcatDataset([items])  # type: ignore[list-item]


def is_dataset(data: Any) -> bool:
    if isinstance(data, tuple) and len(data) == 2:
        return all(map(is_array, [*_batches(data[0]), data[1]]))
    return isinstance(data, Dataset | DataLoader)


def is_image(value: object) -> bool:
    return isinstance(value, Image.Image | os.PathLike)


def _is_part(value: Any) -> bool:
    return is_image(value) or (is_array(value) and value.ndim > 0)


def _listed(inputs: Any) -> Sequence[Any]:
    return inputs if isinstance(inputs, tuple | list) else ()


def _batches(inputs: Any) -> list[Any]:
    if isinstance(inputs, Mapping):
        return list(inputs.values())
    return list(_listed(inputs)) or [inputs]


def _input(inputs: Any, key: Key, row: int) -> Any:
    try:
        return inputs if key is None else inputs[key]
    except (LookupError, TypeError):
        raise DemurError(f"item {row} of the dataset has no input {key!r}") from None


def _numbers(value: Any, row: int) -> np.ndarray:
    try:
        array = np.asarray(as_numpy(value))
    except (ValueError, TypeError, RuntimeError) as error:
        raise _no_pair(row) from error
    if array.dtype.kind not in "fiub":
        raise _no_pair(row)
    return array


def _no_pair(row: int) -> DemurError:
    return DemurError(f"item {row} of the dataset is not an (input, target) pair of numbers")


def _indexed(data: Any) -> Any:
    dataset = _Arrays(*data) if isinstance(data, tuple) else data
    dataset = _loaded(data) if isinstance(data, DataLoader) else dataset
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
