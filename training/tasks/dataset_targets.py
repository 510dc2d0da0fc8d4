"""What a dataset's target means. Its shape cannot say: [24, 3] may be a pose or a forecast."""

import math
from collections.abc import Sequence

import numpy as np

from demur.errors import DemurError, quoted
from demur.outputs.joints import Joints
from demur.outputs.layouts import Layout, Numbers
from demur.outputs.maps import Map
from demur.training.tasks.keypoints import AXES

# Each number is calibrated by itself, which takes time.
MOST_NUMBERS, MOST_JOINTS = 1_024, 256


def described(
    shape: tuple[int, ...], stated: str | None, names: Sequence[str]
) -> tuple[Layout, list[str]]:
    """The layout, and the targets' names."""
    axes = _squeezed(shape)
    if stated == "joints":
        count, width = (*(1,) * (2 - len(axes)), *axes)[:2]
        if len(axes) > 2 or width not in (2, 3) or count > MOST_JOINTS:
            raise DemurError(
                f"joints are [up to {MOST_JOINTS}, 2 or 3], and a target is {list(shape)}"
            )
        joints = Joints(names=tuple(f"joint_{at}" for at in range(count)))
        return joints, _named(names, AXES[:width])
    if stated == "map":
        if len(axes) != 2:
            raise DemurError(f"a map is [height, width], and a target is {list(shape)}")
        return Map(height=axes[0], width=axes[1]), _named(names, ["target"])
    if stated not in (None, "numbers"):
        raise DemurError(f"layout must be 'numbers', 'joints' or 'map', not {quoted(stated)}")
    if (count := math.prod(axes)) > MOST_NUMBERS:
        raise DemurError(
            f"a target is {list(shape)}, and plain numbers are at most {MOST_NUMBERS:,}; "
            "for one value at each pixel, give layout='map'"
        )
    layout, names = Numbers(arranged=axes * (len(axes) > 1)), list(names or ["target"])
    if len(names) == count:
        return layout, names
    if len(names) == 1:
        return layout, [_indexed(names[0], place) for place in np.ndindex(axes)]
    if len(axes) > 1 and len(names) == axes[-1]:
        return layout, [_indexed(names[last], place) for *place, last in np.ndindex(axes)]
    raise DemurError(f"the dataset has {count} targets, and {len(names)} are named")


def fits(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    """Flat values fit any shape of their size. With other axes, they would be mixed up."""
    one, other = _squeezed(shape), _squeezed(wanted)
    return one == other or (math.prod(one) == math.prod(other) and min(len(one), len(other)) < 2)


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _indexed(name: str, place: Sequence[int]) -> str:
    return "_".join([name, *map(str, place)])


def _named(names: Sequence[str], defaults: Sequence[str]) -> list[str]:
    """One name for several axes is only the key that an item has its target under."""
    if len(names) > 1 and len(names) != len(defaults):
        raise DemurError(f"the dataset has {len(defaults)} targets, and {len(names)} are named")
    return list(names if len(names) == len(defaults) else defaults)
