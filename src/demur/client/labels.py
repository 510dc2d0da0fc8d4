"""Sends real values to a service, in as many requests as it takes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from demur.client.chunks import encode, plain_key
from demur.client.described import Described
from demur.client.transport import Connection


class Labelled(int):
    """What `Client.label` returns. Used as a number, it is `closed`."""

    matched: int
    """Labels that found their prediction or their case."""
    unknown: int
    """Labels whose key was never sent, or is no longer kept."""
    unusable: int
    """Labels that could not be read."""
    closed: int
    """Open cases that the labels ended."""
    problems: list[dict[str, str]]
    """The `key` of an unusable label, and `why`. Each request names at most 100."""

    @classmethod
    def of(cls, replies: Sequence[Mapping[str, Any]]) -> Self:
        names = "matched", "unknown", "unusable", "closed"
        # A service of the last release gives only `closed`.
        counts = {name: sum(reply.get(name, 0) for reply in replies) for name in names}
        total = cls(counts["closed"])
        problems = [problem for reply in replies for problem in reply.get("problems", ())]
        vars(total).update(counts, problems=problems)
        return total

    def __repr__(self) -> str:
        counts = f"{self.matched:,} matched, {self.unknown:,} unknown, {self.unusable:,} unusable"
        return f"<{counts}; {self.closed:,} cases closed>"

    __str__ = int.__repr__


def send_labels(connection: Connection, model: Described, values: Mapping[Any, Any]) -> Labelled:
    labels = [{"key": plain_key(key), "value": _plain(value)} for key, value in values.items()]
    step, replies = model.layout.labels_per_request, []
    for at in range(0, len(labels), step):
        body = encode({"model": model.name, "labels": labels[at : at + step]})
        replies.append(connection.ask("/v1/reviews/labels", body))
    return Labelled.of(replies)


def _plain(value: Any) -> Any:
    """What JSON cannot hold goes as text, so that the service can say what is wrong with it."""
    if isinstance(value, float):
        return str(value) if math.isinf(value) else value
    is_json = isinstance(value, int | str | list | tuple | dict | None) or hasattr(value, "tolist")
    return value if is_json else str(value)
