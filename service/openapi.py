"""The OpenAPI document, with each model's own columns and a request that works."""

import re
from typing import Any

import msgspec
import numpy as np
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from demur.inputs.base import array_schema, object_schema
from demur.inputs.image import IMAGE
from demur.model import Model
from demur.predictions import PredictReply
from demur.service.jobs import Parameters
from demur.service.limits import most_instances
from demur.service.protocols.open_inference import InferReply, InferRequest
from demur.service.state import Service, infer_path, predict_path
from demur.text.summary import method_line, policy_line

Schema = dict[str, Any]
JSON = "application/json"
ERRORS = {
    "400": "The body is not JSON.",
    "401": "The key is missing or wrong.",
    "403": "Another site's page sent the request.",
    "413": "The body, or its number of instances, is over the limit.",
    "415": "The body is compressed.",
    "422": "An instance or a parameter cannot be read.",
    "429": "The model's queue is full. Retry after the Retry-After header's seconds.",
    "503": "The review store is down, or the service is stopping. Retry after Retry-After.",
    "504": "The review store went silent during a commit. Retry with the same Idempotency-Key.",
}
# Left to itself, Swagger UI would fill these bodies with random text that fits their schemas.
REVIEW_EXAMPLES = {
    "/v1/reviews/claim": {"reviewer": "ada"},
    "/v1/reviews/{review_id}/release": {"reviewer": "ada"},
    "/v1/reviews/{review_id}/decision": {"reviewer": "ada", "decision": "accept"},
    "/v1/reviews/{review_id}/undo": {"reviewer": "ada"},
    "/v1/reviews/labels": {"labels": [{"key": "example", "value": 23.9}]},
}


class Error(msgspec.Struct):
    """What is wrong, where, and what to do."""

    error: str


def describe_api(app: FastAPI, service: Service, with_models: bool) -> Schema:
    """A caller without a key is told nothing of the models."""
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    kinds = [Parameters, PredictReply, InferRequest, InferReply, Error]
    _, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
    for unused in ("HTTPValidationError", "ValidationError"):
        document["components"]["schemas"].pop(unused, None)
    for operation in (each for path in document["paths"].values() for each in path.values()):
        operation["responses"].pop("422", None)
        operation["responses"]["default"] = _response("What is wrong, and what to do.", Error)
    for path, body in REVIEW_EXAMPLES.items() if service.writer else ():
        document["paths"][path]["post"]["requestBody"]["content"][JSON]["example"] = body
    if service.access.api_keys:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    paths = {} if with_models else {"/v1/models/{name}:predict": _any_model()}
    for name, served in service.registry.models.items() if with_models else ():
        model = served.model
        example = {"instances": [model.manifest.input.example_instance()]}
        request = {"schema": _request(model), "example": example}
        paths[predict_path(name)] = _operation(model, "predict", request, PredictReply)
        paths[predict_path(name)]["post"]["requestBody"]["content"] |= _uploads(model)
        if name == service.registry.default:
            paths["/predict"] = paths[predict_path(name)]
        tensors = {"schema": _reference(InferRequest), "example": _infer_example(model)}
        infer = _operation(model, "open inference", tensors, InferReply)
        document["paths"][infer_path(name)] = infer
    document["paths"] = paths | document["paths"]
    return document


def _uploads(model: Model) -> Schema:
    """The bodies other than JSON that a model takes."""
    model_input, file = model.manifest.input, {"type": "string", "format": "binary"}
    if not model_input.media_types:
        return {}
    names = model_input.instance_schema()["properties"]
    fields = {name: {"type": "string", "default": ""} for name in names}
    form = {"type": "object", "properties": fields | {IMAGE: file}, "required": [IMAGE]}
    bodies = dict.fromkeys(model_input.media_types, file) | {"multipart/form-data": form}
    return {media_type: {"schema": schema} for media_type, schema in bodies.items()}


def _response(description: str, kind: type) -> Schema:
    return {"description": description, "content": {JSON: {"schema": _reference(kind)}}}


def _post(tag: str, request: Schema, responses: Schema, **details: Any) -> Schema:
    body = {"required": True, "content": {JSON: request}}
    return {"post": {"tags": [tag], **details, "requestBody": body, "responses": responses}}


def _any_model() -> Schema:
    body = {"type": "object", "properties": {"instances": {"type": "array", "items": {}}}}
    name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    responses = {"200": _response("One answer for each instance.", PredictReply)}
    about = "GET /v1/models/{name} gives the model's inputs and an example."
    return _post("predict", {"schema": body}, responses, description=about, parameters=[name])


def _operation(model: Model, tag: str, request: Schema, reply: type) -> Schema:
    responses = {"200": _response("One answer for each instance, in order.", reply)}
    responses |= {status: _response(meaning, Error) for status, meaning in ERRORS.items()}
    about = f"{method_line(model.manifest)}\n\n{policy_line(model.manifest)}"
    # A description is Markdown, and this one has the targets' names in it.
    about = re.sub(r"[\\`*_~\[\]<>&]", r"\\\g<0>", about)
    return _post(tag, request, responses, summary=f"Predict with {model.name}", description=about)


def _request(model: Model) -> Schema:
    instances = array_schema(model.manifest.input.instance_schema(), 1)
    instances["maxItems"] = most_instances(model.manifest)
    about = "Your own name for each instance, by which its real value can be sent later."
    keys = {"type": "array", "items": {"type": ["string", "number", "null"]}, "description": about}
    return object_schema({"instances": instances}, parameters=_reference(Parameters), keys=keys)


def _infer_example(model: Model) -> Schema:
    tensors = []
    for name, value in model.manifest.input.example_instance().items():
        # A tensor may not hold null, and an empty text is a missing value in any column.
        data = [value["b64"] if isinstance(value, dict) else "" if value is None else value]
        datatype = "BYTES" if isinstance(data[0], str) else "FP64"
        tensors.append({"name": name, "shape": np.shape(data), "datatype": datatype, "data": data})
    return {"inputs": tensors}


def _reference(kind: type) -> Schema:
    return {"$ref": f"#/components/schemas/{kind.__name__}"}
