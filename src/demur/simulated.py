"""A simulated table with known noise, for the demo, the docs and the tests."""

import numpy as np
import polars as pl

GRAVITY = 9.81
REACTION_SECONDS = 0.8
# For each surface: how often it occurs, its friction, and how much that varies between stops.
SURFACES = {"dry": (0.55, 0.8, 0.02), "wet": (0.35, 0.55, 0.05), "snow": (0.1, 0.3, 0.1)}


def braking(rows: int = 3_000, seed: int = 0) -> pl.DataFrame:
    """Stopping distances, v t + v^2 / (2 g (friction + slope)), with Gaussian noise.

    `noise_m` is that noise's true standard deviation: drop it before training.
    """
    rng = np.random.default_rng(seed)
    shares, frictions, scatters = np.array(list(SURFACES.values())).T
    surface = rng.choice(len(SURFACES), rows, p=shares)
    speed = rng.uniform(20, 130, rows).round(1)
    slope = rng.normal(0, 3, rows).clip(-9, 9).round(1)
    tread = rng.uniform(1.6, 8, rows).round(1)
    friction = frictions[surface] * (1 - 0.02 * (surface > 0) * (8 - tread))
    skid = (speed / 3.6) ** 2 / (2 * GRAVITY * (friction + slope / 100))
    noise = 0.3 + scatters[surface] * skid
    distance = speed / 3.6 * REACTION_SECONDS + skid + rng.normal(0, noise)
    return pl.DataFrame(
        {
            "speed_kmh": speed,
            "slope_percent": slope,
            "surface": np.array(list(SURFACES))[surface],
            "tread_mm": np.where(rng.random(rows) < 0.03, np.nan, tread),
            "distance_m": distance.round(2),
            "noise_m": noise,
        },
        nan_to_null=True,
    )
