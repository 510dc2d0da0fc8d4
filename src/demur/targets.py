"""Between the targets' own units and the graph's standardised ones."""

from collections.abc import Sequence

import numpy as np

from demur.arrays import Floats
from demur.manifest import Target

# Keeps the exponential, and its square, finite on a wild input.
LARGEST_EXPONENT = 200.0


class Units:
    """Arrays have the targets on their last axis."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self.center = np.array([target.center for target in targets])
        self.scale = np.array([target.scale for target in targets])
        self.floor = np.array([-np.inf if t.floor is None else t.floor for t in targets])
        self.cap = np.array([np.inf if t.cap is None else t.cap for t in targets])
        self._floored = any(target.floor is not None for target in targets)
        self._capped = any(target.cap is not None for target in targets)
        self._curved = [(at, target) for at, target in enumerate(targets) if target.power != 1]

    def standardise(self, values: Floats) -> Floats:
        values = values.copy()
        for at, target in self._curved:
            shifted = np.maximum(values[..., at] + target.shift, np.exp(-LARGEST_EXPONENT))
            values[..., at] = shifted**target.power if target.power else np.log(shifted)
        values -= self.center
        values /= self.scale
        return values

    def restore(self, standard: Floats) -> Floats:
        values: Floats = standard * self.scale
        values += self.center
        for at, target in self._curved:
            curved = values[..., at]
            if target.power:
                shifted = np.maximum(curved, 0) ** (1 / target.power)
            else:
                shifted = np.exp(np.minimum(curved, LARGEST_EXPONENT))
            values[..., at] = shifted - target.shift
        if self._floored:
            np.maximum(values, self.floor, out=values)
        if self._capped:
            np.minimum(values, self.cap, out=values)
        return values

    def slope(self, values: Floats) -> Floats:
        """The targets' units per standard unit, at these values."""
        if not self._curved:
            return self.scale
        slope = np.ones_like(values)
        for at, target in self._curved:
            shifted = np.maximum(values[..., at] + target.shift, np.exp(-LARGEST_EXPONENT))
            slope[..., at] = shifted ** (1 - target.power) / (target.power or 1)
        slope *= self.scale
        return slope
