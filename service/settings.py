"""What an operator can set."""

from dataclasses import dataclass

from demur.devices import Device


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    device: Device = "auto"
    max_body_mb: float = 16
    max_queue_mb: float = 32
    """Of request bodies waiting for one model."""
    idle_seconds: float = 75
    """Longer than the 60 s for which load balancers usually keep a connection."""
