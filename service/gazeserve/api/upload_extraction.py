"""Extracts an uploaded file from a multipart, JSON, data URL or base64 body, entirely in memory."""

import binascii
import json
import re
from collections.abc import Collection, Iterable

import pybase64
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from gazeserve.errors import InvalidInput

MAX_PARTS = 32
CHUNK_BYTES = 1 << 20
MAX_JSON_COMMAS = 1000  # a body of tiny values needs many times its size in memory when parsed
MAX_JSON_DEPTH = 16
JSON_DEPTH_MESSAGE = f"The JSON body is nested too deeply: the limit is {MAX_JSON_DEPTH} levels."

_LEADING_SPACE = rb"\s{0,1024}+"  # bounded, because a match holds the GIL
# MediaRecorder's media types contain commas: video/webm;codecs=vp8,opus
_DATA_URL_PATTERN = re.compile(_LEADING_SPACE + rb"data:(.{0,200}?;base64|[^,]{0,200}),", re.IGNORECASE)
_WEB_URL_PATTERN = re.compile(_LEADING_SPACE + rb"(https?|blob|file):", re.IGNORECASE)
_BARE_BASE64_PATTERN = re.compile(rb"[\w+/\s-]{64}")
_BOUNDARY_PATTERN = re.compile(_LEADING_SPACE + rb"--([ -~]{1,200})\r\n")
_JSON_PATTERN = re.compile(rb"(\xef\xbb\xbf|\xff\xfe)?" + _LEADING_SPACE + rb'[{\["]')
_URL_SAFE_TRANSLATION = bytes.maketrans(b"-_", b"+/")


def extract_upload(body: bytes, content_type: str, key: str, query_names: Collection[str] = ()) -> bytes:
    """Return the file in `body`. The encoding is detected from the bytes, because `content_type` is often wrong.

    `key` is the file's field in a JSON body. A field in `query_names` is rejected, because ignoring it would
    silently change the result.
    """
    if boundary := find_multipart_boundary(body, content_type):
        body = bytes(extract_multipart_file(bytearray(body), boundary, query_names))
    elif _JSON_PATTERN.match(body):
        return _decode_text(_extract_json_field(body, key, query_names))
    return _decode_text(body) if is_text(body) else body


def is_text(body: bytes | bytearray) -> bool:
    """Return whether `body` starts like a URL, base64 or JSON."""
    return any(
        pattern.match(body) for pattern in (_DATA_URL_PATTERN, _WEB_URL_PATTERN, _BARE_BASE64_PATTERN, _JSON_PATTERN)
    )


def find_multipart_boundary(body: bytes | bytearray, content_type: str) -> bytes | None:
    """Return the multipart boundary from the first line or from `content_type`, or None if there is none."""
    if first_line := _BOUNDARY_PATTERN.match(body):
        return bytes(first_line[1])
    declared_boundary = parse_options_header(content_type)[1].get(b"boundary")
    return declared_boundary if declared_boundary and b"--" + declared_boundary in body[:CHUNK_BYTES] else None


def extract_multipart_file(body: bytearray, boundary: bytes, query_names: Collection[str]) -> bytearray:
    """Reduce `body` in place to the content of its field `file`, so that a large upload is never copied."""
    part_names: list[str] = []
    headers = bytearray()
    file_size_bytes = 0
    is_complete = False

    def append_header_value(data: bytes, start: int, end: int) -> None:
        headers.extend(data[start:end])

    def parse_part_name() -> None:
        header_options = [parse_options_header(bytes(line))[1] for line in headers.splitlines()]
        name = next((options[b"name"] for options in header_options if b"name" in options), b"")
        part_names.append(name.decode(errors="replace"))
        headers.clear()
        if part_names.count("file") > 1:
            raise InvalidInput("The multipart body has more than one field named 'file'. Send one per request.")
        if len(part_names) > MAX_PARTS:
            raise InvalidInput(f"The multipart body has more than {MAX_PARTS} parts.")

    def copy_file_data(data: bytes, start: int, end: int) -> None:
        nonlocal file_size_bytes
        if part_names[-1] == "file":
            body[file_size_bytes : file_size_bytes + end - start] = data[start:end]
            file_size_bytes += end - start

    def mark_complete() -> None:
        nonlocal is_complete
        is_complete = True

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_value": append_header_value,
                "on_header_end": lambda: headers.extend(b"\n"),
                "on_headers_finished": parse_part_name,
                "on_part_data": copy_file_data,
                "on_end": mark_complete,
            },
        )
        for start in range(body.index(b"--" + boundary), len(body), CHUNK_BYTES):
            parser.write(bytes(body[start : start + CHUNK_BYTES]))
    except (FormParserError, ValueError) as error:
        raise InvalidInput(f"The multipart body is malformed: {error}") from error
    if not is_complete:
        raise InvalidInput("The multipart body is truncated: its closing boundary is missing.")
    _check_field_names("multipart field", "file", part_names, query_names)
    del body[file_size_bytes:]
    return body


