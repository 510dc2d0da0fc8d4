"""Scores a table of any size: its rows, in order, with the answers appended."""

import collections
import contextlib
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from demur.client.client import Client, Prepared, checked_parameters
from demur.client.described import Described
from demur.client.transport import is_url
from demur.coco_results import wants_results, write_results
from demur.errors import DemurError, Unreachable, listed, quoted, suggestion
from demur.inputs.base import Outgoing
from demur.inputs.columns import Rows, match_names
from demur.inputs.instances import KEY
from demur.io.files import check_destination, same_file
from demur.io.sources import Listing, list_images, open_listing
from demur.io.tables.cells import fold
from demur.io.tables.table import JSON_START, Batch, Table
from demur.io.tables.writing import format_of, open_writer
from demur.keywords import takes
from demur.model import Model, load
from demur.options import QueryOptions, ScoreOptions
from demur.outputs.frames import answer_columns, later_columns
from demur.pictures import wants_pictures, write_pictures
from demur.policy import REASONS
from demur.predictions import Predictions
from demur.query import Query
from demur.runtime.threads import ahead
from demur.text.progress import notice, progress_bar, say_some

CLASH_PREFIX = "model_"
IMAGES_AT_ONCE = 16
FOR_A_TABLE = (
    *("deferred", "format", "prefix", "level", "quantiles", "above"),
    *("key", "idempotency_key", "on_unreachable"),
)


@dataclass
class Scored:
    """What `demur.score` returns when it writes to `out`."""

    rows: int = 0
    """How many rows were scored."""
    deferred: collections.Counter[str] = field(default_factory=collections.Counter)
    """How many rows were deferred for each reason."""
    first_problem: str | None = None
    """What is wrong with the first invalid row."""
    versions: collections.Counter[str] = field(default_factory=collections.Counter)
    """How many rows each version of the model answered. A service may swap it meanwhile."""

    def count(self, result: Predictions) -> None:
        self.rows += len(result)
        counts = np.bincount(result.codes, minlength=len(REASONS)).tolist()
        self.deferred += {r: n for r, n in zip(REASONS, counts, strict=True) if r}
        self.versions += {result.version: len(result)} if result.version else {}


@takes(ScoreOptions)
def score(options: ScoreOptions) -> Scored | Any:
    """Writes every row of `data` to `out`, with its answer appended, as `demur predict` does.

    `model` is a Model, a model file, a Client or a service's URL. `data` is a path or a frame.
    Without `out`, the rows come back as a frame: pandas for pandas, and otherwise Polars.
    """
    model, data, out, deferred = options.model, options.data, options.out, options.deferred
    if wants_pictures(out):
        return _score_images(options, write_pictures)
    if wants_results(options):
        return _score_images(options, write_results)
    paths = [path for path in (out, deferred) if path is not None]
    if out is None and (deferred or options.format):
        raise DemurError("--deferred and --format apply to a file; give --out too")
    if len(paths) == 2 and same_file(*map(Path, paths)):
        raise DemurError("--out and --deferred name the same file")
    for path in paths:
        if path != "-":
            check_destination(path, data, model)
    forms = [format_of(path, options.format) for path in paths]
    prefix, summary = options.prefix, Scored()
    with contextlib.ExitStack() as stack:
        if is_url(model):
            on_unreachable = options.on_unreachable or "error"
            model = stack.enter_context(Client(str(model), on_unreachable=on_unreachable))
        if isinstance(model, Client):
            source = stack.enter_context(_remote_answers(model, options))
        elif options.key or options.idempotency_key or options.on_unreachable:
            raise DemurError("--key, --idempotency-key and --on-unreachable apply to a URL")
        else:
            loaded = model if isinstance(model, Model) else load(model, options.device)
            source = stack.enter_context(_local_answers(loaded, options))
        table, has_reviews = source.table, source.has_reviews
        usual = _without_given(answer_columns(source.empty, prefix, has_reviews), source)
        _refuse_clashes(table, usual)
        later = later_columns(source.empty, source.query)
        wanted = [prefix + column.name for column in later]
        names = _free_names(wanted, [*table.names, *(column.name for column in usual)])
        for old, new in zip(wanted, names, strict=True):
            if new != old:
                text = f"{table.label} already has {quoted(old)}, so the model's is {quoted(new)}."
                notice(text, options.quiet)
        writers = [stack.enter_context(open_writer(*to)) for to in zip(paths, forms, strict=True)]
        frames: list[pl.DataFrame] = []
        if out is None:
            writers.append(lambda frame, numbers: frames.append(_with_numbers(frame, numbers)))
        advance = stack.enter_context(progress_bar("Scoring", options.quiet))
        for batch, result in source.answers:
            more = _like(later, later_columns(result, source.query))
            columns = _like(usual, answer_columns(result, prefix, has_reviews))
            columns += map(pl.Series.alias, more, names)
            frame = batch.frame.hstack(columns)
            parts = (
                [frame] if deferred is None else map(frame.filter, (~result.defer, result.defer))
            )
            for write, part in zip(writers, parts, strict=True):
                write(part, batch.plain_numbers)
            summary.count(result)
            if result.details and summary.first_problem is None:
                row = min(result.details)
                summary.first_problem = f"{table.place(batch, row)}: {result.details[row]}"
            advance(batch.done)
    say_some(table.notices, lambda text: notice(text, options.quiet))
    if len(summary.versions) > 1:
        shares = ", ".join(f"{v} answered {n:,} rows" for v, n in summary.versions.items())
        text = f"The model was swapped meanwhile: {shares}. {quoted(names[0])} says which."
        notice(text, options.quiet)
    if out is not None:
        return summary
    whole = pl.concat(frames, how="vertical_relaxed")
    if hasattr(data, "iloc"):
        answers = whole.drop(table.names).to_pandas()
        return data.assign(**{name: answers[name].array for name in answers})
    return whole


