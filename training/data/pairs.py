"""Inputs and targets that come apart, as `(X, y)`, joined into one table."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from demur.errors import DemurError, listed
from demur.inputs.base import is_frame
from demur.inputs.columns import name_key
from demur.io.tables.options import ReadOptions
from demur.io.tables.source import as_frame


def is_pair(data: object) -> bool:
    """Two paths, or two rows as dicts, are a table."""
    if not isinstance(data, tuple) or len(data) != 2:
        return False
    return not isinstance(data[0], str | os.PathLike) and not isinstance(data[1], dict)


def needs_a_table(data: object) -> bool:
    """Of two NumPy arrays. As a tensor, the inputs could hold no text and no missing value."""
    X = data[0] if isinstance(data, tuple) and data else None
    if not isinstance(X, np.ndarray) or X.ndim != 2:
        return False
    return X.dtype.kind not in "fiub" or bool(np.isnan(X).any())


def input_names(count: int) -> list[str]:
    """As scikit-learn names an array's columns."""
    return [f"x{at}" for at in range(count)]


def names_of(y: Any) -> list[str]:
    names: list[Any] = list(y.columns) if is_frame(y) else [getattr(y, "name", None)]
    return names if all(isinstance(name, str) and name.strip() for name in names) else []


def as_table(
    pair: tuple[Any, Any], targets: Sequence[str] = (), inputs: Sequence[str] = ()
) -> tuple[pl.DataFrame, list[str]]:
    """Also the targets' names. Any `inputs` name the columns of an array."""
    X, y = pair
    indexed = hasattr(X, "iloc") and hasattr(y, "iloc")
    if indexed and not X.index.equals(y.index) and set(X.index) == set(y.index):
        raise DemurError("X and y have their rows in different orders; write y.loc[X.index]")
    if not (is_frame(X) or isinstance(X, dict) or isinstance(next(iter(X), None), dict)):
        cells = _matrix(X, "X")
        names = inputs or input_names(cells.shape[1])
        if len(names) != cells.shape[1]:
            raise DemurError(f"X has {cells.shape[1]} columns, and the model has {len(names)}")
        X = dict(zip(names, cells.T, strict=True))
    frame, truth = as_frame(X, ReadOptions()), _matrix(y, "y")
    if len(frame) != len(truth):
        raise DemurError(f"X has {len(frame):,} rows, and y has {len(truth):,}")
    count = truth.shape[1]
    names = (
        [*targets]
        or names_of(y)
        or [f"target_{at}" if count > 1 else "target" for at in range(count)]
    )
    if len(names) != count:
        raise DemurError(f"y has {count} targets, and {len(names)} are named: {listed(names)}")
    if both := [name for name in names if name_key(name) in map(name_key, frame.columns)]:
        raise DemurError(f"X has a column {listed(both)}, as y does; drop it, or rename y")
    return frame.hstack(as_frame(dict(zip(names, truth.T, strict=True)), ReadOptions())), names


def _matrix(values: Any, name: str) -> np.ndarray:
    values = values.detach().cpu() if hasattr(values, "detach") else values
    try:
        array = np.asarray(values, None if hasattr(values, "shape") else object)
    except (TypeError, ValueError) as error:
        raise DemurError(f"{name} must be a frame or an array") from error
    if not array.ndim or not array.size:
        raise DemurError(f"{name} must be a frame or a dense array, with a row for each case")
    return array.reshape(len(array), -1)
