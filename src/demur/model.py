"""A model file, loaded: the one path from rows to answers."""

import contextlib
import hashlib
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from demur.arrays import Floats, Singles
from demur.errors import DemurError
from demur.inputs.columns import Rows
from demur.io.files import PathLike, atomic_write, check_destination
from demur.manifest import Manifest, check_seal
from demur.options import Device, PerTarget
from demur.outputs.answers import Answerer
from demur.outputs.postprocess import Outputs
from demur.outputs.units import Units
from demur.policy import Limits, check_defer_or_error, limits_for
from demur.predictions import Predictions
from demur.query import Query, query_for
from demur.runtime.runner import HEAD_PREFIX, Runner
from demur.runtime.threads import in_parallel

# The graph's inputs can be a hundred times the size of the rows that they encode.
ENCODED_AT_ONCE = 8_000_000


class Graph:
    """A model's network without its calibration and policy."""

    def __init__(self, content: bytes, device: Device = "auto") -> None:
        self.runner = Runner(content)
        self.version = hashlib.sha256(content).hexdigest()[:8]
        self.manifest = self.runner.manifest
        self.input, self.layout = self.manifest.input, self.manifest.layout
        if self.runner.input_shapes != self.input.graph_shapes():
            raise DemurError("its manifest does not match its graph; copy or train it again")
        check_seal(content, self.runner.seal)
        self.runner.move_to(device)
        # They become keywords, which Python matches at once only if they are interned.
        self.output_names = list(map(sys.intern, self.runner.served))
        self._units = Units(self.manifest.targets)
        self.parts: list[str] = [p for p in ("aleatoric", "epistemic") if p in self.output_names]

    def describe(self, name: str) -> dict[str, Any]:
        return {"name": name, "version": self.version} | self.manifest.describe()

    def outputs(self, rows: Rows) -> Outputs:
        inputs, novel_cells, problems, context = self.input.encode(rows)
        arrays = self.runner.run(inputs, self.output_names)
        named: dict[str, Any] = dict(zip(self.output_names, arrays, strict=True))
        windows = self.layout.windows(rows.windows)
        return Outputs(
            **named,
            **context,
            novel_cells=novel_cells,
            problems=problems,
            layout=self.layout,
            windows=windows,
            inputs=inputs,
        ).anchored(self._units)


