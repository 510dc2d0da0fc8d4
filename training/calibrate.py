"""Gives a model its calibration and policy. Only the manifest changes."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx

from demur.arrays import Floats
from demur.cells import fold
from demur.columns import Rows
from demur.errors import DemurError
from demur.files import PathLike, atomic_write, check_destination
from demur.keywords import sort_options
from demur.manifest import HeldOut, Split, Target
from demur.model import Graph, Model, open_graph
from demur.progress import notice
from demur.tables.options import ReadOptions
from demur.training import scores, splitting
from demur.training.calibration import fit_calibration
from demur.training.judging import HeldOutRows, cross_fit
from demur.training.labelled import Labelled, read_for_model
from demur.training.model_file import with_manifest
from demur.training.options import DEFAULT_LEVEL, PolicyOptions
from demur.training.provenance import Fingerprint
from demur.training.thresholds import fit_policy


def calibrate(
    model: Model | PathLike,
    data: Any,
    out: PathLike | None = None,
    *,
    split_by: str | None = None,
    quiet: bool = False,
    **options: Any,
) -> Model:
    """Calibrates a model on new labels, or on its own held-out rows with a new policy.

    The options are those of `demur calibrate`. Any that is not given stays as the model has it.
    """
    asked, reading = sort_options(options, PolicyOptions, ReadOptions)
    if out is not None:
        check_destination(out, data)
    graph = model.graph if isinstance(model, Model) else open_graph(model, "cpu")
    manifest, trained = graph.manifest, graph.manifest.training
    policy = asked.or_those_of(manifest)
    table, groups_by = read_for_model(data, manifest, reading, lambda text: notice(text, quiet))
    fingerprint = Fingerprint.of(table, graph)
    partition, split = fingerprint.partition(trained.split), trained.split
    if partition is None:
        fingerprint.refuse_fitted_rows(trained, table.label)
        latest = manifest.calibration.split if manifest.calibration else None
        groups = groups_by((latest or split).by if split_by is None else split_by, "--split-by")
        rng, level = np.random.default_rng(trained.seed), policy.level or DEFAULT_LEVEL
        partition = splitting.split_for_calibration(len(table.values), level, groups, rng)
        split = fingerprint.record(partition, groups)
    elif split_by is not None and fold(split_by) != fold(split.by or ""):
        raise DemurError("the training table was split already; to change --split-by, train again")
    else:
        notice("This is the training table, so only its held-out rows are used.", quiet)
    table.columns = [column.with_markers(reading.markers) for column in table.columns]
    return calibrate_and_save(graph, table, partition, split, policy, out, keep_fit=False)


@np.errstate(all="ignore")
def calibrate_and_save(
    graph: Graph,
    table: Labelled,
    partition: splitting.Partition,
    split: Split,
    options: PolicyOptions,
    out: PathLike | None,
    keep_fit: bool,
) -> Model:
    """With `keep_fit`, a model that cannot be certified is still saved, under another name."""
    held, _ = held_out_rows(graph, table, partition)
    targets = list(map(_within_labels, graph.manifest.targets, held.truth.T))
    rows, level = (held.outputs, held.truth, held.roles), options.level or DEFAULT_LEVEL
    calibrated = fit_calibration(targets, *rows, level)
    policy, refusal = fit_policy(targets, *rows, calibrated, options, split.backtest)
    calibration = calibrated.final.model_copy(update={"split": split})
    changes = {"columns": table.columns, "targets": targets, "calibration": calibration}
    manifest = graph.manifest.model_copy(update=changes | {"policy": policy})
    judged = cross_fit(manifest, held)
    figures = scores.overall(judged)
    summary = HeldOut(
        rows=figures["rows"],
        deferred=figures["deferred"],
        targets={
            name: scores.target_scores(lines, level)
            for name, lines in scores.by_target(judged).items()
        },
    )
    manifest = manifest.model_copy(update={"held_out": summary})
    content = with_manifest(onnx.load_from_string(graph.runner.content), manifest)

    if refusal is not None:
        if out is not None and keep_fit:
            with atomic_write(f"{out}.uncertified") as file:
                file.write(content)
            refusal += f". The fit is kept as {out}.uncertified, for `demur calibrate`"
        raise DemurError(refusal)
    model = Model(content, "model" if out is None else Path(out).stem)
    if out is not None:
        model.save(out)
    return model


def _within_labels(target: Target, truth: Floats) -> Target:
    """Gives up a floor or a cap that a label passes, since intervals are cut off at them."""
    floor, cap = target.floor, target.cap
    if floor is not None and (truth < floor).any():
        floor = None if floor < 0 or (truth < 0).any() else 0.0
    if cap is not None and (truth > cap).any():
        cap = None
    return target.model_copy(update={"floor": floor, "cap": cap})


def held_out_rows(
    graph: Graph, table: Labelled, partition: splitting.Partition
) -> tuple[HeldOutRows, np.ndarray]:
    """The graph's outputs for the rows that were not fitted, and where those are in the table."""
    roles, folds = partition
    rows = np.flatnonzero(roles != splitting.FIT)
    outputs = graph.outputs(Rows(table.values[rows]))
    parts = (outputs.location, outputs.novelty, outputs.aleatoric, outputs.epistemic)
    for part in parts:
        if part is not None and not np.isfinite(part).all():
            row = table.numbers[rows[np.argwhere(~np.isfinite(part))[0, 0]]]
            raise DemurError(f"{table.label}, row {row}: the model's output is not finite")
    return HeldOutRows(outputs, table.targets[rows], roles[rows], folds[rows]), rows
