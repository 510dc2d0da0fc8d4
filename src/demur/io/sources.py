"""Opens data for a model to answer: a table, and for other models images, people or tensors."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from demur.errors import DemurError
from demur.inputs.columns import Problem, Rows, match_names
from demur.inputs.image import BOX_NAMES, ImageInput
from demur.io.coco import is_coco, read_people
from demur.io.files import listed_path
from demur.io.images import SUFFIXES
from demur.io.tables.cells import fold
from demur.io.tables.frames import FrameReader
from demur.io.tables.options import ReadOptions
from demur.io.tables.source import open_table
from demur.io.tables.table import Batch, Table, in_batches
from demur.manifest import Input, Manifest

BYTES_AT_ONCE = 32 << 20
Read = Callable[[Batch], Rows]
Instances = Callable[[Batch], Any]


@contextlib.contextmanager
def open_unlabelled(
    data: Any, manifest: Manifest, options: ReadOptions
) -> Iterator[tuple[Table, Read]]:
    """The table whose rows get the answers, and a function that reads a batch of it."""
    if (own := manifest.input) is None:
        with open_table(data, options) as table:
            yield table, FrameReader(table, manifest.columns, options).read
        return
    with open_instances(data, own, options, manifest.bytes_per_instance) as (table, instances):

        def read(batch: Batch) -> Rows:
            rows = own.rows(instances(batch))
            rows.problems |= {row: Problem(None, why) for row, why in batch.broken.items()}
            return rows

        yield table, read


@contextlib.contextmanager
def open_instances(
    data: Any, own: Input, options: ReadOptions, bytes_each: int
) -> Iterator[tuple[Table, Instances]]:
    """The same for an image or tensor model, with instances in place of rows."""
    with contextlib.ExitStack() as stack:
        opened = _listing(data, options) if isinstance(own, ImageInput) else _tensors(data, own)
        if opened is None:
            table = stack.enter_context(open_table(data, options))
            opened = table, _from_columns(table, own, options.image_folder(data))
        table, instances = opened
        table.batches = _smaller(table.batches, max(1, BYTES_AT_ONCE // bytes_each))
        yield table, instances


def open_listing(data: Any, options: ReadOptions) -> contextlib.AbstractContextManager[Table]:
    """The rows alone, when there is no model to read them for."""
    listed = _listing(data, options)
    return open_table(data, options) if listed is None else contextlib.nullcontext(listed[0])


def _listing(data: Any, options: ReadOptions) -> tuple[Table, Instances] | None:
    """For one image, a folder of them or a COCO file, the table is made here."""
    if is_coco(data):
        people = read_people(data, options.images)
        keys = {"id": "annotation", "file_name": "image"}
        columns = {
            name: [str(r.get(key, "")) for r in people.records] for key, name in keys.items()
        }
        columns["box"] = [json.dumps(box) for box in people.boxes]
        pairs = zip(people.paths, people.boxes, strict=True)
        return _made(data, columns, [{"image": path, "box": box} for path, box in pairs])
    path = Path(data) if isinstance(data, str | os.PathLike) else None
    if path is None or not (path.is_dir() or path.suffix.lower() in SUFFIXES):
        return None
    found = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    if not (paths := [file for file in found if file.suffix.lower() in SUFFIXES]):
        raise DemurError(f"there is no JPEG, PNG or WebP file in {path}")
    return _made(data, {"image": list(map(str, paths))}, paths)


def _tensors(data: Any, own: Input) -> tuple[Table, Instances] | None:
    if isinstance(data, str | os.PathLike):
        if Path(data).suffix.lower() != ".npy":
            return None
        try:
            array = np.load(data, mmap_mode="r")
        except (ValueError, EOFError) as error:
            raise DemurError(f"{data} is not a whole .npy file of numbers") from error
    elif isinstance(data, np.ndarray) or hasattr(data, "detach"):
        array, data = np.asarray(own.instances(data)), "the data"
    else:
        return None
    if array.shape[1:] != own.shape:
        raise DemurError(f"{data} holds {list(array.shape)}, and each row must be {own.words()}")
    return _made(data, {"row": np.arange(1, len(array) + 1)}, array)


def _made(label: Any, columns: dict[str, Any], instances: Any) -> tuple[Table, Instances]:
    table = Table(os.fspath(label), list(columns), in_batches(pl.DataFrame(columns), 1))
    return table, lambda batch: [instances[number - 1] for number in batch.numbers]


def _from_columns(table: Table, own: Input, folder: Path) -> Instances:
    try:
        (name,) = match_names([own.name], table.names)
    except DemurError as error:
        raise DemurError(f"{table.label}: {error}") from None
    box = next((name for name in table.names if fold(name) in BOX_NAMES), None)

    def instances(batch: Batch) -> list[Any]:
        cells = batch.frame[name].to_list()
        if not isinstance(own, ImageInput):
            return list(map(_numbers, cells))
        boxes = batch.frame[box].to_list() if box else [None] * len(cells)
        images = [listed_path(folder, cell) if isinstance(cell, str) else cell for cell in cells]
        return [{"image": i, "box": _numbers(b)} for i, b in zip(images, boxes, strict=True)]

    return instances


def _numbers(cell: Any) -> Any:
    """A cell of text holds an array as JSON does, with or without the outer brackets."""
    if not isinstance(cell, str):
        return cell
    text = cell.strip().translate({ord("("): "[", ord(")"): "]"})
    try:
        return json.loads(text if text.startswith(("[", "null")) else f"[{text}]") or None
    except (ValueError, RecursionError):
        return cell


def _smaller(batches: Iterator[Batch], rows: int) -> Iterator[Batch]:
    done = 0.0
    for batch in batches:
        count = len(batch.frame)
        for start in range(0, max(count, 1), rows):
            broken = {r - start: why for r, why in batch.broken.items() if 0 <= r - start < rows}
            share = done + (batch.done - done) * min(1, (start + rows) / max(count, 1))
            yield Batch(
                batch.frame.slice(start, rows), batch.numbers[start : start + rows], broken, share
            )
        done = batch.done
