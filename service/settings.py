"""What an operator can set. The flags and DEMUR_ variables of `demur serve` are made from this."""

from typing import Literal

from demur.keywords import option
from demur.options import DeviceOptions


class Settings(DeviceOptions):
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "The port to listen on. 0 takes a free one.", ge=0, le=65_535)
    api_keys: str = option("", "Keys that may predict, with commas between them.", secret=True)
    review_keys: str = option("", "Keys that may review, each as KEY or NAME:KEY.", secret=True)
    no_auth: bool = option(False, "Let other machines connect without a key.")

    reviews: str | None = option(
        None,
        "Keep reviews and outcomes in this SQLite file, or at this PostgreSQL URL.",
        secret=True,
    )
    audit_share: float = option(
        0.01, "The share of all cases that is also queued, at random, as audits.", ge=0, le=1
    )
    audit_due_days: float = option(
        7, "An open audit is overdue after this many days.", gt=0, le=3_650
    )
    lease_seconds: float = option(
        600, "How long a reviewer holds a case before another may take it.", gt=0, le=604_800
    )
    retention_days: float = option(
        90, "How long closed cases and keyed predictions are kept.", gt=0, le=36_500
    )
    on_drift: Literal["adapt", "report"] = option(
        "adapt",
        "When outcomes show that a promise is broken: adjust the answers, or only raise the alarm.",
    )

    max_body_mb: float = option(
        16, "The largest request body. A larger one gets a 413.", gt=0, le=1_024
    )
    max_queue_mb: float = option(
        32,
        "The limit on waiting data. It applies separately to each model's queue, to uploads and to "
        "pending review writes. Past it, a request gets a 429.",
        gt=0,
        le=65_536,
    )
    request_seconds: float = option(
        60, "A request that takes longer than this to arrive gets a 408.", gt=0, le=86_400
    )
    # Longer than the 60 s for which load balancers usually keep a connection.
    idle_seconds: float = option(
        75, "Close a connection that neither sends nor reads for this long.", gt=0, le=86_400
    )
    drain_seconds: float = option(
        0, "After SIGTERM, go on serving this long while the readiness check fails.", ge=0, le=600
    )
    access_log: bool = option(False, "Log every request, and not only those that fail.")
    no_fast_path: bool = option(False, "Send every request through FastAPI, which is slower.")

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)
