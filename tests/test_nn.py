import numpy as np
import pytest
import torch
from scipy import stats

import demur
from demur import nn

PAIRS = [
    (nn.EvidentialHead, nn.AminiLoss),
    (nn.EvidentialHead, nn.MeinertLoss),
    (nn.MultivariateEvidentialHead, nn.AminiLoss),
    (nn.EvidentialGaussianHead, nn.EvidentialGaussianLoss),
    (nn.GaussianHead, nn.GaussianLoss),
    (nn.MultivariateGaussianHead, nn.GaussianLoss),
]


def test_each_loss_is_its_papers_formula():
    nu, alpha, beta, error = 0.3, 2.5, 1.2, 1.5
    width, variance = np.sqrt(beta * (1 + nu) / (alpha * nu)), beta / nu
    nll = -stats.t.logpdf(error, 2 * alpha, scale=width)
    for loss, parameters, expected in [
        (nn.AminiLoss(0.1), (nu, alpha, beta), nll + 0.1 * error * (2 * nu + alpha)),
        (nn.MeinertLoss(0.1), (nu, alpha, beta), nll + 0.1 * (error / width) ** 2 * 3.1),
        (nn.EvidentialGaussianLoss(), (nu, beta), np.log(variance) + 1.6 * error**2 / variance),
        (nn.GaussianLoss(), (beta,), -stats.norm.logpdf(error, scale=np.sqrt(beta))),
    ]:
        output = [torch.full((3, 1), value) for value in (1.0, *parameters)]
        target = torch.tensor([1 + error, torch.nan, 1 - error])
        assert loss(output, target).item() == pytest.approx(expected, rel=1e-5)


def test_the_multivariate_losses_match_scipy():
    torch.manual_seed(0)
    features, target = torch.randn(1, 4), torch.randn(1, 2)
    with torch.no_grad():
        gamma, nu, alpha, factor = output = nn.MultivariateEvidentialHead(4, 2)(features)
    psi, error = (factor @ factor.mT)[0].numpy(), (target - gamma)[0].numpy()
    t = stats.multivariate_t(shape=psi * float((1 + nu) / (2 * nu * alpha)), df=2 * float(alpha))
    assert nn.AminiLoss(0)(output, target).item() == pytest.approx(-t.logpdf(error), rel=1e-5)
    expected = -stats.multivariate_normal(cov=psi).logpdf(error)
    assert nn.GaussianLoss()((gamma, factor), target).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("head", "loss"), PAIRS)
def test_a_head_learns_in_half_precision_with_missing_targets(head, loss):
    torch.manual_seed(0)
    head, features = head(3, 2), torch.randn(50, 4, 3)
    target = features[..., :2] + 0.1 * torch.randn(50, 4, 2)
    target[::3, :, 0] = torch.nan
    optimiser = torch.optim.Adam(head.parameters(), 0.05)
    for _ in range(60):
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            output = head(features)
            loss()(output, target).backward()
        optimiser.step()
    assert (output[0] - features[..., :2]).abs().mean() < 0.15


def test_a_target_is_never_broadcast():
    with pytest.raises(demur.DemurError, match=r"gives \[5, 5\], and the target is \[5\]"):
        nn.AminiLoss()(nn.EvidentialHead(3, 5)(torch.zeros(5, 3)), torch.zeros(5))
