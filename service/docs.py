"""`/docs`: Swagger UI over the OpenAPI document, with nothing from any other host."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles

from demur.service.auth import given_key
from demur.service.openapi import describe_api
from demur.service.state import Service

PAGE = Path(__file__).with_name("static") / "docs.html"
POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "frame-ancestors 'none'; base-uri 'none'"
)
NO_KEY = (
    "Press **Authorize** and enter your key to see each model's columns and a request that works."
)
WRONG_KEY = "**That key was not accepted.** Press **Authorize**, log out and enter another."


def add_docs_routes(app: FastAPI, service: Service) -> None:
    """Every URL is relative, so the page also works under a proxy's path prefix."""
    # Some installers link a package's files into place.
    folders = [("demur.service", "static"), ("fastapi_offline", "static")]
    app.mount("/static", StaticFiles(packages=[*folders], follow_symlink=True))

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi(request: Request) -> dict[str, Any]:
        headers = dict(request.scope["headers"])
        trusted = service.access.to_read(headers) is None
        document = describe_api(app, service, with_models=trusted)
        if not trusted:
            document["info"]["description"] = WRONG_KEY if given_key(headers) else NO_KEY
        return document

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return FileResponse(PAGE, headers={"content-security-policy": POLICY})

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")
