"""Recognises the rows that a model has already seen, from hashes alone."""

import hashlib

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from demur.arrays import Codes, Floats
from demur.errors import DemurError
from demur.inputs.columns import Rows
from demur.inputs.encoding import Encoder
from demur.manifest import Split, Training
from demur.outputs.units import Units
from demur.training.data.splitting import FIT, Groups, Partition

SAMPLED_HASHES = 4_096
# In standard deviations. Coarse enough that a row keeps its hash through float32 or rounding.
RESOLUTION = 2**-11 * np.sqrt(2)
ROWS_AT_ONCE = 20_000
Hashes = NDArray[np.uint32]


def table_hashes(
    encoder: Encoder, units: Units, values: Floats, targets: Floats
) -> NDArray[np.uint64]:
    """Of the values as the model sees them, rounded: not of how they were saved."""
    width = encoder.width + targets.shape[1]
    multipliers = np.frombuffer(hashlib.shake_128(b"demur").digest(8 * width), "<u8") | 1
    parts = []
    for start in range(0, len(values), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        seen = encoder.encode(Rows(values[rows])).inputs, units.standardise(targets[rows])
        steps = np.nan_to_num(np.hstack(seen), nan=np.pi).clip(-1e12, 1e12) / RESOLUTION
        parts.append(np.rint(steps).astype(np.int64).view(np.uint64) @ multipliers)
    return np.concatenate(parts)


class Fingerprint:
    """Of a set of rows, whatever their order."""

    def __init__(self, mixed: NDArray[np.uint64]) -> None:
        self._order = np.argsort(mixed, kind="stable")
        self.digest = hashlib.sha256(mixed[self._order].tobytes()).hexdigest()[:32]
        self.hashes: Hashes = (mixed >> 32).astype(np.uint32)

    def record(self, partition: Partition, groups: Groups | None) -> Split:
        return Split(
            digest=self.digest,
            roles=Split.pack(partition.roles[self._order]),
            folds=Split.pack(partition.folds[self._order]),
            by=(groups.name or None) if groups else None,
            backtest=groups is not None and groups.levels is None,
        )

    def partition(self, split: Split | None) -> Partition | None:
        """How this table was split, if it is the one."""
        if split is None or split.digest != self.digest:
            return None
        place = np.argsort(self._order)
        return Partition(Split.unpack(split.roles)[place], Split.unpack(split.folds)[place])

    def sample_fitted(self, roles: Codes) -> tuple[str, float]:
        """The smallest hashes of the fitted rows, and the share of other rows that repeat one."""
        fitted = np.unique(self.hashes[roles == FIT])
        repeats = float(np.isin(self.hashes[roles != FIT], fitted).mean())
        return Split.pack(fitted[:SAMPLED_HASHES]), repeats

    def refuse_fitted_rows(self, training: Training, label: str) -> None:
        sample = Split.unpack(training.fitted_hashes).view(np.uint32)
        # The sample is every fitted hash up to its largest, so below that it misses none.
        comparable = self.hashes
        if len(sample) == SAMPLED_HASHES:
            comparable = comparable[comparable <= sample[-1]]
        seen, count = int(np.isin(comparable, sample).sum()), len(comparable)
        by_chance = min(1.0, 1.5 * training.repeat_share + 0.05)
        if count and stats.binom.sf(seen - 1, count, by_chance) < 0.01:
            raise DemurError(
                f"about {seen / count:.0%} of the rows in {label} were used to fit this model, "
                "which would flatter it; give new rows only, or the training data unchanged"
            )
