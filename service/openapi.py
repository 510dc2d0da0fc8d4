"""The OpenAPI document, with each model's own columns and a request that works."""

from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from demur.columns import CategoryColumn, Column
from demur.model import Model
from demur.service.inference_codec import InferReply, InferRequest, datatype_of
from demur.service.instances_codec import PredictReply, most_instances
from demur.service.jobs import Parameters
from demur.service.registry import Registry, infer_path, predict_path
from demur.summary import column_words, method_line, policy_line

Schema = dict[str, Any]
ERRORS = {
    "400": "The body is not JSON.",
    "413": "The body, or its number of instances, is over the limit.",
    "415": "The body is compressed.",
    "422": "An instance or a parameter cannot be read.",
    "429": "The model's queue is full. Retry after the Retry-After header's seconds.",
}


class Error(msgspec.Struct):
    """What is wrong, where, and what to do."""

    error: str


def describe_api(app: FastAPI, registry: Registry) -> Schema:
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    kinds = [Parameters, PredictReply, InferRequest, InferReply, Error]
    _, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
    paths = {}
    for name, served in registry.models.items():
        model = served.model
        request = {"schema": _request(model), "example": {"instances": [model.manifest.example]}}
        paths[predict_path(name)] = _operation(model, "predict", request, PredictReply)
        if len(registry.models) == 1:
            paths["/predict"] = paths[predict_path(name)]
        tensors = {"schema": _reference(InferRequest), "example": _infer_example(model)}
        infer = _operation(model, "open inference", tensors, InferReply)
        document["paths"][infer_path(name)] = infer
    document["paths"] = paths | document["paths"]
    return document


def _operation(model: Model, tag: str, request: Schema, reply: type) -> Schema:
    def response(description: str, kind: type) -> Schema:
        content = {"application/json": {"schema": _reference(kind)}}
        return {"description": description, "content": content}

    operation = {
        "tags": [tag],
        "summary": f"Predict with {model.name}",
        "description": f"{method_line(model.manifest)}\n\n{policy_line(model.manifest)}",
        "requestBody": {"required": True, "content": {"application/json": request}},
        "responses": {"200": response("One answer for each instance, in order.", reply)}
        | {status: response(meaning, Error) for status, meaning in ERRORS.items()},
    }
    return {"post": operation}


def _request(model: Model) -> Schema:
    columns = {column.name: _cell(column) for column in model.manifest.columns}
    by_name = {"title": "By name", "type": "object", "properties": columns, "required": [*columns]}
    in_order = {
        "title": "In order",
        "type": "array",
        "prefixItems": list(columns.values()),
        "minItems": len(columns),
        "maxItems": len(columns),
    }
    instances = {
        "type": "array",
        "items": {"anyOf": [by_name, in_order]},
        "minItems": 1,
        "maxItems": most_instances(model),
    }
    properties = {"instances": instances, "parameters": _reference(Parameters)}
    return {"type": "object", "properties": properties, "required": ["instances"]}


def _cell(column: Column) -> Schema:
    kind = "number" if column.kind == "number" else "string"
    schema = {"type": [kind, "null"], "title": column.name, "description": column_words(column)}
    if isinstance(column, CategoryColumn):
        return schema | {"examples": list(column.levels[:50])}
    return schema


def _infer_example(model: Model) -> Schema:
    kinds = map(datatype_of, model.manifest.columns)
    tensors = [
        {"name": name, "shape": [1], "datatype": kind, "data": [value]}
        for (name, value), kind in zip(model.manifest.example.items(), kinds, strict=True)
    ]
    return {"inputs": tensors}


def _reference(kind: type) -> Schema:
    return {"$ref": f"#/components/schemas/{kind.__name__}"}
