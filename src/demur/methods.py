"""The methods, and how each differs from the others."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    summary: str
    dropout: bool = False
    multivariate: bool = False
    """Can give several targets a full covariance."""
    strength: float | None = None
    """The default lambda, for a loss that has one."""
    parts: tuple[str, ...] = ("aleatoric", "epistemic")


METHODS = {
    "der": Method("deep evidential regression, with measured evidence", multivariate=True),
    "der-amini": Method("Amini et al.'s evidential regression", multivariate=True, strength=0.01),
    "der-meinert": Method("evidential regression with Meinert et al.'s loss", strength=0.01),
    "der-gaussian": Method("Meinert et al.'s Gaussian evidential loss", strength=2.0),
    "map": Method("Gaussian likelihood with MC dropout", dropout=True, multivariate=True),
    "map-aleatoric": Method("Gaussian likelihood alone", parts=("aleatoric",)),
    "mc-dropout": Method("squared error with MC dropout", dropout=True, parts=("epistemic",)),
}
