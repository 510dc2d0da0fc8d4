"""What each kind of labelled data gives the fit, the calibration and the evaluation."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from demur.arrays import Flags, Floats, Indices
from demur.errors import DemurError, quoted
from demur.inputs.columns import Rows
from demur.manifest import Input, Target
from demur.models.trunks import Trunk
from demur.outputs.layouts import Sites
from demur.training.data.splitting import Groups
from demur.training.options import FitOptions

# Describing the targets, and standardising tensors, takes no more rows than this.
SAMPLE_ROWS = 2_000
RowHashes = NDArray[np.uint64]


class Recipe(NamedTuple):
    batch: int
    steps: int
    rate: float
    pretrained_rate: float


class Built(NamedTuple):
    trunk: Trunk
    members: int
    width: int
    bytes_per_instance: int


class Task:
    """Rows are read when they are needed, so that they need not fit in memory."""

    label: str
    input: Input
    sites: Sites | None = None
    target_names: list[str]
    numbers: Indices
    """How a user finds each row in their file."""
    row_hashes: RowHashes
    labels_hash = 0
    """Of any labels that the rows' hashes leave out."""
    fit_only: Flags
    """Corrections from the review queue, which may never be held out."""
    groups: Groups | None = None
    rows_at_once = 32

    def __len__(self) -> int:
        return len(self.numbers)

    def read(self, rows: Indices) -> tuple[Rows, Floats]:
        """The inputs as serving reads them, and the truth: [rows, any sites, targets]."""
        raise NotImplementedError

    def augmented(
        self, rows: Indices, rng: np.random.Generator, epoch: int
    ) -> tuple[Tensor, Floats]:
        """Augmented inputs and their truth. Joints in an image are in halves of the window."""
        raise NotImplementedError

    def describe_targets(self, rows: Indices, options: FitOptions) -> list[Target]:
        raise NotImplementedError

    def build(self, rows: Indices, targets: Sequence[Target], options: FitOptions) -> Built:
        raise NotImplementedError

    def recipe(self, rows: int) -> Recipe:
        raise NotImplementedError

    def case(self, row: int) -> str:
        """Names a row's input in a report."""
        return ""

    def grouped_by(self, name: str, option: str) -> Groups:
        raise DemurError(f"{option}: {self.label} has no column {quoted(name)}")

    def hashes(self, encoder: object, targets: object) -> RowHashes:
        return self.row_hashes

    def parts(self, rows: Indices) -> list[Indices]:
        return np.split(rows, range(self.rows_at_once, len(rows), self.rows_at_once))


def row_hash(*parts: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(b"\0".join(parts), digest_size=8).digest())


def groups_of(name: str, keys: Iterable[Any], few: bool = False) -> Groups:
    """A key of None is missing."""
    texts = [None if key is None else str(key) for key in keys]
    place = {text: at for at, text in enumerate(sorted(set(filter(None, texts))))}
    return Groups(name, np.array([place.get(t or "", np.nan) for t in texts]), tuple(place), few)
