"""The promises, tested as statistics on simulated outputs. Nothing is trained."""

import numpy as np
import pytest
from scipy import stats

from demur import DemurError
from demur.manifest import Target
from demur.outputs.answers import Answerer
from demur.outputs.postprocess import Outputs, Postprocessor
from demur.training.calibration.certificate import rows_for_risk
from demur.training.calibration.conformal import ellipse_radii, fit_calibration
from demur.training.calibration.few_groups import few_groups
from demur.training.calibration.thresholds import PolicyFitter
from demur.training.data import splitting
from demur.training.options import PolicyOptions

DRAWS = 200
TARGETS = [Target(name="y", center=0, scale=1)]
# The model's claimed noise, for each of many equally likely instances.
CLAIMED = np.exp(np.linspace(np.log(0.1), np.log(2), 4_000))


def outputs_for(claimed, rng):
    variance = np.square(claimed, dtype=np.float32)[:, None]
    novelty = rng.random(len(claimed)).astype(np.float32)
    return Outputs(np.zeros_like(variance), novelty, 0.8 * variance, 0.2 * variance)


def fitted(seed, rows, true_noise, level=0.9, **policy):
    rng = np.random.default_rng(seed)
    claimed = rng.choice(CLAIMED, rows)
    outputs, truth = outputs_for(claimed, rng), rng.normal(0, true_noise(claimed))[:, None]
    roles, *_ = splitting.split_for_calibration(rows, level, None, rng)
    calibrated = fit_calibration(TARGETS, outputs, truth, roles, level)
    outcome = PolicyFitter(TARGETS, outputs, truth, roles, calibrated).fit(PolicyOptions(**policy))
    answers = Answerer(TARGETS, calibrated.final, outcome.policy).answer(outputs_for(CLAIMED, rng))
    return answers, outcome, np.count_nonzero(roles >= splitting.CERTIFY)


@pytest.mark.parametrize(("rows", "level"), [(20, 0.9), (120, 0.9), (120, 0.5), (800, 0.99)])
def test_coverage_matches_theory_from_both_sides(rows, level):
    def true_noise(claimed):
        return 3 * np.sqrt(claimed)

    coverages = []
    for seed in range(DRAWS):
        answers, _, count = fitted(seed, rows, true_noise, level)
        coverages.append(np.mean(2 * stats.norm.cdf(answers.upper / true_noise(CLAIMED)) - 1))
    rank = np.ceil((count + 1) * level)
    theory = stats.beta(rank, count + 1 - rank)
    assert abs(np.mean(coverages) - theory.mean()) < 3.5 * theory.std() / np.sqrt(DRAWS)
    assert stats.kstest(coverages, theory.cdf).pvalue > 0.001


@pytest.mark.parametrize("differ", [0, 0.3])
def test_a_few_groups_get_a_margin_only_as_far_as_they_differ(differ):
    coverages, keys = {True: [], False: []}, np.repeat(np.arange(6.0), 150)
    new_groups = np.exp(differ * stats.norm.ppf(np.linspace(0.005, 0.995, 100)))
    for rng in map(np.random.default_rng, range(50)):
        noise = np.exp(rng.normal(0, differ, 6)).repeat(150)
        outputs, truth = outputs_for(np.ones(900), rng), rng.normal(0, noise)[:, None]
        groups = splitting.Groups("subject", keys, tuple("abcdef"), few=True)
        roles, folds, *_ = splitting.split_for_calibration(900, 0.9, groups, rng)
        for has_margin, found in coverages.items():
            outputs.group = few_groups(roles, folds) if has_margin else None
            calibration = fit_calibration(TARGETS, outputs, truth, roles, 0.9).final
            upper = Postprocessor(TARGETS, calibration).estimate(outputs).upper[0]
            found.append(np.mean(2 * stats.norm.cdf(upper / new_groups) - 1))
    assert np.mean(coverages[True]) < (0.96 if differ else 0.93)
    assert np.mean(np.less(coverages[True], 0.88)) <= 0.1
    assert not differ or np.mean(np.less(coverages[False], 0.88)) > 0.15
    assert few_groups(*splitting.split_for_calibration(12, 0.5, None, rng)[:2]) is None


@pytest.mark.parametrize(("rows", "budget"), [(60, 0.1), (600, 0.1), (600, 0.3), (2_000, 0.005)])
def test_the_budget_is_the_share_deferred_for_all_reasons(rows, budget):
    shares = [
        fitted(seed, rows, lambda claimed: claimed, review_budget=budget)[0].defer.mean()
        for seed in range(DRAWS)
    ]
    assert np.mean(shares) == pytest.approx(budget, rel=0.12)


