"""A short fit of a small network, whose errors guide the choices for the real one."""

import numpy as np
import torch

from demur.arrays import Floats, Indices, Singles
from demur.manifest import Target
from demur.training.data.splitting import FIT, SKIP
from demur.training.fit.devices import repeatable
from demur.training.fit.driver import Driver
from demur.training.options import FitOptions
from demur.training.tasks.base import Recipe
from demur.training.tasks.encoded import EncodedTask

MEMBERS, WIDTH, BATCH, STEPS, MOST_ROWS = 2, 32, 256, 300, 20_000


class PilotTask(EncodedTask):
    def __init__(self, inputs: Singles, waved: int, standard: Floats) -> None:
        self.inputs, self.waved, self.standard = inputs, waved, standard
        self.targets = [Target(name="", center=0, scale=1)] * standard.shape[1]

    def recipe(self, rows: int, options: FitOptions) -> Recipe:
        return super().recipe(rows, options)._replace(batch=min(BATCH, rows), steps=STEPS)

    def errors(self, rows: Indices, groups: Indices, seed: int) -> tuple[Floats, Floats, Indices]:
        """Fits `rows`. Gives every row's residuals and widths, and the rows of the members' folds.

        A row of a fold is answered by the member that left it out.
        """
        roles = np.full(len(groups), SKIP, np.uint8)
        roles[np.random.default_rng(seed).permutation(rows)[:MOST_ROWS]] = FIT
        options = FitOptions(
            method="map-aleatoric", seed=seed, members=MEMBERS, width=WIDTH, device="cpu"
        )
        with repeatable(seed, self.most_threads):
            driver = Driver(self, roles, groups, options)
            driver.fit()
        network, left_out = driver.network, driver.validation_rows
        with torch.no_grad():
            parts = [
                network.read(network.trunk(self.batch(part)[0]))
                for part in self.parts(np.arange(len(groups)))
            ]
        member = np.argmin(driver.fitted_by, axis=0), np.arange(len(groups))
        location, width = (
            torch.cat([part[name] for part in parts], 1).flatten(2).double().numpy()[member]
            for name in ("gamma", "width")
        )
        return self.standard - location, width, left_out
