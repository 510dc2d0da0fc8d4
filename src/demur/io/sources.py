"""Makes a table of data that is not one, so that its rows can take the answers."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from demur.errors import DemurError
from demur.io.coco import People, is_coco, read_people
from demur.io.files import natural_order
from demur.io.image_formats import FORMAT_NAMES
from demur.io.images import SUFFIXES
from demur.io.other_labels import refuse_other_labels
from demur.io.tables.options import ReadOptions
from demur.io.tables.source import open_table
from demur.io.tables.table import Batch, Table, in_batches

BYTES_AT_ONCE = 32 << 20


class Listing(NamedTuple):
    label: str
    columns: dict[str, Any]
    """They say which instance each row is."""
    instances: Any
    people: People | None = None
    """Of a COCO file."""

    @property
    def files(self) -> list[Path]:
        """Of a listing of images."""
        return list(self.instances if self.people is None else self.people.paths)


def open_listing(
    listing: Listing | None, data: Any, options: ReadOptions
) -> contextlib.AbstractContextManager[Table]:
    """Without a listing, the data is a table itself."""
    if listing is None:
        return open_table(data, options)
    batches = in_batches(pl.DataFrame(listing.columns), 1)
    return contextlib.nullcontext(Table(listing.label, list(listing.columns), batches))


def list_images(data: Any, options: ReadOptions) -> Listing | None:
    """Of one image, a folder of them or a COCO file."""
    if is_coco(data):
        people = read_people(data, options.images)
        keys = {"id": "annotation", "file_name": "image"}
        columns = {
            name: [str(r.get(key, "")) for r in people.records] for key, name in keys.items()
        }
        columns["box"] = [json.dumps(box) for box in people.boxes]
        pairs = zip(people.paths, people.boxes, strict=True)
        instances = [{"image": path, "box": box} for path, box in pairs]
        return Listing(os.fspath(data), columns, instances, people)
    path = Path(data) if isinstance(data, str | os.PathLike) else None
    if path is not None and not path.is_dir():
        refuse_other_labels(path, may_be_a_table=True)
        if path.suffix.lower() in (".yaml", ".yml"):
            raise DemurError(f"{path} lists labels; give the folder of images, or a COCO file")
    if path is None or not (path.is_dir() or path.suffix.lower() in SUFFIXES):
        return None
    found = sorted(path.rglob("[!.]*"), key=natural_order) if path.is_dir() else [path]
    if not (paths := [file for file in found if file.suffix.lower() in SUFFIXES]):
        raise DemurError(f"there is no {FORMAT_NAMES} file in {path}")
    return Listing(os.fspath(data), {"image": list(map(str, paths))}, paths)


def in_small_batches(batches: Iterator[Batch], bytes_each: int) -> Iterator[Batch]:
    done, rows = 0.0, max(1, BYTES_AT_ONCE // bytes_each)
    for batch in batches:
        count = len(batch.frame)
        for start in range(0, max(count, 1), rows):
            broken = {r - start: why for r, why in batch.broken.items() if 0 <= r - start < rows}
            share = done + (batch.done - done) * min(1, (start + rows) / max(count, 1))
            numbers = batch.numbers[start : start + rows]
            yield Batch(batch.frame.slice(start, rows), numbers, broken, share)
        done = batch.done
