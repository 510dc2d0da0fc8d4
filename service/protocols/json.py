"""JSON bodies to typed requests, with errors that say what to change."""

import json
import re
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from demur.errors import quoted, suggestion
from demur.service.errors import HttpError
from demur.service.jobs import Parameters

Request = TypeVar("Request", bound=msgspec.Struct)
PARAMETERS = Parameters.__struct_fields__
_STEMS = ("param", "maxal", "maxep", "maxun", "oninv", "dryrun")
# Each array or object costs far more memory decoded than it takes in a body.
MOST_CONTAINERS, MOST_DEPTH = 1_000_000, 64
_STEPS = bytes.maketrans(b"[{]}", b"\1\1\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


class JsonDecoder(Generic[Request]):
    def __init__(self, kind: type[Request], shape: str) -> None:
        """`shape` shows a valid body, for error messages."""
        self._kind, self._shape = kind, shape
        self._strict = msgspec.json.Decoder(kind).decode

    def decode(self, body: bytes) -> Request:
        """Call `check_containers` first."""
        try:
            return self._strict(body)
        except (ValueError, RecursionError):
            return self._lenient(body)

    def _lenient(self, body: bytes) -> Request:
        # Python's parser takes NaN and 1e999, so that their instance and column can be named.
        try:
            document = json.loads(body)
        except (ValueError, RecursionError) as error:
            why = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise HttpError(400, f"the body is not JSON ({why}); send {self._shape}") from None
        if isinstance(document, dict):
            document = self._without_extras(document)
        try:
            return msgspec.convert(document, self._kind)
        except ValueError as error:
            raise HttpError(422, f"{str(error)[:300]}; send {self._shape}") from None

    def _without_extras(self, document: dict[str, Any]) -> dict[str, Any]:
        """Other keys are ignored, unless that would silently drop a threshold or a query."""
        known = self._kind.__struct_fields__
        for key, value in document.items():
            nested = list(value) if isinstance(value, dict) else []
            # A client's own "level" may be a word or a whole number.
            asks = key in ("quantiles", "above") or (key == "level" and isinstance(value, float))
            if key not in known and (asks or any(map(resembles_a_parameter, [key, *nested]))):
                raise HttpError(422, f'{quoted(key)} is out of place; options go in "parameters"')
        return {key: value for key, value in document.items() if key in known}


def check_containers(body: bytes) -> None:
    if len(body) <= MOST_DEPTH:
        return
    brackets = body.translate(_STEPS, _NOT_BRACKETS)
    if len(brackets) > MOST_DEPTH and _over_a_limit(brackets):
        # Brackets inside strings do not count, and leaving those out takes longer.
        outside = b"".join(body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
        if refusal := _over_a_limit(outside.translate(_STEPS, _NOT_BRACKETS)):
            raise refusal


def _over_a_limit(steps: bytes) -> HttpError | None:
    if len(steps) > 2 * MOST_CONTAINERS:
        return HttpError(413, "the body has over a million arrays and objects; send it in parts")
    if np.frombuffer(steps, np.int8).cumsum().max(initial=0) > MOST_DEPTH:
        return HttpError(400, f"the body is nested too deeply: the limit is {MOST_DEPTH} levels")
    return None


def is_a_file(body: bytes) -> bool:
    """Or a form, for an input that takes files in place of JSON."""
    return not body[:64].lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"["))


def resembles_a_parameter(key: str) -> bool:
    letters = re.sub("[^a-z]", "", key[:40].casefold())
    return letters.startswith(_STEMS)


def read_parameters(given: dict[str, Any] | None) -> Parameters | None:
    if not given:
        return None
    try:
        return msgspec.convert(given, Parameters)
    except ValueError as error:
        for name in given:
            if name not in PARAMETERS:
                hint = suggestion(name, PARAMETERS)
                raise HttpError(422, f"no parameter {quoted(name)}; {hint}") from None
        raise HttpError(422, f"in parameters: {str(error)[:300]}") from None
