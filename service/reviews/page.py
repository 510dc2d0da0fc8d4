"""The pages under /review: forms and redirects, rendered on the server."""

import re
import time
from collections.abc import Awaitable, Callable, Mapping
from importlib import resources
from typing import Any, Literal, NamedTuple, get_args
from urllib.parse import parse_qsl, urlencode

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse

from demur.errors import DemurError
from demur.service.auth import guarded
from demur.service.errors import HttpError, NotFound, StoreUnavailable, status_of
from demur.service.limits import read_body
from demur.service.logs import moment
from demur.service.reviews import decisions, queue, sessions
from demur.service.reviews.api import read_search
from demur.service.reviews.case_view import far_values, page_values, value_words
from demur.service.reviews.cases import Case, brief
from demur.service.reviews.health import UNAVAILABLE
from demur.service.reviews.promise_view import promises
from demur.service.reviews.writer import ReviewWriter
from demur.service.state import Service
from demur.text import pages

COOKIE = "demur_reviewer"
MOST_FIELDS, MOST_SKIPPED, PAGE_ROWS = 2_000, 30, 50
CARRIED = "model", "kind", "order", "skipped"
"""The fields that say which cases a reviewer is working through."""
HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; "
    "img-src data:; connect-src 'self'; form-action 'self'; frame-ancestors 'none'; "
    "base-uri 'none'",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}
_OWN_PAGE = re.compile(r"/review(/\w+)?(\?[!-~]*)?", re.ASCII)


class Visit(NamedTuple):
    reviewer: str
    fields: dict[str, str]
    """Of the form, or else of the query."""
    case: str
    """The id in the path, if any."""

    def carried(self) -> dict[str, str]:
        return {name: self.fields[name] for name in CARRIED if self.fields.get(name)}


