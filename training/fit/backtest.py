"""Fits the past and answers the period after it, as the model will have to."""

from dataclasses import replace

import numpy as np
import torch

from demur.arrays import Indices
from demur.outputs.postprocess import Outputs
from demur.outputs.units import Units
from demur.text.progress import Advance
from demur.training.data.splitting import FIT, SKIP, Partition
from demur.training.fit.driver import Driver
from demur.training.options import FitOptions
from demur.training.tasks.base import Task

# Of the steps that as many rows usually get, and of a time budget.
STEPS_SHARE, MINUTES_SHARE = 0.4, 0.5


def backtest(
    task: Task, partition: Partition, groups: Indices, options: FitOptions, advance: Advance
) -> Outputs:
    """For the held-out rows, in their order."""
    parts, count = [], len(partition.backtests)
    if options.minutes:
        options = replace(options, minutes=options.minutes * MINUTES_SHARE / count)
    for done, (earlier, later) in enumerate(partition.backtests):
        past = task.refitted(np.flatnonzero(earlier), groups, options)
        driver = Driver(past, np.where(earlier, FIT, SKIP), groups, options, STEPS_SHARE)
        driver.fit(lambda share: advance((done + share) / count))  # noqa: B023
        inputs, novel_cells, _, context = past.input.encode(past.read(np.flatnonzero(later))[0])
        with torch.no_grad():
            named = driver.measure()(*map(torch.from_numpy, inputs.values()))
        arrays = {name: named[name].numpy() for name in named.keys() & Outputs.CALIBRATED}
        arrays |= {"widening": np.ones(later.sum()), **context, "unseen_cells": None}
        parts.append(Outputs(**arrays, novel_cells=novel_cells).anchored(Units(task.targets)))
    rows = np.concatenate([np.flatnonzero(later) for _, later in partition.backtests])
    return Outputs.join(parts).take(np.argsort(rows))
