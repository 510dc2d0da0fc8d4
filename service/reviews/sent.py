"""An instance as its caller sent it, in the form that the review queue keeps."""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from demur.errors import DemurError
from demur.inputs.image import BOX_NAMES, ImageInput, file_and_box
from demur.inputs.instances import KEY

LONGEST_KEY = 200


class Sent(msgspec.Struct, gc=False):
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


def as_sent(instance: Any, has_image: bool = False, key: object = None) -> Sent:
    image, fields = None, instance if isinstance(instance, Mapping) else {}
    key = fields.get(KEY, key)
    if has_image:
        images = (ImageInput.name, "b64")
        kept = {
            name: value for name, value in fields.items() if name.casefold().strip() not in images
        }
        with contextlib.suppress(DemurError):
            image, box = file_and_box(instance)
            kept = {n: v for n, v in kept.items() if n.casefold().strip() not in BOX_NAMES}
            kept |= {"box": box} if box else {}
        instance = kept
    return Sent(json.dumps(instance, default=_plain), key_text(key), image)


def _plain(value: np.ndarray | np.generic) -> Any:
    return value.tolist()
