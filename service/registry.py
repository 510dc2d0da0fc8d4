"""The models that a server holds, by name. It swaps one when its file changes."""

import asyncio
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from demur.errors import DemurError, listed, quoted, suggestion
from demur.io.files import PathLike
from demur.manifest import Manifest
from demur.service.batcher import Batcher
from demur.service.errors import NotFound
from demur.service.logs import log, with_fields

POLL_SECONDS = 0.5
Stamp = tuple[int, ...] | None


class Registry:
    def __init__(
        self, paths: Sequence[PathLike], load: Callable[[Path, Batcher | None], Batcher]
    ) -> None:
        """`load` is given a file, and the version that it would replace."""
        self.models: dict[str, Batcher] = {}
        self.reloads = {"loaded": 0, "refused": 0}
        self.refused_files: set[Path] = set()
        self._paths, self._load = list(map(Path, paths)), load
        if empty := [path for path in self._paths if not _files_in(path)]:
            raise DemurError(f"there is no .onnx file in {empty[0]}")
        self._files: dict[str, Path] = {}
        self._tried = self._stamps()
        # /predict stays with this model when others join it.
        self.default = next(iter(self._tried)).stem if len(self._tried) == 1 else None
        for path in self._tried:
            self._install(path, self._prepare(path))

    def find(self, name: str | None, version: str | None = None) -> Batcher:
        """With no name, the only model."""
        if (name := self.default if name is None else name) is None:
            names = listed(self.models)
            raise NotFound(f"{names} are all served here; use /v1/models/NAME:predict")
        if (found := self.models.get(name)) is None:
            raise NotFound(f"no model {quoted(name)}; {suggestion(name, self.models)}")
        if version not in (None, found.model.version):
            raise NotFound(f"{name} has version {found.model.version}, not {quoted(version)}")
        return found

    async def watch(self, on_reload: Callable[[], None]) -> None:
        """A file is tried once it has stopped changing, and again only if it changes."""
        before: dict[Path, Stamp] = {}
        while True:
            await asyncio.sleep(POLL_SECONDS)
            now = await asyncio.to_thread(self._stamps)
            for path, stamp in now.items():
                if stamp is not None and stamp == before.get(path) != self._tried.get(path):
                    self._tried[path] = stamp
                    await self._reload(path)
                    on_reload()
            self.refused_files &= {path for path, stamp in now.items() if stamp}
            before = now

    def _stamps(self) -> dict[Path, Stamp]:
        return {file: _stamp(file) for path in self._paths for file in _files_in(path)}

    async def _reload(self, path: Path) -> None:
        try:
            batcher = await asyncio.to_thread(self._prepare, path)
        except Exception as error:
            self.reloads["refused"] += 1
            self.refused_files.add(path)
            fields = with_fields(file=str(path), why=str(error)[:500])
            log.error("Refused a model file", extra=fields)
        else:
            self.reloads["loaded"] += 1
            self.refused_files.discard(path)
            self._install(path, batcher)

    def _prepare(self, path: Path) -> Batcher:
        """Loads, checks and warms a model, and changes nothing."""
        if not path.stem.isprintable():
            raise DemurError(f"{quoted(path.stem)} cannot be a name in a URL; rename the file")
        if self._files.get(path.stem, path) != path:
            raise DemurError(f"two model files are named {quoted(path.stem)}; rename one")
        old = self.models.get(path.stem)
        new = self._load(path, old)
        if old is not None and _interface(old.model.manifest) != _interface(new.model.manifest):
            raise DemurError(
                "its inputs or targets differ from the served model's, so today's requests would "
                "fail or change their meaning; give it a new name, or restart"
            )
        return new

    def _install(self, path: Path, batcher: Batcher) -> None:
        """Requests that the old model has taken stay with it."""
        model, name = batcher.model, batcher.model.name
        old = self.models.get(name)
        self.models[name], self._files[name] = batcher, path
        device = model.graph.runner.placement()
        log.info("Loaded %s %s (%s) on %s", name, model.version, model.manifest.method, device)
        if old and old.model.policy.status == "certified" != model.policy.status:
            fields = with_fields(model=name, version=model.version, replaces=old.model.version)
            log.warning("A certified model was replaced by one that is not", extra=fields)


def _files_in(path: Path) -> list[Path]:
    try:
        return sorted(path.glob("[!.]*.onnx")) if path.is_dir() else [path]
    except OSError:
        return [path]


def _stamp(path: Path) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _interface(manifest: Manifest) -> object:
    """What callers rely on. An image may be seen at another size, and a map have another."""
    targets = [target.name for target in manifest.targets]
    return manifest.input.interface(), targets, manifest.layout.interface()
