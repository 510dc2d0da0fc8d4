"""The `instances` and `predictions` format of TensorFlow Serving, KServe v1 and Vertex AI."""

import contextlib
from collections.abc import Sequence
from typing import Any, cast

import msgspec

from demur.model import Model
from demur.predictions import PredictReply
from demur.service.jobs import Decoded, Headers, Reply, Results, StoredInstance
from demur.service.limits import check_count, most_instances
from demur.service.protocols.json import JsonDecoder, check_containers, is_a_file, read_parameters
from demur.service.reviews.capture import key_text, to_stored


class PredictRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    instances: list[Any]
    parameters: dict[str, Any] | None = None


class _Unread(msgspec.Struct, gc=False):
    instances: list[msgspec.Raw]


class _Keyed(msgspec.Struct, gc=False):
    key: Any = None


_UNREAD, _KEYED = msgspec.json.Decoder(_Unread).decode, msgspec.json.Decoder(_Keyed).decode
_encode = msgspec.json.Encoder().encode


class InstancesCodec:
    def __init__(self, model: Model) -> None:
        self._model, self._input = model, model.manifest.input
        self._most, self._media_types = most_instances(model.manifest), self._input.media_types
        self._decoder = JsonDecoder(PredictRequest, f'{{"instances": [{self._input.usage()}]}}')
        instance, self._read_typed = self._input.typed_json()
        fields = [("instances", list[instance])]  # type: ignore[valid-type]
        typed = msgspec.defstruct("Request", fields, bases=(PredictRequest,))
        self._decode_typed = msgspec.json.Decoder(cast(type[PredictRequest], typed)).decode

    def decode(self, headers: Headers, body: bytes) -> Decoded:
        if self._media_types and is_a_file(body):
            return Decoded.of(self._input.rows([body], request=True), None)
        check_containers(body)
        try:
            request, read = self._decode_typed(body), self._read_typed
        except (ValueError, RecursionError):
            request, read = self._decoder.decode(body), self._input.read_json
        count = len(request.instances)
        check_count(count, self._most)
        values, problems, windows = read(request.instances)
        return Decoded(count, values, problems, read_parameters(request.parameters), None, windows)

    def stored(self, headers: Headers, body: bytes, rows: Sequence[int]) -> list[StoredInstance]:
        if not self._media_types:
            # With no file to take out, the caller's JSON is kept as it is.
            with contextlib.suppress(ValueError):
                unread = _UNREAD(body).instances
                texts = [str(unread[row], "utf-8") for row in rows]
                return [
                    StoredInstance(t, key_text(_KEYED(t).key) if '"key"' in t else None)
                    for t in texts
                ]
        elif is_a_file(body):
            return [to_stored(self._input, body)]
        instances = self._decoder.decode(body).instances
        return [to_stored(self._input, instances[row]) for row in rows]

    def encode(self, request: Decoded, result: Results, start: int, stop: int) -> Reply:
        model, answers = self._model, result.answers()[start:stop]
        if request.review_ids:
            for row, review_id in request.review_ids.items():
                answers[row].review_id = review_id
        reply = PredictReply(model.name, model.version, answers, certified(request, result))
        return Reply(200, _encode(reply))


def certified(request: Decoded, result: Results) -> bool | None:
    return False if request.limits else result.predictions.certified or None
