"""Fits the novelty score to the training rows: a table's inputs, or a trunk's features."""

import math
import warnings

import numpy as np
import torch
from scipy.cluster.vq import kmeans2, vq
from torch import nn

from demur.arrays import Floats, Singles
from demur.inputs.columns import CategoryColumn, Column, NumberColumn
from demur.inputs.encoding import Encoder
from demur.models.novelty import Affine, FeatureNovelty, SampledNovelty, TableNovelty
from demur.training.data.column_types import FEWEST_OF_A_LEVEL

MOST_ROWS, MOST_CLUSTERS, MOST_INPUTS = 20_000, 64, 500
ORDINARY_SHARE = 0.98
# Squared distances this small count for nothing, which also hides float32 rounding.
DISTANCE_FLOOR = 0.02
CATEGORY_WEIGHT = 0.5
FEATURE_RIDGE = 0.2


def fit_novelty(inputs: Singles, encoder: Encoder, rng: np.random.Generator) -> nn.Module:
    """Its matrices grow with the square of the inputs, so a wide table gets a sample of columns.

    Every column is still novel outside its own range, by the encoder's rule.
    """
    if encoder.width <= MOST_INPUTS:
        return _table_novelty(inputs, encoder, rng)
    by_name = sorted(encoder.columns, key=lambda column: column.name.casefold())
    sample = Encoder(by_name[:: math.ceil(encoder.width / MOST_INPUTS)])
    positions = {label: at for at, label in enumerate(_input_labels(encoder))}
    places = [positions[label] for label in _input_labels(sample)]
    numbers, count = places[: len(sample.numbers)], len(encoder.numbers)
    scores = torch.full((2 * count,), 2 * len(numbers))
    scores[[*numbers, *(count + at for at in numbers)]] = torch.arange(2 * len(numbers))
    novelty = _table_novelty(inputs[:, places], sample, rng)
    return SampledNovelty(novelty, torch.tensor(places), scores)


def _input_labels(encoder: Encoder) -> list[tuple[str, object]]:
    """Each input's column, and which of that column's inputs it is."""
    names = [column.name for column in encoder.columns]
    return [
        *((names[at], "number") for at in encoder.numbers),
        *((names[at], "flag") for at in encoder.flagged),
        *(
            (names[at], n)
            for at, span in encoder.spans.items()
            for n in range(span.stop - span.start)
        ),
    ]


def _table_novelty(inputs: Singles, encoder: Encoder, rng: np.random.Generator) -> TableNovelty:
    """Dates and groups are left out, so that tomorrow or a new patient is not novel for that."""
    rows = inputs[rng.permutation(len(inputs))[:MOST_ROWS]].astype(np.float64)
    count, width = len(encoder.numbers), encoder.width
    levels = [
        place
        for at, column in enumerate(encoder.columns)
        if isinstance(column, CategoryColumn) and not column.grouping
        for place in range(encoder.spans[at].start, encoder.spans[at].stop)[
            : -len(column.effects[0]) if column.effects else None
        ]
    ]
    used = [*range(count), *sorted(levels)]
    missing, imputation = _imputation(rows, encoder, used)
    if missing is not None and imputation is not None:
        rows += (rows @ missing) * (rows @ imputation)

    covariance = np.atleast_2d(np.cov(rows[:, used].T)) if used else np.zeros((0, 0))
    # A precision matrix's column gives what is left of an input once the others predict it.
    precision = np.linalg.inv(covariance + _ridge(rows, used) * np.eye(len(used)))
    checks = np.zeros((width, 2 * count))
    checks[:count, :count] = np.eye(count)
    checks[used, count:] = (precision / np.diag(precision))[:, :count]
    scale, bias = _ordinary_band(rows @ checks)

    whitening = np.zeros((width, max(len(used), 1)))
    numeric = covariance[:count, :count] + (0.2 + _ridge(rows, used)) * np.eye(count)
    whitening[:count, :count] = np.linalg.cholesky(np.linalg.inv(numeric))
    whitening[used[count:], range(count, len(used))] = CATEGORY_WEIGHT
    centres, distances = _clusters(rows @ whitening, rng)
    reach = np.sqrt(np.quantile(distances, ORDINARY_SHARE) ** 2 + DISTANCE_FLOOR)
    return TableNovelty(
        Affine(_tensor(checks * scale), _tensor(bias)),
        _tensor(whitening / reach),
        _tensor(centres / reach),
        float(DISTANCE_FLOOR / reach**2),
        None if missing is None else _tensor(missing),
        None if imputation is None else _tensor(imputation),
    )


