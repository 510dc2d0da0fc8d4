"""Writes answers as pictures, in place of a table."""

import os
from collections.abc import Iterable
from pathlib import Path

from demur.errors import DemurError
from demur.io.files import PathLike, atomic_write, check_destination
from demur.io.sources import Listing
from demur.predictions import Predictions

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


def wants_pictures(out: PathLike | None) -> bool:
    """One picture's name, or a folder's."""
    if out is None or out == "-":
        return False
    return Path(out).suffix.lower() in FORMATS or Path(out).is_dir() or os.fspath(out)[-1:] == "/"


def write_pictures(out: Path, listing: Listing, answers: Iterable[Predictions]) -> None:
    """An instance without an answer gets no picture."""
    paths = iter(_destinations(out, listing.files))
    for result in answers:
        for row, path in zip(range(len(result)), paths, strict=False):
            if row not in result.details:
                picture = result.draw(row)
                with atomic_write(path) as file:
                    picture.save(file, FORMATS[path.suffix.lower()])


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
