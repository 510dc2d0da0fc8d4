"""The FastAPI application. Its routes only hand predict requests to `Batcher.predict`."""

import asyncio
import contextlib
import time
from typing import Any

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import demur
from demur.errors import DemurError, quoted
from demur.service.auth import guarded
from demur.service.batcher import Batcher
from demur.service.docs import add_docs_routes
from demur.service.errors import FAILED, HttpError, NotFound, Overloaded, RequestError, status_of
from demur.service.jobs import Codec, Reply, error_reply
from demur.service.limits import most_instances
from demur.service.logs import REQUEST_ID, RequestLog, log, with_fields
from demur.service.metrics import Scrape
from demur.service.state import Service

CALLER_LEFT = 499
SHUTTING_DOWN = "the service is shutting down; retry"


class AsgiCaller:
    def __init__(self, request_id: bytes) -> None:
        self.request_id = request_id
        self.replied: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()

    def has_left(self) -> bool:
        return self.replied.done()

    def reply(self, reply: Reply) -> None:
        if not self.replied.done():
            self.replied.set_result(reply)

    async def wait(self, request: Request) -> Reply:
        # With the body read, the next message can only be that the caller has left.
        leaving = asyncio.ensure_future(request.receive())
        leaving.add_done_callback(lambda _: self.reply(Reply(CALLER_LEFT, b"")))
        try:
            return await self.replied
        finally:
            leaving.cancel()


