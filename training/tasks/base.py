"""The Task seam: what one kind of labelled data gives the fit, the calibration and evaluation."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from demur.arrays import Flags, Floats, Indices
from demur.errors import DemurError, quoted
from demur.inputs.base import GRAPH_INPUT, Input
from demur.inputs.columns import Rows
from demur.manifest import Drivers, Target
from demur.models.network import Network
from demur.models.trunks import Inputs, Trunk
from demur.outputs.layouts import Layout, Numbers
from demur.outputs.units import Units
from demur.training.data.fingerprints import digest_of
from demur.training.data.partition import Dependence
from demur.training.data.splitting import Groups
from demur.training.fit.novelty import fit_feature_novelty
from demur.training.options import FitOptions, SplitOptions

# Describing the targets, and standardising tensors, takes no more rows than this.
SAMPLE_ROWS = 2_000
RowHashes = NDArray[np.uint64]


class Recipe(NamedTuple):
    """How a task is fitted, where the options do not say."""

    batch: int
    steps: int
    rate: float
    pretrained_rate: float = 0.0
    longest: int = 15
    """With --minutes alone the fit takes all of them, up to this many times its steps."""
    cross_validated: bool = False
    """Each member is validated on a fold of the fitted rows that it leaves out."""
    measured_rows: int = 20_000
    prefetch: bool = False
    """Other threads may load the batches."""


class Architecture(NamedTuple):
    trunk: Trunk
    members: int
    width: int
    bytes_per_instance: int


class Task:
    """Rows are read when they are needed, so that they need not fit in memory."""

    label: str
    input: Input
    layout: Layout = Numbers()
    target_names: list[str]
    targets: list[Target]
    """Set by `prepare`, or by the model that the data is opened for."""
    numbers: Indices
    """How a user finds each row in their file."""
    row_hashes: RowHashes
    labels_hash = 0
    """Of any labels that the rows' hashes leave out."""
    fit_only: Flags
    """Corrections from the review queue, which may never be held out."""
    groups: Groups | None = None
    hidden: Flags | None = None
    """Rows to read as if their group were new."""
    rows_at_once = 32
    most_threads = 1_024

    def __len__(self) -> int:
        return len(self.numbers)

    def read(self, rows: Indices) -> tuple[Rows, Floats]:
        """The inputs as serving reads them, and the truth: [rows, any sites, targets]."""
        raise NotImplementedError

    def dependence(self, asked: SplitOptions, seed: int, training: bool) -> Dependence:
        """What ties the rows together: the column that was named, or what the data shows."""
        if asked.split_column:
            return Dependence(self.grouped_by(asked.split_column, "--split-by"))
        return Dependence(None if asked.split_by else self.groups)

    def fit_options(self, given: FitOptions) -> FitOptions:
        """With whatever the task has already settled, such as the method."""
        return given

    def prepare(self, rows: Indices, groups: Indices, options: FitOptions) -> None:
        """Describes the targets and the input from the rows to fit. `groups` numbers each row's."""
        raise NotImplementedError

    def refitted(self, rows: Indices, groups: Indices, options: FitOptions) -> Self:
        """A copy that is prepared from these rows, with the same targets. Backtests need it."""
        raise NotImplementedError

    def build(self, rows: Indices, options: FitOptions) -> Architecture:
        raise NotImplementedError

    def recipe(self, rows: int, options: FitOptions) -> Recipe:
        raise NotImplementedError

    def batch(self, rows: Indices) -> tuple[Inputs, Floats]:
        """What the trunk takes, and the truth in standard units."""
        read, truth = self.read(rows)
        windows = self.layout.windows(read.windows)
        return self.graph_inputs(read), Units(self.targets).standardise(truth, windows)

    def examples(self, rows: Indices) -> Inputs:
        """The graph's inputs, for a task whose `batch` has got further than those."""
        return self.batch(rows)[0]

    def graph_inputs(self, read: Rows) -> Inputs:
        named = {n: torch.from_numpy(a) for n, a in self.input.encode(read).inputs.items()}
        return named.get(GRAPH_INPUT, named)

    def augmented(
        self, rows: Indices, rng: np.random.Generator, epoch: int
    ) -> tuple[Inputs, Floats]:
        """A batch as the fit sees it."""
        return self.batch(rows)

    def familiar(self, rows: Indices, rng: np.random.Generator) -> tuple[Inputs, Floats]:
        """A batch of what should not count as novel. Evidence and novelty are measured on it."""
        return self.batch(rows)

    def complete(self, network: Network, rows: Indices) -> None:
        """Adds to `input` what takes the fitted network to find."""

    def drivers(self, score: Callable[[Indices], Floats]) -> Drivers | None:
        """Which of the input's columns raise the policy's `score` of a row."""
        return None

    def novelty(self, trunk: Trunk, fitted: Tensor, unseen: Tensor, seed: int) -> nn.Module:
        """From the trunk's pooled features of fitted rows, and of the validation rows."""
        return fit_feature_novelty(fitted, unseen)

    def digest(self) -> str:
        """Of the data as it was read. It does not depend on the seed, or on the file's format."""
        return digest_of(self.row_hashes, self.labels_hash)

    def served_input(self) -> Input:
        return self.input

    def summary(self) -> str:
        return "\n".join(self.input.summary_lines())

    def case(self, row: int) -> str:
        """Names a row's input in a report."""
        return ""

    def grouped_by(self, name: str, option: str) -> Groups:
        raise DemurError(f"{option}: {self.label} has no column {quoted(name)}")

    def parts(self, rows: Indices) -> list[Indices]:
        return np.split(rows, range(self.rows_at_once, len(rows), self.rows_at_once))


def row_hash(*parts: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(b"\0".join(parts), digest_size=8).digest())


def groups_of(name: str, keys: Iterable[Any], few: bool = False) -> Groups:
    """A key of None is missing."""
    texts = [None if key is None else str(key) for key in keys]
    place = {text: at for at, text in enumerate(sorted(set(filter(None, texts))))}
    return Groups(name, np.array([place.get(t or "", np.nan) for t in texts]), tuple(place), few)
