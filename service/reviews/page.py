"""The page at /review: forms and redirects, rendered on the server."""

import contextlib
from collections.abc import Mapping
from importlib import resources
from typing import Any, get_args
from urllib.parse import parse_qsl, urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from demur.errors import DemurError
from demur.service.auth import guarded
from demur.service.errors import HttpError, status_of
from demur.service.limits import read_body
from demur.service.reviews import decisions
from demur.service.reviews.cases import Case, page_values
from demur.service.reviews.health import UNAVAILABLE
from demur.service.reviews.writer import ReviewWriter
from demur.service.state import Service
from demur.text import pages

COOKIE, COOKIE_SECONDS = "demur_reviewer", 12 * 3_600
MOST_FIELDS = 2_000
HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; "
    "img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


def router(service: Service, writer: ReviewWriter) -> APIRouter:
    access, store = service.access, writer.store
    routes = APIRouter(prefix="/review", include_in_schema=False)
    routes.dependencies.append(guarded(access.to_see_cases))
    script = resources.files(__package__).joinpath("review.js").read_bytes()

    def reviewer_of(request: Request) -> str | None:
        with contextlib.suppress(DemurError):
            return decisions.reviewer_name(access.reviewer(request.cookies.get(COOKIE, "")) or "")
        return None

    async def form_of(request: Request) -> dict[str, str]:
        body = (await read_body(request, service.settings)).decode(errors="replace")
        try:
            return dict(parse_qsl(body, max_num_fields=MOST_FIELDS))
        except ValueError:
            raise HttpError(413, "the form has too many fields") from None

    async def home(reviewer: str | None, message: str = "", status: int = 200) -> Response:
        summary = await writer.summary() if reviewer else None
        if reviewer and summary is None:
            message, status = UNAVAILABLE, 503
        values = {"summary": summary, "needs_key": bool(access.review_keys)}
        return _page("queue.html", status, reviewer, message, **values)

    async def case_page(
        reviewer: str, identifier: str, typed: dict[str, str], message: str = "", status: int = 200
    ) -> Response:
        def render() -> Response:
            shown = page_values(Case(store, store.get(identifier)))
            return _page("case.html", status, reviewer, message, typed=typed, **shown)

        try:
            return await writer.call(render)
        except DemurError as error:
            return await home(reviewer, str(error), status_of(error))

    async def next_case(reviewer: str, form: dict[str, str]) -> Response:
        queue, lease = _queue_filter(form), service.settings.lease_seconds
        try:
            row = await writer.call(lambda: store.claim(reviewer, lease, **queue))
        except DemurError as error:
            return await home(reviewer, str(error), status_of(error))
        place = "/review?done=1" if row is None else f"/review/{row.id}?{urlencode(queue)}"
        return RedirectResponse(place, 303)

    @routes.get("")
    async def overview(request: Request) -> Response:
        done = "No case is waiting for you." * ("done" in request.query_params)
        return await home(reviewer_of(request), done)

    @routes.get("/review.js")
    async def keyboard_and_dragging() -> Response:
        return Response(script, media_type="text/javascript")

    @routes.post("/sign-in")
    async def sign_in(request: Request) -> Response:
        form = await form_of(request)
        try:
            name = decisions.reviewer_name(form.get("name", ""))
        except DemurError as error:
            return await home(None, str(error), status_of(error))
        if (session := access.session(name, form.get("key", ""))) is None:
            return await home(None, "That is not a review key.", 401)
        response = RedirectResponse("/review", 303)
        secure = request.headers.get("origin", "").startswith("https:")
        response.set_cookie(
            COOKIE, session, COOKIE_SECONDS, path="/review", secure=secure, httponly=True
        )
        return response

    @routes.post("/sign-out")
    async def sign_out(request: Request) -> Response:
        await form_of(request)
        (response := RedirectResponse("/review", 303)).delete_cookie(COOKIE, "/review")
        return response

    @routes.post("/next")
    async def take_next(request: Request) -> Response:
        form, reviewer = await form_of(request), reviewer_of(request)
        return await (next_case(reviewer, form) if reviewer else home(None, status=401))

    @routes.get("/{review_id}")
    async def show(review_id: str, request: Request) -> Response:
        if (reviewer := reviewer_of(request)) is None:
            return await home(None, status=401)
        return await case_page(reviewer, review_id, _queue_filter(request.query_params))

    @routes.post("/{review_id}")
    async def decide(review_id: str, request: Request) -> Response:
        form, reviewer = await form_of(request), reviewer_of(request)
        if reviewer is None:
            return await home(None, "Sign in, then go back and send your decision again.", 401)

        def record(decision: Any) -> None:
            case = Case(store, store.get(review_id))
            value = case.layout.read_form(form, case.target_columns)
            decisions.decide(store, review_id, reviewer, decision, value, form.get("note"))

        try:
            if form.get("decision") in get_args(decisions.Decision):
                await writer.call(record, form["decision"])
        except DemurError as error:
            return await case_page(reviewer, review_id, form, str(error), status_of(error))
        return await next_case(reviewer, form)

    return routes


def _queue_filter(fields: Mapping[str, str]) -> dict[str, str]:
    return {name: fields[name] for name in ("model", "kind") if name in fields}


def _page(
    template: str, status: int, reviewer: str | None, message: str, **values: Any
) -> Response:
    message = message[:1].upper() + message[1:]
    content = pages.render(str(__package__), template, reviewer=reviewer, message=message, **values)
    return HTMLResponse(content, status, HEADERS)
