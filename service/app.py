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
from demur.service.decoding import resembles_a_parameter
from demur.service.jobs import Codec, Headers, Refusal, Reply
from demur.service.limits import most_instances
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
        serving = {
            "device": model.device,
            "ready": True,
            "example": model.manifest.example_instance(),
            "max_instances": most_instances(model.manifest),
        }
        return model.graph.describe(model.name) | serving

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
    try:
        return _response(await _reply_to(request, served, codec))
    except ClientDisconnect:
        return Response(status_code=CALLER_LEFT)
    except asyncio.CancelledError:
        return _response(Refusal(503, "the service is shutting down; retry").reply())


async def _reply_to(request: Request, served: Served, codec: Codec) -> Reply:
    headers, caller = dict(request.scope["headers"]), AsgiCaller()
    try:
        for name in request.query_params:
            if name in ("box", "bbox") or resembles_a_parameter(name):
                raise Refusal(422, f"{quoted(name)} is not read from the URL; put it in the JSON")
        served.predict(codec, headers, await _receive(request, served, headers), caller)
    except Refusal as refusal:
        served.refuse(refusal, caller)
        return caller.replied.result()
    # With the body read, the next message can only be that the caller has left.
    leaving = asyncio.ensure_future(request.receive())
    try:
        awaited: list[asyncio.Future[Any]] = [caller.replied, leaving]
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        caller.replied.cancel()
    if caller.has_left():
        raise ClientDisconnect
    return caller.replied.result()


async def _receive(request: Request, served: Served, headers: Headers) -> bytes:
    """The body, unless a limit is passed before it starts or while it arrives."""
    body, stream = bytearray(), request.stream()
    declared = int(headers.get(b"content-length", 0))
    try:
        while (refusal := served.admit(headers, max(declared, len(body)))) is None:
            if not (chunk := await anext(stream)):
                return bytes(body)
            body += chunk
            served.uploading += len(chunk)
        raise refusal
    finally:
        served.uploading -= len(body)
        body.clear()
        await stream.aclose()


def _response(reply: Reply) -> Response:
    headers = {name.decode(): value.decode() for name, value in reply.headers}
    return Response(reply.body, reply.status, headers)
