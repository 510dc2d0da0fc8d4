"""The `instances` and `predictions` format of TensorFlow Serving, KServe v1 and Vertex AI."""

import contextlib
from collections.abc import Callable
from itertools import chain
from typing import Any, cast

import msgspec
from msgspec.structs import astuple

from demur.instances import InstanceReader
from demur.model import Model
from demur.predictions import Answer
from demur.service.decoding import JsonDecoder, check_containers, read_parameters
from demur.service.jobs import Decoded, Headers, Refusal, Reply, Results

# Bounds the time and memory that one request can take, whatever the model's size.
MOST_BYTES_OF_WORK = 256 << 20


class PredictRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    instances: list[Any]
    parameters: dict[str, Any] | None = None


class PredictReply(msgspec.Struct, omit_defaults=True, gc=False):
    """`certified` is there for a certified model, and false whenever the request set limits."""

    model: str
    version: str
    predictions: list[Answer]
    certified: bool | None = None


_DECODER = JsonDecoder(PredictRequest, '{"instances": [{"column": value, ...}, ...]}')
_encode = msgspec.json.Encoder().encode


class InstancesCodec:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._most = most_instances(model)
        self._reader = InstanceReader(model.manifest.columns, nan_is_missing=False)
        self._decode_typed = _typed_decoder(model.columns, self._reader.required_numbers)
        self._all_typed = all(self._reader.required_numbers)

    def decode(self, headers: Headers, body: bytes) -> Decoded:
        check_containers(body)
        try:
            request = self._decode_typed(body)
            instances = request.instances
            rows = instances if type(instances[0]) is tuple else map(astuple, instances)
            cells = list(chain.from_iterable(rows))
        except (ValueError, TypeError, IndexError, RecursionError):
            return self._decode_any(body)
        check_count(len(instances), self._most)
        problems = {} if self._all_typed else self._reader.read_others(cells)
        return Decoded(len(instances), cells, problems, read_parameters(request.parameters))

    def encode(self, request: Decoded, result: Results, start: int, stop: int) -> Reply:
        model, answers = self._model, result.answers()[start:stop]
        reply = PredictReply(model.name, model.version, answers, certified(request, result))
        return Reply(200, _encode(reply))

    def _decode_any(self, body: bytes) -> Decoded:
        request = _DECODER.decode(body)
        count = len(request.instances)
        check_count(count, self._most)
        values, problems = self._reader.read(request.instances)
        return Decoded(count, values, problems, read_parameters(request.parameters))


def _typed_decoder(names: list[str], numbers: list[bool]) -> Callable[[bytes], PredictRequest]:
    """Takes the usual request, with exact names and plain numbers, in half the time."""
    fields = {f"column_{at}": float if number else Any for at, number in enumerate(numbers)}
    instance: Any = tuple.__class_getitem__(tuple(fields.values()))
    # msgspec refuses a name that JSON has to escape.
    with contextlib.suppress(ValueError):
        rename = dict(zip(fields, names, strict=True))
        instance |= msgspec.defstruct("Instance", list(fields.items()), rename=rename, gc=False)
    request = msgspec.defstruct("Request", [("instances", list[instance])], bases=(PredictRequest,))
    return msgspec.json.Decoder(cast(type[PredictRequest], request)).decode


def most_instances(model: Model) -> int:
    return max(1, MOST_BYTES_OF_WORK // model.manifest.bytes_per_instance)


def check_count(count: int, most: int) -> None:
    if not count:
        raise Refusal(422, "the request has no instances; send at least one")
    if count > most:
        raise Refusal(
            413, f"{count:,} instances, and this model takes {most:,}; send them in parts"
        )


def certified(request: Decoded, result: Results) -> bool | None:
    return False if request.limits else result.predictions.certified or None
