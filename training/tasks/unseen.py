"""Teaches a table's model what it costs not to know a category."""

import numpy as np
import torch

from demur.arrays import Floats, Singles
from demur.inputs.columns import Column
from demur.inputs.encoding import Encoder
from demur.models.network import Network

HIDDEN_SHARE, HIDDEN_GROUPS, MOST_HIDDEN = 0.1, 0.2, 0.3
MOST_CELLS, MOST_ROWS = 1_000_000, 4_000
# A level with this share of the rows, and this many, must be covered by itself if it is renamed.
LARGE_SHARE, FEWEST_ROWS = 0.04, 20
LEVEL, NORMAL_HALF_WIDTH = 0.9, 1.645
# A level's rows share its offset, so an interval that is a little short misses most of them.
MARGIN = 1.35


def hide_some(inputs: Singles, encoder: Encoder, rng: np.random.Generator) -> Singles:
    """A column without a pool needs none of this: there, a new value is novel."""
    inputs = inputs.copy() if encoder.pooled else inputs
    for at, column in encoder.pooled.items():
        share = min(HIDDEN_SHARE, MOST_HIDDEN / len(encoder.pooled))
        encoder.hide(
            inputs, rng.random(len(inputs)) < (HIDDEN_GROUPS if column.grouping else share), at
        )
    return inputs


@torch.no_grad()
def with_widening(
    network: Network, encoder: Encoder, values: Floats, inputs: Singles, truth: Floats
) -> list[Column]:
    """A new value may be a rare one, or a common one renamed. Its answer must suit the worst."""
    columns, count = list(encoder.columns), min(MOST_ROWS, MOST_CELLS // encoder.width)
    values, truth = values[:count], truth[:count]
    for at, column in encoder.pooled.items():
        encoder.hide(hidden := inputs[:count].copy(), np.ones(len(truth), bool), at)
        outputs = network(torch.from_numpy(hidden))
        variance = torch.stack(
            [outputs[p] for p in ("aleatoric", "epistemic") if p in outputs]
        ).sum(0)
        variance = variance.diagonal(0, -2, -1) if variance.ndim > 2 else variance
        errors = np.abs(truth - outputs["location"].numpy()) / variance.sqrt().numpy()
        levels = values[:, at]
        distinct, counts = np.unique(levels[levels < len(column.levels)], return_counts=True)
        large = distinct[counts >= max(FEWEST_ROWS, LARGE_SHARE * len(levels))]
        # New groups have held-out rows of their own to answer for all of them together.
        samples = [errors[levels == level] for level in large] + [errors] * (not column.grouping)
        labelled = [of_target[~np.isnan(of_target)] for sample in samples for of_target in sample.T]
        worst = max((np.quantile(sample, LEVEL) for sample in labelled if len(sample)), default=0)
        widening = round(1 + MARGIN * max(0.0, float(worst) / NORMAL_HALF_WIDTH - 1), 3)
        columns[at] = column.model_copy(update={"widening": widening})
    return columns
