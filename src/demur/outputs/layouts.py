"""Joints and pixels: the places at which one instance has its targets.

Arrays are [rows, sites, targets] until an answer gives them their own shape.
"""

import itertools
import math
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveInt

from demur.arrays import Floats
from demur.inputs.columns import Record


class BaseSites(Record):
    MOST_JUDGED: ClassVar[int] = 2_048

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def stride(self) -> int:
        """Shares no factor with a row's length, so that the judged pixels form a lattice."""
        least = math.ceil(self.count / self.MOST_JUDGED)
        return next(s for s in itertools.count(least) if math.gcd(s, self.shape[-1]) == 1)

    def judged(self, values: np.ndarray) -> np.ndarray:
        """The sites that calibration and the policy look at: all, unless there are thousands."""
        return values[:, :: self.stride] if values.shape[1] == self.count else values

    def size(self, values: Floats) -> Floats:
        """[rows, sites, 1]: the size of each site's error or spread."""
        return values

    def causes(self, uncertainty: Floats) -> list[str]:
        """Which of one instance's sites stand out."""
        return []


class Joints(BaseSites):
    """The targets are the axes: x to the right, y down, and any z away from the camera."""

    kind: Literal["joints"] = "joints"
    names: tuple[str, ...] = Field(min_length=1)
    skeleton: tuple[tuple[int, int], ...] = Field(default=(), description="Limbs, from 0.")
    in_pixels: bool = Field(default=False, description="Of the image that was sent.")

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.names),)

    def size(self, values: Floats) -> Floats:
        return np.asarray(np.linalg.norm(values, axis=-1, keepdims=True))

    def causes(self, uncertainty: Floats) -> list[str]:
        sizes = self.size(uncertainty)[:, 0]
        standing = sizes >= max(0.6 * sizes.max(), 1.3 * np.median(sizes))
        return list(itertools.compress(self.names, standing))


class Pixels(BaseSites):
    """A map of one target, over the whole image."""

    kind: Literal["pixels"] = "pixels"
    height: PositiveInt
    width: PositiveInt

    @property
    def shape(self) -> tuple[int, ...]:
        return self.height, self.width


Sites = Annotated[Joints | Pixels, Field(discriminator="kind")]


def in_pixels(sites: Sites | None) -> bool:
    return isinstance(sites, Joints) and sites.in_pixels
