"""Moves a table network's biases into its weights, for export.

ONNX Runtime adds a bias to each member's rows one at a time, which takes over half as long as
the matrix product. With a constant among a layer's inputs, the product adds the bias itself.
"""

import copy

import torch
from torch import nn
from torch.nn.functional import pad

from demur.models.layers import MemberLinear
from demur.models.network import Network
from demur.models.trunks import TableTrunk

# Products work on this many columns at once, so up to a multiple of it, one more unit is free.
LANES = 16
# SiLU passes so large a value unchanged, and a power of two scales a bias without rounding.
CONSTANT = 32.0


@torch.no_grad()
def with_biases_folded(network: Network) -> Network:
    """A copy that gives the same outputs, or the network itself if it has no room for that."""
    trunk, (_, width, groups, _) = network.trunk, network.head.shape
    if not isinstance(trunk, TableTrunk) or trunk.has_dropout or width % LANES == 0:
        return network
    network, trunk = copy.deepcopy((network, trunk))

    # One more wave, of frequency zero: its sine is 0, and its cosine is the first constant.
    waves = trunk.wave_matrix()
    gated, cosines = trunk.first.weight * trunk.gates, sum(waves.shape)
    trunk.fixed_waves = nn.Buffer(pad(waves, (0, 1)))
    trunk.first.weight = nn.Parameter(
        torch.cat([pad(gated[:, :cosines], (0, 0, 0, 1)), gated[:, cosines:]], dim=1)
    )
    trunk.register_parameter("gates", None)

    constant = 1.0
    for layer in (trunk.first, *trunk.hidden):
        assert isinstance(layer, MemberLinear)
        _fold(layer, constant)
        layer.weight = nn.Parameter(pad(layer.weight, (0, 1)))
        layer.weight[:, -1, -1], constant = CONSTANT / constant, CONSTANT
    _fold(network.head.linear, constant)
    if (evidence := network.evidence) is not None:
        by_group = torch.unflatten(evidence.roots, -1, (groups, width))
        evidence.roots = pad(by_group, (0, 1, 0, 0, 0, 1)).flatten(2)
    return network


def _fold(layer: MemberLinear, constant: float) -> None:
    """For a layer whose inputs now end in this constant."""
    layer.weight = nn.Parameter(torch.cat([layer.weight, layer.bias / constant], dim=1))
    layer.register_parameter("bias", None)
