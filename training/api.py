"""From labelled data to a model file."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from torch import nn

from demur.collector import few_full_collections
from demur.errors import DemurError
from demur.io.files import PathLike, check_destination
from demur.io.tables.options import ReadOptions
from demur.keywords import takes
from demur.manifest import AnyInput, AnyLayout, Leakage, Manifest, Training
from demur.methods import METHODS
from demur.model import Graph, Model
from demur.options import Device
from demur.text.progress import notice, progress_bar
from demur.training.calibration.calibrate import calibrate_and_save
from demur.training.data import splitting
from demur.training.data.fingerprints import Fingerprint
from demur.training.data.pairs import as_table, is_pair, needs_a_table
from demur.training.data.partition import for_training, split_lines
from demur.training.export import export
from demur.training.fit import devices, distributed
from demur.training.fit.backtest import MINUTES_SHARE, backtest
from demur.training.fit.checkpoints import Checkpoint
from demur.training.fit.driver import Driver
from demur.training.fit.loop import Progress
from demur.training.options import (
    DEFAULT_LEVEL,
    FitOptions,
    TrainingOptions,
    TrainOptions,
    WrapOptions,
)
from demur.training.provenance import provenance
from demur.training.sealing import with_manifest
from demur.training.tasks.base import Task, row_hash
from demur.training.tasks.detect import open_for_training
from demur.training.tasks.items import is_dataset
from demur.training.tasks.module import UserModule
from demur.training.tasks.onnx import OnnxTask, is_onnx, version_of
from demur.training.tasks.unaided import own_error

# Before a fit this long, the export is tried, so that a layer which ONNX lacks fails at once.
WORTH_A_TRIAL = 1_500
# The exported graph must agree with the network on real rows that take this much memory.
PROBE_BYTES = 400_000
NOT_A_GRAPH = (
    "a {} cannot go into a model file as it is. With rows X, y that it was not trained on, write "
    "`demur.train(X.assign(guess=model.predict(X)), y, prediction='guess')`, and send `guess` "
    "with each instance. Or export it, as `theirs = skl2onnx.to_onnx(model, X[:1])` does, and "
    "write `demur.wrap(theirs, X, y)`"
)
WithData = TypeVar("WithData", TrainOptions, WrapOptions)


@takes(TrainOptions)
def train(options: TrainOptions) -> Model:
    """Fits, exports and calibrates a model, and saves it to `out` if that is given.

    `data` is a path, a pandas or Polars frame, a dict of columns, a list of dicts, or a torch
    Dataset of (input, target) pairs. `train(X, y)` works too.
    """
    trunk = None if options.trunk is None else UserModule(options.trunk, False)
    if trunk is None and (needs_a_table(options.data) or not is_dataset(options.data)):
        options = _as_one_table(options)
    return _train(options.data, options.out, trunk, options)


@takes(WrapOptions)
def wrap(options: WrapOptions) -> Model:
    """Adds uncertainty and a policy to a trained model, and leaves its predictions as they are.

    `module` is a torch module, with a Dataset of (input, target) pairs, or an ONNX file, with a
    table. The model must not have been trained on `data`.
    """
    module: Any = options.module
    if is_onnx(module):
        options = _as_one_table(options)
    elif hasattr(module, "predict") and not isinstance(module, nn.Module):
        raise DemurError(NOT_A_GRAPH.format(type(module).__name__))
    else:
        module = UserModule(module, True)
    return _train(options.data, options.out, module, options)


def _as_one_table(options: WithData) -> WithData:
    if not is_pair(options.data):
        return options
    named = options.target.split(",") if isinstance(options.target, str) else options.target
    table, targets = as_table(options.data, named)
    return replace(options, data=table, target=targets)


@few_full_collections()
def _train(data: Any, out: PathLike | None, module: Any, options: TrainingOptions) -> Model:
    """`module` is a UserModule, an ONNX model or None."""
    asked, policy, quiet = options, options, options.quiet
    fitting, reading = options.only(FitOptions), options.only(ReadOptions)
    first = distributed.rank() == 0
    if out is not None and first:
        check_destination(out, data, module, *asked.more)
    quiet = quiet or not first
    device, _ = devices.choose(fitting.device)
    say = functools.partial(notice, quiet=quiet)
    task: Task
    if is_onnx(module):
        task = OnnxTask(module, data, options, say)
        record = provenance("wrap", options, task, version_of(module))
    else:
        task = open_for_training(data, module, asked, fitting, reading, say)
        record = provenance("wrap" if module and module.trained else "train", options, task)
    made: dict[str, Any] = {"history": (record,)}
    names, fitting = task.target_names, task.fit_options(fitting)
    if fitting.multivariate and len(names) < 2:
        raise DemurError("--multivariate needs two or more targets")
    certifying = policy.tolerances(names, task.layout) is not None
    policy.limits(names, METHODS[fitting.method].parts)
    level = policy.level or DEFAULT_LEVEL
    with distributed.process_group(device):
        with devices.repeatable(fitting.seed, task.most_threads, device):
            dependence = task.dependence(asked, fitting.seed, training=True)
            partition = for_training(dependence, task.fit_only, level, certifying, fitting.seed)
            for line in split_lines(dependence, partition, task.fit_only):
                notice(line, quiet)
            task.hidden, groups = partition.hidden, dependence.units(len(task))
            roles = partition.roles.copy()
            if partition.backtests:
                roles[partition.held_out] = splitting.FIT
            task.prepare(np.flatnonzero(roles == splitting.FIT), groups, fitting)
            notice(task.summary(), quiet)
            fingerprint = Fingerprint(task.row_hashes, task.fit_only)
            split = fingerprint.record(partition, dependence, asked.split_by)
            final = fitting
            if partition.backtests and fitting.minutes:
                final = replace(fitting, minutes=fitting.minutes * (1 - MINUTES_SHARE))
            driver = Driver(task, roles, groups, final)
            progress, checkpoint = _fit(driver, task, fitting, out, quiet)
            if partition.backtests:
                with progress_bar("Backtesting", quiet) as advance:
                    outputs = backtest(task, partition, groups, fitting, advance)
                split = split.model_copy(
                    update={"outputs": fingerprint.pack_outputs(outputs, partition)}
                )
            hashes, repeats = fingerprint.sample_fitted(roles == splitting.FIT, partition.held_out)
            training = Training(
                seed=fitting.seed,
                rows=len(roles),
                fit_rows=len(driver.rows),
                steps=progress.kept_step,
                split=split,
                fitted_hashes=hashes,
                repeat_share=repeats,
                copy_share=fingerprint.copy_share(),
            )
            if driver.network.trunk.fixed_predictions:
                with progress_bar("Fitting without your model", quiet) as advance:
                    errors = own_error(task, partition, groups, fitting, advance)
                made["leakage"] = Leakage(own_error=errors)
            graph = _graph(driver, task, training, fitting) if first else None
        if graph is None:
            name = "model" if out is None else Path(out).stem
            return Model(distributed.broadcast(b""), name, "cpu")
        # A fit must not be lost because torch can use the GPU and ONNX Runtime cannot.
        serving: Device = "cpu" if fitting.device == "cpu" else "auto"
        finish = checkpoint.remove if checkpoint else lambda: None
        model = calibrate_and_save(
            graph, task, partition, split, policy, out, finish, made, serving
        )
        distributed.broadcast(model.graph.runner.content)
        return model


def _fit(
    driver: Driver, task: Task, options: FitOptions, out: PathLike | None, quiet: bool
) -> tuple[Progress, Checkpoint | None]:
    network, rows, checkpoint = driver.network, len(driver.rows), None
    if network.trunk.fixed_spreads:
        notice("Keeping the module's own distribution, so there is nothing to fit.", quiet)
        return Progress(), None
    if driver.schedule.steps > WORTH_A_TRIAL and network.trunk.foreign:
        export(network, task.examples(driver.rows[:3]))
    if out is not None and (Path(out).is_file() or not Path(out).exists()):
        start = row_hash(*(weight.detach().numpy().tobytes() for weight in network.parameters()))
        # A fit may be resumed on another device.
        run = (
            replace(options, device="auto"),
            driver.rows.tobytes(),
            task.row_hashes.tobytes(),
            task.labels_hash,
            start,
        )
        checkpoint = Checkpoint(out, run, lambda text: notice(text, quiet))
    device = driver.device.type + " in bfloat16" * (driver.precision is not None)
    device += f" (not CUDA: {driver.why_not_cuda})" if driver.why_not_cuda else ""
    notice(f"Fitting {options.method} to {rows:,} rows on {device}.", quiet)
    with progress_bar("Training", quiet) as advance:
        progress = driver.fit(advance, checkpoint)
    epochs = progress.step * driver.batch_size / rows
    notice(f"Fitted {epochs:.1f} epochs in {progress.seconds:.0f} s.", quiet)
    return progress, checkpoint


def _graph(driver: Driver, task: Task, training: Training, options: FitOptions) -> Graph:
    network, architecture = driver.measure(), driver.architecture
    manifest = Manifest(
        method=options.method,
        sampling="mc_dropout" if options.masks else "single_pass",
        members=options.masks or architecture.members,
        multivariate=options.multivariate,
        bytes_per_instance=architecture.bytes_per_instance,
        input=cast(AnyInput, task.served_input()),
        layout=cast(AnyLayout, task.layout),
        targets=task.targets,
        training=training,
    )
    probe = task.examples(driver.rows[: max(3, PROBE_BYTES // architecture.bytes_per_instance)])
    return Graph(with_manifest(export(network, probe), manifest), "cpu")
