"""Predictions from a table that is too small to hold rows out of. It cannot be served."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from demur.arrays import Floats
from demur.errors import DemurError
from demur.inputs.base import GRAPH_INPUT
from demur.io.tables.options import ReadOptions
from demur.outputs.units import Units
from demur.training.data.labelled import read_for_training
from demur.training.data.loader import LoadedTable
from demur.training.data.splitting import FIT
from demur.training.fit.devices import repeatable
from demur.training.fit.driver import Driver
from demur.training.options import FitOptions, TrainOptions
from demur.training.tasks.table import TableTask


class Uncalibrated:
    """The usual network, fitted to every row."""

    def __init__(self, options: TrainOptions) -> None:
        if options.prediction or options.tolerance:
            raise DemurError("there are too few rows to hold any out; add rows")
        loaded = LoadedTable(options.data, options.only(ReadOptions), lambda text: None)
        task = TableTask(read_for_training(loaded, [], options))
        fitting = replace(options.only(FitOptions), device="cpu")
        rows = np.arange(len(task))
        with repeatable(fitting.seed, task.most_threads):
            task.prepare(rows, rows, fitting)
            driver = Driver(task, np.full(len(rows), FIT, np.uint8), rows, fitting)
            driver.fit()
        # In float32, a row's prediction would depend on its batch in the last digit.
        self._network = driver.network.double()
        self._input, self._units = task.input, Units(task.targets)

    @torch.no_grad()
    def predict(self, given: Any) -> Floats:
        inputs, _, problems, _ = self._input.encode(self._input.read(given))
        if problems:
            raise DemurError(problems[min(problems)].at(f"instance {min(problems)}"))
        location = self._network(torch.from_numpy(inputs[GRAPH_INPUT]).double())["location"]
        return self._units.restore(location.numpy())
