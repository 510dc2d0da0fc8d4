"""How much one request may ask. This bounds its time and memory."""

from fastapi import Request

from demur.manifest import Manifest
from demur.query import MOST_QUANTILES_IN_REPLY, Query
from demur.service.auth import from_another_site
from demur.service.errors import HttpError
from demur.service.settings import Settings

MOST_BYTES_OF_WORK = 256 << 20
# In one reply, beside any quantiles; and in one request's table, missing cells included.
MOST_NUMBERS, MOST_CELLS = 3_000_000, 8_000_000
# The prediction, its mean, its two deviations and its two ends.
FIELDS = 6
# The runner takes large instances one at a time, so a few are always allowed.
FEWEST_INSTANCES = 8
# Each invalid or deferred one takes a few kilobytes, for its message and its review case.
MOST_INSTANCES = 180_000


def most_instances(manifest: Manifest) -> int:
    most = max(FEWEST_INSTANCES, MOST_BYTES_OF_WORK // manifest.bytes_per_instance)
    most = min(most, MOST_INSTANCES)
    columns = max(1, len(manifest.input.column_names()))
    return min(most, MOST_CELLS // columns, max(1, MOST_NUMBERS // numbers_in_answer(manifest)))


def numbers_in_answer(manifest: Manifest, query: Query | None = None) -> int:
    targets, quantiles = len(manifest.targets), len(query.quantiles or ()) if query else 0
    covariances = 2 * targets * manifest.multivariate
    return manifest.layout.count * targets * (FIELDS + covariances + quantiles)


def too_large(most_bytes: int) -> HttpError:
    return HttpError(
        413, f"the body is over the limit of {most_bytes / 2**20:g} MB; send it in parts"
    )


def check_count(count: int, most: int) -> None:
    if not count:
        raise HttpError(422, "the request has no instances; send at least one")
    if count > most:
        raise HttpError(
            413, f"{count:,} instances, and this model takes {most:,}; send them in parts"
        )


def check_quantile_count(count: int, query: Query, manifest: Manifest) -> None:
    if count > (most := query.most_instances(manifest.layout.count * len(manifest.targets))):
        remedy = f"send at most {most:,} instances, or ask" if most else "ask"
        limit = f"a reply holds at most {MOST_QUANTILES_IN_REPLY:,} quantiles"
        raise HttpError(413, f"{limit}; {remedy} for fewer")


async def read_body(request: Request, settings: Settings) -> bytes:
    if (error := from_another_site(dict(request.scope["headers"]))) is not None:
        raise error
    body, most = bytearray(), settings.max_body_bytes
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large(most)
    async for chunk in request.stream():
        body += chunk
        if len(body) > most:
            raise too_large(most)
    return bytes(body)
