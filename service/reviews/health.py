"""Whether the store works. Why it failed is for the log, and not for callers."""

from demur.service.errors import CommitUnknown, StoreUnavailable
from demur.service.logs import log, with_fields

UNAVAILABLE = "the review store is unavailable; retry shortly"
UNKNOWN = "the review store went silent during the commit; send the same request again"


class Health:
    def __init__(self) -> None:
        self.is_up = True

    def worked(self) -> None:
        if not self.is_up:
            log.info("The review store is back")
        self.is_up = True

    def failed(self, error: BaseException) -> StoreUnavailable:
        """Gives the error for the caller."""
        if self.is_up:
            why = str(error) if isinstance(error, StoreUnavailable) else type(error).__name__
            log.error("The review store is unavailable", extra=with_fields(why=why))
        self.is_up = False
        is_unknown = isinstance(error, CommitUnknown)
        return CommitUnknown(UNKNOWN) if is_unknown else StoreUnavailable(UNAVAILABLE)
