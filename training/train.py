"""From a table to a model file."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from demur.arrays import Floats
from demur.columns import Rows
from demur.encode import Encoder
from demur.environment import cpu_limit
from demur.errors import DemurError
from demur.files import PathLike, check_destination
from demur.keywords import sort_options
from demur.manifest import Manifest, Training
from demur.methods import METHODS
from demur.model import Graph, Model
from demur.progress import notice, progress_bar
from demur.summary import column_lines
from demur.tables.options import ReadOptions
from demur.targets import Units
from demur.training import describe, splitting, transform
from demur.training.calibrate import calibrate_and_save
from demur.training.example import ordinary_instance
from demur.training.export import export
from demur.training.kinds import ColumnOptions
from demur.training.labelled import read_for_training
from demur.training.model_file import with_manifest
from demur.training.novelty import fit_novelty
from demur.training.options import (
    DEFAULT_LEVEL,
    DEFAULT_SAMPLES,
    FitOptions,
    PolicyOptions,
)
from demur.training.provenance import Fingerprint
from demur.training.table_fit import TableFit, size_for

# The operators are small, so more threads than this only wait for each other.
MOST_THREADS = 8


def train(data: Any, out: PathLike | None = None, *, quiet: bool = False, **options: Any) -> Model:
    """Fits, exports and calibrates a model, and saves it to `out` if that is given.

    `data` is a path, a pandas or Polars frame, a dict of columns or a list of dicts. The
    options are those of `demur train`, with underscores; `--lambda` is `lambda_`.
    """
    asked, fitting, policy, reading = sort_options(
        options, ColumnOptions, FitOptions, PolicyOptions, ReadOptions
    )
    if out is not None:
        check_destination(out, data)
    table = read_for_training(data, asked, reading, lambda text: notice(text, quiet))
    if fitting.multivariate:
        _check_joint_targets(table.targets)
    certifying = policy.tolerances(table.target_names) is not None
    policy.limits(table.target_names, METHODS[fitting.method].parts)

    rng, count = np.random.default_rng(fitting.seed), len(table.values)
    level = policy.level or DEFAULT_LEVEL
    partition = splitting.split_for_training(count, level, certifying, table.groups, rng)
    fit = partition.roles == splitting.FIT
    unit = splitting.units(count, table.groups)[fit]
    values, truth = table.values, table.targets[fit]
    ranks = describe.normal_ranks(table.targets, fit)
    table.columns = columns = describe.describe_all(table.columns, values, fit, ranks)
    notice("\n".join(column_lines(columns)), quiet)
    candidates = [
        transform.candidates(column, truth[:, at], fitting.transform)
        for at, column in enumerate(table.target_columns)
    ]
    encoder, fitted = Encoder(columns), values[fit]
    if not encoder.width:
        raise DemurError(f"no column of {table.label} varies, so there is nothing to learn from")
    inputs, numbers = encoder.encode(Rows(fitted)).inputs, len(encoder.numbers)
    describe.hide_own_targets(inputs, encoder, fitted, ranks[fit], splitting.folds(unit, 10, rng))

    size = size_for(len(inputs), fitting)
    with _repeatable(fitting.seed), progress_bar("Training", quiet) as advance:
        targets = transform.choose(candidates, inputs, numbers, truth, unit, fitting.seed)
        standard, piled = Units(targets).standardise(truth), [target.piled for target in targets]
        job = TableFit(inputs, numbers, standard, piled, unit, fitting, size)
        notice(f"Fitting {fitting.method} to {len(inputs):,} rows on {job.device.type}.", quiet)
        network, steps = job.run(fit_novelty(inputs, encoder, rng), advance)
        graph = export(network, inputs[:257])

    fingerprint = Fingerprint(encoder, Units(targets), values, table.targets)
    fitted_hashes, repeat_share = fingerprint.sample_fitted(partition.roles)
    sampled = METHODS[fitting.method].dropout
    members = (fitting.samples or DEFAULT_SAMPLES) if sampled else size.members
    manifest = Manifest(
        method=fitting.method,
        sampling="mc_dropout" if sampled else "single_pass",
        members=members,
        multivariate=fitting.multivariate,
        bytes_per_instance=4 * max(members * size.width, encoder.width),
        columns=columns,
        targets=targets,
        example=ordinary_instance(network, encoder, fitted, inputs),
        training=Training(
            seed=fitting.seed,
            rows=count,
            fit_rows=len(inputs),
            steps=steps,
            split=fingerprint.record(partition, table.groups),
            fitted_hashes=fitted_hashes,
            repeat_share=repeat_share,
        ),
    )
    exported, split = Graph(with_manifest(graph, manifest), "cpu"), manifest.training.split
    return calibrate_and_save(exported, table, partition, split, policy, out, keep_fit=True)


def _check_joint_targets(targets: Floats) -> None:
    width, whole = targets.shape[1], targets[~np.isnan(targets).any(axis=1)]
    if width < 2:
        raise DemurError("--multivariate needs two or more targets")
    # Their covariance would be singular, and the fit would chase that and not the targets.
    if len(whole) > 2 * width and np.ptp(whole, axis=0).all():
        dependent = np.linalg.eigvalsh(np.corrcoef(whole.T))[0] < 1e-8
        if dependent:
            raise DemurError("--multivariate: one target is a sum or multiple of others; drop it")


@contextlib.contextmanager
def _repeatable(seed: int) -> Iterator[None]:
    """Seeds torch, and leaves the caller's own random state and settings as they were."""
    # cuBLAS repeats exactly only with a fixed workspace.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    threads = torch.get_num_threads()
    with torch.random.fork_rng(range(min(1, torch.cuda.device_count()))), torch.enable_grad():
        torch.manual_seed(seed)
        torch.set_num_threads(min(threads, cpu_limit(), MOST_THREADS))
        try:
            yield
        finally:
            torch.set_num_threads(threads)
