"""Where a file's answers come from: a loaded model, or a service."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from demur.client import serialize
from demur.client.client import Client
from demur.errors import DemurError, Unreachable, quoted, suggestion
from demur.inputs.columns import Problem, Rows, match_names
from demur.inputs.instances import KEY
from demur.io.sources import open_instances, open_listing, open_unlabelled
from demur.io.tables.frames import FrameReader
from demur.io.tables.options import ReadOptions
from demur.io.tables.source import open_table
from demur.io.tables.table import Batch, Table
from demur.model import Model
from demur.predictions import Predictions
from demur.runtime.threads import ahead


class Source(NamedTuple):
    table: Table
    answers: Iterator[tuple[Batch, Predictions]]
    empty: Predictions
    """Shows which fields the answers have."""
    has_reviews: bool = False


@contextlib.contextmanager
def local_answers(
    model: Model, data: Any, options: ReadOptions, limits: dict[str, Any]
) -> Iterator[Source]:
    checked = model.limits(*limits.values())

    def answer(item: tuple[Batch, Rows]) -> tuple[Batch, Predictions]:
        return item[0], model.answer(item[1]).tightened(checked)

    with open_unlabelled(data, model.manifest, options) as (table, read):
        yield Source(table, ahead(answer, ((b, read(b)) for b in table.batches)), model.predict([]))


@contextlib.contextmanager
def remote_answers(
    client: Client,
    data: Any,
    options: ReadOptions,
    limits: dict[str, Any],
    key: str | None,
    run: str | None,
) -> Iterator[Source]:
    try:
        model = client.describe()
    except Unreachable as error:
        failure = error
        empty = client.unanswered(failure, 0)
        with open_listing(data, options) as table:
            yield Source(
                table,
                ((b, client.unanswered(failure, len(b.frame))) for b in table.batches),
                empty,
                True,
            )
        return
    parameters = client.parameters(**limits)

    def answer(item: tuple[Batch, serialize.Outgoing]) -> tuple[Batch, Predictions]:
        return item[0], client.send(item[1], parameters, run and f"{run} {item[0].numbers[:1]}")

    with contextlib.ExitStack() as stack:
        if (own := model.input) is None:
            table = stack.enter_context(open_table(data, options))
            reader = FrameReader(table, model.columns, options)
        else:
            opened = open_instances(data, own, options, model.bytes_per_instance)
            table, instances = stack.enter_context(opened)
        column = _key_column(table, key)

        def outgoing(batch: Batch) -> serialize.Outgoing:
            keys = None if column is None else batch.frame[column].to_list()
            if own is None:
                return serialize.from_frame(model.columns, reader.read(batch), batch.frame, keys)
            broken = {row: Problem(None, why) for row, why in batch.broken.items()}
            return serialize.from_instances(own, instances(batch), keys, broken)

        answers = ahead(answer, ((batch, outgoing(batch)) for batch in table.batches))
        yield Source(table, answers, client.predict([]), model.reviews)


def _key_column(table: Table, key: str | None) -> str | None:
    try:
        return match_names([key or KEY], table.names)[0]
    except DemurError:
        if key is None:
            return None
        raise DemurError(
            f"--key: no column {quoted(key)}; {suggestion(key, table.names)}"
        ) from None