def fit_number_novelty(inputs: Singles, seed: int) -> nn.Module:
    """For standardised numbers that are no table's."""
    columns: list[Column] = [NumberColumn(name=f"{at:06}", high=1) for at in range(inputs.shape[1])]
    return fit_novelty(inputs, Encoder(columns), np.random.default_rng(seed))


def fit_feature_novelty(fitted: torch.Tensor, unseen: torch.Tensor) -> FeatureNovelty:
    """The scale comes from `unseen` rows: the fitted ones lie nearer than new ones will."""
    fitted, (rows, width) = fitted.double(), fitted.shape
    centre, spread = fitted.mean(0), fitted.std(0)
    spread = spread + 0.05 * spread.median() + 1e-12
    standard = (fitted - centre) / spread
    ridge = (FEATURE_RIDGE + 0.1 * width / rows) * torch.eye(width)
    factor = torch.linalg.cholesky(standard.T @ standard / rows + ridge)
    whitening = torch.linalg.inv(factor).T / spread[:, None]
    reach = ((unseen - centre) @ whitening).norm(dim=1).quantile(ORDINARY_SHARE).clamp(min=1e-6)
    return FeatureNovelty(centre.float(), (whitening / reach).float(), float(reach) ** 2 / rows)


def _ridge(rows: Floats, used: list[int]) -> float:
    return 0.01 + len(used) / len(rows)


def _ordinary_band(checks: Floats) -> tuple[Floats, Floats]:
    """The scale and bias that put each check's ordinary values between -1 and 1."""
    # Far enough out that a wide table's many checks do not flag every row between them.
    tail = np.clip(min(0.02, 0.1 / max(checks.shape[1], 1)), min(0.02, 5 / len(checks)), None)
    low, high = np.quantile(checks, [tail, 1 - tail], axis=0)
    half = np.maximum((high - low) / 2, np.maximum(checks.std(axis=0), 0.02))
    return 1 / half, -(low + high) / 2 / half


def _imputation(
    rows: Floats, encoder: Encoder, used: list[int]
) -> tuple[Floats, Floats] | tuple[None, None]:
    """Predicts each optional number from the rest, so that a gap does not look like an anomaly."""
    count, width = len(encoder.numbers), encoder.width
    place = {at: position for position, at in enumerate(encoder.numbers.tolist())}
    flags = {place[at]: count + flag for flag, at in enumerate(encoder.flagged) if at in place}
    if not flags:
        return None, None
    missing, imputation = np.zeros((width, width)), np.zeros((width, width))
    moments = rows.T @ rows
    for number, flag in flags.items():
        missing[flag, number] = 1
        absent = rows[rows[:, flag] == 1]
        present = (moments - absent.T @ absent) / max(len(rows) - len(absent), 1)
        others = [at for at in used if at != number]
        ridged = present[np.ix_(others, others)] + _ridge(rows, used) * np.eye(len(others))
        imputation[others, number] = np.linalg.solve(ridged, present[others, number])
    return missing, imputation


def _clusters(points: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Centres that each stand for several rows, and each point's distance to the nearest."""
    distinct = np.unique(points, axis=0)
    count = min(MOST_CLUSTERS, max(1, len(points) // 20), len(distinct))
    start = distinct[rng.permutation(len(distinct))[:count]]
    with warnings.catch_warnings(action="ignore"):
        centres, nearest = kmeans2(points, start, iter=20, minit="matrix")
    centres = centres[np.bincount(nearest, minlength=count) >= FEWEST_OF_A_LEVEL]
    return centres, vq(points, centres)[1]


def _tensor(array: Floats) -> torch.Tensor:
    return torch.tensor(array, dtype=torch.float32)