def certificates(true_noise, rows=4_000):
    """For each draw: the true risk among accepted instances, and their share. Tolerance 1."""
    chances = 2 * stats.norm.sf(1 / true_noise(CLAIMED))
    for seed in range(DRAWS):
        answers, outcome, _ = fitted(seed, rows, true_noise, tolerance=1, risk=0.05)
        accepted = ~answers.defer
        yield (0, 0) if outcome.refusal else (chances[accepted].mean(), accepted.mean())


@pytest.mark.parametrize("overconfidence", [1, 2])
def test_a_certificate_is_rarely_false_and_accepts_nearly_all_it_could(overconfidence):
    risks, shares = np.array(list(certificates(lambda claimed: overconfidence * claimed))).T
    running_risk = np.cumsum(2 * stats.norm.sf(1 / (overconfidence * CLAIMED)))
    certifiable = np.mean(running_risk / np.arange(1, len(CLAIMED) + 1) <= 0.05)
    assert np.count_nonzero(risks > 0.05) <= 18
    assert shares.mean() > 0.9 * certifiable


def test_a_risk_just_over_the_limit_everywhere_is_rarely_certified():
    noise = 1 / stats.norm.isf(0.052 / 2)
    risks = [risk for risk, _ in certificates(lambda claimed: np.full_like(claimed, noise))]
    assert np.count_nonzero(risks) <= 18


@pytest.mark.parametrize(("risk", "needed"), [(0.1, 29), (0.05, 59), (0.01, 299)])
def test_too_few_rows_for_the_risk_are_refused_with_the_number(risk, needed):
    assert rows_for_risk(risk) == needed
    _, outcome, _ = fitted(0, needed, lambda claimed: claimed, tolerance=1e3, risk=risk)
    assert f"at least {needed} accepted" in outcome.refusal
    _, outcome, _ = fitted(0, 2 * needed, lambda claimed: claimed, tolerance=1e3, risk=risk)
    assert outcome.policy.status == "certified"


def test_an_impossible_tolerance_is_refused_with_what_is_possible():
    _, outcome, _ = fitted(0, 2_000, lambda claimed: claimed, tolerance=0.01)
    assert outcome.policy.status == "uncertified"
    assert "support about" in outcome.refusal


def test_too_few_rows_for_the_level_are_refused_with_the_number():
    with pytest.raises(DemurError, match="99% intervals take at least 105"):
        fitted(0, 104, lambda claimed: claimed, level=0.99)


def test_intervals_nest_as_the_level_rises():
    uppers = [
        fitted(0, 1_000, lambda claimed: claimed, level)[0].upper for level in (0.5, 0.9, 0.99)
    ]
    assert (np.diff(uppers, axis=0) > 0).all()


def test_ellipses_get_their_own_quantile():
    rng, covariance = np.random.default_rng(0), np.array([[1, 0.3], [0.3, 1]], np.float32)
    targets = [*TARGETS, Target(name="z", center=0, scale=1)]

    def draw(rows):
        half = np.broadcast_to(covariance / 2, (rows, 2, 2))
        outputs = Outputs(np.zeros((rows, 2), np.float32), np.ones(rows, np.float32), half, half)
        return outputs, rng.multivariate_normal([0, 0], covariance, rows)

    roles, *_ = splitting.split_for_calibration(4_000, 0.9, None, rng)
    calibration = fit_calibration(targets, *draw(4_000), roles, 0.9).final
    outputs, truth = draw(20_000)
    radii = ellipse_radii(outputs, truth, calibration)
    assert np.mean(radii <= calibration.ellipse_quantile) == pytest.approx(0.9, abs=0.02)
    assert np.mean(radii <= calibration.quantile[0]) == pytest.approx(0.74, abs=0.03)
    assert (Postprocessor(targets, calibration).estimate(outputs).novelty == 0).all()


def test_groups_stay_whole_and_give_one_trial_each():
    rng = np.random.default_rng(0)
    keys = rng.integers(100, size=3_000).astype(float)
    roles, *_ = splitting.split_for_training(
        3_000, 0.9, False, splitting.Groups("g", keys, ()), rng
    )
    for key in np.unique(keys):
        own = roles[keys == key]
        assert len(set(np.minimum(own, splitting.CERTIFY))) == 1
        assert np.count_nonzero(own == splitting.TRIAL) == (own[0] >= splitting.CERTIFY)


def test_dates_hold_out_the_latest_rows():
    rng = np.random.default_rng(0)
    days = rng.integers(300, size=3_000).astype(float)
    roles, *_ = splitting.split_for_training(
        3_000, 0.9, False, splitting.Groups("d", days, None), rng
    )
    fit, tune, certify = (days[np.minimum(roles, splitting.CERTIFY) == role] for role in range(3))
    assert fit.max() < tune.min() <= tune.max() < certify.min()
