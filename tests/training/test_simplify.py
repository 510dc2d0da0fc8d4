"""Export leaves out needless work, and changes no output by doing so."""

import collections

import numpy as np
import pytest
import torch

from demur.models import heads
from demur.models.folding import with_biases_folded
from demur.models.network import Network
from demur.models.trunks import TableTrunk
from demur.runtime import devices
from demur.training.export import export


def network_of(members=8, width=31, numbers=3, groups=1, dims=1):
    torch.manual_seed(0)
    head = heads.StudentHead(heads.Shape(members, width, groups, dims))
    network = Network(TableTrunk(5, numbers, members, width, rows=500), head, measured=True)
    network.evidence.roots.normal_()
    return network.eval()


@pytest.mark.parametrize(
    "changes",
    [{}, {"members": 1}, {"numbers": 0}, {"groups": 3}, {"dims": 2}, {"width": 20}],
    ids=str,
)
@torch.no_grad()
def test_folding_the_biases_changes_no_output(changes):
    network, inputs = network_of(**changes), 3 * torch.randn(40, 5)
    folded = with_biases_folded(network)
    assert not [name for name, _ in folded.named_parameters() if "bias" in name]
    torch.testing.assert_close(folded(inputs), network(inputs))


def test_the_graph_has_no_slow_nodes_and_agrees_on_wild_rows():
    network, inputs = network_of(), torch.randn(60, 5) * torch.logspace(-1, 4, 60)[:, None]
    model = export(network, inputs[:9])
    counts = collections.Counter(node.op_type for node in model.graph.node)
    assert counts["Softplus"] == 0
    assert counts["Reshape"] + counts["Squeeze"] + counts["Unsqueeze"] <= 3
    with torch.no_grad():
        expected = network(inputs)
    # Far enough out for exp to overflow, and for the width to sit on its floor.
    assert expected["head_dof"].max() > 100 and expected["head_width"].min() < 1.01e-4
    session = devices.cpu_session(model.SerializeToString())
    actual = session.run(list(expected), {"inputs": inputs.numpy()})
    for (name, wanted), got in zip(expected.items(), actual, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=5e-3, atol=1e-3, err_msg=name)
