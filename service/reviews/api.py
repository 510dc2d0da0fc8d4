"""The queue over HTTP, for pipelines and for reviewers' own tools."""

import asyncio
import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Query, Request, Response

from demur.errors import quoted
from demur.inputs.base import object_schema
from demur.service.auth import guarded
from demur.service.errors import HttpError, NotFound, StoreUnavailable
from demur.service.jobs import key_text
from demur.service.limits import read_body
from demur.service.outcomes import trend
from demur.service.outcomes.labels import Labelled, by_key, label
from demur.service.protocols.json import check_containers
from demur.service.reviews import decisions, queue
from demur.service.reviews.cases import Case, brief
from demur.service.reviews.commits import FLUSH_SECONDS
from demur.service.reviews.health import UNAVAILABLE
from demur.service.reviews.writer import ReviewWriter
from demur.service.state import Service

Body = TypeVar("Body", bound=msgspec.Struct)
MOST_LABELS, MOST_DECISIONS = 10_000, 1_000
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=decisions.LONGEST_NAME)]
_LABELS = {"items": object_schema({"key": {"type": ["string", "number"]}, "value": {}})}


class ByReviewer(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """`reviewer` may be left out if the review key carries a name."""

    reviewer: Name | None = None


class Claim(ByReviewer, kw_only=True):
    model: queue.Text | None = None
    kind: queue.Kind | None = None
    order: queue.Order = "oldest"


class Verdict(ByReviewer, kw_only=True):
    decision: decisions.Decision
    value: Any = None
    note: str | None = None
    amend: bool = False


class Labels(msgspec.Struct, forbid_unknown_fields=True):
    labels: Annotated[list[Any], msgspec.Meta(max_length=MOST_LABELS, extra_json_schema=_LABELS)]
    model: str | None = None


def router(service: Service, writer: ReviewWriter) -> APIRouter:
    access, store = service.access, writer.store
    routes = APIRouter(prefix="/v1/reviews", tags=["reviews"])
    routes.dependencies.append(guarded(access.to_see_cases))
    reading, reviewing = [guarded(access.to_read)], [guarded(access.to_review)]

    async def read(request: Request, kind: type[Body]) -> Body:
        body = await read_body(request, service.settings)
        check_containers(body)
        try:
            # Python's parser takes NaN, which then fails one label and not the request.
            return msgspec.convert(json.loads(body), kind)
        except (ValueError, RecursionError) as error:
            status = 422 if isinstance(error, msgspec.ValidationError) else 400
            fields = ", ".join(kind.__struct_fields__)
            raise HttpError(status, f"{str(error)[:300]}; send JSON with {fields}") from None

    def reviewer_of(request: Request, asked: ByReviewer) -> str:
        named = access.named_reviewer(dict(request.scope["headers"]))
        if named is not None and asked.reviewer not in (None, named):
            raise HttpError(403, f"this key is {quoted(named)}'s; leave out reviewer")
        return decisions.reviewer_name(named or asked.reviewer or "")

    async def reply(work: Callable[[], object]) -> Response:
        """Reading and writing a large case is off the event loop too."""
        body = await writer.call(lambda: msgspec.json.encode(work()))
        return Response(body, media_type="application/json")

    @routes.get("", dependencies=reading)
    async def summary() -> Response:
        """The backlog, and what the audits and the outcomes show for each model version."""
        if (found := await writer.summary()) is None:
            raise StoreUnavailable(UNAVAILABLE)
        return Response(msgspec.json.encode(found), media_type="application/json")

    @routes.get("/feed", dependencies=reading)
    async def feed(
        after: Annotated[int, Query(ge=0, lt=2**63)] = 0,
        limit: Annotated[int, Query(ge=1, le=MOST_DECISIONS)] = 100,
        model: Annotated[str | None, Query(pattern="^[^\0]*$")] = None,
    ) -> Response:
        """Decisions in the order of their commits. Pass `cursor` as the next `after`."""

        def page() -> object:
            rows = store.decisions(after, limit, model)
            cursor = rows[-1].position if rows else after
            return {"decisions": list(map(brief, rows)), "cursor": cursor}

        return await reply(page)

    @routes.get("/cases", dependencies=reading, openapi_extra=_takes_query(queue.Search))
    async def cases(
        request: Request, limit: Annotated[int, Query(ge=1, le=MOST_DECISIONS)] = 100
    ) -> Response:
        """Searches the cases. Pass `cursor`, unless it is null, as the next `after`."""
        asked = read_search(request.query_params)

        def page() -> object:
            rows, cursor = queue.find(store, asked, limit)
            return {"cases": list(map(brief, rows)), "cursor": cursor}

        return await reply(page)

    @routes.get("/trend", dependencies=reading)
    async def over_time(model: str | None = None, version: str | None = None) -> Response:
        """Coverage, risk and the shares deferred and adjusted, in up to 41 periods."""
        served = service.registry.find(model).model
        identity = served.name, key_text(version) or served.version
        await writer.watch.store_counts(writer.call)
        return await reply(lambda: {"periods": trend.periods(store.database, identity)})

    @routes.post("/claim", dependencies=reviewing, openapi_extra=_takes(Claim))
    async def claim(request: Request) -> Response:
        """Leases the first open case that no one holds. With none, `review` is null."""
        asked = await read(request, Claim)
        reviewer = reviewer_of(request, asked)
        wanted = queue.Search(model=asked.model, kind=asked.kind, order=asked.order)

        def claimed() -> object:
            row = queue.claim(store, reviewer, service.settings.lease_seconds, wanted)
            return {"review": None if row is None else Case(store, row).review()}

        return await reply(claimed)

    @routes.post("/labels", dependencies=[guarded(access.to_predict)], openapi_extra=_takes(Labels))
    async def labels(request: Request) -> Response:
        """Real values by key. They become outcomes, and settle the cases that have those keys."""
        asked = await read(request, Labels)
        model = service.registry.find(asked.model).model.name
        values = by_key(asked.labels, refused := Labelled())
        if not await writer.kept.flushed():
            raise StoreUnavailable(UNAVAILABLE)
        # Another replica may be about to store the predictions that it has just answered.
        if store.database.backend.has_replicas and (
            await writer.call(store.outcomes.count_keys, list(values)) < len(values)
        ):
            await asyncio.sleep(3 * FLUSH_SECONDS)
        counts, monitors = await writer.call(label, store, model, values, refused)
        writer.watch.update(monitors)
        return Response(msgspec.json.encode(counts), media_type="application/json")

    @routes.get("/{review_id}", dependencies=reading)
    async def review(review_id: str) -> Response:
        """While an audit is open, its `answer` is null."""

        def whole() -> object:
            case = Case(store, store.get(review_id))
            return msgspec.structs.replace(case.review(), history=case.history())

        return await reply(whole)

    @routes.get("/{review_id}/image", dependencies=reading, response_class=Response)
    async def image(review_id: str) -> Response:
        """The file as it was sent."""
        content = await writer.call(lambda: Case(store, store.get(review_id)).image)
        if content is None:
            raise NotFound("this case has no image")
        inert = {"x-content-type-options": "nosniff", "content-disposition": "attachment"}
        return Response(content, media_type="application/octet-stream", headers=inert)

    @routes.post("/{review_id}/decision", dependencies=reviewing, openapi_extra=_takes(Verdict))
    async def decision(review_id: str, request: Request) -> Response:
        """Accepts, corrects or rejects a case that no one else holds, or amends your decision."""
        asked = await read(request, Verdict)
        verdict = reviewer_of(request, asked), asked.decision, asked.value, asked.note, asked.amend
        return await reply(lambda: decisions.decide(store, review_id, *verdict).review())

    @routes.post("/{review_id}/undo", dependencies=reviewing, openapi_extra=_takes(ByReviewer))
    async def undo(review_id: str, request: Request) -> Response:
        """Takes back your decision. The case is open again, and the feed says so."""
        reviewer = reviewer_of(request, await read(request, ByReviewer))
        return await reply(lambda: decisions.undo(store, review_id, reviewer).review())

    @routes.post("/{review_id}/release", dependencies=reviewing, openapi_extra=_takes(ByReviewer))
    async def release(review_id: str, request: Request) -> Response:
        """Gives up your lease."""
        reviewer = reviewer_of(request, await read(request, ByReviewer))

        def released() -> object:
            queue.release(store, reviewer, store.get(review_id).id)
            return brief(store.get(review_id))

        return await reply(released)

    return routes


def read_search(fields: Mapping[str, str]) -> queue.Search:
    try:
        return msgspec.convert({name: text for name, text in fields.items() if text}, queue.Search)
    except msgspec.ValidationError as error:
        raise HttpError(422, str(error)[:300]) from None


def _takes_query(kind: type) -> dict[str, Any]:
    fields = _schema(kind)["properties"].items()
    return {"parameters": [{"name": name, "in": "query", "schema": form} for name, form in fields]}


def _schema(kind: type) -> dict[str, Any]:
    return dict(msgspec.json.schema_components([kind])[1][kind.__name__])


def _takes(kind: type) -> dict[str, Any]:
    """The body is read as JSON whatever its Content-Type, so FastAPI does not know its schema."""
    content = {"application/json": {"schema": _schema(kind)}}
    return {"requestBody": {"required": True, "content": content}}
