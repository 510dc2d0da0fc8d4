"""Regression that knows when to ask a person."""

import importlib
from typing import TYPE_CHECKING, Any

from demur.collector import few_full_collections
from demur.errors import DemurError, Unreachable

if TYPE_CHECKING:
    from demur import nn as nn
    from demur.client.client import Client
    from demur.model import Model, load
    from demur.predictions import Predictions
    from demur.scoring import score
    from demur.training.api import train, wrap
    from demur.training.calibration.calibrate import calibrate
    from demur.training.estimator import Regressor as Regressor
    from demur.training.evaluation.comparison import compare
    from demur.training.evaluation.evaluate import evaluate

__version__ = "0.1.0"
# Regressor is left out, so that `import *` needs no scikit-learn.
__all__ = [
    "Client",
    "DemurError",
    "Model",
    "Predictions",
    "Unreachable",
    "calibrate",
    "compare",
    "evaluate",
    "load",
    "score",
    "train",
    "wrap",
]

# Imported on first use, so that serving never loads torch and --help stays quick.
_HOMES = {
    "Client": "demur.client.client",
    "Model": "demur.model",
    "load": "demur.model",
    "Predictions": "demur.predictions",
    "Regressor": "demur.training.estimator",
    "score": "demur.scoring",
    "calibrate": "demur.training.calibration.calibrate",
    "compare": "demur.training.evaluation.comparison",
    "evaluate": "demur.training.evaluation.evaluate",
    "train": "demur.training.api",
    "wrap": "demur.training.api",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        importlib.import_module("demur.runtime.environment").require_extra("train")
        return importlib.import_module("demur.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'demur' has no attribute {name!r}")
    if _HOMES[name].startswith("demur.training"):
        extra = "sklearn" if name == "Regressor" else "train"
        importlib.import_module("demur.runtime.environment").require_extra(extra)
    with few_full_collections():
        return getattr(importlib.import_module(_HOMES[name]), name)
