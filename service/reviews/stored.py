"""An instance as its caller sent it, in the form that the review queue keeps."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from demur.inputs.base import Input
from demur.inputs.instances import KEY

LONGEST_KEY = 200


class StoredInstance(msgspec.Struct, gc=False):
    instance: str
    """JSON, without the image."""
    key: str | None = None
    image: bytes | None = None


def key_text(key: object) -> str | None:
    """7, 7.0 and "7" are one key. One that a database could not hold or index becomes its hash."""
    if key is None:
        return None
    key = int(key) if isinstance(key, float) and key.is_integer() else key
    text = key if isinstance(key, str) else json.dumps(key, sort_keys=True)
    if len(text) <= LONGEST_KEY and text.isprintable():
        return text
    return "sha256:" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def to_stored(model_input: Input, instance: Any, key: object = None) -> StoredInstance:
    key = instance.get(KEY, key) if isinstance(instance, Mapping) else key
    stored, file = model_input.to_store(instance)
    return StoredInstance(json.dumps(stored, default=_plain), key_text(key), file)


def _plain(value: np.ndarray | np.generic) -> Any:
    return value.tolist()
