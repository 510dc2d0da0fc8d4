"""Makes up an ordinary instance, for the API docs and for load tests."""

import numpy as np
import torch

from demur.arrays import Floats, Singles
from demur.inputs.columns import Column, NumberColumn, Rows, as_instance
from demur.inputs.encoding import Encoder
from demur.models.network import Network

CANDIDATES, NEIGHBOURS, SEARCHED = 40, 12, 5_000


def ordinary_instance(
    network: Network, encoder: Encoder, values: Floats, inputs: Singles
) -> dict[str, float | str | None]:
    """The least uncertain of some blends of neighbouring rows. Medians alone are often novel."""
    step = 1 + len(inputs) // SEARCHED
    values, inputs = values[::step], inputs[::step]
    blends = []
    for centre in inputs[:: 1 + len(inputs) // CANDIDATES]:
        near = values[np.argsort(np.square(inputs - centre).sum(axis=1))[:NEIGHBOURS]]
        blends.append([_blend(column, near[:, at]) for at, column in enumerate(encoder.columns)])
    encoded, novel_cells, *_ = encoder.encode(Rows(np.array(blends)))
    with torch.no_grad():
        outputs = network(torch.from_numpy(encoded))
    variance = sum(
        outputs[part].flatten(1).sum(1) for part in ("aleatoric", "epistemic") if part in outputs
    )
    rank = torch.stack([torch.as_tensor(variance), outputs["novelty"]]).argsort().argsort().amax(0)
    ranks = rank.numpy() + (0 if novel_cells is None else len(blends) * novel_cells.any(axis=1))
    return as_instance(encoder.columns, blends[int(ranks.argmin())])


def _blend(column: Column, values: Floats) -> float:
    present = values[~np.isnan(values)]
    if not len(present):
        return np.nan
    distinct, counts = np.unique(present, return_counts=True)
    if not isinstance(column, NumberColumn) or len(distinct) <= 3:
        return float(distinct[counts.argmax()])
    digits = 0 if not (present % 1).any() else 2 - int(np.log10(np.ptp(present)))
    return round(float(present.mean()), digits)