def _score_images(
    options: ScoreOptions, write: Callable[[Path, Listing, Iterable[Predictions]], None]
) -> Scored:
    """For an output that is no table."""
    model, out, summary = options.model, Path(options.out or ""), Scored()
    if (listing := list_images(options.data, options)) is None:
        raise DemurError(
            f"{out} is a folder or a picture; name a file to write, or to draw there, give an "
            "image, a folder of them or a COCO file"
        )
    for name in FOR_A_TABLE:
        if getattr(options, name) not in (None, ""):
            raise DemurError(f"--{name.replace('_', '-')} applies to a table, and not to {out}")

    def answers(model: Model | Client, files: list[Path]) -> Generator[Predictions, None, None]:
        with progress_bar("Scoring", options.quiet) as advance:
            for start in range(0, len(files), IMAGES_AT_ONCE):
                instances = listing.instances[start : start + IMAGES_AT_ONCE]
                summary.count(result := model.predict(instances, **options.maxima))
                if result.details and summary.first_problem is None:
                    row = min(result.details)
                    summary.first_problem = f"{files[start + row]}: {result.details[row]}"
                yield result
                advance(summary.rows / len(files))

    with contextlib.ExitStack() as stack:
        if is_url(model):
            model = stack.enter_context(Client(str(model)))
        elif not isinstance(model, Model | Client):
            model = load(model, options.device)
        results = stack.enter_context(contextlib.closing(answers(model, listing.files)))
        write(out, listing, results)
    return summary


def _with_numbers(frame: pl.DataFrame, numbers: Collection[str]) -> pl.DataFrame:
    """A text file's cells are read as text, so those that the model took as numbers become so."""
    texts = pl.selectors.string() & pl.selectors.by_name(*numbers)
    cast = (
        texts.str.strip_chars().str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    )
    return frame.drop(JSON_START, strict=False).with_columns(cast)


def _without_given(columns: list[pl.Series], source: "_Answers") -> list[pl.Series]:
    """A given prediction may have the very name under which it would be written again."""
    targets = source.empty.targets
    written = [f"{target}_prediction" for target in targets] if len(targets) > 1 else ["prediction"]
    same = {
        name
        for name, given in zip(written, source.given, strict=False)
        if fold(name) == fold(given)
    }
    return [column for column in columns if column.name not in same]


