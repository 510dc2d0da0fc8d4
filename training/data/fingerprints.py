"""Recognises the rows that a model has already seen, from hashes alone."""

import hashlib
import io

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from demur.arrays import Flags, Floats, Indices
from demur.errors import DemurError
from demur.inputs.columns import CategoryColumn, Rows
from demur.inputs.encoding import Encoder
from demur.io.tables.cells import date_text, fold
from demur.manifest import Split, Training
from demur.outputs.postprocess import Outputs
from demur.outputs.units import Units
from demur.training.data.labelled import Labelled
from demur.training.data.partition import Dependence
from demur.training.data.splitting import SKIP, Partition

SAMPLED_HASHES = 4_096
# In standard deviations. Coarse enough that a row keeps its hash through float32 or rounding.
RESOLUTION = 2**-11 * np.sqrt(2)
ROWS_AT_ONCE = 20_000
# So few fitted rows cannot tip a comparison.
STRAY_SHARE = 0.002
Hashes = NDArray[np.uint32]


def table_hashes(
    encoder: Encoder, units: Units, values: Floats, targets: Floats
) -> NDArray[np.uint64]:
    """Of the values as the model sees them, rounded: not of how they were saved."""
    width = encoder.width + targets.shape[1]
    multipliers = _multipliers(b"demur", width)
    parts = []
    for start in range(0, len(values), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        seen = encoder.encode(Rows(values[rows])).inputs, units.standardise(targets[rows])
        steps = np.nan_to_num(np.hstack(seen), nan=np.pi).clip(-1e12, 1e12) / RESOLUTION
        parts.append(np.rint(steps).astype(np.int64).view(np.uint64) @ multipliers)
    return np.concatenate(parts)


def table_digest(table: Labelled) -> str:
    """Of the values that were read, at float32, whatever the order of the rows and columns."""
    hashes = np.zeros(len(table.values), np.uint64)
    columns = *table.columns, *table.target_columns
    for column, values in zip(columns, (*table.values.T, *table.targets.T), strict=True):
        if isinstance(column, CategoryColumn):
            # A level's position depends on the other rows.
            names = [*(column.key(level).encode() for level in column.levels), b"\1", b"\2"]
            codes = np.concatenate([_multipliers(name, 1) for name in names])
            bits = codes[np.fmin(values, len(names) - 1).astype(int)]
        else:
            rounded = values.astype(np.float32) if column.kind == "number" else values
            bits = np.nan_to_num(rounded + 0.0, nan=np.inf).astype(np.float64).view(np.uint64)
        hashes += (bits ^ bits >> 32) * _multipliers(fold(column.name).encode(), 1)
    return digest_of(hashes)


def digest_of(row_hashes: NDArray[np.uint64], labels_hash: int = 0) -> str:
    content = np.sort(row_hashes).astype("<u8").tobytes() + b"%d" % labels_hash
    return hashlib.sha256(content).hexdigest()[:32]


def _multipliers(seed: bytes, count: int) -> NDArray[np.uint64]:
    return np.asarray(np.frombuffer(hashlib.shake_128(seed).digest(8 * count), "<u8") | 1)


class Fingerprint:
    """Of a set of rows, whatever their order."""

    def __init__(self, mixed: NDArray[np.uint64], corrections: Flags | None = None) -> None:
        """The digest leaves out `corrections`, so that the table is known without them."""
        order = np.argsort(mixed, kind="stable")
        self._order = order if corrections is None else order[~corrections[order]]
        self.digest = hashlib.sha256(mixed[self._order].tobytes()).hexdigest()[:32]
        self.hashes: Hashes = (mixed >> 32).astype(np.uint32)

    def record(self, partition: Partition, dependence: Dependence, by: str | None) -> Split:
        groups, period = dependence.groups, None
        if groups is not None and groups.levels is None:
            dates = groups.of(partition.held_out).keys
            period = date_text(dates.min()), date_text(dates.max())
        return Split(
            digest=self.digest,
            roles=Split.pack(partition.roles[self._order]),
            folds=Split.pack(partition.folds[self._order]),
            hidden=Split.pack(partition.hidden[self._order]) if partition.hidden.any() else None,
            # What was found is looked for again in a new table, which may lack that column.
            by=by or (groups.name if groups and not dependence.words else None) or None,
            found=dependence.words,
            columns=tuple(filter(None, (dependence.column, groups.name if groups else None))),
            backtest=period is not None,
            period=period,
            stale=dependence.stale,
        )

    def partition(self, split: Split | None) -> Partition | None:
        """How this table was split, if it is the one."""
        if split is None or split.digest != self.digest:
            return None
        partition = Partition.all(np.full(len(self.hashes), SKIP))
        for array, packed in zip(
            partition[:3], (split.roles, split.folds, split.hidden), strict=True
        ):
            array[self._order] = 0 if packed is None else Split.unpack(packed)
        return partition

    def pack_outputs(self, outputs: Outputs, partition: Partition) -> str:
        """The backtests' outputs for the held-out rows. The networks that gave them are gone."""
        np.savez(file := io.BytesIO(), **outputs.take(self._held_order(partition)).arrays())
        return Split.pack(np.frombuffer(file.getvalue(), np.uint8))

    def unpack_outputs(self, packed: str, partition: Partition) -> Outputs:
        with np.load(io.BytesIO(Split.unpack(packed).tobytes())) as arrays:
            return Outputs(**arrays).take(np.argsort(self._held_order(partition)))

    def _held_order(self, partition: Partition) -> Indices:
        held = partition.held_out
        return np.asarray((np.cumsum(held) - 1)[self._order[held[self._order]]])

    def sample_fitted(self, fitted_rows: Flags, held_out: Flags) -> tuple[str, float]:
        """The smallest hashes of the fitted rows, and the share of new rows that repeat one."""
        fitted = np.unique(self.hashes[fitted_rows])
        repeats = np.isin(self.hashes[held_out], self.hashes[fitted_rows & ~held_out]).mean()
        return Split.pack(fitted[:SAMPLED_HASHES]), float(repeats)

    def copy_share(self) -> float:
        counts = np.unique(self.hashes, return_counts=True)[1]
        return float(counts[counts > 1].sum() / counts.sum())

    def fitted_share(self, training: Training, usual: float, allowed: float = 0.05) -> float:
        """The share of these rows that were fitted, or 0 if it is not clearly above `usual`."""
        fitted, comparable = self._fitted(training)
        seen, count = int(fitted.sum()), int(comparable.sum())
        by_chance = min(1.0, 1.5 * usual + allowed)
        return seen / count if count and stats.binom.sf(seen - 1, count, by_chance) < 0.01 else 0

    def unfitted(self, training: Training) -> Flags:
        """All the rows, unless more were fitted than by chance. Then those that surely were not."""
        fitted, comparable = self._fitted(training)
        if self.fitted_share(training, training.repeat_share, STRAY_SHARE):
            return comparable & ~fitted
        # Where new rows never repeat old ones, even one that does is no chance.
        return ~fitted if training.repeat_share == 0 else np.ones_like(fitted)

    def _fitted(self, training: Training) -> tuple[Flags, Flags]:
        """The rows that are known to be fitted, and those for which it can be known."""
        sample = Split.unpack(training.fitted_hashes).view(np.uint32)
        # The sample is every fitted hash up to its largest, so below that it misses none.
        largest = sample[-1] if len(sample) == SAMPLED_HASHES else np.iinfo(np.uint32).max
        return np.isin(self.hashes, sample), self.hashes <= largest

    def refuse_fitted_rows(self, training: Training, label: str, copies: bool = False) -> None:
        """With `copies`, they may repeat fitted rows as often as the training table's rows do."""
        if share := self.fitted_share(
            training, max(training.repeat_share, copies * training.copy_share)
        ):
            raise DemurError(
                f"about {share:.0%} of the rows in {label} were used to fit this model, or are "
                "copies of such rows, which would flatter it; give new rows only, or the training "
                "data unchanged"
            )
