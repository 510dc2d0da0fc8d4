"""Gives a model its calibration and policy. Only the manifest changes."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from demur.arrays import Floats, Indices
from demur.errors import DemurError
from demur.io.files import PathLike, atomic_write, check_destination
from demur.io.tables.cells import fold
from demur.io.tables.options import ReadOptions
from demur.keywords import takes
from demur.manifest import HeldOut, Manifest, Split, Target
from demur.model import Graph, Model, open_graph
from demur.options import Device
from demur.outputs.postprocess import Outputs, Postprocessor
from demur.policy import Decider
from demur.text.progress import notice
from demur.training.calibration.conformal import fit_calibration, fit_drift_rate
from demur.training.calibration.few_groups import few_groups
from demur.training.calibration.leakage import check_leakage, leakage_refusal
from demur.training.calibration.thresholds import Outcome, PolicyFitter
from demur.training.data import splitting
from demur.training.data.fingerprints import Fingerprint
from demur.training.data.loader import Say
from demur.training.data.partition import for_calibration, split_lines
from demur.training.evaluation import metrics
from demur.training.evaluation.per_row import HeldOutRows, cross_fit
from demur.training.options import DEFAULT_LEVEL, CalibrateOptions, PolicyOptions, SplitOptions
from demur.training.provenance import provenance, unless_unchanged
from demur.training.sealing import with_manifest
from demur.training.tasks import layout_metrics
from demur.training.tasks.base import Task
from demur.training.tasks.detect import open_for_model


@takes(CalibrateOptions)
def calibrate(options: CalibrateOptions) -> Model:
    """Calibrates a model on new labels, or on its own held-out rows with a new policy.

    `model` is a Model or a model file, and `data` is as for `train`. An option that is not given
    stays as the model has it. The new model is returned, and saved to `out` if that is given.
    """
    model, data, out, quiet = options.model, options.data, options.out, options.quiet
    reading, say = options.only(ReadOptions), functools.partial(notice, quiet=quiet)
    if out is not None:
        check_destination(out, data)
    graph = model.graph if isinstance(model, Model) else open_graph(model, options.device)
    manifest = graph.manifest
    policy = options.or_those_of(manifest)
    table = open_for_model(data, manifest, reading, say)
    level = policy.level or DEFAULT_LEVEL
    partition, split = split_to_calibrate(manifest, table, level, options.split_by, say)
    marked = {
        "history": (*manifest.history, provenance("calibrate", options, table, graph.version)),
        "input": manifest.input.with_markers(reading.markers),
        "targets": [
            target.model_copy(
                update={"missing": target.column.with_markers(reading.markers).missing}
            )
            for target in manifest.targets
        ],
    }
    return calibrate_and_save(
        graph, table, partition, split, policy, out, changes=marked, device=options.device
    )


def split_to_calibrate(
    manifest: Manifest, table: Task, level: float, split_by: str | None, say: Say
) -> tuple[splitting.Partition, Split]:
    """New rows are all held out. The training data keeps the split that it has."""
    trained, fingerprint = manifest.training, Fingerprint(table.row_hashes)
    if (partition := fingerprint.partition(trained.split)) is not None:
        if split_by is not None and fold(split_by) != fold(trained.split.by or ""):
            raise DemurError(
                "the training data was split already; to change --split-by, train again"
            )
        say("This is the training data, so only its held-out rows are used.")
        return partition, trained.split
    fingerprint.refuse_fitted_rows(trained, table.label)
    latest = (manifest.calibration and manifest.calibration.split) or trained.split
    chosen = SplitOptions(split_by=latest.by if split_by is None else split_by)
    dependence = table.dependence(chosen, trained.seed, training=False)
    partition = for_calibration(dependence, len(table), level, trained.seed)
    for line in split_lines(dependence, partition, table.fit_only):
        say(line)
    return partition, fingerprint.record(partition, dependence, chosen.split_by)


class Recalibration:
    """A model's calibration on held-out rows, to which any number of policies can be fitted."""

    def __init__(
        self, manifest: Manifest, held: HeldOutRows, split: Split, level: float, new_rows: bool
    ) -> None:
        """`new_rows` affirms that the rows did not train a wrapped model."""
        targets = list(map(_within_labels, manifest.targets, np.moveaxis(held.truth, -1, 0)))
        rows, earlier = (held.outputs, held.truth, held.roles), manifest.calibration
        rate = earlier.drift_rate if earlier else fit_drift_rate(targets, held.outputs, held.truth)
        scale = earlier.new_group_scale if earlier else None
        calibrated = fit_calibration(targets, *rows, level, drift_rate=rate, new_group_scale=scale)
        self._fitter = PolicyFitter(targets, *rows, calibrated, split)
        if (leakage := manifest.leakage) is not None:
            same_rows = bool(earlier and earlier.split and earlier.split.digest == split.digest)
            affirmed = new_rows or (leakage.new_rows and same_rows)
            errors = self._fitter.estimate.prediction - held.truth
            leakage = check_leakage(leakage.own_error, errors, affirmed)
        self.calibration = calibrated.final.model_copy(update={"split": split})
        changes = {"targets": targets, "calibration": self.calibration, "leakage": leakage}
        self.manifest = manifest.model_copy(update=changes)
        """It still has the earlier policy."""

    def fit_policy(self, options: PolicyOptions) -> Outcome:
        outcome, leakage = self._fitter.fit(options), self.manifest.leakage
        if leakage and leakage.suspected and not leakage.new_rows and outcome.policy.tolerance:
            policy = outcome.policy.model_copy(update={"status": "uncertified"})
            return Outcome(policy, leakage_refusal(leakage))
        return outcome


