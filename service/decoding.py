"""JSON bodies to typed requests, with errors that say what to change."""

import difflib
import json
from typing import Any, Generic, TypeVar

import msgspec

from demur.errors import quoted, suggestion
from demur.service.jobs import Parameters, Refusal

Request = TypeVar("Request", bound=msgspec.Struct)
PARAMETERS = Parameters.__struct_fields__


class JsonDecoder(Generic[Request]):
    def __init__(self, kind: type[Request], shape: str) -> None:
        """`shape` shows a valid body, for error messages."""
        self._kind, self._shape = kind, shape
        self._strict = msgspec.json.Decoder(kind).decode

    def decode(self, body: bytes) -> Request:
        try:
            return self._strict(body)
        except (ValueError, RecursionError):
            return self._with_a_closer_look(body)

    def _with_a_closer_look(self, body: bytes) -> Request:
        # Python's parser takes NaN and 1e999, so that their instance and column can be named.
        try:
            document = json.loads(body)
        except (ValueError, RecursionError) as error:
            why = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise Refusal(400, f"the body is not JSON ({why}); send {self._shape}") from None
        if isinstance(document, dict):
            document = self._without_extras(document)
        try:
            return msgspec.convert(document, self._kind)
        except ValueError as error:
            raise Refusal(422, f"{str(error)[:300]}; send {self._shape}") from None

    def _without_extras(self, document: dict[str, Any]) -> dict[str, Any]:
        """Other keys are ignored, unless that would silently drop a threshold."""
        known = self._kind.__struct_fields__
        for key in list(document)[:100]:
            misspelt = difflib.get_close_matches(key[:50], ["parameters"], cutoff=0.7)
            if key not in known and (key in PARAMETERS or misspelt):
                raise Refusal(422, f'{quoted(key)} is out of place; options go in "parameters"')
        return {key: value for key, value in document.items() if key in known}


def read_parameters(given: dict[str, Any] | None) -> Parameters | None:
    if not given:
        return None
    try:
        return msgspec.convert(given, Parameters)
    except ValueError as error:
        for name in given:
            if name not in PARAMETERS:
                hint = suggestion(name, PARAMETERS)
                raise Refusal(422, f"no parameter {quoted(name)}; {hint}") from None
        raise Refusal(422, f"in parameters: {str(error)[:300]}") from None
