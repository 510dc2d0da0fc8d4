"""A graph and its manifest to a model file. Unlike an export, it needs no compiler."""

import onnx

from demur.manifest import BLANK, METADATA_KEY, SEAL_KEY, Manifest, sealed


def with_manifest(model: onnx.ModelProto, manifest: Manifest) -> bytes:
    stored = manifest.model_dump_json(context="file")
    onnx.helper.set_model_props(model, {METADATA_KEY: stored, SEAL_KEY: BLANK})
    return sealed(model.SerializeToString(deterministic=True))
