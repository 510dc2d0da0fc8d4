"""Small arrays of numbers with no module: fitted as a table's columns, and sent as a tensor."""

from typing import Any

import numpy as np

from demur.arrays import Indices
from demur.inputs.columns import Column, NumberColumn
from demur.manifest import Target
from demur.models.network import Network
from demur.training.data.labelled import Labelled
from demur.training.tasks.module import DatasetTask
from demur.training.tasks.table import TableTask


class ArrayTask(TableTask):
    def __init__(
        self, dataset: DatasetTask, columns: list[Column], targets: list[Target] | None = None
    ) -> None:
        """`columns` and `targets` are an existing model's."""
        self._tensor, (read, truth) = dataset.input, dataset.read(dataset.numbers)
        values = read.values.reshape(len(truth), -1).astype(np.float64)
        # Padded, because the encoder orders columns by name.
        names = (f"input_{at:0{len(str(values.shape[1]))}}" for at in range(values.shape[1]))
        columns = columns or [NumberColumn(name=name) for name in names]
        named = [NumberColumn(name=name) for name in dataset.target_names]
        rest = dataset.numbers, dataset.grouped_by, dataset.fit_only
        super().__init__(Labelled(dataset.label, columns, values, named, truth, *rest), targets)

    def described(self, network: Network, rows: Indices) -> dict[str, Any]:
        table = (described := super().described(network, rows))["input"]
        changes = {"table": table, "typical": tuple(table.example.values())}
        return described | {"input": self._tensor.model_copy(update=changes)}
