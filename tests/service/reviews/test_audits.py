"""The bounds on a share of audits, against SciPy's Wilson interval."""

import pytest
from scipy.stats import binomtest

from demur.service.reviews.audits import Bounded, share_bounds


def wilson(hits, count):
    return binomtest(hits, count).proportion_ci(0.95, method="wilsoncc")


@pytest.mark.parametrize("unanswered", [0, 1, 40])
@pytest.mark.parametrize(("hits", "count"), [(0, 1), (1, 1), (0, 20), (1, 29), (81, 263), (50, 50)])
def test_unanswered_audits_count_as_misses_below_and_hits_above(hits, count, unanswered):
    found = share_bounds([1] * hits + [0] * (count - hits) + [None], unanswered)
    total = count + unanswered
    assert found.estimate == hits / count
    assert found.lower == pytest.approx(wilson(hits, total).low, abs=1e-4)
    assert found.upper == pytest.approx(wilson(hits + unanswered, total).high, abs=1e-4)


def test_without_a_label_nothing_is_claimed():
    assert share_bounds([None], 0) == Bounded(None, None, None)
    assert share_bounds([], 12) == Bounded(None, pytest.approx(0), pytest.approx(1))
