"""Answers as the columns of a frame or of a scored file."""

import itertools
from typing import Any

import numpy as np
import polars as pl

from demur.arrays import Floats
from demur.policy import REASONS
from demur.predictions import COVARIANCES, PER_TARGET, Predictions
from demur.query import Query

VERSION = "model_version"


def answer_frame(result: Predictions) -> pl.DataFrame:
    usual = answer_columns(result, "", bool(result.review_ids))
    return pl.DataFrame(usual + later_columns(result, result.query))


def answer_columns(result: Predictions, prefix: str, has_reviews: bool) -> list[pl.Series]:
    targets = result.targets
    numbers: dict[str, Any] = {}
    for site, place in result.layout.column_prefixes().items():
        for at, target in enumerate(targets):
            for name in PER_TARGET:
                values = getattr(result, name)
                values = np.full(result.prediction.shape, np.nan) if values is None else values
                if len(targets) > 1:
                    numbers[f"{site}{target}_{name}"] = _by_target(result, values)[*place, at]
                else:
                    numbers[name] = values
        for name in COVARIANCES:
            if (matrices := getattr(result, name)) is not None:
                for one, other in itertools.combinations(range(len(targets)), 2):
                    pair = f"{site}{targets[one]}_{targets[other]}"
                    numbers[f"{pair}_{name}"] = matrices[*place, one, other]
    numbers["novelty"] = result.novelty
    causes = result.cause_texts()
    cause = pl.repeat(None, len(result), dtype=pl.String, eager=True).alias("cause")
    columns = [
        *(pl.Series(name, values, nan_to_null=True) for name, values in numbers.items()),
        pl.Series("defer", result.defer),
        pl.Series("reason", REASONS, pl.String).gather(result.codes),
        cause.scatter(list(causes), list(causes.values())) if causes else cause,
    ]
    columns += [pl.Series("review_id", result.review_id.tolist(), pl.String)] if has_reviews else []
    return [column.alias(prefix + column.name) for column in columns]


def later_columns(result: Predictions, query: Query | None) -> list[pl.Series]:
    """They follow the other columns, whose positions then do not depend on the model or query."""
    version = pl.repeat(result.version, len(result), dtype=pl.String, eager=True)
    numbers = _distribution(result, query).items()
    columns = [version.alias(VERSION), *(pl.Series(n, v, nan_to_null=True) for n, v in numbers)]
    if result.doubtful is not None:
        texts = [", ".join(names) or None for names in result.layout.names_of(result.doubtful)]
        columns.append(pl.Series("doubtful", texts, pl.String))
    return columns


def _distribution(result: Predictions, query: Query | None) -> dict[str, Floats]:
    fields = {"mean": result.mean}
    if query and query.quantiles and result.quantiles is not None:
        names = (f"quantile_{level}" for level in query.quantiles)
        fields |= zip(names, np.moveaxis(result.quantiles, -1, 0), strict=True)
    fields["probability_above"] = result.probability_above
    given = {name: values for name, values in fields.items() if values is not None}
    if len(result.targets) == 1:
        return given
    return {
        f"{site}{target}_{name}": _by_target(result, values)[*place, at]
        for name, values in given.items()
        for site, place in result.layout.column_prefixes().items()
        for at, target in enumerate(result.targets)
    }


def _by_target(result: Predictions, values: Floats) -> Floats:
    return values.reshape(len(values), *result.layout.shape, len(result.targets))
