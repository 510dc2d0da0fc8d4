"""What can go wrong with a request, and the status that each cause gets."""

from demur.errors import DemurError

FAILED = "the service failed on this request; its log has the cause"


class HttpError(Exception):
    """For the code that reads HTTP. The registry and the review store raise the errors below."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NotFound(DemurError):
    """There is no such model, version or case."""


class Conflict(DemurError):
    """Someone else holds the case, or has decided it."""


class Overloaded(DemurError):
    """A queue is full."""


class StoreUnavailable(DemurError):
    """The review database could not be reached, or could not write."""


class CommitUnknown(StoreUnavailable):
    """It failed during a commit, and then could not say whether that had worked."""


RequestError = HttpError | DemurError
_STATUSES = {
    NotFound: 404,
    Conflict: 409,
    Overloaded: 429,
    StoreUnavailable: 503,
    CommitUnknown: 504,
}


def status_of(error: RequestError) -> int:
    return error.status if isinstance(error, HttpError) else _STATUSES.get(type(error), 422)
