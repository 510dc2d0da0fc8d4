"""The methods. A new one is a head class, which has its loss, and an entry in METHODS."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from demur.errors import DemurError, quoted, suggestion

DROPOUT = {"samples": 32, "dropout": 0.1, "dropout_at": "stages"}
MULTIVARIATE = {"multivariate": False}
REGULARISER = {"lambda_": 0.01, "evidence": "amini"}


@dataclass(frozen=True)
class Method:
    summary: str
    head: str
    """The class, by name, because serving has no torch to import it with."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The options that only some methods take, with this one's defaults."""
    parts: tuple[str, ...] = ("aleatoric", "epistemic")
    members: int = 1
    """Of a table's ensemble, by default."""
    measures_evidence: bool = False
    quantile_head: str | None = None
    """Takes the place of `head` for a lopsided target."""

    @property
    def dropout(self) -> bool:
        return "dropout" in self.options

    def head_options(self, given: object) -> dict[str, Any]:
        """The head's keyword arguments, from the attributes of `given` or else the defaults."""
        return {
            name: default if (value := getattr(given, name, None)) is None else value
            for name, default in self.options.items()
            if name not in DROPOUT | MULTIVARIATE
        }


METHODS = {
    "der": Method(
        "deep evidential regression, with measured evidence",
        "demur.models.heads:StudentHead",
        MULTIVARIATE,
        members=8,
        measures_evidence=True,
        quantile_head="demur.models.quantiles:QuantileHead",
    ),
    "der-amini": Method(
        "Amini et al.'s evidential regression",
        "demur.models.heads:AminiHead",
        MULTIVARIATE | REGULARISER,
    ),
    "der-meinert": Method(
        "evidential regression with Meinert et al.'s loss",
        "demur.models.heads:MeinertHead",
        REGULARISER | {"power": 2},
    ),
    "der-gaussian": Method(
        "Meinert et al.'s Gaussian evidential loss",
        "demur.models.heads:EvidentialGaussianHead",
        {"lambda_": 2.0},
    ),
    "map": Method(
        "Gaussian likelihood with MC dropout",
        "demur.models.heads:GaussianHead",
        MULTIVARIATE | DROPOUT,
    ),
    "map-aleatoric": Method(
        "Gaussian likelihood alone", "demur.models.heads:GaussianHead", MULTIVARIATE, ("aleatoric",)
    ),
    "mc-dropout": Method(
        "squared error with MC dropout", "demur.models.heads:PointHead", DROPOUT, ("epistemic",)
    ),
}


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise DemurError(f"no method {quoted(name)}; {suggestion(name, METHODS)}")
    return METHODS[name]
