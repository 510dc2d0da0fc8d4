"""demur as a scikit-learn estimator. Nothing else imports scikit-learn."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from demur.arrays import Floats
from demur.errors import DemurError
from demur.inputs.base import is_frame
from demur.io.tables.options import ReadOptions
from demur.io.tables.source import as_frame
from demur.model import Model
from demur.predictions import Predictions
from demur.training.api import train
from demur.training.data import pairs, splitting
from demur.training.data.column_types import find_columns
from demur.training.options import DEFAULT_LEVEL, TrainOptions
from demur.training.tasks.uncalibrated import Uncalibrated


class NoModel(DemurError, AttributeError):
    """Also an AttributeError, so that `hasattr` and a notebook's display pass over it."""


class Regressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """`demur.train` for a table, as a scikit-learn estimator. It needs the `sklearn` extra.

    The parameters are options of `train`. `random_state` is its `seed`, `target_transform` is its
    `transform`, and `options` is a dict of any others.
    """

    def __init__(
        self,
        *,
        method: str = "der",
        level: float = DEFAULT_LEVEL,
        review_budget: float | None = None,
        tolerance: float | str | None = None,
        risk: float | None = None,
        target_transform: str = "auto",
        epochs: int | None = None,
        members: int | None = None,
        width: int | None = None,
        categorical: Sequence[str] = (),
        options: dict[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.method, self.level, self.review_budget = method, level, review_budget
        self.tolerance, self.risk, self.target_transform = tolerance, risk, target_transform
        self.epochs, self.members, self.width = epochs, members, width
        self.categorical, self.options, self.random_state = categorical, options, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Trains a model. `X` is an array of numbers, or a frame, which may have text and dates."""
        if y is None:
            raise DemurError("Regressor requires y to be passed, but the target y is None")
        inputs = self._table(X, reset=True)
        truth = check_array(y, ensure_2d=False, ensure_min_samples=2, input_name="y")
        self._is_flat = truth.ndim == 1
        table, targets = pairs.as_table((inputs, y if pairs.names_of(y) else truth))
        options: dict[str, Any] = self._options() | {"target": targets}
        if not is_frame(X):
            # A column of an array is a number, even if it looks like an id or a date.
            named = (options.get(kind) for kind in ("categorical", "date", "ignore"))
            kinds = {n for names in named for n in find_columns(names, inputs.columns, "options")}
            options.setdefault("numeric", [name for name in inputs.columns if name not in kinds])
        fewest = splitting.fewest_rows(TrainOptions(table, **options).level or DEFAULT_LEVEL)
        self._fitted: Model | Uncalibrated
        if len(table) >= fewest:
            self._fitted = train(table, **options)
        else:
            self._fitted = Uncalibrated(TrainOptions(table, **options))
            self._too_few = f"{len(table)} rows are too few for intervals, which take {fewest}"
            warnings.warn(f"{self._too_few}, so only predict will work", stacklevel=2)
        return self

    @property
    def model_(self) -> Model:
        """The fitted `demur.Model`, which can be saved and served."""
        check_is_fitted(self)
        if isinstance(self._fitted, Uncalibrated):
            raise NoModel(f"there is no model to serve: {self._too_few}")
        return self._fitted

    def predict(self, X: Any, return_std: bool = False) -> Floats | tuple[Floats, Floats]:
        """The prediction for every row, deferred or not. A row that cannot be read is an error.

        With `return_std`, it also returns the total uncertainty.
        """
        check_is_fitted(self)
        if isinstance(self._fitted, Uncalibrated) and not return_std:
            return self._like_y(self._fitted.predict(self._table(X)))
        answers = self.model_.predict(self._table(X), on_invalid="error")
        prediction = self._like_y(answers.prediction)
        return (prediction, self._like_y(answers.uncertainty)) if return_std else prediction

    def answer(self, X: Any, **options: Any) -> Predictions:
        """The predictions with their intervals and decisions. `options` go to `Model.predict`."""
        return self.model_.predict(self._table(X), **options).indexed_like(X)

    def _table(self, X: Any, reset: bool = False) -> Any:
        """A Polars frame with the columns that `fit` had, by name or else by position."""
        if is_frame(X):
            validate_data(self, X, reset=reset, skip_check_array=True)
            # As everywhere in scikit-learn, an index is no input.
            X = as_frame({str(name): X[name] for name in X.columns}, ReadOptions())
        else:
            X = validate_data(self, X, reset=reset, ensure_all_finite="allow-nan")
        unnamed = pairs.input_names(self.n_features_in_)
        names = list(getattr(self, "feature_names_in_", unnamed))
        columns = X.get_columns() if is_frame(X) else X.T
        return as_frame(dict(zip(names, columns, strict=True)), ReadOptions())

    def _options(self) -> dict[str, Any]:
        options = self.get_params(deep=False)
        seed, more = options.pop("random_state"), options.pop("options") or {}
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        options["transform"] = options.pop("target_transform")
        return dict(options | {"seed": int(seed), "quiet": True} | more)

    def _like_y(self, values: Floats) -> Floats:
        return values.ravel() if self._is_flat else values.reshape(len(values), -1)
