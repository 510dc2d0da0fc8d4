"""The models that a server holds, by name."""

import logging
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from demur.errors import DemurError, listed, quoted, suggestion
from demur.files import PathLike, model_files
from demur.model import load
from demur.service.jobs import Codec, Refusal
from demur.service.metrics import Metrics
from demur.service.served import Served
from demur.service.settings import Settings

log = logging.getLogger("demur")


class Registry:
    def __init__(self, paths: Sequence[PathLike], settings: Settings) -> None:
        self.models: dict[str, Served] = {}
        for path in model_files(paths):
            self._add(path, settings)
        self.metrics = Metrics([served.metrics for served in self.models.values()])
        self.routes: dict[bytes, tuple[Served, Codec]] = {}
        """The usual spelling of each predict URL."""
        for name, served in self.models.items():
            self.routes[predict_path(name).encode()] = served, served.instances
            self.routes[infer_path(name).encode()] = served, served.inference
            if len(self.models) == 1:
                self.routes[b"/predict"] = served, served.instances

    def find(self, name: str | None, version: str | None = None) -> Served:
        """With no name, the only model."""
        if name is None and len(self.models) > 1:
            served = listed(self.models)
            raise Refusal(404, f"{served} are all served here; use /v1/models/NAME:predict")
        found = self.models.get(next(iter(self.models)) if name is None else name)
        if found is None:
            raise Refusal(404, f"no model {quoted(name)}; {suggestion(name or '', self.models)}")
        if version not in (None, found.model.version):
            raise Refusal(404, f"{name} has version {found.model.version}, not {quoted(version)}")
        return found

    def close(self) -> None:
        for served in self.models.values():
            served.close()

    def _add(self, path: Path, settings: Settings) -> None:
        if path.stem in self.models:
            raise DemurError(f"two model files are named {quoted(path.stem)}; rename one")
        if not path.stem.isprintable():
            raise DemurError(f"{quoted(path.stem)} cannot be a name in a URL; rename the file")
        model = load(path, settings.device)
        self.models[model.name] = Served(model, settings)
        why = model.graph.runner.why_not_cuda
        device = model.device + (f" (not CUDA: {why})" if why else "")
        log.info(
            "Loaded %s %s (%s) on %s", model.name, model.version, model.manifest.method, device
        )


def predict_path(name: str) -> str:
    return f"/v1/models/{quote(name)}:predict"


def infer_path(name: str) -> str:
    return f"/v2/models/{quote(name)}/infer"
