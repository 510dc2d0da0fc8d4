"""Puts a manifest into an ONNX file."""

import onnx

from demur.manifest import METADATA_KEY, Manifest
from demur.seal import BLANK, SEAL_KEY, sealed


def with_manifest(model: onnx.ModelProto, manifest: Manifest) -> bytes:
    onnx.helper.set_model_props(model, {METADATA_KEY: manifest.model_dump_json(), SEAL_KEY: BLANK})
    return sealed(model.SerializeToString(deterministic=True))
