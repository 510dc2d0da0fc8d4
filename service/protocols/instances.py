"""The `instances` and `predictions` format of TensorFlow Serving, KServe v1 and Vertex AI."""

import contextlib
from collections.abc import Sequence
from typing import Any, TypedDict, cast

import msgspec

from demur.inputs.base import Input
from demur.inputs.instances import KEY
from demur.model import Model
from demur.predictions import Predictions, PredictReply
from demur.service.errors import HttpError
from demur.service.jobs import Decoded, Headers, Reply, Results, StoredInstance, key_text
from demur.service.limits import check_count, most_instances, numbers_in_answer
from demur.service.protocols.json import JsonDecoder, check_containers, is_a_file, read_parameters
from demur.service.protocols.uploads import read_upload
from demur.service.reviews.capture import to_stored

NUMBERS_AT_ONCE = 30_000


class PredictRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    instances: list[Any]
    parameters: dict[str, Any] | None = None
    keys: list[Any] | None = None


class _Unread(msgspec.Struct, gc=False):
    instances: list[msgspec.Raw]


class _Key(TypedDict, total=False):
    key: Any


class _Keyed(msgspec.Struct, gc=False):
    instances: list[_Key | list[msgspec.Raw]]


_UNREAD, _KEYED = msgspec.json.Decoder(_Unread).decode, msgspec.json.Decoder(_Keyed).decode
_TYPED = tuple, msgspec.Struct
_encode = msgspec.json.Encoder().encode


class InstancesCodec:
    def __init__(self, model: Model, has_reviews: bool) -> None:
        self._model, self._input = model, model.manifest.input
        self._has_reviews, self._has_key_column = has_reviews, self._input.has_key_column()
        self._most, self._media_types = most_instances(model.manifest), self._input.media_types
        self._rows_at_once = max(1, NUMBERS_AT_ONCE // numbers_in_answer(model.manifest))
        self._decoder = JsonDecoder(PredictRequest, f'{{"instances": [{self._input.usage()}]}}')
        instance, self._read_typed = self._input.typed_json()
        fields = [("instances", list[instance])]  # type: ignore[valid-type]
        typed = msgspec.defstruct("Request", fields, bases=(PredictRequest,))
        self._decode_typed = msgspec.json.Decoder(cast(type[PredictRequest], typed)).decode

    def decode(self, headers: Headers, body: bytes) -> Decoded:
        if self._media_types and is_a_file(body):
            return decode_upload(headers, body, self._input, self._most)
        check_containers(body)
        try:
            request, read = self._decode_typed(body), self._read_typed
        except (ValueError, RecursionError):
            request, read = self._decoder.decode(body), self._input.read_json
        count = len(request.instances)
        check_count(count, self._most)
        values, problems, windows = read(request.instances)
        parameters = read_parameters(request.parameters) if request.parameters else None
        decoded = Decoded(count, values, problems, parameters, None, windows)
        if request.keys is not None:
            decoded.keys = read_keys(request.keys, count)
        elif self._has_reviews and not self._has_key_column:
            decoded.keys = _instances_keys(request.instances, body)
        return decoded

    def stored(self, headers: Headers, body: bytes, rows: Sequence[int]) -> list[StoredInstance]:
        if not self._media_types:
            # With no file to take out, the caller's JSON is kept as it is.
            with contextlib.suppress(ValueError):
                unread = _UNREAD(body).instances
                # A field that the model ignores need not even be UTF-8.
                return [StoredInstance(str(unread[row], "utf-8", "replace")) for row in rows]
        elif is_a_file(body):
            return stored_upload(headers, body, self._input, rows)
        instances = self._decoder.decode(body).instances
        return [to_stored(self._input, instances[row]) for row in rows]

    def encode(self, request: Decoded, result: Results, start: int, stop: int) -> Reply:
        model = self._model
        predictions = result.predictions
        if len(predictions.codes) > self._rows_at_once:
            answers = self._in_parts(predictions, start, stop, request.review_ids or {})
        else:
            answers = result.answers()[start:stop]
            if request.review_ids:
                for row, review_id in request.review_ids.items():
                    answers[row].review_id = review_id
        is_certified, adjustment = certified(model, request, result), predictions.adjustment
        reply = PredictReply(model.name, model.version, answers, is_certified, adjustment)
        return Reply(200, _encode(reply))

    def _in_parts(
        self, predictions: Predictions, start: int, stop: int, review_ids: dict[int, str]
    ) -> list[Any]:
        """Answers that are JSON already. Between the parts, other threads can run."""
        parts = []
        for at in range(start, stop, self._rows_at_once):
            answers = predictions.between(at, min(at + self._rows_at_once, stop)).answers()
            for row, answer in enumerate(answers if review_ids else (), at - start):
                answer.review_id = review_ids.get(row)
            parts.append(msgspec.Raw(_encode(answers)[1:-1]))
        return parts


def decode_upload(headers: Headers, body: bytes, model_input: Input, most: int) -> Decoded:
    instances, parameters, keys, content = read_upload(headers, body, model_input)
    check_count(count := len(instances), most)
    asked, names = read_parameters(parameters), None if keys is None else read_keys(keys, count)
    decoded = Decoded.of(model_input.rows(instances, request=True), asked, keys=names)
    decoded.content = content
    return decoded


def stored_upload(
    headers: Headers, body: bytes, model_input: Input, rows: Sequence[int]
) -> list[StoredInstance]:
    instances = read_upload(headers, body, model_input).instances
    return [to_stored(model_input, instances[row]) for row in rows]


def certified(model: Model, request: Decoded, result: Results) -> bool | None:
    if request.limits or model.policy.status == "certified":
        return result.predictions.certified
    return None


def read_keys(keys: list[Any], count: int) -> list[str | None]:
    if len(keys) != count:
        raise HttpError(422, f"there are {len(keys):,} keys for {count:,} instances")
    return list(map(key_text, keys))


def _instances_keys(instances: list[Any], body: bytes) -> list[str | None] | None:
    if isinstance(instances[0], _TYPED):
        # The fast decoder has left out all that the model does not read.
        if b'"key"' not in body:
            return None
        try:
            instances = _KEYED(body).instances
        except ValueError as error:
            raise HttpError(400, f"a key cannot be read: {str(error)[:200]}") from None
    return [key_text(row.get(KEY)) if type(row) is dict else None for row in instances]
