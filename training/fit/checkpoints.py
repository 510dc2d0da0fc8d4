"""The state of an unfinished fit, kept beside the model file that it will become."""

import glob
import hashlib
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import demur
from demur.errors import DemurError
from demur.io.files import PathLike, atomic_write
from demur.training.fit import distributed

SECONDS_BETWEEN = 30.0
State = dict[str, Any]


class Checkpoint:
    """Its name has a hash of the data and the options, so another run cannot take or spoil it."""

    def __init__(self, out: PathLike, run: object, say: Callable[[str], None]) -> None:
        key = hashlib.sha256(repr((demur.__version__, run)).encode()).hexdigest()[:8]
        self._out, self._say = out, say
        self.path = Path(f"{out}.{key}.checkpoint")
        self._saved, self._has_failed = time.monotonic(), False

    def load(self) -> State | None:
        state = None
        if distributed.rank() == 0 and self.path.exists():
            try:
                state = torch.load(self.path, map_location="cpu", weights_only=True)
            except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
                raise DemurError(f"{self.path} is damaged; delete it to start again") from error
            self._say(f"Resuming from step {state['progress']['step']:,} of {self.path}.")
        elif others := glob.glob(f"{glob.escape(str(self._out))}.*.checkpoint"):
            self._say(f"Starting afresh: {others[0]} is from other data or options.")
        return distributed.broadcast(state)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved > SECONDS_BETWEEN

    def save(self, state: State) -> None:
        if distributed.rank() == 0:
            try:
                with atomic_write(self.path) as file:
                    torch.save(state, file)
            except (OSError, RuntimeError) as error:
                # torch turns a failed write into a RuntimeError.
                cause = error if isinstance(error, OSError) else error.__context__
                why = getattr(cause, "strerror", None) or error
                if not self._has_failed:
                    self._say(f"Cannot write {self.path}: {why}. The fit goes on without it.")
                self._has_failed = True
        self._saved = time.monotonic()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
