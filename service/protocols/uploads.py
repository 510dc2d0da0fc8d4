"""A file as the whole body, or files in a form, with their options in the URL or the form."""

import hashlib
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from multipart import MultipartError, MultipartSegment, PushMultipartParser

from demur.errors import quoted
from demur.inputs.base import Input, Json
from demur.inputs.image import BOX_NAMES, IMAGE, LIKE_A_BOX
from demur.inputs.instances import KEY
from demur.service.errors import HttpError
from demur.service.jobs import Headers
from demur.service.protocols.json import PARAMETERS, is_a_file, resembles_a_parameter

QUERY = b":query"
"""Carries the URL's query among the headers. No header that a client sends can have this name."""
MOST_PARTS, LONGEST_FIELD = 1_000, 10_000
_FORM = "send one as `curl -F image=@photo.jpg` does"
_WORDS = {"true": True, "on": True, "": True, "1": True, "false": False, "0": False}

Fields = list[tuple[str, str]]


class Upload(NamedTuple):
    instances: list[Json]
    parameters: Json
    keys: list[Any] | None
    content: bytes
    """The same for a retry, though a form's boundary differs each time."""


def with_query(headers: Headers, query: bytes, model_input: Input, body: bytes) -> Headers:
    """Beside JSON, an option in the URL is refused, since ignoring it could be unsafe."""
    if model_input.media_types and is_a_file(body):
        return {**headers, QUERY: query}
    for name, _ in _query_fields(query):
        if name in BOX_NAMES or resembles_a_parameter(name):
            raise HttpError(422, f"{quoted(name)} is not read from the URL; put it in the JSON")
    return headers


def read_upload(headers: Headers, body: bytes, model_input: Input) -> Upload:
    """Of a body that `is_a_file`."""
    # Some clients put their API key in the URL under this name.
    fields = [field for field in _query_fields(headers.get(QUERY, b"")) if field[0] != KEY]
    files, form = _read_form(body) if body[:4].lstrip().startswith(b"--") else ([body], [])
    by_name: dict[str, list[str]] = {}
    for name, text in fields + form:
        by_name.setdefault(name, []).append(text.strip())
    instances: list[Json] = [{IMAGE: file} for file in files]
    parameters, keys, columns = {}, None, set(model_input.column_names()) - {IMAGE}
    for name, texts in by_name.items():
        if name in columns or name == KEY or LIKE_A_BOX.fullmatch(name):
            if len(texts) != len(files):
                counts = f"{len(texts):,} of {quoted(name)} for {len(files):,}"
                raise HttpError(422, f"give one for each file: there are {counts}")
            if name not in columns and name == KEY:
                keys = [text or None for text in texts]
                continue
            for instance, text in zip(instances, texts, strict=True):
                instance[name] = _numbers(text)
        elif name in PARAMETERS or resembles_a_parameter(name):
            if len(set(texts)) > 1:
                raise HttpError(422, f"{quoted(name)} is given twice")
            (text, *_) = texts
            # An empty limit in a URL is likely a slip, so it must not mean that there is none.
            value = _numbers(text) if text else text
            parameters[name] = _WORDS.get(text.lower(), text) if name == "dry_run" else value
    content = b"".join(hashlib.sha256(part).digest() for part in (repr(by_name).encode(), *files))
    return Upload(instances, parameters, keys, content)


def _query_fields(query: bytes) -> Fields:
    return parse_qsl(query.decode(errors="replace"), keep_blank_values=True)


def _read_form(body: bytes) -> tuple[list[bytes], Fields]:
    """The boundary is taken from the body, since a Content-Type set by hand often lacks it."""
    boundary = body[:100].lstrip()[2:].partition(b"\r\n")[0]
    parts: list[tuple[MultipartSegment, list[bytes]]] = []
    try:
        with PushMultipartParser(boundary, max_segment_count=MOST_PARTS) as parser:
            for event in parser.parse(body):
                if isinstance(event, MultipartSegment):
                    parts.append((event, []))
                elif event:
                    parts[-1][1].append(bytes(event))
    except MultipartError as error:
        raise HttpError(400, f"the form cannot be read ({str(error)[:200]}); {_FORM}") from None
    files, fields = [], []
    for part, chunks in parts:
        content, name = b"".join(chunks), part.name or ""
        # Python's `requests` gives a file name to every part of `files`, even a box.
        is_named = name in (KEY, *BOX_NAMES, *PARAMETERS)
        if part.filename and not is_named:
            files.append(content)
        elif len(content) > LONGEST_FIELD:
            raise HttpError(422, f"the field {quoted(name)} is too long for text; {_FORM}")
        elif content.strip() or name not in PARAMETERS:
            # A browser sends an empty field for an option that was left alone.
            fields.append((name, content.decode(errors="replace")))
    if not files:
        raise HttpError(422, f"the form has no file; {_FORM}")
    return files, fields


def _numbers(text: str) -> Any:
    """One number, or a list of them. Other text is left for its reader to take or refuse."""
    try:
        numbers = [float(part) for part in text.strip("[]()").split(",")]
    except ValueError:
        return text or None
    return numbers[0] if len(numbers) == 1 and "[" not in text else numbers