class _Answers(NamedTuple):
    table: Table
    answers: Iterator[tuple[Batch, Predictions]]
    empty: Predictions
    """Shows which fields the answers have."""
    query: Query | None
    has_reviews: bool = False
    given: Sequence[str] = ()


@contextlib.contextmanager
def _local_answers(model: Model, options: ScoreOptions) -> Iterator[_Answers]:
    data, checked = options.data, model.limits(*options.maxima.values())
    query = model.query(options.level, options.quantiles, options.above)

    def predict(rows: Rows) -> Predictions:
        return model.answer(rows, query is not None).queried(query).tightened(checked)

    def answer(item: tuple[Batch, Rows]) -> tuple[Batch, Predictions]:
        return item[0], predict(item[1])

    with model.manifest.input.open(data, options, model.manifest.bytes_per_instance) as source:
        batches = ((batch, source.read(batch)) for batch in source.table.batches)
        empty, given = predict(model.read([])), model.manifest.input.prediction_columns()
        yield _Answers(source.table, ahead(answer, batches), empty, query, given=given)


@contextlib.contextmanager
def _remote_answers(client: Client, options: ScoreOptions) -> Iterator[_Answers]:
    data, run = options.data, options.idempotency_key
    asked: dict[str, Any] = vars(options.only(QueryOptions))
    try:
        model = client.describe()
    except Unreachable as error:
        failure, query = error, client.query(**asked)
        empty = client.unanswered(failure, 0, query)
        with open_listing(list_images(data, options), data, options) as table:
            answers = ((b, client.unanswered(failure, len(b.frame), query)) for b in table.batches)
            yield _Answers(table, answers, empty, query, True)
        return
    query = client.query(**asked)
    empty = client.predict([], **asked, **options.maxima)
    with model.input.open(data, options, model.bytes_per_instance) as source:
        table, is_named = source.table, options.key or not model.input.has_key_column()
        column = _key_column(table, options.key) if is_named else None

        def outgoing(batch: Batch) -> Outgoing:
            rows = source.outgoing(batch)
            return rows if column is None else rows._replace(keys=batch.frame[column].to_list())

        def answer(item: tuple[Batch, Outgoing]) -> tuple[Batch, Predictions]:
            batch, rows = item

            def prepare(served: Described) -> Prepared:
                if served.target_names != model.target_names:
                    raise DemurError(f"{model.name} was replaced by a model of other targets")
                # The file is read in the first version's terms, and plain values suit any other.
                ready = rows if served is model else outgoing(batch)
                ready = ready if served.version == model.version else ready._replace(matrix=None)
                return ready, checked_parameters(served, **options.maxima), query

            try:
                return batch, client.send(prepare, run, str(batch.numbers[:1]))
            except Unreachable as error:
                return batch, client.unanswered(error, len(batch.frame), query)

        batches = ((batch, outgoing(batch)) for batch in table.batches)
        yield _Answers(
            table,
            ahead(answer, batches),
            empty,
            query,
            model.reviews,
            model.input.prediction_columns(),
        )


def _key_column(table: Table, key: str | None) -> str | None:
    try:
        return match_names([key or KEY], table.names)[0]
    except DemurError:
        if key is None:
            return None
        hint = suggestion(key, table.names)
        raise DemurError(f"--key: no column {quoted(key)}; {hint}") from None


def _like(header: list[pl.Series], columns: list[pl.Series]) -> list[pl.Series]:
    """A version that is swapped in may have other fields than those that the file began with."""
    given = {column.name: column for column in columns}
    return [given[c.name] if c.name in given else c.clear(len(columns[0])) for c in header]


def _free_names(wanted: Sequence[str], present: Sequence[str]) -> list[str]:
    taken, names = set(map(fold, present)), []
    for name in wanted:
        while fold(name) in taken:
            name = CLASH_PREFIX + name
        taken.add(fold(name))
        names.append(name)
    return names


def _refuse_clashes(table: Table, answers: list[pl.Series]) -> None:
    taken = {fold(column.name) for column in answers}
    if clashes := [name for name in table.names if fold(name) in taken]:
        raise DemurError(
            f"{table.label} already has {listed(clashes)}, which the output adds; "
            "give the new columns a prefix, such as --prefix model_"
        )
