"""Output that appears whole or not at all."""

import contextlib
import glob
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from demur.errors import DemurError

PathLike = str | os.PathLike[str]
# Leaves out notes, hidden files, Excel's lock files and Spark's _SUCCESS.
_TABLE_FILE = re.compile(
    r"(?:[^._/][^/]*/)*(?![._~]|readme|licen[cs]e)[^/]*"
    r"\.(?:[ct]sv|txt|data?|arff|parquet|pq|jsonl|ndjson|xlsx?|ods)(?:\.gz)?",
    re.IGNORECASE,
)


def check_destination(path: PathLike, *inputs: object) -> None:
    """Refuse a place that cannot be written, or that holds an input, before any work is done."""
    path = Path(path)
    if path.is_dir():
        raise DemurError(f"{path} is a folder; name a file to write")
    if not path.parent.is_dir():
        raise DemurError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise DemurError(f"cannot write {path}: no permission for the folder {path.parent}")
    for source in inputs:
        files = table_files(source)
        if any(same_file(path, file) for file in files) and not _is_album(source, len(files)):
            raise DemurError(f"{path} is also an input; choose another name, so that it is kept")


def _is_album(source: object, tables: int) -> bool:
    """A table in a folder of images is not an input, and may be the last run's answers."""
    from demur.io.images import SUFFIXES

    inside = Path(source).rglob("*") if isinstance(source, str | os.PathLike) else ()
    return sum(file.suffix.lower() in SUFFIXES for file in inside) >= tables


def table_files(data: object) -> list[Path]:
    """The files that a path, a folder, a glob or a list of those names. A frame names none."""
    if isinstance(data, list | tuple) and all(isinstance(p, str | os.PathLike) for p in data):
        return [file for path in data for file in table_files(path)]
    if not isinstance(data, str | os.PathLike):
        return []
    path = Path(data)
    if path.is_dir():
        inside = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
        found = [path / file for file in inside if _TABLE_FILE.fullmatch(file.as_posix())]
    else:
        matches = [] if os.path.exists(path) else glob.glob(str(path), recursive=True)
        found = [Path(match) for match in matches if os.path.isfile(match)]
    # So that part-2 comes before part-10.
    return sorted(found, key=lambda f: re.sub(r"\d+", lambda n: n[0].zfill(20), str(f))) or [path]


def same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.resolve() == second.resolve()


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """A file that replaces `path` only if the block succeeds."""
    if Path(path).exists() and not Path(path).is_file():
        # A device or a pipe, such as /dev/null, must be written to and never replaced.
        with open(path, "wb") as stream:
            yield stream
        return
    path = Path(path).resolve()
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def natural_order(path: Path) -> list[str | int]:
    """A key that sorts frame_2 before frame_10."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


def listed_path(folder: Path, name: str) -> Path:
    """A file that a table or an annotation names. Lists made on Windows have backslashes."""
    return folder / name.strip().replace("\\", "/")
