"""A table with numeric targets."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from demur.arrays import Floats, Indices
from demur.errors import DemurError
from demur.inputs.columns import Rows, match_names
from demur.inputs.encoding import Encoder
from demur.inputs.table import TableInput
from demur.manifest import Drivers, Target
from demur.models.network import Network
from demur.models.trunks import Trunk
from demur.outputs.units import Units
from demur.training.calibration.drivers import fit_drivers
from demur.training.data import column_stats, splitting
from demur.training.data.dependence import normal_scores
from demur.training.data.fingerprints import table_digest, table_hashes
from demur.training.data.labelled import Labelled
from demur.training.data.partition import Dependence
from demur.training.fit.novelty import fit_novelty
from demur.training.options import FitOptions, SplitOptions
from demur.training.tasks import table_split, transforms, unseen
from demur.training.tasks.base import SAMPLE_ROWS, Architecture
from demur.training.tasks.encoded import EncodedTask
from demur.training.tasks.example_row import ordinary_instance

INPUTS_SHOWN, ENCODING_FOLDS = 12, 10
CERTIFY_AROUND_GIVEN = 0.3
MOST_EXPLAINED_CELLS, FEWEST_EXPLAINED = 500_000, 200


class TableTask(EncodedTask):
    input: TableInput
    _neighbours: Indices | None = None

    def __init__(self, table: Labelled, targets: list[Target] | None = None) -> None:
        """With a model's `targets`, the table has been read in that model's terms."""
        self.table, self.label, self.numbers = table, table.label, table.numbers
        self.target_names = [column.name for column in table.target_columns]
        self.fit_only, self._values = table.fit_only, table.values
        if targets is not None:
            self.input, self.targets = TableInput(columns=table.columns, given=table.given), targets
            self.row_hashes = self._hashes()

    def read(self, rows: Indices) -> tuple[Rows, Floats]:
        values, encoder = self._values[rows], self.input.encoder
        if self.hidden is not None and (at := encoder.grouping) is not None:
            hidden = self.hidden[rows] & ~np.isnan(values[:, at])
            values[hidden, at] = len(encoder.pooled[at].levels)
        return Rows(values), self.table.targets[rows]

    def dependence(self, asked: SplitOptions, seed: int, training: bool) -> Dependence:
        found = self._dependence(asked, seed, training)
        return replace(found, least_certify=CERTIFY_AROUND_GIVEN) if self.table.given else found

    def _dependence(self, asked: SplitOptions, seed: int, training: bool) -> Dependence:
        columns, named = self.table.columns, super().dependence(asked, seed, training)
        for at, column in enumerate(columns):
            is_named = named.groups is not None and column.name == named.groups.name
            if column.kind == "date" and (is_named or (column.drifts and not asked.split_by)):
                return table_split.by_date(self.table, at, training)
        if asked.split_column and self.fit_only.any():
            return replace(named, twins=table_split.repeats(self.table, seed).twins)
        if asked.split_by:
            return named
        found = table_split.find_dependence(self.table, seed, training)
        if not training and (grouping := self.input.encoder.grouping) is not None:
            # A few new groups are too few to be found, but the model knows that they matter.
            found = replace(found, levels=table_split.new_groups(self.table, grouping))
        if not found.backtest:
            self._neighbours = found.twins if found.runs is None else found.runs
        return found

    def prepare(self, rows: Indices, groups: Indices, options: FitOptions) -> None:
        table = self.table
        if options.multivariate:
            _check_joint_targets(table.targets)
        candidates = [
            transforms.candidates(column, values, options.transform)
            for column, values in zip(table.target_columns, table.targets[rows].T, strict=True)
        ]
        if (given := table.predictions) is not None:
            by_target = zip(candidates, table.targets[rows].T, given[rows].T, strict=True)
            candidates = [transforms.around_given(*of_target) for of_target in by_target]
        self._encode(rows, groups, options.seed)
        self.targets = transforms.choose(candidates, self, table, rows, groups, options)
        self._units, self.row_hashes = Units(self.targets), self._hashes()
        places = np.random.default_rng([options.seed, 1]).random(table.targets.shape)
        self._anchor = np.zeros((len(self), 1)) if given is None else self._units.anchor(given)
        self.standard = self._units.dequantise(table.targets, places) - self._anchor

    def build(self, rows: Indices, options: FitOptions) -> Architecture:
        built = super().build(rows, options)
        built.trunk.fixed_predictions = bool(self.table.given)
        return built

    def refitted(self, rows: Indices, groups: Indices, options: FitOptions) -> Self:
        past = copy.copy(self)
        past._encode(rows, groups, options.seed)
        return past

    def _encode(self, rows: Indices, groups: Indices, seed: int) -> None:
        table, fit = self.table, np.isin(np.arange(len(self)), rows)
        taught = fit if self.hidden is None else fit | self.hidden
        ranks = normal_scores(np.where(taught[:, None], table.unexplained, np.nan))
        self._values = table.values.copy()
        columns, adjusted = column_stats.describe_all(table.columns, self._values, fit, ranks), None
        if (draft := Encoder(columns)).grouping is not None:
            columns, adjusted = column_stats.with_group_effects(draft, self._values, ranks)
        self.input = TableInput(columns=columns, given=table.given)
        encoder, rng = self.input.encoder, np.random.default_rng(seed)
        if not encoder.width:
            raise DemurError(f"no column of {self.label} varies, so there is nothing to learn from")
        self._known, self.waved = encoder.encode(Rows(self._values)).inputs, len(encoder.numbers)
        if encoder.grouping is not None and self._neighbours is not None:
            # A row's effects come from the other rows of its group.
            groups = self._neighbours
        folds = splitting.folds(groups, ENCODING_FOLDS, rng)
        column_stats.encode_out_of_fold(self._known, encoder, self._values, ranks, folds, adjusted)
        self.inputs = unseen.hide_some(self._known, encoder, rng)

    def augmented(
        self, rows: Indices, rng: np.random.Generator, epoch: int
    ) -> tuple[Tensor, Floats]:
        inputs, truth = (
            unseen.hide_some(self._known[rows], self.input.encoder, rng),
            self.standard[rows],
        )
        if self.targets[0].lopsided:
            truth = self._units.dequantise(self.table.targets[rows], rng.random(truth.shape))
            truth -= self._anchor[rows]
        return torch.from_numpy(inputs), truth

    def complete(self, network: Network, rows: Indices) -> None:
        encoder, values, inputs = self.input.encoder, self._values[rows], self._known[rows]
        columns = unseen.with_widening(network, encoder, values, inputs, self.standard[rows])
        example = ordinary_instance(network, encoder, values, inputs)
        self.input = TableInput(columns=columns, example=example, given=self.table.given)

    def drivers(self, score: Callable[[Indices], Floats]) -> Drivers | None:
        encoder = self.input.encoder
        count = max(MOST_EXPLAINED_CELLS // encoder.width, FEWEST_EXPLAINED)
        rows = np.argsort(self.row_hashes, kind="stable")[: min(count, SAMPLE_ROWS)]
        inputs = encoder.encode(self.read(rows)[0]).inputs.astype(float)
        names = self.input.column_names()
        date = None if encoder.drifting is None else names[encoder.drifting]
        return fit_drivers(inputs, score(rows), encoder.owners(), names, date)

    def novelty(self, trunk: Trunk, fitted: Tensor, unseen: Tensor, seed: int) -> nn.Module:
        return fit_novelty(fitted.numpy(), self.input.encoder, np.random.default_rng(seed))

    def case(self, row: int) -> str:
        names, given = self.input.column_names(), self.table.cells[row : row + 1]
        if not given.width:
            given = pl.DataFrame(self._values[[row]].astype(np.float32), names, orient="row")
        cells = given[match_names(names, given.columns)].cast({pl.Float32: pl.String}).row(0)
        texts = ["" if cell is None else str(cell).strip() for cell in cells]
        shown = [f"{name} {text or '(empty)'}" for name, text in zip(names, texts, strict=True)]
        return ", ".join(shown[:INPUTS_SHOWN]) + ", ..." * (len(shown) > INPUTS_SHOWN)

    def grouped_by(self, name: str, option: str) -> splitting.Groups:
        return self.table.grouped_by(name, option)

    def digest(self) -> str:
        return table_digest(self.table)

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
