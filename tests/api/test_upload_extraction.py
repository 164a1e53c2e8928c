"""Tests of extracting a file from multipart, JSON, data URL and base64 bodies."""

import base64
import json
import tempfile
from urllib.parse import quote

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gazeserve.api.upload_extraction import extract_upload
from gazeserve.errors import InvalidInput


def encode_json_body(text, encoding="utf-8"):
    return json.dumps({"image": text}).encode(encoding)


def encode_base64(data):
    return base64.b64encode(data).decode()


def encode_multipart_body(**options):
    return httpx.Request("POST", "http://127.0.0.1", **options).read()


BODY_ENCODERS = {
    "raw": lambda data: data,
    "json": lambda data: encode_json_body(encode_base64(data)),
    "json_with_bom": lambda data: encode_json_body(encode_base64(data), "utf-8-sig"),
    "json_utf_16": lambda data: encode_json_body(encode_base64(data), "utf-16"),
    "line_wrapped_base64": lambda data: encode_json_body(base64.encodebytes(data).decode()),
    "unpadded_url_safe_base64": lambda data: encode_json_body(base64.urlsafe_b64encode(data).decode().rstrip("=")),
    "data_url_in_json": lambda data: encode_json_body(f"data:image/png;base64,{encode_base64(data)}"),
    "percent_encoded_data_url": lambda data: encode_json_body(f"data:;base64,{quote(encode_base64(data), safe='')}"),
    "bare_data_url": lambda data: f"data:image/jpeg;base64,{encode_base64(data)}\n".encode(),
    "bare_base64": base64.encodebytes,
    "multipart": lambda data: encode_multipart_body(files={"file": ("é.jpg", data)}, data={"note": "x"}),
    "data_url_in_multipart": lambda data: encode_multipart_body(
        files={"file": (None, f"data:;base64,{encode_base64(data)}")}
    ),
}


@pytest.mark.parametrize("encoder_name", BODY_ENCODERS)
@given(content=st.binary(min_size=60, max_size=200))
def test_extract_upload_decodes_every_encoding(encoder_name, content):
    data = b"\xff\xd8\xff" + content
    assert extract_upload(BODY_ENCODERS[encoder_name](data), "", "image") == data


def test_extract_upload_skips_multipart_preamble():
    body = b'MIME message\r\n--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n\xff\xd8\r\n--b--'
    assert extract_upload(body, "multipart/form-data; boundary=b", "image") == b"\xff\xd8"


def test_extract_upload_needs_no_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    data = b"\xff" * 5_000_000
    assert extract_upload(encode_multipart_body(files={"file": data}), "", "image") == data


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (b'{"image": "abc', "not valid JSON"),
        (b'{"picture": "abcd"}', "'image'.*picture"),
        (b'{"image": null}', "must be a string"),
        (b'["abcd"]', "JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[" + b"0," * 5000 + b"0]", "too many values"),
        (encode_json_body("face.jpg"), "not valid base64"),
        (encode_json_body("http://127.0.0.1/face.jpg"), "never fetches"),
        (b'{"image": "abcd", "session_id": "s"}', "'session_id' goes in the URL's query"),
        (encode_multipart_body(files={"photo": b"x"}), "'file'.*photo"),
        (encode_multipart_body(files=[("file", b"x"), ("file", b"y")]), "more than one"),
        (encode_multipart_body(files={"file": b"x" * 200})[:-60], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_extract_upload_rejects_invalid_body(body, expected_message):
    with pytest.raises(InvalidInput, match=expected_message):
        extract_upload(body, "", "image", ["session_id"])


@given(
    st.sampled_from(list(BODY_ENCODERS)),
    st.integers(0, 300),
    st.integers(0, 9),
    st.binary(max_size=9),
    st.binary(max_size=9),
)
def test_extract_upload_returns_bytes_or_invalid_input_for_corrupt_body(
    encoder_name, start, length, replacement, content_type_option
):
    body = BODY_ENCODERS[encoder_name](bytes(range(70)))
    content_type = f"multipart/form-data; {content_type_option.decode('latin-1')}"
    try:
        data = extract_upload(body[:start] + replacement + body[start + length :], content_type, "image")
    except InvalidInput:
        return
    assert isinstance(data, bytes)


@pytest.mark.parametrize("safe_characters", ["", "=_ \r\n"], ids=["all_escaped", "quoted_printable_syntax_unescaped"])
@pytest.mark.parametrize("change_case", [str.upper, str.lower])
def test_extract_upload_decodes_every_percent_escape(safe_characters, change_case):
    content = bytes(range(256)) + b"=41 =\r\n%41 \n"
    escapes = (chr(byte) if chr(byte) in safe_characters else change_case(f"%{byte:02x}") for byte in content)
    assert extract_upload(f"data:,{''.join(escapes)}".encode(), "", "image") == content


def test_extract_upload_searches_only_limited_leading_whitespace():
    assert extract_upload(b" " * 1024 + b"data:,%FF", "", "image") == b"\xff"
    with pytest.raises(InvalidInput, match="not valid base64"):
        extract_upload(b" " * 1025 + b"data:,%FF", "", "image")
