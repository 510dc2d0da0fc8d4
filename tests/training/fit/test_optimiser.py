"""Muon for several members at once, against the SVD and against torch's own Muon."""

import pytest
import torch

from demur.training.fit import optimiser
from demur.training.fit.optimiser import MemberMuon, orthogonalised


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("shape", [(8, 24), (24, 8), (64, 192)], ids=["wide", "tall", "large"])
def test_each_member_keeps_its_singular_vectors_and_gets_values_near_one(shape):
    matrices = normal(3, *shape) * torch.tensor([1e-3, 1, 1e3])[:, None, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    in_their_basis = left.mT @ orthogonalised(matrices).float() @ right.mT
    values = in_their_basis.diagonal(dim1=1, dim2=2)
    assert values.min() > 0.6 and values.max() < 1.25
    assert (in_their_basis - values.diag_embed()).abs().max() < 0.05


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)], ids=["wide", "tall"])
def test_each_member_steps_as_torchs_muon_would(shape):
    start = normal(3, *shape)
    together, alone = start.clone(), [member.clone() for member in start]
    ours = MemberMuon([together], weight_decay=0.1)
    theirs = torch.optim.Muon(
        alone,
        lr=0.05,
        weight_decay=0.1,
        ns_steps=optimiser.ITERATIONS,
        adjust_lr_fn="match_rms_adamw",
    )
    for step in range(1, 6):
        together.grad = normal(3, *shape, seed=step)
        for member, gradient in zip(alone, together.grad, strict=True):
            member.grad = gradient.clone()
        ours.step(0.05)
        theirs.step()
    expected = torch.stack(alone) - start
    # torch iterates in bfloat16.
    assert (together - start - expected).norm() < 0.02 * expected.norm()


def test_a_saved_state_continues_exactly_and_a_weight_without_a_gradient_stays():
    first, frozen = normal(2, 4, 6), normal(2, 4, 6)
    running = MemberMuon([first, frozen], weight_decay=0.1)
    first.grad = normal(2, 4, 6, seed=1)
    running.step(0.1)
    resumed = MemberMuon([second := first.clone(), frozen], weight_decay=0.1)
    resumed.load_state_dict(running.state_dict())
    first.grad = second.grad = normal(2, 4, 6, seed=2)
    running.step(0.1)
    resumed.step(0.1)
    assert torch.equal(first, second) and torch.equal(frozen, normal(2, 4, 6))
