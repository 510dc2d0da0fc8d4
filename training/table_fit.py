"""Fits a network to an encoded table."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from demur.arrays import Floats, Indices, Singles
from demur.methods import METHODS
from demur.models import heads
from demur.models.network import Network
from demur.models.trunks import TableTrunk
from demur.progress import Advance
from demur.training import splitting
from demur.training.calibration import LEAST_DOF_PILED
from demur.training.fit import Batch, Schedule, fit
from demur.training.options import DEFAULT_DROPOUT, DEFAULT_SAMPLES, FitOptions

LARGEST_FOLD = 2_500
FEWEST_STEPS = 300
ROWS_AT_ONCE = 512
# In standard deviations. Caps what one wrong label adds to a measure of error.
LARGEST_ERROR = 10.0
LEAST_DOF = 2.0


@dataclass(frozen=True)
class Size:
    members: int
    width: int
    batch: int
    steps: int


def size_for(rows: int, options: FitOptions) -> Size:
    """Larger tables get a wider network and a longer fit, though less than in proportion."""
    width = options.width or (128 if rows > 30_000 or METHODS[options.method].dropout else 48)
    batch = min(rows, 128 if rows < 4_000 else 256 if rows < 200_000 else 512)
    steps = int(np.clip(35 * math.sqrt(rows), 2_000, 10_000))
    if options.epochs:
        # A few epochs of a small table still need enough steps to learn anything.
        batch = min(batch, max(8, options.epochs * rows // FEWEST_STEPS))
        steps = math.ceil(options.epochs * rows / batch)
    return Size(options.members or (8 if options.method == "der" else 1), width, batch, steps)


class TableFit:
    """Each member leaves out one fold of the rows, and those pick the stopping step."""

    def __init__(
        self,
        inputs: Singles,
        numbers: int,
        targets: Floats,
        piled: Sequence[bool],
        unit: Indices,
        options: FitOptions,
        size: Size,
    ) -> None:
        self.options, self.size, self.numbers = options, size, numbers
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        rng = np.random.default_rng(options.seed)
        fold = splitting.folds(unit, max(8, size.members, len(unit) // LARGEST_FOLD), rng)
        grouped = targets[:, None, :] if options.multivariate else targets[:, :, None]
        self.inputs = torch.from_numpy(inputs).to(self.device)
        self.known = torch.from_numpy(~np.isnan(grouped)).to(self.device)
        self.targets = torch.tensor(np.nan_to_num(grouped), dtype=torch.float32).to(self.device)
        self.fits = torch.from_numpy(fold != np.arange(size.members)[:, None]).to(self.device)
        left_out = rng.permutation(np.flatnonzero(fold < size.members))[: 4 * LARGEST_FOLD]
        self.left_out = torch.from_numpy(left_out).to(self.device)
        dofs = torch.tensor([LEAST_DOF_PILED if is_piled else LEAST_DOF for is_piled in piled])
        self._least_dof = dofs.amax(0, keepdim=True) if options.multivariate else dofs

    def run(self, novelty: nn.Module, advance: Advance) -> tuple[Network, int]:
        options, size, rows = self.options, self.size, len(self.inputs)
        dropout = (options.dropout or DEFAULT_DROPOUT) if METHODS[options.method].dropout else 0
        trunk = TableTrunk(
            self.inputs.shape[1],
            self.numbers,
            size.members,
            size.width,
            dropout=dropout,
            samples=options.samples or DEFAULT_SAMPLES,
        )
        head = self._head(heads.Shape(size.members, size.width, *self.targets.shape[1:]))
        network = Network(trunk, head, novelty, options.method == "der").to(self.device)
        seconds = 60 * options.minutes if options.minutes else math.inf
        schedule = Schedule(size.steps, seconds, slack=0.5 / math.sqrt(len(self.left_out)))
        step = fit(
            network, self._batches(), schedule, self._error, lambda: trunk.roughness(rows), advance
        )
        self._measure_evidence(network)
        return network.cpu(), step

    def _head(self, shape: heads.Shape) -> heads.Head:
        options = self.options
        strength = METHODS[options.method].strength if options.lambda_ is None else options.lambda_
        strength, evidence = strength or 0.0, options.evidence or "amini"
        match options.method:
            case "der":
                return heads.StudentHead(shape, self._least_dof)
            case "der-amini":
                return heads.AminiHead(shape, strength, evidence)
            case "der-meinert":
                return heads.MeinertHead(shape, strength, evidence, options.power or 2)
            case "der-gaussian":
                return heads.EvidentialGaussianHead(shape, strength)
            case "mc-dropout":
                return heads.PointHead(shape)
            case _:
                return heads.GaussianHead(shape)

    def _mask(self, rows: Tensor, fitted: bool = True) -> Tensor:
        return (self.fits[:, rows] == fitted)[..., None, None] & self.known[rows]

    def _batches(self) -> Iterator[Batch]:
        count, size = len(self.inputs), self.size.batch
        while True:
            for rows in (
                torch.randperm(count)[: count // size * size].to(self.device).view(-1, size)
            ):
                yield Batch(self.inputs[rows], self.targets[rows], self._mask(rows))

    def _left_out(self, network: Network) -> tuple[Tensor, heads.Parameters, Tensor]:
        """Each member's errors and parameters, and which entries are on rows that it left out."""
        inputs = torch.split(self.inputs[self.left_out], ROWS_AT_ONCE)
        parts = [network.distribution(part) for part in inputs]
        parameters = {name: torch.cat([part[name] for part in parts], dim=1) for name in parts[0]}
        location = parameters["gamma"]
        if len(location) != self.size.members:
            location = location.mean(0, keepdim=True)
        errors = (location - self.targets[self.left_out]).abs().clamp(max=LARGEST_ERROR)
        return errors, parameters, self._mask(self.left_out, fitted=False)

    def _error(self, network: Network) -> float:
        errors, _, counted = self._left_out(network)
        return float((errors * counted).sum() / counted.sum().clamp(min=1))

    @torch.no_grad()
    def _measure_evidence(self, network: Network) -> None:
        evidence = network.evidence
        if evidence is None:
            return

        def noise(parameters: heads.Parameters) -> Tensor:
            return cast(Tensor, network.head.spreads(parameters).aleatoric)

        def precisions(rows: Tensor) -> tuple[Tensor, Tensor]:
            features = network.trunk(self.inputs[rows])
            variance = heads.mean_variance(noise(network.head(features)) + evidence.floor)
            return features, self._mask(rows).any(-1) / variance

        errors, parameters, counted = self._left_out(network)
        evidence.learn_from_left_out(errors, noise(parameters), counted)
        every_row = torch.arange(len(self.inputs), device=self.device)
        evidence.measure(map(precisions, torch.split(every_row, ROWS_AT_ONCE)))
