"""What joints' names say: which side each is on, and which span the torso."""

import re
from collections.abc import Sequence

from demur.errors import DemurError, listed
from demur.inputs.columns import match_names

_SIDES = {"left": "l", "l": "l", "right": "r", "r": "r"}


def sided(name: str) -> tuple[str, str]:
    """("l", "knee") for left_knee, LeftKnee, l-knee, LKnee or knee.L. No side is ""."""
    words = [w.casefold() for w in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+", name)]
    side = next((word for word in words if word in _SIDES), None)
    if side is not None:
        words.remove(side)
        return _SIDES[side], "".join(words)
    joined = "".join(words)
    run_together = re.fullmatch(
        r"(left|right)(.+)|([lr])(hip|knee|ank|sho|elb|wri|eye|ear)(.*)", joined
    )
    if run_together is None:
        return "", joined
    side, *rest = filter(None, run_together.groups())
    return _SIDES[side], "".join(rest)


def mirror_order(names: Sequence[str]) -> list[int] | None:
    """Each joint's place after a left-right swap, or None if the names do not settle that."""
    keys = list(map(sided, names))
    mirrored = [({"l": "r", "r": "l"}.get(side, ""), part) for side, part in keys]
    if mirrored == keys or len(set(keys)) < len(keys) or set(mirrored) != set(keys):
        return None
    return list(map(keys.index, mirrored))


def torso(names: Sequence[str]) -> tuple[int, int] | None:
    """The right shoulder and the left hip."""
    keys = [(side, part[:3]) for side, part in map(sided, names)]
    ends = ("r", "sho"), ("l", "hip")
    return (keys.index(ends[0]), keys.index(ends[1])) if set(ends) <= set(keys) else None


def in_model_order(wanted: Sequence[str], present: Sequence[str], label: str) -> list[int]:
    try:
        return list(map(present.index, match_names(wanted, present)))
    except DemurError:
        raise DemurError(f"{label} must have the model's joints: {listed(wanted, 30)}") from None
