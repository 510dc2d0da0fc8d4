"""What an operator can set. The flags and DEMUR_ variables of `demur serve` are made from this."""

from typing import Literal

from demur.keywords import option
from demur.options import DeviceOptions


class Settings(DeviceOptions):
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "0 takes a free one.", ge=0, le=65_535)
    api_keys: str = option("", "Keys that may predict, with commas between them.", secret=True)
    review_keys: str = option("", "Keys that may review, each as KEY or NAME:KEY.", secret=True)
    no_auth: bool = option(False, "Listen beyond loopback without keys.")

    reviews: str | None = option(None, "SQLite file or database URL for the queue.", secret=True)
    audit_share: float = option(0.01, "Share of all cases to audit.", ge=0, le=1)
    audit_due_days: float = option(7, "Before an open audit is overdue.", gt=0, le=3_650)
    lease_seconds: float = option(600, "A reviewer holds a case this long.", gt=0, le=604_800)
    retention_days: float = option(90, "Of closed cases and keyed predictions.", gt=0, le=36_500)
    on_drift: Literal["adapt", "report"] = option("adapt", "When outcomes refute a promise.")

    max_body_mb: float = option(16, "Largest request.", gt=0, le=1_024)
    max_queue_mb: float = option(32, "Of requests waiting for one model.", gt=0, le=65_536)
    request_seconds: float = option(60, "For one request to arrive.", gt=0, le=86_400)
    # Longer than the 60 s for which load balancers usually keep a connection.
    idle_seconds: float = option(75, "Before a silent connection closes.", gt=0, le=86_400)
    drain_seconds: float = option(0, "Go on serving this long after SIGTERM.", ge=0, le=600)
    access_log: bool = option(False, "Log every request, and not only those that fail.")
    no_fast_path: bool = option(False, "Send every request through FastAPI, which is slower.")

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)
