import itertools

import numpy as np
import pytest
import torch
from scipy import stats

from demur.models import heads
from demur.models.evidence import Evidence
from demur.models.losses import evidential_factor, gaussian_nll, student_nll, whiten

PSI = np.array([[2, 0.6], [0.6, 1]])
RESIDUAL = np.array([1.0, -1.0])


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def evidential_nll(residual, psi, nu, alpha, mask=None):
    factor = evidential_factor(tensor(np.linalg.cholesky(psi)), tensor(nu), tensor(alpha))
    known = torch.tensor(mask or [True] * len(residual))
    return student_nll(whiten(tensor(residual), factor, known), tensor(2 * alpha)).item()


def test_the_reference_values():
    assert evidential_nll([1.0], [[2.4]], 0.3, 2.5) == pytest.approx(1.6102261837, abs=1e-9)
    assert evidential_nll(RESIDUAL, PSI, 0.7, 2.5) == pytest.approx(3.8832372486, abs=1e-9)


@pytest.mark.parametrize(("nu", "alpha"), list(itertools.product([1e-3, 1, 50], [1.01, 3, 400])))
def test_the_evidential_likelihood_matches_scipy(nu, alpha):
    shape = PSI * (1 + nu) / (nu * 2 * alpha)
    joint = -stats.multivariate_t(shape=shape, df=2 * alpha).logpdf(RESIDUAL)
    second = -stats.t.logpdf(-1, 2 * alpha, scale=np.sqrt(shape[1, 1]))
    assert evidential_nll(RESIDUAL, PSI, nu, alpha) == pytest.approx(joint)
    assert evidential_nll([-1.0], [[1.0]], nu, alpha) == pytest.approx(second)
    assert evidential_nll(RESIDUAL, PSI, nu, alpha, [False, True]) == pytest.approx(second)
    assert evidential_nll(RESIDUAL, PSI, nu, alpha, [False, False]) == 0


def test_the_gaussian_likelihood_matches_scipy():
    white = whiten(tensor(RESIDUAL), tensor(np.linalg.cholesky(PSI)), torch.ones(2, dtype=bool))
    expected = -stats.multivariate_normal(cov=PSI).logpdf(RESIDUAL)
    assert gaussian_nll(white).item() == pytest.approx(expected)


@pytest.mark.parametrize("dof", [2.0, 1e4, 1e8])
def test_float32_keeps_its_precision_at_any_tail(dof):
    white = whiten(torch.tensor([1.3]), torch.tensor([[0.7]]), torch.tensor([True]))
    expected = -stats.t.logpdf(1.3, dof, scale=0.7)
    assert student_nll(white, torch.tensor(dof)).item() == pytest.approx(expected, abs=1e-5)


def at_raw(head, *raw):
    """The head's parameters when its layer puts out these numbers."""
    with torch.no_grad():
        head.linear.weight.zero_()
        head.linear.bias.copy_(torch.tensor(raw))
    return head(torch.ones(1, 1, 1))


def unsoftplus(value):
    return float(np.log(np.expm1(value)))


def test_each_papers_loss_and_uncertainties():
    nu, alpha, beta, residual = 0.3, 2.5, 1.2, 1.5
    shape, raw = heads.Shape(1, 1, 1, 1), [0, *map(unsoftplus, (beta, nu, alpha - 1))]
    width = np.sqrt(beta * (1 + nu) / (alpha * nu))
    nll = -stats.t.logpdf(residual, 2 * alpha, scale=width)
    eq3, eq10, eq12 = beta / (alpha - 1), width**2, beta / nu
    cases = [
        (heads.AminiHead(shape, 0.1), nll + 0.1 * residual * (2 * nu + alpha), eq3),
        (heads.AminiHead(shape, 0.1, "meinert"), nll + 0.1 * residual * (nu + 2 * alpha), eq3),
        (heads.MeinertHead(shape, 0.1, power=1), nll + 0.1 * residual / width * 3.1, eq10),
        (heads.MeinertHead(shape, 0.1), nll + 0.1 * (residual / width) ** 2 * 3.1, eq10),
        (heads.EvidentialGaussianHead(shape, 2), np.log(eq12) + 1.6 * residual**2 / eq12, eq12),
    ]
    for head, loss, aleatoric in cases:
        parameters = at_raw(head, *raw[: sum(head.sizes)])
        errors = torch.full((1, 1, 1, 1), residual)
        assert head.loss(parameters, errors, errors > 0).item() == pytest.approx(loss, rel=1e-5)
        spreads = [part.item() for part in head.spreads(parameters)]
        assert spreads == pytest.approx([aleatoric, aleatoric / nu], rel=1e-5)


HEADS = {
    "student": heads.StudentHead,
    "gaussian": heads.GaussianHead,
    "amini": lambda shape: heads.AminiHead(shape, 0.01),
    "meinert": lambda shape: heads.MeinertHead(shape, 0.01, power=1),
    "eq12": lambda shape: heads.EvidentialGaussianHead(shape, 2),
}


@pytest.mark.parametrize(
    ("name", "dims"),
    [*((name, 1) for name in HEADS), ("student", 2), ("gaussian", 2), ("amini", 2)],
)
def test_extreme_parameters_stay_finite_in_float32(name, dims):
    head = HEADS[name](heads.Shape(1, 1, 1, dims))
    for width, *scalars, residual in itertools.product([-100, 0, 1e4], repeat=head.scalars + 2):
        parameters = at_raw(head, *[0] * dims, *(width * np.eye(dims)).ravel(), *scalars)
        head.zero_grad()
        mask = torch.ones(1, 1, 1, dims, dtype=bool)
        loss = head.loss(parameters, residual - parameters["gamma"], mask)
        loss.sum().backward()
        spreads = [part for part in head.spreads(parameters) if part is not None]
        for values in (loss, head.linear.bias.grad, *spreads):
            assert values.isfinite().all(), (width, scalars, residual)
        assert all((part.diagonal(0, -2, -1) > 0).all() for part in spreads)


def test_measured_evidence_is_the_bayesian_linear_posterior():
    rng = np.random.default_rng(0)
    features, precisions = rng.normal(size=(1, 40, 5)), rng.uniform(0.5, 2, (1, 40, 2))
    evidence, new = Evidence(heads.Shape(1, 5, 2, 1)), rng.normal(size=(1, 3, 5))
    evidence.measure([(torch.tensor(features), torch.tensor(precisions))])
    measured = evidence(torch.tensor(new).float(), torch.zeros(3), torch.ones(3, 2, 1, 1))
    for group in range(2):
        posterior = np.linalg.inv(np.eye(5) + features[0].T * precisions[0, :, group] @ features[0])
        expected = np.diag(new[0] @ posterior @ new[0].T)
        np.testing.assert_allclose(measured[:, group, 0, 0], expected, rtol=1e-4)
