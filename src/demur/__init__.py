"""Regression that knows when to ask a person."""

import importlib
from typing import TYPE_CHECKING, Any

from demur.errors import DemurError, Unreachable

if TYPE_CHECKING:
    from demur.model import Model, load
    from demur.predictions import Predictions
    from demur.remote.client import Client
    from demur.scoring import score
    from demur.training.calibrate import calibrate
    from demur.training.evaluate import evaluate
    from demur.training.train import train, wrap

__version__ = "0.1.0"
__all__ = [
    "Client",
    "DemurError",
    "Model",
    "Predictions",
    "Unreachable",
    "calibrate",
    "evaluate",
    "load",
    "score",
    "train",
    "wrap",
]

# Imported on first use, so that serving never loads torch and --help stays quick.
_HOMES = {
    "Client": "demur.remote.client",
    "Model": "demur.model",
    "load": "demur.model",
    "Predictions": "demur.predictions",
    "score": "demur.scoring",
    "calibrate": "demur.training.calibrate",
    "evaluate": "demur.training.evaluate",
    "train": "demur.training.train",
    "wrap": "demur.training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'demur' has no attribute {name!r}")
    if _HOMES[name].startswith("demur.training"):
        importlib.import_module("demur.environment").require_extra("train")
    return getattr(importlib.import_module(_HOMES[name]), name)