def create_app(service: Service) -> ASGIApp:
    app = FastAPI(title="demur", version=demur.__version__, openapi_url=None)
    _add_predict_routes(app, service)
    app.include_router(_model_routes(service))
    _add_operations_routes(app, service)
    add_docs_routes(app, service)
    if service.writer is not None:
        from demur.service.reviews import api, page

        app.include_router(api.router(service, service.writer))
        app.include_router(page.router(service, service.writer))
    else:

        @app.api_route("/review", include_in_schema=False)
        @app.api_route("/v1/reviews{rest:path}", methods=["GET", "POST"], include_in_schema=False)
        async def no_reviews() -> None:
            raise HttpError(404, "this service keeps no reviews; start it with --reviews")

    @app.exception_handler(HttpError)
    @app.exception_handler(DemurError)
    async def rejected(request: Request, error: RequestError) -> Response:
        service.unrouted_errors[status_of(error)] += 1
        return _response(error_reply(error))

    @app.exception_handler(RequestValidationError)
    async def bad_query(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return await rejected(request, HttpError(422, f"{first['loc'][-1]}: {first['msg']}"))

    @app.exception_handler(ClientDisconnect)
    async def caller_left(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=CALLER_LEFT)

    @app.exception_handler(Exception)
    async def failed(request: Request, error: Exception) -> Response:
        return await rejected(request, HttpError(500, FAILED))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        asked = quoted(f"{request.method} {request.scope['path']}")
        message = f"{asked}: {error.detail}; /docs lists the routes"
        response = await rejected(request, HttpError(error.status_code, message))
        response.headers.update(error.headers or {})
        return response

    return _with_request_ids(app, service.requests)


def _with_request_ids(app: ASGIApp, requests: RequestLog) -> ASGIApp:
    async def named(scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        request_id = requests.identify(dict(scope["headers"]).get(REQUEST_ID))
        scope["headers"] = [*scope["headers"], (REQUEST_ID, request_id)]

        async def send_named(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (REQUEST_ID, request_id)]
                route = getattr(scope.get("endpoint"), "__name__", "")
                requests.record(request_id, route, message["status"], started)
            await send(message)

        try:
            await app(scope, receive, send_named)
        except Exception:
            log.exception("A request failed", extra=with_fields(request_id=request_id.decode()))

    return named


def _add_predict_routes(app: FastAPI, service: Service) -> None:
    def find(request: Request) -> Batcher:
        try:
            return service.registry.find(**{"name": None} | request.path_params)
        except NotFound as error:
            # Which models there are is for those who have a key.
            raise service.access.to_predict(dict(request.scope["headers"])) or error from None

    async def predict(request: Request) -> Response:
        batcher = find(request)
        return await _predict(request, batcher, batcher.instances)

    async def infer(request: Request) -> Response:
        batcher = find(request)
        return await _predict(request, batcher, batcher.inference)

    for path in ("/v1/models/{name}:predict", "/predict"):
        app.add_route(path, predict, ["POST"], include_in_schema=False)
    for path in ("/v2/models/{name}/infer", "/v2/models/{name}/versions/{version}/infer"):
        app.add_route(path, infer, ["POST"], include_in_schema=False)


def _model_routes(service: Service) -> APIRouter:
    registry = service.registry
    routes = APIRouter(dependencies=[guarded(service.access.to_read)])

    @routes.get("/v1/models", tags=["models"])
    async def list_models() -> dict[str, list[dict[str, Any]]]:
        shown = ("name", "version", "device", "method", "sampling")
        described = [await describe_model(name) for name in registry.models]
        return {"models": [{key: model[key] for key in shown} for model in described]}

    @routes.get("/v1/models/{name}", tags=["models"])
    async def describe_model(name: str) -> dict[str, Any]:
        """The manifest: columns, targets, calibration, policy and held-out scores."""
        if name.endswith(":predict") and name not in registry.models:
            raise HTTPException(405, "use POST", {"allow": "POST"})
        model = registry.find(name).model
        serving = {
            "device": model.device,
            "ready": True,
            "example": model.manifest.input.example_instance(),
            "max_instances": most_instances(model.manifest),
            "max_body_bytes": service.settings.max_body_bytes,
            "reviews": service.writer is not None,
            "packed": True,
        }
        if service.writer is not None:
            serving["outcomes"] = msgspec.to_builtins(service.writer.watch.of(model))
        return model.graph.describe(model.name) | serving

    @routes.get("/v2", tags=["open inference"])
    async def server_metadata() -> dict[str, Any]:
        extensions = ["binary_tensor_data", "model_configuration"]
        return {"name": "demur", "version": demur.__version__, "extensions": extensions}

    @routes.get("/v2/models/{name}", tags=["open inference"])
    @routes.get("/v2/models/{name}/versions/{version}", include_in_schema=False)
    async def model_metadata(name: str, version: str | None = None) -> dict[str, Any]:
        return registry.find(name, version).inference.metadata()

    @routes.get("/v2/models/{name}/config", tags=["open inference"])
    @routes.get("/v2/models/{name}/versions/{version}/config", include_in_schema=False)
    async def model_configuration(name: str, version: str | None = None) -> dict[str, Any]:
        return registry.find(name, version).inference.configuration()

    @routes.get("/v2/models/{name}/ready", tags=["open inference"])
    @routes.get("/v2/models/{name}/versions/{version}/ready", include_in_schema=False)
    async def model_ready(name: str, version: str | None = None) -> dict[str, Any]:
        return {"name": registry.find(name, version).model.name, "ready": True}

    return routes


def _add_operations_routes(app: FastAPI, service: Service) -> None:
    @app.get("/health/live", tags=["operations"])
    @app.get("/v2/health/live", tags=["open inference"])
    async def live() -> dict[str, bool]:
        """Fails once a model no longer runs, as when its GPU has died."""
        if not all(batcher.works for batcher in service.registry.models.values()):
            raise HttpError(503, "a model no longer runs; restart the service")
        return {"live": True, "ready": not service.draining}

    @app.get("/health/ready", tags=["operations"])
    @app.get("/v2/health/ready", tags=["open inference"])
    async def ready() -> dict[str, bool]:
        """The port opens only once every model is loaded and warm."""
        if service.draining:
            raise HttpError(503, SHUTTING_DOWN)
        return await live()

    @app.get("/metrics", tags=["operations"], response_class=Response)
    async def metrics() -> Response:
        reviews = [] if service.writer is None else await service.writer.metrics()
        scrape = Scrape(service.registry, service.unrouted_errors, reviews)
        return Response(generate_latest(scrape), media_type=CONTENT_TYPE_LATEST)


async def _predict(request: Request, batcher: Batcher, codec: Codec) -> Response:
    """Ignores Content-Type, since plain `curl -d` and Triton's client do not send a true one."""
    headers = dict(request.scope["headers"])
    caller = AsgiCaller(headers[REQUEST_ID])
    try:
        async with contextlib.aclosing(request.stream()) as stream:
            body = await batcher.receive(headers, stream)
        batcher.predict_with_query(codec, headers, request.scope["query_string"], body, caller)
        return _response(await caller.wait(request))
    except (HttpError, Overloaded) as error:
        return _response(batcher.reject(error))
    except asyncio.CancelledError:
        raise HttpError(503, SHUTTING_DOWN) from None


def _response(reply: Reply) -> Response:
    headers = {name.decode(): value.decode() for name, value in reply.headers}
    return Response(reply.body, reply.status, headers)
