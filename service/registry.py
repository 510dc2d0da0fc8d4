"""The models that a server holds, by name. It swaps one when its file changes."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from demur.errors import DemurError, listed, quoted, suggestion
from demur.io.files import PathLike, files_in, model_files
from demur.manifest import Manifest
from demur.model import load
from demur.service.auth import Access
from demur.service.batcher import Batcher
from demur.service.errors import HttpError
from demur.service.jobs import Codec
from demur.service.logs import RequestLog, log, with_fields
from demur.service.metrics import Metrics
from demur.service.settings import Settings

if TYPE_CHECKING:
    from demur.service.reviews.writer import ReviewWriter

POLL_SECONDS = 0.5
Stamp = tuple[int, ...] | None


class Registry:
    def __init__(
        self,
        paths: Sequence[PathLike],
        settings: Settings,
        access: Access,
        writer: "ReviewWriter | None",
    ) -> None:
        self.settings, self.access, self.writer = settings, access, writer
        self.metrics, self.requests = Metrics(), RequestLog(settings.access_log)
        self.draining = False
        self.models: dict[str, Batcher] = {}
        self.routes: dict[bytes, tuple[Batcher, Codec]] = {}
        """The usual spelling of each predict URL."""
        self._paths, files = paths, model_files(paths)
        self._files: dict[str, Path] = {}
        self._tried: dict[Path, Stamp] = {}
        # /predict stays with this model when others join it.
        self.default = files[0].stem if len(files) == 1 else None
        for path in files:
            self._tried[path] = _stamp(path)
            if path.stem in self.models:
                raise DemurError(f"two model files are named {quoted(path.stem)}; rename one")
            self._install(path, self._prepare(path))

    def find(self, name: str | None, version: str | None = None) -> Batcher:
        """With no name, the only model."""
        if (name := self.default if name is None else name) is None:
            names = listed(self.models)
            raise HttpError(404, f"{names} are all served here; use /v1/models/NAME:predict")
        if (found := self.models.get(name)) is None:
            raise HttpError(404, f"no model {quoted(name)}; {suggestion(name, self.models)}")
        if version not in (None, found.model.version):
            raise HttpError(404, f"{name} has version {found.model.version}, not {quoted(version)}")
        return found

    async def watch(self) -> None:
        """A file is tried once it has stopped changing, and again only if it changes."""
        before: dict[Path, Stamp] = {}
        while True:
            await asyncio.sleep(POLL_SECONDS)
            now = await asyncio.to_thread(self._stamps)
            for path, stamp in now.items():
                if stamp is not None and stamp == before.get(path) != self._tried.get(path):
                    self._tried[path] = stamp
                    await self._reload(path)
            self.metrics.refused_files &= {path for path, stamp in now.items() if stamp}
            before = now

    def _stamps(self) -> dict[Path, Stamp]:
        return {file: _stamp(file) for path in self._paths for file in files_in(Path(path))}

    async def _reload(self, path: Path) -> None:
        try:
            batcher = await asyncio.to_thread(self._prepare, path)
        except Exception as error:
            self.metrics.model_reloads["refused"] += 1
            self.metrics.refused_files.add(path)
            log.error(
                "Refused a model file", extra=with_fields(file=str(path), why=str(error)[:500])
            )
        else:
            self.metrics.model_reloads["loaded"] += 1
            self.metrics.refused_files.discard(path)
            self._install(path, batcher)

    def _prepare(self, path: Path) -> Batcher:
        """Loads, checks and warms a model, and changes nothing."""
        if not path.stem.isprintable():
            raise DemurError(f"{quoted(path.stem)} cannot be a name in a URL; rename the file")
        if self._files.get(path.stem, path) != path:
            raise DemurError(f"two model files are named {quoted(path.stem)}; rename one")
        model, old = load(path, self.settings.device), self.models.get(path.stem)
        if old is not None and _interface(old.model.manifest) != _interface(model.manifest):
            raise DemurError(
                "its inputs or targets differ from the served model's, so today's requests would "
                "fail or change their meaning; give it a new name, or restart"
            )
        return Batcher(model, self.settings, self.access, self.writer)

    def _install(self, path: Path, batcher: Batcher) -> None:
        """Requests that the old model has taken stay with it."""
        model, name = batcher.model, batcher.model.name
        batcher.metrics = self.metrics.of(model)
        self.models[name], self._files[name] = batcher, path
        self.routes[predict_path(name).encode()] = batcher, batcher.instances
        self.routes[infer_path(name).encode()] = batcher, batcher.inference
        if name == self.default:
            self.routes[b"/predict"] = batcher, batcher.instances
        why = model.graph.runner.why_not_cuda
        device = model.device + (f" (not CUDA: {why})" if why else "")
        log.info("Loaded %s %s (%s) on %s", name, model.version, model.manifest.method, device)


def predict_path(name: str) -> str:
    return f"/v1/models/{quote(name)}:predict"


def infer_path(name: str) -> str:
    return f"/v2/models/{quote(name)}/infer"


def _stamp(path: Path) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _interface(manifest: Manifest) -> object:
    """What callers rely on. An image may be seen at another size, and a map have another."""
    own, sites = manifest.input, manifest.sites
    return (
        [(column.name, column.kind) for column in manifest.columns],
        own and (own.name, own.boxed if own.kind == "image" else own.shape),
        [target.name for target in manifest.targets],
        sites and (sites.names if sites.kind == "joints" else sites.kind),
    )