class Model:
    """A model file that is ready to answer. Get one from `demur.load` or `demur.train`.

    `name` is the file's stem, and `version` is the start of its SHA-256. `columns` and `targets`
    name its inputs and what it predicts. `manifest` has all that the file says about itself.
    Threads may share a model, and it can be pickled.
    """

    def __init__(self, content: bytes, name: str, device: Device = "auto") -> None:
        self.name, self._device_when_copied = name, "cpu" if device == "cpu" else "auto"
        self.graph = Graph(content, device)
        self.version = self.graph.version
        self.manifest: Manifest = self.graph.manifest
        calibration, policy = self.manifest.calibration, self.manifest.policy
        if calibration is None or policy is None or policy.status == "uncertified":
            raise DemurError("its policy was not certified; give it one with `demur calibrate`")
        self.calibration, self.policy = calibration, policy
        self.columns = self.graph.input.column_names()
        self.targets = [target.name for target in self.manifest.targets]
        names = self.graph.input.cause_names()
        self._answerer = Answerer(self.manifest.targets, calibration, policy, *names)
        width = sum(map(math.prod, self.graph.runner.input_shapes.values()))
        encoded = max(1, ENCODED_AT_ONCE // width)
        self._rows_at_once = min(
            self.graph.layout.rows_at_once, self._answerer.postprocessor.most_rows, encoded
        )
        # A file of format 1 holds only the two ends of its interval.
        self.has_quantiles = len(calibration.curve_levels) > 2

    def __repr__(self) -> str:
        return f"<demur.Model {self.name!r} {self.version}: {self.manifest.method}, {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the file. Where it is opened there may be no GPU, so CUDA becomes auto."""
        return Model, (self.graph.runner.content, self.name, self._device_when_copied)

    @property
    def device(self) -> str:
        """`"cuda"` if any batch runs on the GPU, and otherwise `"cpu"`."""
        return self.graph.runner.device

    def save(self, path: PathLike) -> None:
        """Writes the model as one ONNX file, which `demur.load` and `demur serve` read."""
        check_destination(path)
        with atomic_write(path) as file:
            file.write(self.graph.runner.content)

    def predict(
        self,
        rows: Any,
        *,
        level: float | None = None,
        quantiles: Sequence[float] | Floats | float | None = None,
        above: PerTarget | None = None,
        max_aleatoric: PerTarget | None = None,
        max_epistemic: PerTarget | None = None,
        max_uncertainty: PerTarget | None = None,
        on_invalid: Literal["defer", "error"] = "defer",
    ) -> Predictions:
        """Answers for a dict, a list of dicts or lists, an array, or a pandas or Polars frame.

        An image is a path, a file's bytes, a Pillow image or an array, alone or in a dict with
        a `box`.

        `level` sets the coverage of `lower` and `upper`. `quantiles` asks for the field of that
        name, and `above` for `probability_above`. None of these changes a decision.

        `max_aleatoric`, `max_epistemic` and `max_uncertainty` also defer any row whose noise,
        model uncertainty or total uncertainty is higher. Like `above`, each is one number or a
        dict by target. A row that cannot be read is deferred, unless `on_invalid` is "error".
        """
        check_defer_or_error("on_invalid", on_invalid)
        limits = self.limits(max_aleatoric, max_epistemic, max_uncertainty)
        query = self.query(level, quantiles, above)
        result = self.answer(self.read(rows), query is not None).queried(query)
        result.release_buffer()
        if on_invalid == "error" and result.details:
            row = min(result.details)
            raise DemurError(f"instance {row}: {result.details[row]}")
        return result.tightened(limits).indexed_like(rows)

    def limits(
        self, aleatoric: PerTarget | None, epistemic: PerTarget | None, total: PerTarget | None
    ) -> Limits:
        """A caller's own limits, checked against this model."""
        asked = {"max_aleatoric": aleatoric, "max_epistemic": epistemic, "max_uncertainty": total}
        return limits_for(self.targets, self.graph.parts, **asked)

    def query(self, level: Any, quantiles: Any, above: Any) -> Query | None:
        """What a caller asks of the distribution, checked against this model."""
        query = query_for(self.targets, level, quantiles, above)
        if query is None or self.has_quantiles:
            return query
        if query != Query(self.calibration.level, None, None):
            raise DemurError(
                f"this model file holds only its {self.calibration.level * 100:g}% interval; "
                "run `demur calibrate` on it to ask for another level, quantiles or above"
            )
        return None

    @np.errstate(all="ignore")
    def answer(self, rows: Rows, keep_distribution: bool = False) -> Predictions:
        """`Predictions.queried` needs the distribution."""
        if (count := len(rows.values)) > (step := self._rows_at_once):

            def part(at: int) -> Predictions:
                return self.answer(rows.between(at, at + step), keep_distribution)

            return Predictions.join(in_parallel(part, range(0, count, step)))
        result = self._answerer.answer(self.graph.outputs(rows))
        result.version = self.version
        if not keep_distribution:
            result.distribution = None
        return result

    @np.errstate(all="ignore")
    def head(self, rows: Any) -> dict[str, Singles]:
        """The head's parameters, such as gamma, nu, alpha and beta, before calibration.

        Each is [rows, members, any sites, groups, ...], in the graph's standardised units.
        """
        inputs, _, problems, _ = self.graph.input.encode(self.read(rows))
        if problems:
            raise DemurError(problems[min(problems)].at(f"instance {min(problems)}"))
        names = [name for name in self.graph.runner.outputs if name.startswith(HEAD_PREFIX)]
        arrays = zip(names, self.graph.runner.run(inputs, names), strict=True)
        return {name.removeprefix(HEAD_PREFIX): array.swapaxes(0, 1) for name, array in arrays}

    def read(self, rows: Any) -> Rows:
        return self.graph.input.read(rows)


def load(path: PathLike, device: Device = "auto") -> Model:
    """Opens a model file that demur wrote. `device` is "auto", "cpu" or "cuda"."""
    with _loading(path):
        return Model(Path(path).read_bytes(), Path(path).stem, device)


def open_graph(path: PathLike, device: Device) -> Graph:
    """Opens a model file whether or not its policy was certified."""
    with _loading(path):
        return Graph(Path(path).read_bytes(), device)


@contextlib.contextmanager
def _loading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (DemurError, OSError) as error:
        raise DemurError(f"cannot load {path}: {getattr(error, 'strerror', error)}") from error
