"""Rows of numbers that are in memory and ready for the graph: a table's, or a pilot fit's."""

import math

import numpy as np
import torch
from torch import Tensor

from demur.arrays import Floats, Indices, Singles
from demur.methods import method_named
from demur.models.trunks import TableTrunk
from demur.training.options import FitOptions
from demur.training.tasks.base import Architecture, Recipe, Task

FEWEST_STEPS = 300
# Past so few labels, the narrowest network begins to cost accuracy.
FEW_LABELS, MANY_ROWS = 1_000, 30_000


class EncodedTask(Task):
    inputs: Singles
    standard: Floats
    """The truth in standard units."""
    waved: int
    """This many leading inputs also enter as waves."""
    rows_at_once = 512
    # The operators are small, so more threads than this only wait for each other.
    most_threads = 8

    def batch(self, rows: Indices) -> tuple[Tensor, Floats]:
        return torch.from_numpy(self.inputs[rows]), self.standard[rows]

    def build(self, rows: Indices, options: FitOptions) -> Architecture:
        method, inputs = method_named(options.method), self.inputs.shape[1]
        members, masks = options.members or method.members, options.masks or 1
        # One short of a multiple of 16 leaves a unit to carry the biases, in models/folding.py.
        is_small = members > 1 and len(rows) * len(self.targets) <= FEW_LABELS
        usual = 127 if len(rows) > MANY_ROWS else 31 if is_small else 47
        width = options.width or (128 if method.dropout else usual)
        trunk = TableTrunk(
            inputs, self.waved, members, width, len(rows), options.dropout_rate, masks
        )
        return Architecture(trunk, members, width, 4 * max(members * masks * width, inputs))

    def recipe(self, rows: int, options: FitOptions) -> Recipe:
        """Larger tables get a longer fit, though less than in proportion."""
        batch = min(rows, 128 if rows < 4_000 else 256 if rows < 200_000 else 512)
        if options.epochs:
            # A few epochs of a small table still need enough steps to learn anything.
            batch = min(batch, max(8, options.epochs * rows // FEWEST_STEPS))
        steps = int(np.clip(35 * math.sqrt(rows), 2_000, 10_000))
        batch = min(rows, options.batch_size or batch)
        return Recipe(batch, steps, 6e-3, longest=1, cross_validated=True, measured_rows=rows)
