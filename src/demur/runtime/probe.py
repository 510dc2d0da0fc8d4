"""Inputs near a model's example, with the CPU's outputs for them, to check a GPU against."""

import contextlib
from collections.abc import Callable, Mapping

import numpy as np

from demur.arrays import Indices, Singles
from demur.errors import DemurError
from demur.runtime import devices

Tensors = Mapping[str, np.ndarray]
Run = Callable[[Tensors], list[Singles]]

VARIANTS = 12
SPREAD = 0.25


class Probe:
    """A row's outputs do not depend on its batch, so a few rows can check a batch of any size."""

    def __init__(self, example: Tensors, on_cpu: Run, batch_axes: Mapping[str, int]) -> None:
        """`example` is one row. `on_cpu` gives the outputs that `batch_axes` names."""
        self.batch_axes, self._rng = batch_axes, np.random.default_rng(0)
        variants = (
            {name: self._varied(values, bool(at % 2)) for name, values in example.items()}
            for at in range(VARIANTS)
        )
        rows, outputs = [], []
        for row in (example, *variants):
            # The graph may have no answer for a variant: it may take a logarithm, or an index.
            with contextlib.suppress(Exception):
                answer = on_cpu(row)
                if all(np.isfinite(output).all() for output in answer):
                    rows.append(row)
                    outputs.append(answer)
        if len(rows) < 2:
            raise DemurError("the model has no finite outputs near its example, to check it by")
        self._count = len(rows)
        self._inputs = {name: np.concatenate([row[name] for row in rows]) for name in example}
        self._outputs = list(map(np.concatenate, zip(*outputs, strict=True), batch_axes.values()))

    def inputs(self, rows: int, turn: int = 0) -> Tensors:
        """Each `turn` has another row in each place than the turn before it."""
        places = self._places(rows, turn)
        return {name: values[places] for name, values in self._inputs.items()}

    def outputs(self, rows: int, turn: int = 0) -> Tensors:
        places, pairs = self._places(rows, turn), self.batch_axes.items()
        return {name: self._outputs[at].take(places, axis) for at, (name, axis) in enumerate(pairs)}

    def check(self, run: Run, rows: int, turn: int) -> None:
        inputs, expected = self.inputs(rows, turn), self.outputs(rows, turn)
        wanted, got = [], []
        for (name, want), actual in zip(expected.items(), run(inputs), strict=True):
            # Each row by its own scale, or one with huge outputs would hide the others' errors.
            within_row = tuple(set(range(want.ndim)) - {self.batch_axes[name]})
            scale = np.abs(want).max(within_row, keepdims=True, initial=1)
            wanted.append(want / scale)
            got.append(actual / scale)
        deepest = max(inputs.values(), key=np.ndim)
        devices.check_parity(deepest, list(expected), wanted, got, "the CPU's")

    def _places(self, rows: int, turn: int) -> Indices:
        return (np.arange(rows) + turn) % self._count

    def _varied(self, values: np.ndarray, widely: bool) -> np.ndarray:
        """Positive numbers stay positive, and an index stays below the example's."""
        draw = self._rng.random
        if values.dtype.kind == "f":
            moved = values * (1 + SPREAD * (2 * draw(values.shape) - 1))
            return np.asarray(moved + widely * SPREAD * draw(values.shape), values.dtype)
        if values.dtype.kind in "iub":
            whole = values.astype(np.int64)
            drawn = self._rng.integers(np.minimum(whole, 0), np.maximum(whole, 1), endpoint=True)
            kept = draw(values.shape) > (1 if widely else SPREAD)
            return np.where(kept, values, drawn.astype(values.dtype))
        return values
