"""Gives any trunk its method's head, and measures the evidence once it is fitted."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from demur.io.files import PathLike
from demur.methods import method_named
from demur.models import heads
from demur.models.evidence import FLOOR_DOF
from demur.models.losses import student_nll, whiten
from demur.models.network import Network
from demur.models.trunks import Features, Trunk
from demur.text.progress import Advance
from demur.training.calibration.conformal import LEAST_DOF_PILED
from demur.training.fit.checkpoints import Checkpoint
from demur.training.fit.loop import Progress
from demur.training.options import FitOptions

# In standard deviations. Caps what one wrong label adds to a measure of error.
LARGEST_ERROR = 10.0


class Fitted(NamedTuple):
    network: Network
    progress: Progress
    probe: np.ndarray
    """Real inputs, on which the exported graph must agree with the network."""
    hashes: NDArray[np.uint64]
    described: dict[str, Any]
    """The manifest's fields that depend on the kind of data."""


@dataclass
class Run:
    """How a fit reports, and where it keeps its state."""

    out: PathLike | None
    settings: object
    say: Callable[[str], None]
    advance: Advance
    _checkpoint: Checkpoint | None = None

    def checkpoint(self, hashes: NDArray[np.uint64], *more: object) -> Checkpoint | None:
        """`hashes` and `more` tell this fit's data and network from any other's."""
        if self.out is not None and (Path(self.out).is_file() or not Path(self.out).exists()):
            self._checkpoint = Checkpoint(
                self.out, (self.settings, hashes.tobytes(), more), self.say
            )
        return self._checkpoint

    def finish(self) -> None:
        if self._checkpoint is not None:
            self._checkpoint.remove()


def assemble(
    trunk: Trunk,
    novelty: nn.Module,
    members: int,
    width: int,
    piled: Sequence[bool],
    options: FitOptions,
) -> Network:
    """`piled` has an entry for each target."""
    method = method_named(options.method)
    groups, dims = (1, len(piled)) if options.multivariate else (len(piled), 1)
    shape = heads.Shape(members, width, groups, dims)
    head = pkgutil.resolve_name(method.head)(shape, **method.head_options(options))
    head.limit_tails(LEAST_DOF_PILED * torch.tensor(piled))
    return Network(trunk, head, novelty, method.measures_evidence)


def noise(network: Network, parameters: heads.Parameters) -> Tensor:
    return cast(Tensor, network.head.spreads(parameters).aleatoric)


def validation_nll(
    network: Network, parts: Sequence[heads.Parameters], errors: Tensor, counted: Tensor
) -> float:
    """The errors' mean likelihood as a positive number, where lower is better."""
    width = torch.cat([noise(network, part) for part in parts], 1).diagonal(0, -2, -1).sqrt()
    white = whiten(errors[..., None], width[..., None, None], counted[..., None])
    nll = student_nll(white, torch.full_like(errors, FLOOR_DOF))
    return float((nll.sum() / counted.sum().clamp(min=1)).exp())


def precisions(network: Network, features: Features, mask: Tensor) -> tuple[Tensor, Tensor]:
    """One batch for `Evidence.measure`. An instance's joints or pixels count as one row in all."""
    floor = 0 if network.evidence is None else network.evidence.floor
    variance = heads.mean_variance(noise(network, network.read(features)) + floor)
    sites = features.values.shape[2:-1].numel()
    return features.values.flatten(1, -2), network.grouped(mask).any(-1) / (variance * sites)
