"""A table with numeric targets."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from demur.arrays import Floats, Indices
from demur.errors import DemurError
from demur.inputs.columns import Rows, as_instance
from demur.inputs.table import TableInput
from demur.manifest import Target
from demur.models.network import Network
from demur.models.trunks import Trunk
from demur.outputs.units import Units
from demur.text.numbers import input_number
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
    input: TableInput

    def __init__(self, table: Labelled, targets: list[Target] | None = None) -> None:
        """With a model's `targets`, the table has been read in that model's terms."""
        self.table, self.label, self.numbers = table, table.label, table.numbers
        self.target_names = [column.name for column in table.target_columns]
        self.fit_only, self._values = table.fit_only, table.values
        if targets is not None:
            self.input, self.targets = TableInput(columns=table.columns), targets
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
        columns = column_stats.describe_all(table.columns, self._values, fit, ranks)
        self.input = TableInput(columns=columns)
        if not self.input.encoder.width:
            raise DemurError(f"no column of {self.label} varies, so there is nothing to learn from")
        self.inputs = self.input.encoder.encode(Rows(self._values)).inputs
        self.waved = len(self.input.encoder.numbers)
        folds = splitting.folds(groups, ENCODING_FOLDS, np.random.default_rng(options.seed))
        column_stats.encode_out_of_fold(self.inputs, self.input.encoder, self._values, ranks, folds)
        self.targets = transforms.choose(
            candidates, self, table.targets, rows, groups, options.seed
        )
        self.standard, self.row_hashes = (
            Units(self.targets).standardise(table.targets),
            self._hashes(),
        )

    def novelty(self, trunk: Trunk, fitted: Tensor, unseen: Tensor, seed: int) -> nn.Module:
        return fit_novelty(fitted.numpy(), self.input.encoder, np.random.default_rng(seed))

    def described(self, network: Network, rows: Indices) -> dict[str, Any]:
        example = ordinary_instance(
            network, self.input.encoder, self._values[rows], self.inputs[rows]
        )
        described = TableInput(columns=self.input.columns, example=example)
        return super().described(network, rows) | {"input": described}

    def case(self, row: int) -> str:
        cells = as_instance(self.input.columns, self._values[row].tolist())
        shown = [
            f"{name} {input_number(cell) if isinstance(cell, float) else cell or 'missing'}"
            for name, cell in cells.items()
        ]
        return ", ".join(shown[:INPUTS_SHOWN]) + ", ..." * (len(shown) > INPUTS_SHOWN)

    def grouped_by(self, name: str, option: str) -> splitting.Groups:
        return self.table.grouped_by(name, option)

    def _hashes(self) -> np.ndarray:
        return table_hashes(
            self.input.encoder, Units(self.targets), self._values, self.table.targets
        )


def _check_joint_targets(targets: Floats) -> None:
    width, whole = targets.shape[1], targets[~np.isnan(targets).any(axis=1)]
    # Their covariance would be singular, and the fit would chase that and not the targets.
    if len(whole) > 2 * width and np.ptp(whole, axis=0).all():
        dependent = np.linalg.eigvalsh(np.corrcoef(whole.T))[0] < 1e-8
        if dependent:
            raise DemurError("--multivariate: one target is a sum or multiple of others; drop it")
