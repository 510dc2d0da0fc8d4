"""Fits a network to an encoded table."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from demur.arrays import Floats, Indices, Singles
from demur.methods import METHODS
from demur.models import heads
from demur.models.network import Network
from demur.models.trunks import TableTrunk
from demur.text.progress import Advance
from demur.training.data import splitting
from demur.training.fit import assembly, distributed
from demur.training.fit.checkpoints import Checkpoint
from demur.training.fit.loop import Batch, Fit, Progress, Schedule
from demur.training.options import FitOptions

LARGEST_FOLD = 2_500
FEWEST_STEPS = 300
ROWS_AT_ONCE = 512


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
    if options.batch_size:
        batch = min(rows, options.batch_size)
    if options.epochs:
        # A few epochs of a small table still need enough steps to learn anything.
        batch = (
            batch
            if options.batch_size
            else min(batch, max(8, options.epochs * rows // FEWEST_STEPS))
        )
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
        self.device = distributed.device()
        rng = np.random.default_rng(options.seed)
        fold = splitting.folds(unit, max(8, size.members, len(unit) // LARGEST_FOLD), rng)
        grouped = targets[:, None, :] if options.multivariate else targets[:, :, None]
        self.inputs = torch.from_numpy(inputs).to(self.device)
        self.known = torch.from_numpy(~np.isnan(grouped)).to(self.device)
        self.targets = torch.tensor(np.nan_to_num(grouped), dtype=torch.float32).to(self.device)
        self.fits = torch.from_numpy(fold != np.arange(size.members)[:, None]).to(self.device)
        left_out = rng.permutation(np.flatnonzero(fold < size.members))[: 4 * LARGEST_FOLD]
        self.left_out = torch.from_numpy(left_out).to(self.device)
        self._piled = piled

    def run(
        self, novelty: nn.Module, advance: Advance, checkpoint: Checkpoint | None = None
    ) -> tuple[Network, Progress]:
        options, size = self.options, self.size
        trunk = TableTrunk(
            self.inputs.shape[1],
            self.numbers,
            size.members,
            size.width,
            len(self.inputs),
            dropout=options.dropout_rate,
            samples=options.masks or 1,
        )
        network = assembly.assemble(trunk, novelty, size.members, size.width, self._piled, options)
        schedule = Schedule(size.steps, options.seconds, slack=0.5 / math.sqrt(len(self.left_out)))
        fit = Fit(network.to(self.device), schedule)
        progress = fit.run(lambda step: self._batches(), self._error, advance, checkpoint)
        self._measure_evidence(network)
        return network.cpu(), progress

    def _mask(self, rows: Tensor, fitted: bool = True) -> Tensor:
        return (self.fits[:, rows] == fitted)[..., None, None] & self.known[rows]

    def _batches(self) -> Iterator[Batch]:
        count, size = len(self.inputs), self.size.batch
        while True:
            order = torch.randperm(count)[: count // size * size].to(self.device)
            for rows in map(distributed.shard, order.view(-1, size)):
                yield Batch(self.inputs[rows], self.targets[rows], self._mask(rows))

    def _left_out(self, network: Network) -> tuple[Tensor, heads.Parameters, Tensor]:
        """Each member's errors and parameters, and which entries are on rows that it left out."""
        inputs = torch.split(self.inputs[self.left_out], ROWS_AT_ONCE)
        parts = [network.distribution(part) for part in inputs]
        parameters = {name: torch.cat([part[name] for part in parts], dim=1) for name in parts[0]}
        location = parameters["gamma"]
        if len(location) != self.size.members:
            location = location.mean(0, keepdim=True)
        errors = (location - self.targets[self.left_out]).abs().clamp(max=assembly.LARGEST_ERROR)
        return errors, parameters, self._mask(self.left_out, fitted=False)

    def _error(self, network: Network) -> float:
        errors, _, counted = self._left_out(network)
        return float((errors * counted).sum() / counted.sum().clamp(min=1))

    @torch.no_grad()
    def _measure_evidence(self, network: Network) -> None:
        evidence = network.evidence
        if evidence is None:
            return
        errors, parameters, counted = self._left_out(network)
        evidence.learn_from_left_out(errors, assembly.noise(network, parameters), counted)
        every_row = torch.arange(len(self.inputs), device=self.device)
        evidence.measure(
            assembly.precisions(network, network.trunk(self.inputs[rows]), self._mask(rows))
            for rows in torch.split(every_row, ROWS_AT_ONCE)
        )
