"""Estimates from an encoded image's header how much work decoding it takes. It is fast enough for the event loop."""

import math
import struct
from typing import NamedTuple

from gazeserve.limits import DEFAULT_MAX_PIXELS
from gazeserve.media.image_structure import (
    FRAME_MARKERS,
    HEIF_SIGNATURE_PATTERN,
    MARKER_PATTERN,
    PNG_SIGNATURE,
    SOF0_MARKER,
)

MAX_HEADER_SEGMENTS = 64
MAX_PADDING_BYTES = 1024
SLOW_CODEC_FACTOR = 4  # progressive JPEG, PNG and WebP, relative to baseline JPEG
PIXELS_PER_ENCODED_BYTE = 2  # entropy decoding takes about as long for one byte as the rest does for two pixels
WEBP_SIDE_MASK = 0x3FFF


class DecodeCost(NamedTuple):
    """What decoding an image needs."""

    pixel_count: int
    """Proportional to the peak memory."""
    work: float
    """The time, as the pixel count of a baseline JPEG that takes as long."""


UNKNOWN_COST = DecodeCost(DEFAULT_MAX_PIXELS, math.inf)


def estimate_decode_cost(data: bytes) -> DecodeCost:
    """Return the cost of decoding `data`: `UNKNOWN_COST` if its header does not tell, and none if it is no image."""
    codec_factor = SLOW_CODEC_FACTOR
    try:
        if data.startswith(b"\xff\xd8\xff"):
            if (frame_offset := _find_jpeg_frame(data)) is None:
                return UNKNOWN_COST
            pixel_count = math.prod(struct.unpack_from(">HH", data, frame_offset + 5))
            if data[frame_offset + 1] == SOF0_MARKER:
                codec_factor = 1
        elif data.startswith(PNG_SIGNATURE):
            if data[12:16] != b"IHDR":
                return UNKNOWN_COST
            pixel_count = math.prod(struct.unpack_from(">II", data, 16))
        elif data.startswith(b"RIFF"):
            pixel_count = math.prod(_read_webp_size(data))
        else:
            return UNKNOWN_COST if HEIF_SIGNATURE_PATTERN.match(data) else DecodeCost(0, 0)
    except struct.error:  # The data ends within its header, so the decoder rejects it at once.
        return DecodeCost(0, 0)
    return DecodeCost(pixel_count, max(codec_factor * pixel_count, PIXELS_PER_ENCODED_BYTE * len(data)))


def _find_jpeg_frame(data: bytes) -> int | None:
    """Return the offset of the frame header, or None if it is not among the first segments."""
    offset = 2
    for _ in range(MAX_HEADER_SEGMENTS):
        if not (match := MARKER_PATTERN.search(data, offset, offset + MAX_PADDING_BYTES)):
            break
        offset = match.start()
        if data[offset + 1] in FRAME_MARKERS:
            return offset
        offset += 2 + max(2, int.from_bytes(data[offset + 2 : offset + 4]))
    return None


def _read_webp_size(data: bytes) -> tuple[int, int]:
    chunk_type = data[12:16]
    if chunk_type == b"VP8X":
        return int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
    if chunk_type == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & WEBP_SIDE_MASK) + 1, (bits >> 14 & WEBP_SIDE_MASK) + 1
    width_px, height_px = struct.unpack_from("<HH", data, 26)
    return width_px & WEBP_SIDE_MASK, height_px & WEBP_SIDE_MASK
