"""Whatever a user passes as a dataset, as items that can be read by number."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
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

from demur.errors import DemurError


def is_dataset(data: object) -> bool:
    pair = isinstance(data, tuple) and len(data) == 2
    arrays = pair and all(isinstance(part, Tensor | np.ndarray) for part in data)  # type: ignore[attr-defined]
    return arrays or isinstance(data, Dataset | DataLoader)


def indexed(data: Any) -> Any:
    if not is_dataset(data):
        raise DemurError("corrections to a dataset must be a dataset too")
    if isinstance(data, tuple):
        if len(data[0]) != len(data[1]):
            raise DemurError(f"there are {len(data[0]):,} inputs and {len(data[1]):,} targets")
        return TensorDataset(*(torch.tensor(as_array(part)) for part in data))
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
def same_draws() -> Iterator[None]:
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


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = value.float() if value.dtype == torch.bfloat16 else value
    if (array := np.asarray(value)).dtype.kind not in "fiub":
        raise DemurError("the dataset must hold numbers")
    return array
