"""Fits a wrapped model's rows without that model, to see how close a prediction can honestly be."""

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool1d, adaptive_avg_pool3d

from demur.arrays import Floats, Indices, Singles
from demur.manifest import Target
from demur.outputs.units import Units
from demur.text.progress import Advance
from demur.training.data.splitting import FIT, SKIP, Partition
from demur.training.fit.driver import Driver
from demur.training.options import FitOptions
from demur.training.tasks.base import Task
from demur.training.tasks.encoded import EncodedTask
from demur.training.tasks.table import TableTask

MEMBERS, STEPS_SHARE, MINUTES_SHARE = 4, 0.5, 0.2
# A large input is averaged down to about this size, and a map is sampled at this many sites.
MOST_INPUTS, MOST_SITES, MOST_ROWS = 256, 32, 5_000


class PooledTask(EncodedTask):
    """Any task's rows as a table of numbers, with a target for each sampled site."""

    def __init__(self, task: Task, rows: Indices) -> None:
        inputs, truths, slopes, units = [], [], [], Units(task.targets)
        sites = slice(None, None, -(-task.layout.count // MOST_SITES))
        for read, truth in map(task.read, task.parts(rows)):
            inputs.append(np.hstack([_pooled(a) for a in task.input.encode(read).inputs.values()]))
            windows, shape = task.layout.windows(read.windows), (len(truth), -1, truth.shape[-1])
            slope = np.broadcast_to(units.slope(truth, windows), truth.shape)
            truths.append(units.standardise(truth, windows).reshape(shape)[:, sites])
            slopes.append(slope.reshape(shape)[:, sites])
        self.inputs = _standardised(np.concatenate(inputs))[0].astype(np.float32)
        self.waved = self.inputs.shape[1]
        truth, spread = _standardised(np.concatenate(truths))
        self.slopes = np.concatenate(slopes) * spread
        """[rows, sites, targets]: the targets' units per standard unit."""
        self.standard = truth.reshape(len(truth), -1)
        self.targets = [Target(name="", center=0, scale=1)] * self.standard.shape[1]


def own_error(
    task: Task, partition: Partition, groups: Indices, options: FitOptions, advance: Advance
) -> list[float]:
    """Each target's mean absolute error on the held-out rows, in its units."""
    # --epochs is left out: cut short, this fit would make any model look suspect.
    minutes = options.minutes and options.minutes * MINUTES_SHARE
    options = FitOptions(seed=options.seed, minutes=minutes, members=MEMBERS, device=options.device)
    fitted, held = np.flatnonzero(partition.roles == FIT), np.flatnonzero(partition.held_out)
    rng = np.random.default_rng(options.seed)
    if partition.backtests:
        # Made to forecast, this fit would lose to any model that has seen those dates.
        held, more = np.split(rng.permutation(held), [len(held) // 3 + 1])
        fitted = np.union1d(fitted, more)
    if isinstance(task, TableTask):
        own, truth = TableTask(task.table.without_predictions()), task.table.targets
        if any(len(np.unique(column)) > 1 for column in own.table.values[fitted].T):
            own.prepare(fitted, groups, options)
            located = _locations(own, fitted, held, groups, options, advance)
            errors = Units(own.targets).restore(located) - truth[held]
        else:
            errors = np.nanmedian(truth[fitted], axis=0) - truth[held]
    else:
        fitted, held = (rng.permutation(rows)[:MOST_ROWS] for rows in (fitted, held))
        rows = np.concatenate([fitted, held])
        pooled, (fitted, held) = (
            PooledTask(task, rows),
            np.split(np.arange(len(rows)), [len(fitted)]),
        )
        located = _locations(pooled, fitted, held, groups[rows], options, advance)
        slopes = pooled.slopes[held]
        errors = (located - pooled.standard[held]).reshape(slopes.shape) * slopes
    sizes = np.ma.masked_invalid(np.abs(errors)).reshape(-1, len(task.target_names))
    return list(sizes.mean(axis=0).filled(0).tolist())


def _locations(
    task: EncodedTask,
    fitted: Indices,
    held: Indices,
    groups: Indices,
    options: FitOptions,
    advance: Advance,
) -> Floats:
    roles = np.full(len(groups), SKIP, np.uint8)
    roles[fitted] = FIT
    driver = Driver(task, roles, groups, options, STEPS_SHARE)
    driver.fit(advance)
    with torch.no_grad():
        located = [
            driver.network.cpu()(task.batch(rows)[0])["location"] for rows in task.parts(held)
        ]
    return torch.cat(located).double().numpy()


def _pooled(array: np.ndarray) -> Singles:
    """[rows, numbers]. A picture keeps its two longest axes apart."""
    values = torch.from_numpy(array.astype(np.float32))
    if values[0].numel() <= MOST_INPUTS:
        return values.reshape(len(values), -1).numpy()
    if values.ndim == 4:
        sizes = [min(size, 3 if size == min(values.shape[1:]) else 8) for size in values.shape[1:]]
        return adaptive_avg_pool3d(values, (sizes[0], sizes[1], sizes[2])).flatten(1).numpy()
    return adaptive_avg_pool1d(values.flatten(1), MOST_INPUTS).numpy()


def _standardised(values: np.ndarray) -> tuple[Floats, Floats]:
    """Over the first axis, and with the spreads that it divided by. NaN stays."""
    known = np.ma.masked_invalid(values)
    spread = known.std(axis=0).filled(0)
    spread = np.where(spread > 0, spread, 1)
    return (values - known.mean(axis=0).filled(0)) / spread, spread
