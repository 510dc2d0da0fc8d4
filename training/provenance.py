"""Recognises the rows that a model has already seen, from hashes alone."""

import hashlib

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from demur.arrays import Codes, Floats
from demur.errors import DemurError
from demur.manifest import Split, Training
from demur.training.splitting import FIT, Groups

SAMPLED_HASHES = 4_096
Hashes = NDArray[np.uint32]


class Fingerprint:
    """Depends on the values read, and not on the order of rows or on how a file was saved."""

    def __init__(self, values: Floats, targets: Floats) -> None:
        mixed = np.zeros(len(values), np.uint64)
        for column in (*values.T, *targets.T):
            # Rounded to 36 bits, so that a trip through a spreadsheet's 15 digits changes nothing.
            bits = (np.nan_to_num(column, nan=np.pi) + 0.0).view(np.uint64)
            mixed = (mixed ^ ((bits + (1 << 15)) >> 16)) * np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> 29
        self._order = np.argsort(mixed, kind="stable")
        self.digest = hashlib.sha256(mixed[self._order].tobytes()).hexdigest()[:32]
        self.hashes: Hashes = (mixed >> 32).astype(np.uint32)

    def record(self, roles: Codes, groups: Groups | None) -> Split:
        return Split(
            digest=self.digest,
            roles=Split.pack(roles[self._order]),
            by=groups.name if groups else None,
            backtest=groups is not None and groups.levels is None,
        )

    def roles_in(self, split: Split | None) -> Codes | None:
        """Each row's role, if this is the table that was split."""
        if split is None or split.digest != self.digest:
            return None
        return Split.unpack(split.roles)[np.argsort(self._order)]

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
                "which would flatter it; give new rows only, or the training table unchanged"
            )
