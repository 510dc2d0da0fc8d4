"""A model file holds its own SHA-256, because a damaged weight would still load and answer."""

import hashlib

from demur.errors import DemurError

SEAL_KEY = "demur.sha256"
BLANK = "#" * 64


def sealed(content: bytes) -> bytes:
    """`content` has BLANK where the hash goes, and nowhere after that."""
    before, _, after = content.rpartition(BLANK.encode())
    return before + hashlib.sha256(content).hexdigest().encode() + after


def check_seal(content: bytes, seal: str) -> None:
    if hashlib.sha256(content.replace(seal.encode(), BLANK.encode())).hexdigest() != seal:
        raise DemurError("it has been damaged or edited since it was written; copy it again")
