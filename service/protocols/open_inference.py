"""The Open Inference Protocol (KServe v2, Triton), with its binary tensor extension."""

import itertools
import math
import re
import struct
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np

from demur.errors import listed, quoted, suggestion
from demur.inputs.base import RequestTensor
from demur.inputs.columns import name_key
from demur.inputs.instances import KEY
from demur.model import Model
from demur.policy import REASONS
from demur.predictions import NUMBERS, QUERIED, Predictions
from demur.query import MOST_QUANTILES
from demur.service.errors import HttpError
from demur.service.jobs import Decoded, Headers, Parameters, Reply, Results, StoredInstance
from demur.service.limits import check_count, most_instances
from demur.service.protocols.instances import certified, decode_upload, read_keys, stored_upload
from demur.service.protocols.json import (
    JsonDecoder,
    check_containers,
    is_a_file,
    read_parameters,
    resembles_a_parameter,
)
from demur.service.reviews.capture import to_stored

Size = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
DTYPES = {
    "BOOL": np.dtype("?"),
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
_LENGTH = struct.Struct("<I")
Parts = dict[str, RequestTensor]
JSON_LENGTH = b"inference-header-content-length"
_REASONS = np.array([reason or "" for reason in REASONS], object)
_PARAMETER_OF = dict(zip(QUERIED, ("quantiles", "above"), strict=True))
_QUERY_PARAMETERS = frozenset({"level", *_PARAMETER_OF.values()})


class TensorParameters(msgspec.Struct, omit_defaults=True, gc=False):
    binary_data_size: Size | None = None
    binary_data: bool | None = None


class Tensor(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    shape: Annotated[list[Size], msgspec.Meta(min_length=1, max_length=8)]
    datatype: str
    data: list[Any] | None = None
    parameters: TensorParameters | None = None

    @property
    def binary_size(self) -> int | None:
        return self.parameters.binary_data_size if self.parameters else None

    def refusal(self, why: str) -> HttpError:
        return HttpError(422, f"input {quoted(self.name)}: {why}")

    def cells(self, binary: memoryview, as_text: bool = True) -> np.ndarray | list[Any]:
        """The elements in row-major order: an array for binary numbers, and otherwise a list."""
        count = math.prod(self.shape)
        if self.datatype != "BYTES" and self.datatype not in DTYPES:
            raise self.refusal(f"the datatype must be one of {listed([*DTYPES, 'BYTES'], 20)}")
        if self.binary_size is None:
            cells = self._json_cells()
        elif self.datatype == "BYTES":
            cells = self._strings(binary, count, as_text)
        elif len(binary) == count * DTYPES[self.datatype].itemsize:
            return np.frombuffer(binary, DTYPES[self.datatype])
        else:
            raise self.refusal(f"{len(binary)} bytes do not make {self.datatype} {self.shape}")
        if len(cells) != count:
            raise self.refusal(f"its data does not have the shape {self.shape}")
        return cells

    def _json_cells(self) -> list[Any]:
        if self.data is None:
            raise self.refusal("it has neither data nor parameters.binary_data_size")
        cells = self.data
        for size in self.shape[1:]:
            if cells and isinstance(cells[0], list):
                if any(not isinstance(row, list) or len(row) != size for row in cells):
                    raise self.refusal(f"its data does not have the shape {self.shape}")
                cells = list(itertools.chain.from_iterable(cells))
        return cells

    def _strings(self, binary: memoryview, count: int, as_text: bool) -> list[Any]:
        strings: list[Any] = []
        at = 0
        try:
            while at < len(binary) and len(strings) <= count:
                start = at + _LENGTH.size
                at = start + _LENGTH.unpack_from(binary, at)[0]
                content = bytes(binary[start:at])
                strings.append(content.decode() if as_text else content)
        except (struct.error, UnicodeError):
            at = -1
        if at != len(binary):
            raise self.refusal(f"its bytes are not {count} length-prefixed UTF-8 strings")
        return strings


def pack_string(text: str) -> bytes:
    content = text.encode(errors="replace")
    return _LENGTH.pack(len(content)) + content


_PACKED_REASONS = np.array(list(map(pack_string, _REASONS)), object)


def pack_strings(count: int, texts: Mapping[int, str]) -> bytes:
    """`count` strings, all empty but for those given by position."""
    parts = [pack_string("")] * count
    packed = {text: pack_string(text) for text in set(texts.values())}
    for at, text in texts.items():
        parts[at] = packed[text]
    return b"".join(parts)


class WantedOutput(msgspec.Struct, gc=False):
    name: str
    parameters: TensorParameters | None = None


class InferRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    inputs: list[Tensor]
    model_name: str | None = None
    id: str | None = None
    outputs: list[WantedOutput] | None = None
    parameters: dict[str, Any] | None = None


class InferReply(msgspec.Struct, omit_defaults=True, gc=False):
    model_name: str
    model_version: str
    outputs: list[Tensor]
    id: str | None = None
    parameters: dict[str, bool | str] | None = None


_DECODER = JsonDecoder(
    InferRequest, '{"inputs": [{"name": ..., "shape": ..., "datatype": ..., "data": ...}]}'
)


class InferenceCodec:
    def __init__(self, model: Model, has_reviews: bool) -> None:
        self._model, self._most = model, most_instances(model.manifest)
        self._input = model.manifest.input
        self._takes_files = bool(self._input.media_types)
        example = model.predict(self._input.example_instance())
        self._outputs: dict[str, tuple[str, list[int]]] = {
            name: ("FP64", list(values.shape[1:]))
            for name in NUMBERS
            if (values := getattr(example, name)) is not None
        } | {"defer": ("BOOL", []), "reason": ("BYTES", []), "cause": ("BYTES", [])}
        if has_reviews:
            self._outputs["review_id"] = "BYTES", []
        shape = list(example.prediction.shape[1:])
        if example.mean is not None:
            self._outputs["mean"] = "FP64", shape
        if example.doubtful is not None:
            self._outputs["doubtful"] = "BOOL", shape[:1]
        self._usual_outputs = list(self._outputs)
        if model.has_quantiles:
            self._outputs["quantiles"] = "FP64", [*shape, -1]
            self._outputs["probability_above"] = "FP64", shape

    def metadata(self) -> dict[str, Any]:
        # Triton's tools need an axis beside the batch's. A request may leave that one out.
        inputs = [(n, kind, [-1, *(s[1:] or [1])]) for n, kind, s in self._input.tensor_metadata()]
        outputs = [(name, kind, [-1, *shape]) for name, (kind, shape) in self._outputs.items()]
        keys = ("name", "datatype", "shape")
        return {
            "name": self._model.name,
            "versions": [self._model.version],
            "platform": "onnx_onnxv1",
            "inputs": [dict(zip(keys, tensor, strict=True)) for tensor in inputs],
            "outputs": [dict(zip(keys, tensor, strict=True)) for tensor in outputs],
        }

    def configuration(self) -> dict[str, Any]:
        """As Triton gives it. Its `dims` leave out the batch axis, which every tensor has."""

        def listed_as(kind: str) -> list[dict[str, Any]]:
            return [
                {
                    "name": tensor["name"],
                    "data_type": "TYPE_" + tensor["datatype"].replace("BYTES", "STRING"),
                    "dims": tensor["shape"][1:],
                }
                for tensor in metadata[kind]
            ]

        metadata = self.metadata()
        about = {name: metadata[name] for name in ("name", "platform")}
        tensors = {"input": listed_as("inputs"), "output": listed_as("outputs")}
        return about | {"max_batch_size": self._most, "dynamic_batching": {}} | tensors

    def decode(self, headers: Headers, body: bytes) -> Decoded:
        if self._takes_files and is_a_file(body):
            decoded = decode_upload(headers, body, self._input, self._most)
            # As in Triton's raw binary request, every output is binary too.
            decoded.context = None, self._wanted(None, True, decoded.parameters)
            return decoded
        request, parts, count = self._parts(headers, body)
        keys = self._take_keys(request, parts, count)
        rows = self._input.read_tensors(parts, count)
        given = request.parameters or {}
        # Clients add parameters of their own, but a misspelt limit must not pass unnoticed.
        known = {k: v for k, v in given.items() if resembles_a_parameter(k)}
        if not _QUERY_PARAMETERS.isdisjoint(given):
            known |= _query_parameters(given)
        identifier = request.id and request.id.encode(errors="replace").decode()
        parameters, binary = read_parameters(known), given.get("binary_data_output") is True
        wanted = self._wanted(request.outputs, binary, parameters)
        return Decoded.of(rows, parameters, (identifier, wanted), keys)

    def encode(self, request: Decoded, result: Results, start: int, stop: int) -> Reply:
        predictions, (identifier, wanted) = result.predictions.between(start, stop), request.context
        tensors, chunks = [], []
        texts = {"review_id": request.review_ids or {}}
        if "cause" in wanted:
            texts["cause"] = predictions.cause_texts()
        for name, binary in wanted.items():
            datatype, shape = self._outputs[name]
            tensor = Tensor(name, [stop - start, *shape], datatype)
            if name == "quantiles":
                tensor.shape[-1] = getattr(predictions, name).shape[-1]
            if binary:
                chunks.append(_as_bytes(predictions, name, texts))
                tensor.parameters = TensorParameters(len(chunks[-1]))
            else:
                tensor.data = _as_json(predictions, name, texts)
            tensors.append(tensor)
        reply = InferReply(self._model.name, self._model.version, tensors, identifier)
        if (is_certified := certified(self._model, request, result)) is not None:
            reply.parameters = {"certified": is_certified}
        if predictions.adjustment is not None:
            reply.parameters = (reply.parameters or {}) | {"adjustment": predictions.adjustment}
        header = msgspec.json.encode(reply)
        if not chunks:
            return Reply(200, header)
        headers = (b"content-type", b"application/octet-stream"), (JSON_LENGTH, b"%d" % len(header))
        return Reply(200, b"".join([header, *chunks]), headers)

    def stored(self, headers: Headers, body: bytes, rows: Sequence[int]) -> list[StoredInstance]:
        if self._takes_files and is_a_file(body):
            return stored_upload(headers, body, self._input, rows)
        request, parts, count = self._parts(headers, body)
        self._take_keys(request, parts, count)
        instances = self._input.tensor_instances(parts, count)
        return [to_stored(self._input, instances[row]) for row in rows]

    def _take_keys(
        self, request: InferRequest, parts: Parts, count: int
    ) -> list[str | None] | None:
        """Their tensor stays among the parts only if it is an input too."""
        if (name := (request.parameters or {}).get("key_input")) is None:
            if KEY not in parts or self._input.has_key_column():
                return None
            name = KEY
        elif not (isinstance(name, str) and name in parts):
            raise HttpError(422, f"key_input: the request has no input {quoted(name)}")
        is_read = name_key(name) in map(name_key, self._input.column_names())
        return read_keys((parts[name] if is_read else parts.pop(name)).column(count), count)

    def _wanted(
        self, outputs: list[WantedOutput] | None, binary: bool, parameters: Parameters | None
    ) -> dict[str, bool]:
        """Each output that was asked for, and whether as bytes."""
        queried = (
            []
            if parameters is None
            else [
                name for name, key in _PARAMETER_OF.items() if getattr(parameters, key) is not None
            ]
        )
        if not outputs:
            return dict.fromkeys(self._usual_outputs + queried, binary)
        wanted = {}
        for output in outputs:
            if output.name not in self._outputs:
                hint = suggestion(output.name, self._outputs)
                raise HttpError(422, f"no output {quoted(output.name)}; {hint}")
            asked = output.parameters.binary_data if output.parameters else None
            wanted[output.name] = binary if asked is None else asked
        # A generic client names every output in the metadata, and gets those that there are.
        names_all = len(wanted) == len(self._outputs)
        for name, key in _PARAMETER_OF.items():
            if name in wanted and name not in queried:
                if not names_all:
                    raise HttpError(422, f"output {quoted(name)} needs the parameter {quoted(key)}")
                del wanted[name]
        return wanted

    def _parts(self, headers: Headers, body: bytes) -> tuple[InferRequest, Parts, int]:
        """The request, its tensors by name, and its number of instances."""
        length = headers.get(JSON_LENGTH, b"%d" % len(body)).strip()
        if not (length.isdigit() and len(length) < 12 and int(length) <= len(body)):
            raise HttpError(
                400, "Inference-Header-Content-Length must be the size of the JSON part"
            )
        document, binary = body[: int(length)], memoryview(body)[int(length) :]
        check_containers(document)
        request = _DECODER.decode(document)
        count = request.inputs[0].shape[0] if request.inputs else 0
        check_count(count, self._most)
        if sum(tensor.binary_size or 0 for tensor in request.inputs) != len(binary):
            raise HttpError(422, f"the binary_data_size values must add up to {len(binary)} bytes")
        parts, at = {}, 0
        for tensor in request.inputs:
            if tensor.name in parts:
                raise tensor.refusal("it is given twice")
            data = binary[at : (at := at + (tensor.binary_size or 0))]
            cells = partial(tensor.cells, data)
            parts[tensor.name] = RequestTensor(tensor.name, tensor.shape, cells)
        return request, parts, count


def _query_parameters(given: dict[str, Any]) -> dict[str, Any]:
    found = {name: value for name, value in given.items() if name in _QUERY_PARAMETERS}
    # A word such as "debug" is the client's own parameter of that name.
    if isinstance(level := found.get("level"), str) and not re.search(r"\d", level):
        del found["level"]
    # The protocol has no lists among its parameters, so some clients can only send text.
    if isinstance(text := found.get("quantiles"), str):
        try:
            found["quantiles"] = [float(level) for level in text.split(",", MOST_QUANTILES)]
        except ValueError:
            wanted = f"1 to {MOST_QUANTILES} numbers with commas between them"
            raise HttpError(422, f"quantiles must be {wanted}, not {quoted(text)}") from None
    return found


def _as_bytes(predictions: Predictions, name: str, texts: dict[str, dict[int, str]]) -> bytes:
    if name == "reason":
        return b"".join(_PACKED_REASONS[predictions.codes].tolist())
    if name in texts:
        return pack_strings(len(predictions), texts[name])
    return bytes(getattr(predictions, name).tobytes())


def _as_json(predictions: Predictions, name: str, texts: dict[str, dict[int, str]]) -> Any:
    if name in texts:
        return [texts[name].get(row, "") for row in range(len(predictions))]
    values = _REASONS[predictions.codes] if name == "reason" else getattr(predictions, name)
    # A tensor may not hold null, and JSON has no NaN. Protobuf's JSON spells it this way too.
    return msgspec.Raw(msgspec.json.encode(values.ravel().tolist()).replace(b"null", b'"NaN"'))
