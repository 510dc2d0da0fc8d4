"""What an operator can set."""

from dataclasses import dataclass, field

from demur.options import Device


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    device: Device = "auto"
    api_keys: str = field(default="", repr=False)
    """With commas or spaces between them."""
    review_keys: str = field(default="", repr=False)
    no_auth: bool = False
    max_body_mb: float = 16
    max_queue_mb: float = 32
    """Of request bodies waiting for one model."""
    idle_seconds: float = 75
    """Longer than the 60 s for which load balancers usually keep a connection."""
    request_seconds: float = 60
    drain_seconds: float = 0
    access_log: bool = False
    no_fast_path: bool = False
    reviews: str | None = field(default=None, repr=False)
    audit_share: float = 0.01
    audit_due_days: float = 7
    lease_seconds: float = 600
    retention_days: float = 90

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)
