"""The queue over HTTP, for pipelines and for reviewers' own tools."""

import asyncio
import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from fastapi import APIRouter, Query, Request, Response

from demur.inputs.base import object_schema
from demur.service.auth import guarded
from demur.service.errors import HttpError, NotFound, StoreUnavailable
from demur.service.limits import read_body
from demur.service.outcomes.labels import Labelled, by_key, label
from demur.service.protocols.json import check_containers
from demur.service.reviews import decisions
from demur.service.reviews.cases import Case, brief
from demur.service.reviews.commits import FLUSH_SECONDS
from demur.service.reviews.health import UNAVAILABLE
from demur.service.reviews.writer import ReviewWriter
from demur.service.state import Service

Body = TypeVar("Body", bound=msgspec.Struct)
MOST_LABELS, MOST_DECISIONS = 10_000, 1_000
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=decisions.LONGEST_NAME)]
_LABELS = {"items": object_schema({"key": {"type": ["string", "number"]}, "value": {}})}


class Claim(msgspec.Struct, forbid_unknown_fields=True):
    reviewer: Name
    model: str | None = None
    kind: Literal["deferred", "audit"] | None = None


class Verdict(msgspec.Struct, forbid_unknown_fields=True):
    reviewer: Name
    decision: decisions.Decision
    value: Any = None
    note: str | None = None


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

    @routes.post("/claim", dependencies=reviewing, openapi_extra=_takes(Claim))
    async def claim(request: Request) -> Response:
        """Leases the oldest open case that no one holds. With none, `review` is null."""
        asked = await read(request, Claim)

        def claimed() -> object:
            reviewer = decisions.reviewer_name(asked.reviewer)
            row = store.claim(reviewer, service.settings.lease_seconds, asked.model, asked.kind)
            return {"review": None if row is None else Case(store, row).review()}

        return await reply(claimed)

    @routes.post("/labels", dependencies=[guarded(access.to_predict)], openapi_extra=_takes(Labels))
    async def labels(request: Request) -> Response:
        """Real values by key. They become outcomes, and settle the cases that have those keys."""
        asked = await read(request, Labels)
        model = service.registry.find(asked.model).model.name
        values = by_key(asked.labels, counts := Labelled())
        if not await writer.kept.flushed():
            raise StoreUnavailable(UNAVAILABLE)
        # Another replica may be about to store the predictions that it has just answered.
        if store.database.backend.has_replicas and (
            await writer.call(store.outcomes.count_keys, list(values)) < len(values)
        ):
            await asyncio.sleep(5 * FLUSH_SECONDS)
        writer.watch.update(await writer.call(label, store, model, values, counts))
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
        """Accepts, corrects or rejects a case that no one else holds."""
        verdict = msgspec.structs.astuple(await read(request, Verdict))
        return await reply(lambda: decisions.decide(store, review_id, *verdict).review())

    return routes


def _takes(kind: type) -> dict[str, Any]:
    """The body is read as JSON whatever its Content-Type, so FastAPI does not know its schema."""
    _, schemas = msgspec.json.schema_components([kind])
    schema = schemas[kind.__name__]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
