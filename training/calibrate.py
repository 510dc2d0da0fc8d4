"""Gives a model its calibration and policy. Only the manifest changes."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx

from demur.arrays import Codes
from demur.columns import Rows
from demur.errors import DemurError
from demur.files import PathLike, atomic_write, check_destination
from demur.manifest import HeldOut, Split
from demur.model import Graph, Model, open_graph
from demur.progress import notice
from demur.tables.options import ReadOptions
from demur.training import scores, splitting
from demur.training.calibration import fit_calibration
from demur.training.judging import HeldOutRows, cross_fit
from demur.training.labelled import Labelled, read_for_model
from demur.training.model_file import with_manifest
from demur.training.options import DEFAULT_LEVEL, PolicyOptions, sort_options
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
    by = trained.split.by if split_by is None else split_by
    table = read_for_model(
        data, manifest, reading, lambda text: notice(text, quiet), (by, "--split-by")
    )
    fingerprint = Fingerprint(table.values, table.targets)
    roles, split = fingerprint.roles_in(trained.split), trained.split
    if roles is None:
        fingerprint.refuse_fitted_rows(trained, table.label)
        rng, level = np.random.default_rng(trained.seed), policy.level or DEFAULT_LEVEL
        roles = splitting.split_for_calibration(len(table.values), level, table.groups, rng)
        split = fingerprint.record(roles, table.groups)
    elif (table.groups.name if table.groups else None) != split.by:
        raise DemurError("the training table was split already; to change --split-by, train again")
    else:
        notice("This is the training table, so only its held-out rows are used.", quiet)
    return calibrate_and_save(graph.runner.content, table, roles, split, policy, out, False)


@np.errstate(all="ignore")
def calibrate_and_save(
    content: bytes,
    table: Labelled,
    roles: Codes,
    split: Split,
    options: PolicyOptions,
    out: PathLike | None,
    keep_if_uncertified: bool,
) -> Model:
    graph = Graph(content, "cpu")
    held, _ = held_out_rows(graph, table, roles)
    targets, level = graph.manifest.targets, options.level or DEFAULT_LEVEL
    rows = held.outputs, held.truth, held.roles
    calibrated = fit_calibration(targets, *rows, level)
    policy, refusal = fit_policy(targets, *rows, calibrated, options, split.backtest)
    calibration = calibrated.final.model_copy(update={"split": split})
    manifest = graph.manifest.model_copy(update={"calibration": calibration, "policy": policy})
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
    content = with_manifest(onnx.load_from_string(content), manifest)

    if refusal is not None:
        if out is not None and keep_if_uncertified:
            with atomic_write(f"{out}.uncertified") as file:
                file.write(content)
            refusal += f". The fit is kept as {out}.uncertified, for `demur calibrate`"
        raise DemurError(refusal)
    model = Model(content, "model" if out is None else Path(out).stem)
    if out is not None:
        model.save(out)
    return model


def held_out_rows(graph: Graph, table: Labelled, roles: Codes) -> tuple[HeldOutRows, np.ndarray]:
    """The graph's outputs for the rows that were not fitted, and where those are in the table."""
    rows = np.flatnonzero(roles != splitting.FIT)
    outputs = graph.outputs(Rows(table.values[rows]))
    parts = (outputs.location, outputs.novelty, outputs.aleatoric, outputs.epistemic)
    for part in parts:
        if part is not None and not np.isfinite(part).all():
            row = table.numbers[rows[np.argwhere(~np.isfinite(part))[0, 0]]]
            raise DemurError(f"{table.label}, row {row}: the model's output is not finite")
    return HeldOutRows(outputs, table.targets[rows], roles[rows]), rows
