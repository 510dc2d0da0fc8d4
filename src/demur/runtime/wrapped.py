"""Runs someone else's ONNX graph, as it is, in a session of its own.

Merged into demur's graph, it would have to be converted to one opset, and a row that it refuses
would fail its whole batch.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from demur.arrays import Floats, Indices
from demur.errors import DemurError, one_line
from demur.runtime import devices

ROWS_AT_ONCE = 1_024


class WrappedGraph:
    def __init__(self, content: bytes, outputs: Sequence[str], batch: int | None) -> None:
        """`batch` is the number of rows that the graph takes, if it takes only one."""
        try:
            self._session = devices.cpu_session(content)
        except Exception as error:
            raise DemurError(f"ONNX Runtime cannot open it: {one_line(error)}") from error
        self._outputs, self._batch = list(outputs), batch

    def run(
        self, tensors: Mapping[str, np.ndarray], rows: Indices, predictions: Floats
    ) -> dict[int, str]:
        """Fills these rows of `predictions`, and says why for each that the graph refuses."""
        step, refused = self._batch or ROWS_AT_ONCE, {}
        parts = [rows[at : at + step] for at in range(0, len(rows), step)]
        while parts:
            part = parts.pop()
            taken = np.resize(part, self._batch or len(part))
            try:
                outputs = self._session.run(
                    self._outputs, {n: t[taken] for n, t in tensors.items()}
                )
            except Exception as error:
                if len(part) == 1:
                    refused[int(part[0])] = one_line(str(error).rpartition("Status Message:")[2])
                else:
                    parts += np.array_split(part, 2)
                continue
            if (count := sum(output.size for output in outputs)) != len(taken) * predictions.shape[
                1
            ]:
                raise DemurError(
                    f"it gives {count / len(taken):g} numbers for a row, and there are "
                    f"{predictions.shape[1]} targets; name them with --target, or choose "
                    "outputs with --prediction"
                )
            predictions[part] = np.hstack([o.reshape(len(taken), -1) for o in outputs])[: len(part)]
        return refused