def _extract_json_field(body: bytes, key: str, query_names: Collection[str]) -> bytes:
    expected_body = f'{{"{key}": "<base64 or a data URL>"}}'
    if body.count(b",") > MAX_JSON_COMMAS:
        raise InvalidInput(f"The JSON body has too many values (over {MAX_JSON_COMMAS}). Expected {expected_body}.")
    fields = parse_json(body)
    if not isinstance(fields, dict):
        raise InvalidInput(f"Expected a JSON object, {expected_body}, got {type(fields).__name__}.")
    _check_field_names("JSON field", key, fields, query_names)
    if not isinstance(fields[key], str):
        raise InvalidInput(f"JSON field {key!r} must be a string of base64 or a data URL, got {fields[key]!r:.40}.")
    return fields[key].encode(errors="replace")


def parse_json(body: bytes) -> object:
    """Parse `body` as JSON. Raises `InvalidInput` if it is malformed or nested deeper than `MAX_JSON_DEPTH`."""
    try:
        value = json.loads(body)
    except ValueError as error:
        raise InvalidInput(f"The body is not valid JSON: {error}") from error
    except RecursionError:
        raise InvalidInput(JSON_DEPTH_MESSAGE) from None
    nodes = [value]
    for _ in range(MAX_JSON_DEPTH):
        nodes = [child for node in nodes if isinstance(node, dict | list) for child in _get_children(node)]
    if any(isinstance(node, dict | list) for node in nodes):
        raise InvalidInput(JSON_DEPTH_MESSAGE)
    return value


def _get_children(container: dict[str, object] | list[object]) -> Iterable[object]:
    return container.values() if isinstance(container, dict) else container


def _check_field_names(field_kind: str, name: str, field_names: Collection[str], query_names: Collection[str]) -> None:
    if name not in field_names:
        raise InvalidInput(f"Expected a {field_kind} {name!r}, got {list(field_names)!r:.200}.")
    if misplaced_names := [field for field in field_names if field in query_names]:
        raise InvalidInput(f"{misplaced_names[0]!r} goes in the URL's query, not in a {field_kind}.")


def _decode_percent_escapes(text: bytes) -> bytes:
    """Decode `%XX` as quoted-printable's `=XX`, in C. `urllib.parse` takes half a second per MB of escapes."""
    return binascii.a2b_qp(text.replace(b"=", b"=3D").replace(b"%", b"=")) if b"%" in text else text


def _decode_text(text: bytes) -> bytes:
    if _WEB_URL_PATTERN.match(text):
        raise InvalidInput("Got a URL, and the service never fetches one. Send the file's bytes, or a data URL.")
    if data_url := _DATA_URL_PATTERN.match(text):
        text = _decode_percent_escapes(text[data_url.end() :])
        if not data_url[1].lower().endswith(b";base64"):
            return text
    base64_text = text.translate(_URL_SAFE_TRANSLATION, delete=b" \t\r\n").rstrip(b"=")
    try:
        return pybase64.b64decode(base64_text + b"=" * (-len(base64_text) % 4), validate=True)
    except ValueError as error:
        raise InvalidInput(f"Not an image or a video: the text is not valid base64 ({error}).") from error
