"""A short fit of a small network, whose errors guide the choices for the real one."""

import numpy as np

from demur.arrays import Floats, Indices, Singles
from demur.manifest import Target
from demur.training.data.splitting import FIT
from demur.training.fit.driver import Driver
from demur.training.options import FitOptions
from demur.training.tasks.base import Recipe
from demur.training.tasks.encoded import EncodedTask

MEMBERS, WIDTH, BATCH, STEPS = 2, 32, 256, 300


class PilotTask(EncodedTask):
    def __init__(self, inputs: Singles, waved: int, standard: Floats) -> None:
        self.inputs, self.waved, self.standard = inputs, waved, standard
        self.targets = [Target(name="", center=0, scale=1)] * standard.shape[1]

    def recipe(self, rows: int, options: FitOptions) -> Recipe:
        return super().recipe(rows, options)._replace(batch=min(BATCH, rows), steps=STEPS)

    def left_out(self, groups: Indices, seed: int) -> tuple[Indices, Floats, Floats]:
        """Fits, and gives some rows' residuals and widths from members that left them out."""
        options = FitOptions(method="map-aleatoric", seed=seed, members=MEMBERS, width=WIDTH)
        driver = Driver(self, np.full(len(groups), FIT, np.uint8), groups, options)
        driver.fit()
        residuals, noise, counted, _ = driver.validate(driver.network)
        widths = (residuals if noise is None else noise[..., 0]).sqrt()
        residual, width = (
            ((values * counted).sum(0) / counted.sum(0))[..., 0].double().cpu().numpy()
            for values in (residuals, widths)
        )
        return driver.validation_rows, residual, width
