"""The numbers of an answer that are kept until its outcome comes."""

import msgspec
import numpy as np

from demur.arrays import Floats
from demur.policy import ACCEPTED
from demur.predictions import Predictions


class Numbers(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """It is stored as JSON. The inner lists run over sites, and then targets."""

    served: list[list[float | None]]
    """The prediction, and the lower and upper ends."""
    score: float | None = None
    """If a tolerance policy accepted it, before any adjustment."""
    unadjusted: list[list[float | None]] | None = None
    aims: list[float] | None = None
    """If it was adjusted: the model's own two ends, and `Adjustment.aims`."""
    window: list[float] | None = None


read_numbers = msgspec.json.Decoder(Numbers).decode


class KeptNumbers:
    """Of one batch. Its arrays are gathered only if some row is kept."""

    __slots__ = ("_aims", "_arrays", "_scores", "_served", "_unadjusted", "_windows")

    def __init__(
        self,
        unadjusted: Predictions,
        served: Predictions,
        windows: Floats | None,
        aims: list[float] | None,
    ) -> None:
        self._unadjusted, self._served, self._aims = unadjusted, served, aims
        self._windows = served.layout.windows(windows)
        self._arrays: Floats | None = None
        self._scores: list[float] | None = None

    def of(self, row: int, has_case: bool) -> Numbers | None:
        if not (has_case or self._served.layout.is_always_kept):
            return None
        if self._arrays is None:
            self._arrays = self._gather()
        arrays = self._arrays[row].tolist()
        score = None if self._scores is None else self._scores[row]
        window = None if self._windows is None else self._windows[row].tolist()
        return Numbers(arrays[:3], score, arrays[3:] or None, self._aims, window)

    def _gather(self) -> Floats:
        served, unadjusted = self._served, self._unadjusted
        if unadjusted.scores is not None:
            scores = np.where(unadjusted.codes == ACCEPTED, unadjusted.scores.max(axis=1), np.nan)
            self._scores = scores.tolist()
        fields = [served.prediction, served.lower, served.upper]
        fields += [] if served is unadjusted else [unadjusted.lower, unadjusted.upper]
        shape = len(fields), len(served), -1
        sampled = np.reshape(fields, (*shape, len(served.targets)))[:, :, :: served.layout.stride]
        return sampled.reshape(shape).swapaxes(0, 1)
