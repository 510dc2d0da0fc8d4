"""What the routes and the connections of one server share."""

import collections
from typing import TYPE_CHECKING
from urllib.parse import quote

from demur.service.auth import Access
from demur.service.batcher import Batcher
from demur.service.jobs import Codec
from demur.service.logs import RequestLog
from demur.service.registry import Registry
from demur.service.settings import Settings

if TYPE_CHECKING:
    from demur.service.reviews.writer import ReviewWriter


class Service:
    def __init__(
        self, settings: Settings, access: Access, registry: Registry, writer: "ReviewWriter | None"
    ) -> None:
        self.settings, self.access, self.registry, self.writer = settings, access, registry, writer
        self.requests = RequestLog(settings.access_log)
        self.unrouted_errors = collections.Counter({404: 0})
        self.draining = False
        self.fast_routes: dict[bytes, tuple[Batcher, Codec]] = {}
        """The usual spelling of each predict URL. Only these can take the fast path."""
        self.update_routes()

    def update_routes(self) -> None:
        if self.settings.no_fast_path:
            return
        for name, batcher in self.registry.models.items():
            self.fast_routes[predict_path(name).encode()] = batcher, batcher.instances
            self.fast_routes[infer_path(name).encode()] = batcher, batcher.inference
            if name == self.registry.default:
                self.fast_routes[b"/predict"] = batcher, batcher.instances


def predict_path(name: str) -> str:
    return f"/v1/models/{quote(name)}:predict"


def infer_path(name: str) -> str:
    return f"/v2/models/{quote(name)}/infer"
