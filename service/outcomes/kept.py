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


read_numbers, _encode = msgspec.json.Decoder(Numbers).decode, msgspec.json.Encoder().encode


class KeptNumbers:
    """Of one batch. Its arrays are gathered only if some row is kept."""

    def __init__(
        self,
        unadjusted: Predictions,
        served: Predictions,
        windows: Floats | None,
        aims: list[float] | None,
    ) -> None:
        self._unadjusted, self._served, self._aims = unadjusted, served, aims
        self._windows = served.layout.windows(windows)
        self._is_always_kept = served.layout.is_always_kept
        self._arrays: Floats | None = None
        self._scores: list[float] | None = None

    def of(self, row: int, has_case: bool) -> msgspec.Raw | None:
        """As JSON, which takes less memory and is no work for the garbage collector."""
        if not (has_case or self._is_always_kept):
            return None
        if self._arrays is None:
            self._arrays = self._gather()
        arrays = self._arrays[row].tolist()
        score = None if self._scores is None else self._scores[row]
        window = None if self._windows is None else self._windows[row].tolist()
        unadjusted = None if self._aims is None else [arrays.pop(3), arrays.pop()]
        return msgspec.Raw(_encode(Numbers(arrays, score, unadjusted, self._aims, window)))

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
