"""The fuzz targets. Each passes arbitrary bytes to a parser and checks the invariants of its result.

A target may raise `GazeserveError`, which is a rejection. Any other exception is a finding.
"""

import base64
import io
import itertools
import json
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from gazeserve.api.stream_handler import _interpret_text_message
from gazeserve.api.upload_extraction import extract_upload
from gazeserve.attention import dates
from gazeserve.errors import GazeserveError
from gazeserve.media import containers, images
from gazeserve.media.decode_cost import estimate_decode_cost
from gazeserve.schemas.stream_messages import FrameMetadata
from gazeserve.tracking.stream_clock import StreamClock

MAX_PIXELS = 256 * 256  # keeps each execution short
MAX_PERIOD_COUNT = 8
FRAME_INTERVAL_MS = 33
FIELD_SEPARATOR = "\n"


class FuzzTarget(NamedTuple):
    """A function to fuzz, valid inputs to start from, and tokens that the mutator may insert."""

    parse_input: Callable[[bytes], None]
    seeds: Sequence[bytes]
    tokens: Sequence[bytes]

    def run_input(self, data: bytes) -> None:
        """Run one input. Raises only if it is a finding."""
        try:
            self.parse_input(data)
        except GazeserveError as error:
            assert 400 <= error.status < 500, error
            str(error).encode()  # the message must be serializable


def parse_image(data: bytes) -> None:
    """Run the header readers and the decoder."""
    cost = estimate_decode_cost(data)
    header = images.read_baseline_jpeg_header(data, MAX_PIXELS)
    pixels, level = images.decode_downscaled(data, MAX_PIXELS, max_level=len(data) % 2)
    height_px, width_px, channel_count = pixels.shape
    assert pixels.dtype == np.uint8
    assert channel_count == 3
    assert 0 < height_px * width_px <= MAX_PIXELS
    assert cost.pixel_count >= height_px * width_px << 2 * level
    if header:
        assert sorted([header.width_px, header.height_px]) == sorted([width_px << level, height_px << level])


def parse_container(data: bytes) -> None:
    """Detect a video's container, and walk its boxes."""
    containers.is_truncated(data)
    assert containers.require_container(data) == containers.detect_container(bytearray(data))


def parse_upload(data: bytes) -> None:
    """Extract a file. The first line of `data` is the content type, and the rest is the body."""
    content_type, _, body = data.partition(FIELD_SEPARATOR.encode())
    content = extract_upload(body, content_type.decode("latin-1"), "image", {"session_id"})
    assert isinstance(content, bytes)


def parse_report_range(data: bytes) -> None:
    """Parse a report's `from`, `to` and `tz`, one per line, and split the start of the range into periods."""
    start, end, zone_name, *_ = [*data.decode(errors="replace").split(FIELD_SEPARATOR), "", ""]
    zone = dates.parse_timezone(zone_name) if zone_name else dates.extract_timezone(start) or dates.UTC
    start_bucket, end_bucket = dates.parse_bucket_range(start, end, zone)
    if start_bucket is None or end_bucket is None:
        return
    assert start_bucket <= end_bucket
    dates.bucket_to_datetime(end_bucket, zone).isoformat()
    for breakdown in ("hour", "day", "week", "month"):
        edges = [
            *itertools.islice(dates.iter_period_edges(start_bucket, end_bucket, breakdown, zone), MAX_PERIOD_COUNT)
        ]
        assert edges == sorted(edges)


def parse_stream_messages(data: bytes) -> None:
    """Interpret one text message per line, and advance a stream's clock by each frame's timestamp."""
    clock = StreamClock(is_live=len(data) % 2 == 0)
    for index, text in enumerate(data.decode(errors="replace").split(FIELD_SEPARATOR)):
        message = _interpret_text_message(text)
        json.loads(message.model_dump_json())
        if isinstance(message, FrameMetadata):
            previous_time_ms = clock.timing.time_ms
            timing = clock.advance(message.capture_ms, index * FRAME_INTERVAL_MS)
            assert previous_time_ms <= timing.time_ms < math.inf
            for point in filter(None, (message.target, message.cue)):
                assert math.isfinite(point.x + point.y)


