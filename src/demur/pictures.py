"""Writes answers as pictures, in place of a table."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from demur.client.client import Client
from demur.errors import DemurError
from demur.io.files import PathLike, atomic_write, check_destination
from demur.io.sources import list_images
from demur.model import Model
from demur.options import ScoreOptions
from demur.predictions import Predictions

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
IMAGES_AT_ONCE = 16


def wants_pictures(out: PathLike | None) -> bool:
    """One picture's name, or a folder's."""
    if out is None or out == "-":
        return False
    return Path(out).suffix.lower() in FORMATS or Path(out).is_dir() or os.fspath(out)[-1:] == "/"


def write_pictures(model: Model | Client, options: ScoreOptions) -> Iterator[Predictions]:
    """An instance without an answer gets no picture."""
    out, listing = Path(options.out or ""), list_images(options.data, options)
    if listing is None or options.deferred:
        raise DemurError(
            f"{out} is a folder or a picture; name a file to write, or to draw there, give an "
            "image, a folder of them or a COCO file, and no --deferred"
        )
    sources = [
        Path(each["image"] if isinstance(each, dict) else each) for each in listing.instances
    ]
    paths = _destinations(out, sources)
    limits: dict[str, Any] = options.maxima
    for start in range(0, len(paths), IMAGES_AT_ONCE):
        result = model.predict(listing.instances[start : start + IMAGES_AT_ONCE], **limits)
        for row, path in enumerate(paths[start : start + IMAGES_AT_ONCE]):
            if row in result.details:
                result.details[row] = f"{sources[start + row]}: {result.details[row]}"
                continue
            picture = result.draw(row)
            with atomic_write(path) as file:
                picture.save(file, FORMATS[path.suffix.lower()])
        yield result


def _destinations(out: Path, sources: list[Path]) -> list[Path]:
    if out.suffix.lower() in FORMATS and not out.is_dir():
        if len(sources) > 1:
            raise DemurError(f"there are {len(sources):,} to draw; give --out a folder, as drawn/")
        check_destination(out, *sources)
        return [out]
    if out.resolve() in {source.resolve().parent for source in sources}:
        raise DemurError(f"{out} holds the images themselves; draw into another folder")
    out.mkdir(parents=True, exist_ok=True)
    stems = [source.stem for source in sources]
    if len(set(stems)) < len(stems):
        stems = [f"{stem}-{number}" for number, stem in enumerate(stems, 1)]
    return [out / f"{stem}.png" for stem in stems]
