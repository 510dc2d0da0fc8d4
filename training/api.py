"""From labelled data to a model file."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from demur.arrays import Codes
from demur.errors import DemurError
from demur.io.files import PathLike, check_destination
from demur.io.tables.options import ReadOptions
from demur.keywords import takes
from demur.manifest import Manifest, Split, Training
from demur.methods import METHODS
from demur.model import Graph, Model
from demur.runtime.environment import cpu_limit
from demur.text.progress import notice, progress_bar
from demur.training.calibration.calibrate import calibrate_and_save
from demur.training.data import splitting
from demur.training.data.fingerprints import Fingerprint
from demur.training.export import export
from demur.training.fit import distributed
from demur.training.fit.assembly import Fitted, Run
from demur.training.fit.driver import ExampleFit
from demur.training.model_file import with_manifest
from demur.training.options import (
    DEFAULT_LEVEL,
    FitOptions,
    TrainingOptions,
    TrainOptions,
    WrapOptions,
)
from demur.training.tasks.base import Task
from demur.training.tasks.detect import open_for_training
from demur.training.tasks.module import UserModule
from demur.training.tasks.table import fit_table

# A table's operators are small, so more threads than this only wait for each other.
MOST_TABLE_THREADS = 8


@takes(TrainOptions)
def train(options: TrainOptions) -> Model:
    """Fits, exports and calibrates a model, and saves it to `out` if that is given.

    `data` is a path, a pandas or Polars frame, a dict of columns, a list of dicts, or a torch
    Dataset of (input, target) pairs. A copy of `trunk` turns a Dataset's inputs into features.
    """
    trunk = None if options.trunk is None else UserModule(options.trunk, False)
    return _train(options.data, options.out, trunk, options)


@takes(WrapOptions)
def wrap(options: WrapOptions) -> Model:
    """Adds uncertainty and a policy to a trained module, and leaves its predictions as they are.

    `data` is a Dataset of (input, target) pairs that the module was not trained on.
    """
    return _train(options.data, options.out, UserModule(options.module, True), options)


def _train(
    data: Any, out: PathLike | None, own: UserModule | None, options: TrainingOptions
) -> Model:
    asked, policy, quiet = options, options, options.quiet
    fitting, reading = options.only(FitOptions), options.only(ReadOptions)
    first = distributed.rank() == 0
    if out is not None and first:
        check_destination(out, data, *asked.more)
    quiet = quiet or not first
    labelled = open_for_training(data, own, asked, fitting, reading, lambda t: notice(t, quiet))
    names = labelled.target_names
    if fitting.multivariate and len(names) < 2:
        raise DemurError("--multivariate needs two or more targets")
    certifying = policy.tolerances(names, labelled.sites) is not None
    policy.limits(names, METHODS[fitting.method].parts)
    rng, level = np.random.default_rng(fitting.seed), policy.level or DEFAULT_LEVEL
    free = ~labelled.fit_only
    groups = labelled.groups and labelled.groups.of(free)
    partition = splitting.split_for_training(int(free.sum()), level, certifying, groups, rng)
    roles, unit = np.full(len(free), splitting.FIT, np.uint8), np.arange(len(free)) + len(free)
    roles[free], unit[free] = partition.roles, splitting.units(len(partition.roles), groups)

    threads = cpu_limit() if isinstance(labelled, Task) else MOST_TABLE_THREADS
    with distributed.process_group():
        with _repeatable(fitting.seed, threads), progress_bar("Training", quiet) as advance:
            run = Run(out, (fitting, roles.tobytes()), lambda t: notice(t, quiet), advance)
            if isinstance(labelled, Task):
                fitted = ExampleFit(labelled, roles, fitting, run).run()
            else:
                fitted = fit_table(labelled, roles, unit, fitting, rng, run)
            graph = (
                _graph(
                    fitted,
                    roles,
                    Fingerprint(fitted.hashes[free]).record(partition, groups),
                    fitting,
                )
                if first
                else None
            )
        if graph is None:
            return Model(distributed.broadcast(b""), "model" if out is None else Path(out).stem)
        split, folds = graph.manifest.training.split, np.zeros_like(roles)
        folds[free] = partition.folds
        partition = splitting.Partition(roles, folds)
        model = calibrate_and_save(graph, labelled, partition, split, policy, out, run.finish)
        distributed.broadcast(model.graph.runner.content)
        return model


def _graph(fitted: Fitted, roles: Codes, split: Split, options: FitOptions) -> Graph:
    fitted_hashes, repeat_share = Fingerprint(fitted.hashes).sample_fitted(roles)
    manifest = Manifest(
        method=options.method,
        sampling="mc_dropout" if options.masks else "single_pass",
        multivariate=options.multivariate,
        training=Training(
            seed=options.seed,
            rows=len(roles),
            fit_rows=int(np.count_nonzero(roles == splitting.FIT)),
            steps=fitted.progress.kept_step,
            split=split,
            fitted_hashes=fitted_hashes,
            repeat_share=repeat_share,
        ),
        **fitted.described,
    )
    return Graph(with_manifest(export(fitted.network, fitted.probe), manifest), "cpu")


@contextlib.contextmanager
def _repeatable(seed: int, most_threads: int) -> Iterator[None]:
    """Seeds torch, and leaves the caller's own random state and settings as they were."""
    # cuBLAS repeats exactly only with a fixed workspace.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    threads = torch.get_num_threads()
    with torch.random.fork_rng(range(min(1, torch.cuda.device_count()))), torch.enable_grad():
        torch.manual_seed(seed)
        torch.set_num_threads(min(threads, cpu_limit(), most_threads))
        try:
            yield
        finally:
            torch.set_num_threads(threads)
