"""A pipeline that predicts a day's cases, and learns their real values later."""

from typing import NamedTuple

import numpy as np

import demur
from demur.simulated import braking
from tests.helpers import call

TOLERANCE, RISK = 6, 0.05


class Day(NamedTuple):
    rows: object
    result: demur.Predictions
    truth: np.ndarray
    labels: dict

    @property
    def covered(self):
        return (self.result.lower <= self.truth) & (self.truth <= self.result.upper)

    @property
    def errors(self):
        return np.abs(self.result.prediction - self.truth)


def day(client, seed, count=400, factor=1.0):
    rows, keys = braking(count, seed=seed), [f"{seed}-{at}" for at in range(count)]
    truth = rows["distance_m"].to_numpy() * factor
    result = client.predict(rows, keys=keys, idempotency_key=str(seed))
    return Day(rows, result, truth, dict(zip(keys, truth.tolist(), strict=True)))


def monitor(server, model="braking"):
    return call(server, f"/v1/models/{model}").json()["outcomes"]
