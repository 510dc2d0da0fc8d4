"""A table with numeric targets."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from demur.arrays import Floats, Indices
from demur.errors import DemurError
from demur.inputs.columns import Rows, as_instance
from demur.inputs.encoding import Encoder
from demur.manifest import Manifest
from demur.models.network import Network
from demur.models.trunks import Trunk
from demur.outputs.units import Units
from demur.text import summary
from demur.training.data import column_stats, splitting
from demur.training.data.fingerprints import table_hashes
from demur.training.data.labelled import Labelled
from demur.training.fit.novelty import fit_novelty
from demur.training.options import FitOptions
from demur.training.tasks import transforms
from demur.training.tasks.encoded import EncodedTask
from demur.training.tasks.example_row import ordinary_instance

INPUTS_SHOWN, ENCODING_FOLDS = 12, 10


class TableTask(EncodedTask):
    def __init__(self, table: Labelled, manifest: Manifest | None = None) -> None:
        """With a `manifest`, the table has been read in that model's terms."""
        self.table, self.label, self.numbers = table, table.label, table.numbers
        self.target_names = [column.name for column in table.target_columns]
        self.fit_only, self._values = table.fit_only, table.values
        if manifest is not None:
            self._encoder, self.targets = Encoder(manifest.columns), manifest.targets
            self.row_hashes = self._hashes()

    def read(self, rows: Indices) -> tuple[Rows, Floats]:
        return Rows(self._values[rows]), self.table.targets[rows]

    def prepare(self, rows: Indices, groups: Indices, options: FitOptions) -> None:
        table, fit = self.table, np.isin(np.arange(len(self)), rows)
        if options.multivariate:
            _check_joint_targets(table.targets)
        candidates = [
            transforms.candidates(column, values, options.transform)
            for column, values in zip(table.target_columns, table.targets[rows].T, strict=True)
        ]
        ranks, self._values = column_stats.normal_ranks(table.targets, fit), table.values.copy()
        self._encoder = Encoder(column_stats.describe_all(table.columns, self._values, fit, ranks))
        if not self._encoder.width:
            raise DemurError(f"no column of {self.label} varies, so there is nothing to learn from")
        self.inputs = self._encoder.encode(Rows(self._values)).inputs
        self.waved = len(self._encoder.numbers)
        folds = splitting.folds(groups, ENCODING_FOLDS, np.random.default_rng(options.seed))
        column_stats.encode_out_of_fold(self.inputs, self._encoder, self._values, ranks, folds)
        self.targets = transforms.choose(
            candidates, self, table.targets, rows, groups, options.seed
        )
        self.standard, self.row_hashes = (
            Units(self.targets).standardise(table.targets),
            self._hashes(),
        )

    def novelty(self, trunk: Trunk, fitted: Tensor, unseen: Tensor, seed: int) -> nn.Module:
        return fit_novelty(fitted.numpy(), self._encoder, np.random.default_rng(seed))

    def described(self, network: Network, rows: Indices) -> dict[str, Any]:
        example = ordinary_instance(network, self._encoder, self._values[rows], self.inputs[rows])
        return {"columns": self._encoder.columns, "targets": self.targets, "example": example}

    def summary(self) -> str:
        return "\n".join(summary.column_lines(self._encoder.columns))

    def case(self, row: int) -> str:
        cells = as_instance(self._encoder.columns, self._values[row].tolist())
        shown = [
            f"{name} {summary.number(cell) if isinstance(cell, float) else cell or 'missing'}"
            for name, cell in cells.items()
        ]
        return ", ".join(shown[:INPUTS_SHOWN]) + ", ..." * (len(shown) > INPUTS_SHOWN)

    def grouped_by(self, name: str, option: str) -> splitting.Groups:
        return self.table.grouped_by(name, option)

    def _hashes(self) -> np.ndarray:
        return table_hashes(self._encoder, Units(self.targets), self._values, self.table.targets)


def _check_joint_targets(targets: Floats) -> None:
    width, whole = targets.shape[1], targets[~np.isnan(targets).any(axis=1)]
    # Their covariance would be singular, and the fit would chase that and not the targets.
    if len(whole) > 2 * width and np.ptp(whole, axis=0).all():
        dependent = np.linalg.eigvalsh(np.corrcoef(whole.T))[0] < 1e-8
        if dependent:
            raise DemurError("--multivariate: one target is a sum or multiple of others; drop it")
