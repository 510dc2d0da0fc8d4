"""From a labelled table to a fitted network."""

import numpy as np

from demur.arrays import Codes, Floats, Indices
from demur.errors import DemurError
from demur.inputs.columns import Rows
from demur.inputs.encoding import Encoder
from demur.outputs.units import Units
from demur.text.summary import column_lines
from demur.training.data import column_stats, splitting
from demur.training.data.labelled import Labelled
from demur.training.fit.assembly import Fitted, Run
from demur.training.fit.novelty import fit_novelty
from demur.training.fit.table_fit import TableFit, size_for
from demur.training.options import FitOptions
from demur.training.tasks import transforms
from demur.training.tasks.example_row import ordinary_instance


def fit_table(
    table: Labelled,
    roles: Codes,
    units: Indices,
    options: FitOptions,
    rng: np.random.Generator,
    run: Run,
) -> Fitted:
    if options.multivariate:
        _check_joint_targets(table.targets)
    fit = roles == splitting.FIT
    unit = units[fit]
    values, truth = table.values, table.targets[fit]
    ranks = column_stats.normal_ranks(table.targets, fit)
    table.columns = columns = column_stats.describe_all(table.columns, values, fit, ranks)
    run.say("\n".join(column_lines(columns)))
    candidates = [
        transforms.candidates(column, truth[:, at], options.transform)
        for at, column in enumerate(table.target_columns)
    ]
    encoder, fitted = Encoder(columns), values[fit]
    if not encoder.width:
        raise DemurError(f"no column of {table.label} varies, so there is nothing to learn from")
    inputs, numbers = encoder.encode(Rows(fitted)).inputs, len(encoder.numbers)
    column_stats.encode_out_of_fold(
        inputs, encoder, fitted, ranks[fit], splitting.folds(unit, 10, rng)
    )

    size = size_for(len(inputs), options)
    targets = transforms.choose(candidates, inputs, numbers, truth, unit, options.seed)
    standard, piled = Units(targets).standardise(truth), [target.piled for target in targets]
    job = TableFit(inputs, numbers, standard, piled, unit, options, size)
    run.say(f"Fitting {options.method} to {len(inputs):,} rows on {job.device.type}.")
    hashes = table.hashes(encoder, targets)
    network, progress = job.run(
        fit_novelty(inputs, encoder, rng), run.advance, run.checkpoint(hashes)
    )
    members = options.masks or size.members
    described = {
        "members": members,
        "bytes_per_instance": 4 * max(members * size.width, encoder.width),
        "columns": columns,
        "targets": targets,
        "example": ordinary_instance(network, encoder, fitted, inputs),
    }
    return Fitted(network, progress, inputs[:257], hashes, described)


def _check_joint_targets(targets: Floats) -> None:
    width, whole = targets.shape[1], targets[~np.isnan(targets).any(axis=1)]
    # Their covariance would be singular, and the fit would chase that and not the targets.
    if len(whole) > 2 * width and np.ptp(whole, axis=0).all():
        dependent = np.linalg.eigvalsh(np.corrcoef(whole.T))[0] < 1e-8
        if dependent:
            raise DemurError("--multivariate: one target is a sum or multiple of others; drop it")
