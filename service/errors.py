"""What can go wrong with a request, and the status that each cause gets."""

FAILED = "the service failed on this request; its log has the cause"


class HttpError(Exception):
    """For the code that reads HTTP, where the status is the cause."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
