"""Writes a pose model's answers to a COCO file as COCO results, in place of a table."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from demur.errors import DemurError, listed
from demur.inputs.columns import match_names
from demur.io.coco import People, is_coco
from demur.io.files import atomic_write, check_destination
from demur.io.sources import Listing
from demur.options import ScoreOptions
from demur.predictions import Predictions

# A joint whose uncertainty is this share of the box's longer side has a confidence of one half.
HALF_CONFIDENT = 0.1


def wants_results(options: ScoreOptions) -> bool:
    """With `format`, a name that ends in .json still gets a table."""
    if options.format or Path(options.out or "").suffix.lower() != ".json":
        return False
    if not is_coco(options.data):
        raise DemurError(
            f"cannot write {options.out} as .json; use csv, parquet or jsonl, or for COCO results, "
            "give a COCO file as the data"
        )
    return True


def write_results(out: Path, listing: Listing, answers: Iterable[Predictions]) -> None:
    """An instance without an answer is left out."""
    check_destination(out, listing.label)
    results = list(_results(listing.people, answers)) if listing.people else []
    with atomic_write(out) as file:
        file.write(json.dumps(results).encode())


def _results(people: People, answers: Iterable[Predictions]) -> Iterator[dict[str, Any]]:
    """There is no `bbox`, since pycocotools would then read the file as a detector's."""
    annotations = zip(people.records, people.boxes, strict=True)
    for result in answers:
        if not (result.layout.named_sites and result.layout.is_drawn):
            raise DemurError("only joints in an image make COCO results; use csv, parquet or jsonl")
        order = _order(people, result.layout.named_sites)
        for row, (answer, (record, box)) in enumerate(zip(result, annotations, strict=False)):
            if row in result.details:
                continue
            places, spreads = result.prediction[row, order, :2], result.uncertainty[row, order, :2]
            side = max(*(np.ptp(places, axis=0) if box is None else box[2:]), 1)
            confidence = 1 / (1 + np.square(spreads / side / HALF_CONFIDENT).sum(axis=1))
            yield {
                "image_id": record["image_id"],
                "category_id": record["category_id"],
                "keypoints": np.c_[places, confidence].round(4).ravel().tolist(),
                # Every deferred answer ranks below every accepted one.
                "score": (float(confidence.mean()) + (not answer.defer)) / 2,
                "defer": answer.defer,
            } | {
                name: answer[name]
                for name in ("reason", "doubtful", "review_id")
                if answer[name] is not None
            }


def _order(people: People, names: Sequence[str]) -> list[int]:
    """The model's joint for each of the file's. A YOLO folder may only number its joints."""
    if list(names) == list(map(str, range(len(people.names)))):
        return list(range(len(names)))
    try:
        return list(map(names.index, match_names(people.names, names)))
    except DemurError:
        raise DemurError(
            f"{people.label} has other keypoints than the model's {listed(names, 30)}"
        ) from None