class Pages:
    def __init__(self, service: Service, writer: ReviewWriter) -> None:
        self._access, self._settings = service.access, service.settings
        self._writer, self._store, self._call = writer, writer.store, writer.call

    def signed_in(self, show: Callable[[Visit], Awaitable[Response]]) -> Any:
        async def route(request: Request) -> Response:
            fields, reviewer = await self._fields(request), None
            case = request.path_params.get("case", "")
            try:
                if token := request.cookies.get(COOKIE):
                    keys = self._access.review_keys
                    reviewer = await self._call(
                        sessions.reviewer, self._store.database, token, keys
                    )
                if reviewer is not None:
                    return await show(Visit(reviewer, fields, case))
            except DemurError as error:
                is_lost = request.method == "POST" and isinstance(error, StoreUnavailable)
                message = str(error) + ". Go back: what you typed is still there." * is_lost
                return _page("frame.html", reviewer, message, status_of(error))
            place = f"/review/{case}" if case else "/review"
            if request.method == "GET":
                place = f"{request.url.path}?{request.url.query}".removesuffix("?")
            message = "Your session has ended. Sign in again." * bool(token)
            return self._sign_in_page(place, message, 200 if request.url.path == "/review" else 401)

        return route

    async def sign_in(self, request: Request) -> Response:
        form, keys = await self._fields(request), self._access.review_keys
        place = form["next"] if _OWN_PAGE.fullmatch(form.get("next", "")) else "/review"
        key = form.get("key", "").strip().encode() if keys else b""
        if keys and not self._access.is_review_key(key):
            return self._sign_in_page(place, "That is not a review key.", 401)
        try:
            name = decisions.reviewer_name(keys.get(key) or form.get("name", ""))
            token = await self._call(sessions.begin, self._store.database, name, key)
        except DemurError as error:
            return self._sign_in_page(place, str(error), status_of(error))
        response = RedirectResponse(place, 303)
        secure = request.headers.get("origin", "").startswith("https:")
        response.set_cookie(
            COOKIE, token, sessions.SESSION_SECONDS, path="/review", secure=secure, httponly=True
        )
        return response

    async def sign_out(self, request: Request) -> Response:
        async def leave(visit: Visit) -> Response:
            await self._call(sessions.end, self._store.database, request.cookies[COOKIE])
            await self._call(queue.release, self._store, visit.reviewer)
            (response := RedirectResponse("/review", 303)).delete_cookie(COOKIE, "/review")
            return response

        response: Response = await self.signed_in(leave)(request)
        return response

    async def overview(self, visit: Visit) -> Response:
        await self._writer.watch.store_counts(self._call)
        if (summary := await self._writer.summary()) is None:
            raise StoreUnavailable(UNAVAILABLE)
        skipped = ", except any that you skipped" * ("skipped" in visit.fields)
        message = f"No case is waiting for you{skipped}." * ("done" in visit.fields)

        def render() -> Response:
            values = {"promises": promises(self._store, summary), "last": self._last(visit)}
            return _page("queue.html", visit.reviewer, message, summary=summary, **values)

        return await self._call(render)

    async def listing(self, visit: Visit) -> Response:
        asked = read_search(visit.fields)

        def render() -> Response:
            try:
                (rows, after), message = queue.find(self._store, asked, PAGE_ROWS), ""
            except StoreUnavailable:
                raise
            except DemurError as error:
                rows, after, message = [], None, str(error)
            return _page(
                "list.html",
                visit.reviewer,
                message,
                asked=asked,
                cases=list(map(brief, rows)),
                values=list(map(value_words, rows)),
                more=after and urlencode(msgspec.to_builtins(asked) | {"after": after}),
                models=sorted({(row.name, row.name) for row in self._store.versions()}),
                now=moment(time.time()),
            )

        return await self._call(render)

    async def take_next(self, visit: Visit, **more: str) -> Response:
        """Whatever the reviewer held goes back first, so that nothing stays locked behind them."""
        carried = visit.carried()
        asked, skipped = read_search(carried), re.findall(r"\w+", carried.get("skipped", ""), re.A)

        def claim() -> str:
            queue.release(self._store, visit.reviewer)
            seconds = self._settings.lease_seconds
            row = queue.claim(self._store, visit.reviewer, seconds, asked, skipped[:MOST_SKIPPED])
            return "/review?done=1&" if row is None else f"/review/{row.id}?"

        return RedirectResponse(await self._call(claim) + urlencode(carried | more), 303)

    async def case(
        self, visit: Visit, message: str = "", status: int = 200, confirm: str = ""
    ) -> Response:
        def render() -> Response:
            shown = page_values(Case(self._store, self._store.get(visit.case)))
            values = {"carried": visit.carried(), "last": self._last(visit), "confirm": confirm}
            # The page's query must not fill in a value.
            typed = visit.fields if message else shown["saved"]
            return _page(
                "case.html", visit.reviewer, message, status, typed=typed, **shown, **values
            )

        return await self._call(render)

    async def hold(self, visit: Visit) -> Response:
        """The page's script calls this on opening a case, while typing, and before it saves."""
        seconds = self._settings.lease_seconds
        row = await self._call(queue.hold, self._store, visit.case, visit.reviewer, seconds)
        other = None if row.reviewer == visit.reviewer else row.reviewer
        return JSONResponse({"status": row.status, "other": other, "seconds": seconds})

    async def decide(self, visit: Visit) -> Response:
        store, (reviewer, form, identifier) = self._store, visit
        decision: Any = form.get("decision")
        if decision == "undo":
            await self._call(queue.release, store, reviewer)
            await self._call(decisions.undo, store, identifier, reviewer)
            return RedirectResponse(f"/review/{identifier}?{urlencode(visit.carried())}", 303)
        if decision not in get_args(decisions.Decision):
            skipped = f"{identifier} {form.get('skipped', '')}".split()[:MOST_SKIPPED]
            return await self.take_next(
                visit._replace(fields=form | {"skipped": " ".join(skipped)})
            )

        def record() -> str:
            case, amends = Case(store, store.get(identifier)), "amend" in form
            # An amendment's form still holds the value that it may be giving up.
            keeps_value = decision == "correct" or not amends
            value = case.layout.read_form(form, case.target_columns) if keeps_value else None
            doubt = far_values(case, value) if decision == "correct" else ""
            if doubt and form.get("confirmed") != doubt:
                return doubt
            decisions.decide(store, identifier, reviewer, decision, value, form.get("note"), amends)
            return ""

        try:
            if doubt := await self._call(record):
                return await self.case(visit, f"{doubt} Correct it, or confirm it.", 422, doubt)
        except (NotFound, StoreUnavailable):
            raise
        except DemurError as error:
            return await self.case(visit, str(error), status_of(error))
        try:
            return await self.take_next(visit, last=identifier)
        except StoreUnavailable:
            return _page("frame.html", reviewer, f"Your decision was saved. But {UNAVAILABLE}.")

    def _last(self, visit: Visit) -> dict[str, Any] | None:
        """The decision that was just made, to echo it."""
        try:
            case = Case(self._store, self._store.get(visit.fields.get("last", "")))
        except NotFound:
            return None
        if case.row.reviewer != visit.reviewer or case.row.decided is None:
            return None
        return {
            "review": brief(case.row),
            "value": value_words(case.row),
            "carried": visit.carried(),
        }

    def _sign_in_page(self, place: str, message: str, status: int) -> Response:
        names = self._access.review_keys.values()
        values = {"needs_key": bool(names), "needs_name": not (names and all(names)), "next": place}
        return _page("sign_in.html", None, message, status, **values)

    async def _fields(self, request: Request) -> dict[str, str]:
        if request.method == "GET":
            return dict(request.query_params)
        body = (await read_body(request, self._settings)).decode(errors="replace")
        try:
            return dict(parse_qsl(body, max_num_fields=MOST_FIELDS))
        except ValueError:
            raise HttpError(413, "the form has too many fields") from None


def router(service: Service, writer: ReviewWriter) -> APIRouter:
    routes, shown = APIRouter(prefix="/review", include_in_schema=False), Pages(service, writer)
    routes.dependencies.append(guarded(service.access.to_see_cases))

    @routes.get("/{name}.js")
    async def script(name: Literal["review", "pose"]) -> Response:
        content = resources.files(__package__).joinpath(f"{name}.js").read_bytes()
        return Response(content, media_type="text/javascript")

    routes.post("/sign-in")(shown.sign_in)
    routes.post("/sign-out")(shown.sign_out)
    handlers: Mapping[tuple[str, str], Callable[[Visit], Awaitable[Response]]] = {
        ("GET", ""): shown.overview,
        ("GET", "/cases"): shown.listing,
        ("POST", "/next"): shown.take_next,
        ("GET", "/{case}"): shown.case,
        ("POST", "/{case}"): shown.decide,
        ("POST", "/{case}/hold"): shown.hold,
    }
    for (method, path), handler in handlers.items():
        routes.add_api_route(path, shown.signed_in(handler), methods=[method])
    return routes


def _page(
    template: str, reviewer: str | None, message: str, status: int = 200, /, **values: Any
) -> Response:
    values = {
        "reviewer": reviewer,
        "message": message[:1].upper() + message[1:],
        "last": None,
    } | values
    return HTMLResponse(pages.render(str(__package__), template, **values), status, HEADERS)
