"""The alarm is read after every outcome of simulated streams."""

import numpy as np

from demur.service.outcomes.alarm import is_refuted


def share_refuted(streams, rate):
    return np.mean([is_refuted(misses[:, None], rate) for misses in streams])


def test_streams_that_only_just_keep_the_promise_rarely_raise_it():
    assert share_refuted(np.random.default_rng(0).random((200, 10_000)) < 0.05, 0.05) <= 4 / 200


def test_six_times_the_risk_raises_it_within_100_outcomes_however_long_it_was_sound():
    chances = np.r_[np.full(1_900, 0.02), np.full(100, 0.3)]
    assert share_refuted(np.random.default_rng(1).random((200, 2_000)) < chances, 0.05) >= 0.98


def test_one_target_is_enough_and_unknown_values_are_no_evidence():
    misses = np.zeros((200, 3))
    misses[:, 0], misses[::2, 1] = np.nan, 1
    assert is_refuted(misses, 0.1) and not is_refuted(misses[:, ::2], 0.1)
