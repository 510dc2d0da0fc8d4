"""Between the targets' own units and the graph's standardised ones."""

from collections.abc import Sequence

import numpy as np

from demur.arrays import Floats, compact
from demur.manifest import Target, Transform

# In standard units: how far beyond a floor or a cap the values that sit on it are spread.
# Any narrower, and quantiles just inside the pile are averaged out of it.
PILE_WIDTH = 3.0


class Units:
    """Arrays have the targets on their last axis.

    With `windows`, they are [rows, joints, axes] in pixels, and a unit is half a window's side.
    """

    def __init__(self, targets: Sequence[Target]) -> None:
        self.center = np.array([target.center for target in targets])
        self.scale = np.array([target.scale for target in targets])
        self.floor = np.array([-np.inf if t.floor is None else t.floor for t in targets])
        self.cap = np.array([np.inf if t.cap is None else t.cap for t in targets])
        self.whole = np.array([target.whole for target in targets])
        self._restoring = tuple(map(compact, (self.scale, self.center, self.floor, self.cap)))
        self._rounded, self._lopsided = self.whole.any(), targets[0].lopsided
        self._floored = any(target.floor is not None for target in targets)
        self._capped = any(target.cap is not None for target in targets)
        self._lowest = np.array([t.transform.low if t.transform else -np.inf for t in targets])
        self._transforms = [
            (at, PowerTransform(t.transform)) for at, t in enumerate(targets) if t.transform
        ]

    def standardise(self, values: Floats, windows: Floats | None = None) -> Floats:
        values = values.copy()
        if windows is not None:
            values[..., :2] -= windows[:, None, :2]
            values /= windows[:, None, 2:3]
        for at, transform in self._transforms:
            values[..., at] = transform.apply(values[..., at])
        values -= self.center
        values /= self.scale
        return values

    def anchor(self, given: Floats) -> Floats:
        """What a given prediction adds to the graph's location.

        Below the training values a transform is steep, and a prediction there is only too low.
        """
        return np.asarray(
            self.standardise(np.maximum(given, self._lowest)) + self.center / self.scale
        )

    def dequantise(
        self, values: Floats, place: Floats | float, windows: Floats | None = None
    ) -> Floats:
        """Standardises, and spreads a lopsided target's ties by `place`, from 0 to 1.

        Quantiles cannot settle on a tie. Spread out, `restore` rounds and clips them back to it.
        """
        if not self._lopsided:
            return self.standardise(values, windows)
        standard = self.standardise(values + self.whole * (place - 0.5))
        beyond = (values >= self.cap) * place - (values <= self.floor) * (1 - place)
        return np.asarray(standard + PILE_WIDTH * beyond)

    def restore(
        self, standard: Floats, windows: Floats | None = None, rounded: bool = True
    ) -> Floats:
        scale, center, floor, cap = self._restoring
        values: Floats = standard * scale
        values += center
        for at, transform in self._transforms:
            values[..., at] = transform.undo(values[..., at])
        if self._rounded and rounded:
            np.rint(values, out=values, where=self.whole)
        if self._floored:
            np.maximum(values, floor, out=values)
        if self._capped:
            np.minimum(values, cap, out=values)
        if windows is not None:
            values *= windows[:, None, 2:3]
            values[..., :2] += windows[:, None, :2]
        return values

    def slope(self, values: Floats, windows: Floats | None = None) -> Floats:
        """The targets' units per standard unit, in a shape that broadcasts with these values."""
        if windows is not None:
            return np.asarray(self.scale * windows[:, None, 2:3])
        if not self._transforms:
            return self._restoring[0]
        slope = np.ones_like(values)
        for at, transform in self._transforms:
            slope[..., at] = transform.slope(values[..., at])
        slope *= self.scale
        return slope


class PowerTransform:
    """A logarithm or a root over the training values, and a straight line on either side.

    Without the lines, a wild input would get an astronomical bound or a vanishing spread.
    """

    def __init__(self, transform: Transform) -> None:
        self._power, self._shift = transform.power, transform.shift
        self._values = transform.low + self._shift, transform.high + self._shift
        self._curved = self._bend(np.array(self._values))

    def apply(self, values: Floats) -> Floats:
        shifted = values + self._shift
        inside = _between(shifted, *self._values)
        return self._bend(inside) + (shifted - inside) / self._slope(inside)

    def undo(self, curved: Floats) -> Floats:
        inside = _between(curved, *self._curved)
        shifted = inside ** (1 / self._power) if self._power else np.exp(inside)
        return np.asarray(shifted + (curved - inside) * self._slope(shifted) - self._shift)

    def slope(self, values: Floats) -> Floats:
        return self._slope(_between(values + self._shift, *self._values))

    def _bend(self, shifted: Floats) -> Floats:
        return shifted**self._power if self._power else np.log(shifted)

    def _slope(self, shifted: Floats) -> Floats:
        return shifted ** (1 - self._power) / self._power if self._power else shifted


def _between(values: Floats, low: float, high: float) -> Floats:
    # np.clip takes several times as long on a few rows.
    return np.minimum(np.maximum(values, low), high)
