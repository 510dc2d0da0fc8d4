"""The FastAPI application. Its routes only hand predict requests to `Served.predict`."""

import asyncio
import functools
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import demur
from demur.errors import quoted
from demur.service.jobs import Codec, Refusal, Reply
from demur.service.openapi import describe_api
from demur.service.registry import Registry
from demur.service.served import Served

CALLER_LEFT = 499


class AsgiCaller:
    def __init__(self) -> None:
        self.replied: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()

    def has_left(self) -> bool:
        return self.replied.cancelled()

    def reply(self, reply: Reply) -> None:
        if not self.replied.done():
            self.replied.set_result(reply)


def create_app(registry: Registry) -> FastAPI:
    app = FastAPI(title="demur", version=demur.__version__, redoc_url=None)
    app.openapi = functools.cache(functools.partial(describe_api, app, registry))  # type: ignore[method-assign]
    _add_predict_routes(app, registry)
    _add_model_routes(app, registry)
    _add_operations_routes(app, registry)

    @app.exception_handler(Refusal)
    async def refused(request: Request, refusal: Refusal) -> Response:
        registry.metrics.unrouted_errors[refusal.status] += 1
        return _response(refusal.reply())

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        asked = quoted(f"{request.method} {request.scope['path']}")
        refusal = Refusal(error.status_code, f"{asked}: {error.detail}; /docs lists the routes")
        response = await refused(request, refusal)
        response.headers.update(error.headers or {})
        return response

    return app


def _add_predict_routes(app: FastAPI, registry: Registry) -> None:
    async def instances(request: Request) -> Response:
        served = registry.find(request.path_params.get("name"))
        return await _predict(request, served, served.instances)

    async def infer(request: Request) -> Response:
        served = registry.find(**request.path_params)
        return await _predict(request, served, served.inference)

    for path in ("/v1/models/{name}:predict", "/predict"):
        app.add_route(path, instances, ["POST"], include_in_schema=False)
    for path in ("/v2/models/{name}/infer", "/v2/models/{name}/versions/{version}/infer"):
        app.add_route(path, infer, ["POST"], include_in_schema=False)


def _add_model_routes(app: FastAPI, registry: Registry) -> None:
    @app.get("/v1/models", tags=["models"])
    async def list_models() -> dict[str, list[dict[str, Any]]]:
        shown = ("name", "version", "device", "method", "sampling")
        described = [await describe_model(name) for name in registry.models]
        return {"models": [{key: model[key] for key in shown} for model in described]}

    @app.get("/v1/models/{name}", tags=["models"])
    async def describe_model(name: str) -> dict[str, Any]:
        """The manifest: columns, targets, calibration, policy and held-out scores."""
        if name.endswith(":predict") and name not in registry.models:
            raise HTTPException(405, "use POST", {"allow": "POST"})
        model = registry.find(name).model
        return model.graph.describe(model.name) | {"device": model.device, "ready": True}

    @app.get("/v2", tags=["open inference"])
    async def server_metadata() -> dict[str, Any]:
        return {"name": "demur", "version": demur.__version__, "extensions": ["binary_tensor_data"]}

    @app.get("/v2/models/{name}", tags=["open inference"])
    @app.get("/v2/models/{name}/versions/{version}", include_in_schema=False)
    async def model_metadata(name: str, version: str | None = None) -> dict[str, Any]:
        return registry.find(name, version).inference.metadata()

    @app.get("/v2/models/{name}/ready", tags=["open inference"])
    @app.get("/v2/models/{name}/versions/{version}/ready", include_in_schema=False)
    async def model_ready(name: str, version: str | None = None) -> dict[str, Any]:
        return {"name": registry.find(name, version).model.name, "ready": True}


def _add_operations_routes(app: FastAPI, registry: Registry) -> None:
    @app.get("/health/live", tags=["operations"])
    @app.get("/health/ready", tags=["operations"])
    @app.get("/v2/health/live", tags=["open inference"])
    @app.get("/v2/health/ready", tags=["open inference"])
    async def health() -> dict[str, bool]:
        """The port opens only once every model is loaded and warm."""
        return {"live": True, "ready": True}

    @app.get("/metrics", tags=["operations"], response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(registry.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")


async def _predict(request: Request, served: Served, codec: Codec) -> Response:
    """Ignores Content-Type, since plain `curl -d` and Triton's client do not send a true one."""
    headers, caller, body = dict(request.scope["headers"]), AsgiCaller(), bytearray()
    refusal = served.admit(headers, int(headers.get(b"content-length", 0)))
    try:
        if refusal is None:
            async for chunk in request.stream():
                body += chunk
                if (refusal := served.admit(headers, len(body))) is not None:
                    break
    except ClientDisconnect:
        return Response(status_code=CALLER_LEFT)
    if refusal is not None:
        served.refuse(refusal, caller)
        return _response(caller.replied.result())

    served.predict(codec, headers, bytes(body), caller)
    del body
    # With the body read, the next message can only be that the caller has left.
    leaving = asyncio.ensure_future(request.receive())
    try:
        awaited: list[asyncio.Future[Any]] = [caller.replied, leaving]
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        caller.replied.cancel()
    if caller.has_left():
        return Response(status_code=CALLER_LEFT)
    return _response(caller.replied.result())


def _response(reply: Reply) -> Response:
    headers = {name.decode(): value.decode() for name, value in reply.headers}
    return Response(reply.body, reply.status, headers)
