"""The user's own ONNX model: which columns it reads, and the table with its predictions added."""

import base64
import copy
import hashlib
import math
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import polars as pl

from demur.errors import DemurError, errors_at, listed, one_line, quoted
from demur.inputs.base import Input
from demur.inputs.columns import CategoryColumn, Column, NumberColumn, Rows, name_key
from demur.inputs.onnx import TEXT, Feed, OnnxInput, WrappedModel, of_frame, with_texts
from demur.io.tables.options import ReadOptions
from demur.manifest import METADATA_KEY
from demur.training.data import column_types
from demur.training.data.labelled import column_roles, read_for_training
from demur.training.data.loader import LoadedTable, Say, load_with_corrections
from demur.training.export import strip_notes
from demur.training.options import ColumnOptions, TrainingOptions
from demur.training.tasks.given_errors import worse_than_a_constant
from demur.training.tasks.table import TableTask

# One ONNX file holds at most 2 GB, and the wrapped one is stored in it as text.
LARGEST_FILE = 1 << 30
PROBED_ROWS = 3


class Declared(NamedTuple):
    """A tensor, as the graph declares it. A size that it leaves open is None."""

    name: str
    dtype: np.dtype
    shape: list[int | None]

    @property
    def width(self) -> int | None:
        return None if None in self.shape[1:] else math.prod(filter(None, self.shape[1:]))


def is_onnx(model: object) -> bool:
    return isinstance(model, str | os.PathLike | bytes | onnx.ModelProto)


def version_of(model: Any) -> str:
    """The start of its file's SHA-256, as a demur model's version is."""
    if isinstance(model, str | os.PathLike):
        model = Path(model).read_bytes()
    content = model if isinstance(model, bytes) else model.SerializeToString()
    return hashlib.sha256(content).hexdigest()[:8]


class OnnxTask(TableTask):
    def __init__(self, model: Any, data: Any, asked: TrainingOptions, say: Say) -> None:
        """`model` is a path, a file's bytes or a ModelProto."""
        asked.refuse_module_options(False, False)
        asked.refuse_image_options(has_module=False)
        loaded, more = load_with_corrections(data, asked.more, asked.only(ReadOptions), say)
        targets, ignored, categorical, numeric, split_by = column_roles(
            loaded, replace(asked, prediction=())
        )
        if not asked.target:
            loaded.say(f"Predicting the last column, {listed(targets)}; --target names another.")
        frame, beside = loaded.batch.frame, {*targets, *ignored, *loaded.dates}
        self._order = loaded.table.names
        with errors_at(model if isinstance(model, str | os.PathLike) else "the ONNX model"):
            model = _load(model)
            self._looks_up = any(node.op_type == "Gather" for node in model.graph.node)
            self._wrapped = _bound(model, loaded, targets, beside, split_by, asked)
            fed = {name: feed for feed in self._wrapped.feeds for name in feed.columns}
            if dates := [name for name in loaded.dates if name.strip() in fed]:
                raise DemurError(f"it reads {listed(dates)} as it is, so --date cannot apply")
            names = [name for name in loaded.table.names if name.strip() in fed]
            texts = [name for name in names if fed[name.strip()].dtype == TEXT]
            loaded.exact = set(texts)
            self._drafts = [_draft(loaded, name, name in texts) for name in names]
            given = _free_names(targets, loaded.table.names)
            for table in (loaded, *more):
                add_predictions(table, self._wrapped, self._drafts, given)
        for feed in self._wrapped.feeds:
            if len(feed.columns) > 1:
                loaded.say(f"The input {quoted(feed.name)} takes {listed(feed.columns, 50)}.")
        named = {*names, *beside, *split_by, *categorical, *numeric}
        if unread := [name for name in self._order if name not in named]:
            loaded.say(f"Left out {listed(unread)}, which your model does not read.")
        free_text = [name for name in texts if 2 * frame[name].n_unique() > len(frame)]
        numbers = [n for n in names if n not in (*texts, *categorical, *ignored, *split_by)]
        roles: dict[str, Any] = {"target": targets, "prediction": given}
        roles |= {"ignore": [*ignored, *unread, *free_text], "numeric": [*numeric, *numbers]}
        roles["categorical"] = [*categorical, *texts]
        super().__init__(read_for_training(loaded, more, replace(asked, **roles)))
        self._examples = {
            d.name: _example(d, frame[name]) for d, name in zip(self._drafts, names, strict=True)
        }

    def summary(self) -> str:
        predictions = np.asarray(self.table.predictions)
        return super().summary() + worse_than_a_constant(predictions, self.table.targets)

    def served_input(self) -> Input:
        known = {column.name: column for column in self.input.columns}
        for feed in self._wrapped.feeds:
            if self._looks_up and np.dtype(feed.dtype).kind == "i":
                # An id is not like its neighbours, and ONNX reads -1 as an embedding's last row.
                ids = (known[name] for name in feed.columns if name in known)
                known |= {
                    c.name: c.model_copy(update={"margin": 0}) for c in ids if c.kind == "number"
                }
        predictions = [known.pop(name) for name in self.input.given]
        unused = {draft.name: draft for draft in self._drafts if draft.name not in known}
        columns = [
            (known | unused)[name] for name in map(str.strip, self._order) if name in known | unused
        ]
        example = self._examples | self.input.example
        return OnnxInput(
            columns=columns,
            example={column.name: example[column.name] for column in columns},
            wrapped=self._wrapped,
            predictions=[column for column in predictions if isinstance(column, NumberColumn)],
            unused=tuple(unused),
        )