@np.errstate(all="ignore")
def calibrate_and_save(
    graph: Graph,
    table: Task,
    partition: splitting.Partition,
    split: Split,
    options: PolicyOptions,
    out: PathLike | None,
    on_fit_saved: Callable[[], None] | None = None,
    changes: dict[str, Any] | None = None,
    device: Device = "auto",
) -> Model:
    """A new fit gives `on_fit_saved`. Without a certificate it is kept under another name."""
    manifest, level = graph.manifest.model_copy(update=changes), options.level or DEFAULT_LEVEL
    held, _ = held_out_rows(graph, table, partition, split)
    fitted = Recalibration(manifest, held, split, level, options.new_rows)
    policy, refusal, hint = fitted.fit_policy(options)
    postprocessor = Postprocessor(fitted.manifest.targets, fitted.calibration)

    def score(rows: Indices) -> Floats:
        estimate = postprocessor.estimate(outputs_and_truth(graph, table, rows)[0])
        return Decider(policy).ranking(estimate)

    policy = policy.model_copy(update={"drivers": table.drivers(score)})
    manifest = fitted.manifest.model_copy(update={"policy": policy})
    compared = cross_fit(manifest, held)
    figures = metrics.overall(compared)
    summary = HeldOut(
        rows=figures["rows"],
        deferred=figures["deferred"],
        risk_accepted=figures.get("risk_accepted"),
        targets={
            name: metrics.target_scores(lines, level)
            for name, lines in metrics.by_target(compared).items()
        },
        joints=layout_metrics.headlines(manifest.layout, compared),
        groups=metrics.known_and_new(compared, level),
    )
    manifest = unless_unchanged(manifest.model_copy(update={"held_out": summary}), graph.manifest)
    content = with_manifest(onnx.load_from_string(graph.runner.content), manifest)

    if refusal is not None:
        refusal += hint
        if out is not None and on_fit_saved is not None:
            with atomic_write(f"{out}.uncertified") as file:
                file.write(content)
            on_fit_saved()
            refusal += f". The fit is kept as {out}.uncertified, for `demur calibrate`"
        raise DemurError(refusal)
    model = Model(content, "model" if out is None else Path(out).stem, device)
    if out is not None:
        model.save(out)
    if on_fit_saved is not None:
        on_fit_saved()
    return model


def _within_labels(target: Target, truth: Floats) -> Target:
    """Gives up a floor or a cap that a label passes, since intervals are cut off at them."""
    floor, cap = target.floor, target.cap
    if floor is not None and (truth < floor).any():
        floor = None if floor < 0 or (truth < 0).any() else 0.0
    if cap is not None and (truth > cap).any():
        cap = None
    return target.model_copy(update={"floor": floor, "cap": cap})


def outputs_and_truth(graph: Graph, table: Task, rows: Indices) -> tuple[Outputs, Floats]:
    """Through the path that serving takes, at the sampled sites."""
    parts, truths = [], []
    for read, truth in map(table.read, table.parts(rows)):
        parts.append(graph.outputs(read).subsampled())
        truths.append(graph.layout.subsample(truth).copy())
    return Outputs.join(parts), np.concatenate(truths)


def held_out_rows(
    graph: Graph,
    table: Task,
    partition: splitting.Partition,
    split: Split,
    answered: tuple[Outputs, Floats] | None = None,
) -> tuple[HeldOutRows, np.ndarray]:
    """The outputs for the held-out rows, from networks that did not fit them, and those rows.

    `answered` is `outputs_and_truth` of the whole table, from a caller that has it already.
    """
    roles, folds, table.hidden, _ = partition
    rows = np.flatnonzero(partition.held_out)
    if answered is None:
        outputs, truth = outputs_and_truth(graph, table, rows)
    else:
        outputs, truth = answered[0].take(rows), answered[1][rows]
    if split.outputs is not None:
        outputs = Fingerprint(table.row_hashes, table.fit_only).unpack_outputs(
            split.outputs, partition
        )
    parts = (outputs.location, outputs.novelty, outputs.aleatoric, outputs.epistemic)
    for part in parts:
        if part is not None and not np.isfinite(part).all():
            row = table.numbers[rows[np.argwhere(~np.isfinite(part))[0, 0]]]
            raise DemurError(f"{table.label}, row {row}: the model's output is not finite")
    outputs.group = few_groups(roles[rows], folds[rows])
    return HeldOutRows(outputs, truth, roles[rows], folds[rows]), rows
