"""The format of `demur.Client`. It comes to the `:predict` route, under its own media type."""

from collections.abc import Sequence

import numpy as np

from demur.client import packed
from demur.errors import quoted
from demur.inputs.columns import Rows
from demur.model import Model
from demur.service.errors import HttpError
from demur.service.jobs import Decoded, Headers, Reply, Results, StoredInstance
from demur.service.limits import check_count, most_instances
from demur.service.protocols.instances import certified, read_keys
from demur.service.protocols.json import JsonDecoder, check_containers, read_parameters
from demur.service.reviews.capture import to_stored

MEDIA_TYPE = packed.MEDIA_TYPE.encode()
_DECODER = JsonDecoder(packed.PackedRequest, "it with demur.Client")


class PackedCodec:
    def __init__(self, model: Model) -> None:
        self._model, self._input = model, model.manifest.input
        self._most = most_instances(model.manifest)

    def decode(self, headers: Headers, body: bytes) -> Decoded:
        check_containers(body)
        request, model = _DECODER.decode(body), self._model
        if request.version != model.version:
            why = f"{model.name} has version {model.version}, not {quoted(request.version)}"
            raise HttpError(packed.OTHER_VERSION, why)
        matrix = None if request.matrix is None else self._input.read_matrix(request.matrix)
        count = len(request.instances if matrix is None else matrix)
        check_count(count, self._most)
        keys = None if request.keys is None else read_keys(request.keys, count)
        parameters = read_parameters(request.parameters)
        if matrix is not None:
            return Decoded.of(self._with_instances(matrix, request), parameters, keys=keys)
        values, problems, windows = self._input.read_json(request.instances)
        return Decoded(count, values, problems, parameters, None, windows, keys=keys)

    def _with_instances(self, matrix: np.ndarray, request: packed.PackedRequest) -> Rows:
        positions, instances = request.positions, request.instances
        inside = {row for row in positions if 0 <= row < len(matrix)}
        if not len(inside) == len(positions) == len(instances):
            raise HttpError(422, "positions must name a row of the matrix for each instance")
        if not positions:
            return Rows(matrix)
        values, problems, _ = self._input.read_json(instances)
        matrix[positions] = np.reshape(values, (len(positions), -1))
        return Rows(matrix, {positions[at]: problem for at, problem in problems.items()})

    def stored(self, headers: Headers, body: bytes, rows: Sequence[int]) -> list[StoredInstance]:
        request = _DECODER.decode(body)
        if request.matrix is None:
            instances = [request.instances[row] for row in rows]
        else:
            given = dict(zip(request.positions, request.instances, strict=True))
            spelt = self._input.matrix_instances(self._input.read_matrix(request.matrix)[rows, :])
            instances = list(map(given.get, rows, spelt))
        return [to_stored(self._input, instance) for instance in instances]

    def encode(self, request: Decoded, result: Results, start: int, stop: int) -> Reply:
        body = packed.pack(
            result.predictions.between(start, stop),
            self._model.version,
            bool(certified(self._model, request, result)),
            request.review_ids or {},
        )
        return Reply(200, body, ((b"content-type", MEDIA_TYPE),))