def add_predictions(
    loaded: LoadedTable, wrapped: WrappedModel, columns: Sequence[Column], names: Sequence[str]
) -> None:
    """Gives the table a column of each of these names."""
    quiet = copy.copy(loaded)
    quiet.say = lambda text: None
    values, frame = quiet.read(columns, targets=0)[0], loaded.batch.frame
    rows = with_texts(columns, Rows(values), of_frame(columns, frame))
    predictions, problems = wrapped.predict(columns, rows)
    if problems:
        first = problems[min(problems)].at(loaded.table.place(loaded.batch, min(problems)))
        if len(problems) == len(frame):
            raise DemurError(f"no row gets a prediction; {first}")
        loaded.say(f"Your model gives no prediction for {len(problems):,} rows, such as {first}")
    for row in np.flatnonzero(~np.isnan(predictions[:, 0]))[:PROBED_ROWS].tolist():
        alone = wrapped.predict(columns, rows.between(row, row + 1))[0]
        if not np.allclose(alone, predictions[row], 1e-3, 1e-3 * np.nanstd(predictions)):
            raise DemurError(
                "its prediction for a row depends on the batch or on chance; export it in eval mode"
            )
    stale = [name for name in frame.columns if name_key(name) in map(name_key, names)]
    added = map(pl.Series, names, predictions.T)
    loaded.batch.frame = frame.drop(stale).with_columns(added)
    loaded.table.names = [*(name for name in loaded.table.names if name not in stale), *names]


def _load(model: Any) -> onnx.ModelProto:
    """A copy, with any weights that are in files beside it."""
    try:
        if isinstance(model, str | os.PathLike):
            loaded = onnx.load(os.fspath(model), "protobuf")
        else:
            loaded = onnx.load_from_string(
                model if isinstance(model, bytes) else model.SerializeToString()
            )
    except OSError as error:
        raise DemurError(str(error.strerror)) from error
    except onnx.checker.ValidationError as error:
        raise DemurError(f"its weights cannot be read: {one_line(error)}") from error
    except Exception as error:
        raise DemurError(
            "it is not an ONNX file; export the model as one, or add its predictions to the "
            "table and use `demur train --prediction`"
        ) from error
    if any(entry.key == METADATA_KEY for entry in loaded.metadata_props):
        raise DemurError("demur wrote it, so it has uncertainty already; use `demur calibrate`")
    strip_notes(loaded.graph)
    return loaded


