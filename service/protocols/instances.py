"""The `instances` and `predictions` format of TensorFlow Serving, KServe v1 and Vertex AI."""

import contextlib
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, cast

import msgspec
from msgspec.structs import astuple

from demur.inputs.image import ImageInput
from demur.inputs.instances import InstanceReader
from demur.manifest import Input
from demur.model import Model
from demur.predictions import PredictReply
from demur.service.jobs import Decoded, Headers, Reply, Results
from demur.service.limits import check_count, most_instances
from demur.service.protocols.json import JsonDecoder, check_containers, is_a_file, read_parameters
from demur.service.reviews.sent import Sent, as_sent, key_text


class PredictRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    instances: list[Any]
    parameters: dict[str, Any] | None = None


class _Unread(msgspec.Struct, gc=False):
    instances: list[msgspec.Raw]


class _Keyed(msgspec.Struct, gc=False):
    key: Any = None


_UNREAD, _KEYED = msgspec.json.Decoder(_Unread).decode, msgspec.json.Decoder(_Keyed).decode
_DECODER = JsonDecoder(PredictRequest, '{"instances": [{"column": value, ...}, ...]}')
_encode = msgspec.json.Encoder().encode


class InstancesCodec:
    def __init__(self, model: Model) -> None:
        self._model, self._most = model, most_instances(model.manifest)

    def decode(self, headers: Headers, body: bytes) -> Decoded:
        raise NotImplementedError

    def sent(self, headers: Headers, body: bytes, rows: Sequence[int]) -> list[Sent]:
        raise NotImplementedError

    def encode(self, request: Decoded, result: Results, start: int, stop: int) -> Reply:
        model, answers = self._model, result.answers()[start:stop]
        if request.review_ids:
            for row, review_id in request.review_ids.items():
                answers[row].review_id = review_id
        reply = PredictReply(model.name, model.version, answers, certified(request, result))
        return Reply(200, _encode(reply))


class InputCodec(InstancesCodec):
    """For a model of images or tensors."""

    def __init__(self, model: Model, own: Input) -> None:
        super().__init__(model)
        self._own = own
        shape = '{"b64": "..."}' if isinstance(own, ImageInput) else "[...]"
        self._decoder = JsonDecoder(PredictRequest, f'{{"instances": [{{"{own.name}": {shape}}}]}}')

    def decode(self, headers: Headers, body: bytes) -> Decoded:
        request = self._request(body)
        check_count(len(request.instances), self._most)
        parameters = read_parameters(request.parameters)
        return Decoded.of(self._own.rows(request.instances, request=True), parameters)

    def sent(self, headers: Headers, body: bytes, rows: Sequence[int]) -> list[Sent]:
        instances = self._request(body).instances
        return [as_sent(instances[row], isinstance(self._own, ImageInput)) for row in rows]

    def _request(self, body: bytes) -> PredictRequest:
        if isinstance(self._own, ImageInput) and is_a_file(body):
            return PredictRequest([body])
        check_containers(body)
        return self._decoder.decode(body)


class TableCodec(InstancesCodec):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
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

    def sent(self, headers: Headers, body: bytes, rows: Sequence[int]) -> list[Sent]:
        try:
            unread = _UNREAD(body).instances
            texts = [str(unread[row], "utf-8") for row in rows]
            return [Sent(t, key_text(_KEYED(t).key) if '"key"' in t else None) for t in texts]
        except ValueError:
            instances = _DECODER.decode(body).instances
            return [as_sent(instances[row]) for row in rows]

    def _decode_any(self, body: bytes) -> Decoded:
        request = _DECODER.decode(body)
        count = len(request.instances)
        check_count(count, self._most)
        values, problems = self._reader.read(request.instances)
        return Decoded(count, values, problems, read_parameters(request.parameters))


def instances_codec(model: Model) -> InstancesCodec:
    own = model.manifest.input
    return TableCodec(model) if own is None else InputCodec(model, own)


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


def certified(request: Decoded, result: Results) -> bool | None:
    return False if request.limits else result.predictions.certified or None