def _encode_image_seeds() -> list[bytes]:
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    png_text = PngInfo()
    png_text.add_itxt("XML:com.adobe.xmp", "<tiff:Orientation>3</tiff:Orientation>", zip=True)
    png_text.add_text("Raw profile type exif", f"\nexif\n 32\n{exif.tobytes().hex()}\n")
    variants = [
        ("RGB", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"exif": exif, "restart_marker_blocks": 1}),
        ("L", "JPEG", {"xmp": b'<rdf:Description tiff:Orientation="8"/>'}),
        ("CMYK", "JPEG", {}),
        ("RGBA", "PNG", {"exif": exif}),
        ("P", "PNG", {"pnginfo": png_text}),
        ("I;16", "PNG", {}),
        ("RGB", "WEBP", {}),
        ("RGB", "WEBP", {"lossless": True}),
        ("RGB", "WEBP", {"exif": exif}),
    ]
    seeds = []
    for mode, image_format, options in variants:
        buffer = io.BytesIO()
        image.convert(mode).save(buffer, image_format, **options)
        seeds.append(buffer.getvalue())
    return seeds


_BASE64_IMAGE = base64.b64encode(b"\xff\xd8\xff" + bytes(range(60)))
_MULTIPART_BODY = (
    b'--edge\r\nContent-Disposition: form-data; name="note"\r\n\r\ntext\r\n'
    b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.jpg"\r\nContent-Type: image/jpeg\r\n\r\n'
    b"\xff\xd8\xff\r\n--edge--\r\n"
)

TARGETS = {
    "images": FuzzTarget(
        parse_image,
        _encode_image_seeds(),
        [bytes([0xFF, marker]) for marker in b"\xc0\xc2\xc4\xc9\xd0\xd8\xd9\xda\xdb\xdd\xe1\xee"]
        + b"IHDR IDAT IEND PLTE eXIf iTXt VP8X VP8L ANIM ANMF EXIF Exif\0\0 II*\0 MM\0* tiff:Orientation".split(),
    ),
    "containers": FuzzTarget(
        parse_container,
        [
            b"\0\0\0\x10ftypisom\0\0\0\0\0\0\0\x01mdat\0\0\0\0\0\0\0\x14data\0\0\0\x08moov",
            b"\x1a\x45\xdf\xa3\x01\x42\x86",
            b"RIFF\x08\0\0\0AVI LISTRIFF\x04\0\0\0AVIX",
            (b"\x47" + bytes(187)) * 2,
        ],
        b"ftyp moov mdat moof heic avif #EXTM3U RIFF WAVE WEBP OggS ID3 ffconcat <?xml <MPD \xef\xbb\xbf".split(),
    ),
    "uploads": FuzzTarget(
        parse_upload,
        [
            b"multipart/form-data; boundary=edge\n" + _MULTIPART_BODY,
            b'multipart/form-data; boundary="edge"\npreamble\r\n' + _MULTIPART_BODY,
            b'application/json\n{"image": "data:image/jpeg;base64,' + _BASE64_IMAGE + b'", "other": [1, {"a": null}]}',
            b"text/plain\n" + _BASE64_IMAGE,
            b"\ndata:image/jpeg,%FF%D8%FF",
            b"\n" + '{"image": "AAAA"}'.encode("utf-16"),
        ],
        rb"boundary= name*= name*0= utf-8'' session_id file image data: ;base64, https: \ud800 1e999 [[[[".split(),
    ),
    "dates": FuzzTarget(
        parse_report_range,
        [
            b"2027-03-27\n2027-03-31T18:30:15.5+02:00\nEurope/Paris",
            b"31.12.2026, 11:30 PM\nMarch 2027\n+05:30",
            b"yesterday\nnow\nUTC",
            b"1798761600\n1798848000000\nAustralia/Lord_Howe",
            b"20270101\n9999\n",
            b"12/31/2026 24:00 UTC-3\n1 Feb 2027\n",
        ],
        "today now AM PM UTC GMT Z 24:00 0001 9999 February Pacific/Apia America/Sao_Paulo ٣ ² İ".encode().split(),
    ),
    "stream_messages": FuzzTarget(
        parse_stream_messages,
        [
            b'{"type": "ping"}',
            b'{"type": "frame", "capture_ms": 1}\n{"type": "frame", "capture_ms": 5000.5}\n{"type": "frame"}',
            b'{"type": "frame", "target": {"x": 0.1, "y": 0.9}, "cue": {"x": 0.5, "y": 0.5}}',
        ],
        rb'"type" "frame" "capture_ms" "target" "cue" null true NaN Infinity -1e15 1e999 \ud800 \u0000 [[[['.split(),
    ),
}