def _bound(
    model: onnx.ModelProto,
    loaded: LoadedTable,
    targets: Sequence[str],
    beside: set[str],
    split_by: Sequence[str],
    asked: ColumnOptions,
) -> WrappedModel:
    """An input takes the column of its name. The others take the remaining columns in order."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [_declared(value) for value in model.graph.input if value.name not in weights]
    if not inputs:
        raise DemurError("it has no inputs")
    present = [name for name in loaded.table.names if name not in targets]
    spelt = {_letters(name): name for name in present} | {name.strip(): name for name in present}
    named = {t.name: spelt.get(t.name) or spelt.get(_letters(t.name)) for t in inputs}
    taken = {t.name: [name] for t in inputs if t.width == 1 and (name := named[t.name])}
    rest = [tensor for tensor in inputs if tensor.name not in taken]
    free = [name for name in present if name not in beside and [name] not in taken.values()]
    if sum(tensor.width or 0 for tensor in rest) != len(free):
        # The column that names the groups is an input only if there is a place for it.
        free = [name for name in free if name not in split_by]
    if (
        len(inputs) > 1
        and (absent := [t.name for t in rest if t.width == 1])
        and len(absent) == len(rest)
    ):
        raise DemurError(f"{loaded.table.label} has no column {listed(absent)}, which it needs")
    if rest and (wanted := sum(tensor.width or len(free) for tensor in rest)) != len(free):
        raise DemurError(
            f"it takes {wanted} values in {listed(tensor.name for tensor in rest)}, and "
            f"{loaded.table.label} has {len(free)} columns for them: {listed(free, 20)}; "
            "give the columns in the model's order, and leave out others with --ignore"
        )
    if len({tensor.dtype == TEXT for tensor in rest}) > 1:
        frame, markers = loaded.batch.frame, loaded.options.markers
        free.sort(key=lambda n: column_types.draft_column(frame[n], None, markers).kind != "number")
        rest.sort(key=lambda tensor: tensor.dtype == TEXT)
    for tensor in rest:
        width = tensor.width or len(free)
        taken[tensor.name], free = free[:width], free[width:]
    feeds = [
        Feed(
            name=tensor.name,
            dtype=tensor.dtype.name,
            shape=tuple(filter(None, tensor.shape[1:]))
            if tensor.width
            else (len(taken[tensor.name]),),
            columns=tuple(map(str.strip, taken[tensor.name])),
        )
        for tensor in inputs
    ]
    if model.ByteSize() > LARGEST_FILE:
        raise DemurError(
            "it is larger than 1 GB; use its predictions, by `demur train --prediction`"
        )
    return WrappedModel(
        feeds=feeds,
        outputs=_outputs(model, asked),
        targets=len(targets),
        batch=inputs[0].shape[0],
        graph=base64.b64encode(zlib.compress(model.SerializeToString(), 1)).decode(),
    )


def _letters(name: str) -> str:
    """skl2onnx puts an underscore in place of any other sign in a name."""
    return re.sub(r"[\W_]", "", name_key(name))


def _outputs(model: onnx.ModelProto, asked: ColumnOptions) -> list[str]:
    declared = {value.name: value for value in model.graph.output}
    chosen = asked.prediction.split(",") if isinstance(asked.prediction, str) else asked.prediction
    names = [name for item in chosen for name in item.split(",")] or list(declared)
    for name in names:
        if name not in declared:
            raise DemurError(
                f"--prediction: it has no output {quoted(name)}, only {listed(declared)}"
            )
        kind = declared[name].type.tensor_type.elem_type
        if not kind or onnx.helper.tensor_dtype_to_np_dtype(kind).kind != "f":
            raise DemurError(
                f"its output {quoted(name)} does not hold real numbers, and demur wraps regression "
                f"models; choose among {listed(declared)} with --prediction"
            )
    return names


def _declared(value: onnx.ValueInfoProto) -> Declared:
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.COMPLEX64)
    if dtype.kind not in "fiubO" or (tensor.HasField("shape") and not tensor.shape.dim):
        raise DemurError(f"its input {quoted(value.name)} is not a batch of numbers or of text")
    shape = [size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim]
    return Declared(value.name, dtype, shape or [None, None])


def _draft(loaded: LoadedTable, name: str, is_text: bool) -> Column:
    markers = loaded.options.markers
    if is_text:
        return CategoryColumn(
            name=name.strip(), missing=markers, literal=True, exact=True, pooled=True
        )
    return column_types.draft_column(loaded.batch.frame[name], "number", markers)


def _example(draft: Column, cells: pl.Series) -> float | str | None:
    """For a column that only the wrapped model reads. A rare text stays out of the file."""
    if draft.kind == "number":
        return cells.cast(pl.Float64, strict=False).quantile(0.5, "nearest")
    counts = cells.alias("cell").drop_nulls().value_counts().sort("count", "cell")
    is_common = len(counts) and counts["count"][-1] >= column_types.FEWEST_OF_A_LEVEL
    return str(counts["cell"][-1]) if is_common else "text"


def _free_names(targets: Sequence[str], present: Sequence[str]) -> list[str]:
    taken, names = set(map(name_key, present)), []
    for target in targets:
        name = f"predicted {target.strip()}"
        while name_key(name) in taken:
            name += "_"
        names.append(name)
    return names
