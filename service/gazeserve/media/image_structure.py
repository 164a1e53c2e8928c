"""Reduces a JPEG or PNG to the parts that define its pixels, within limits that bound the work of decoding it.

A pixel limit alone does not: each JPEG scan is a pass over all pixels, and Pillow parses and decompresses every
metadata segment in Python.
"""

import re
import zlib
from typing import NamedTuple

from gazeserve.errors import PayloadTooLarge
from gazeserve.media.orientation import EXIF_PREFIX, MAX_TEXT_METADATA_BYTES, ImageMetadata

MAX_JPEG_SCANS = 32  # libjpeg's progressive mode writes 10, or 18 for CMYK.
MAX_JPEG_SEGMENTS = 2048
MAX_PNG_CHUNKS = 65_536

SOF0_MARKER = 0xC0  # Start of a baseline frame.
DHT_MARKER = 0xC4  # Huffman tables.
EOI_MARKER = 0xD9  # End of image.
SOS_MARKER = 0xDA  # Start of scan.
DRI_MARKER = 0xDD  # Restart interval.
APP1_MARKER = 0xE1  # EXIF or XMP metadata.
FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {DHT_MARKER, 0xC8, 0xCC}
METADATA_MARKERS = frozenset(range(0xE1, 0xFF)) - {0xEE}  # APP0 (JFIF) and APP14 (Adobe) define the color space.
END_OF_IMAGE = b"\xff\xd9"
MARKER_PATTERN = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # Restart markers are part of a scan's data.
SEARCH_WINDOW_BYTES = 64 << 10  # A search holds the GIL.
COEFFICIENTS_PER_BLOCK = 64
MIN_ZERO_PADDING = bytes(4)
JPEG_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_PIXEL_CHUNKS = frozenset({b"IHDR", b"PLTE", b"IDAT", b"IEND"})
PNG_CHUNK_OVERHEAD_BYTES = 12  # Length, type and CRC.
PNG_TEXT_CHUNKS = frozenset({b"tEXt", b"zTXt", b"iTXt"})
PNG_XMP_KEYWORD = b"XML:com.adobe.xmp\0"
PNG_EXIF_KEYWORD = b"Raw profile type exif\0"  # as ImageMagick and GIMP write it

HEIF_SIGNATURE_PATTERN = re.compile(rb"....ftyp(hei[cx]|mif1|avif)", re.DOTALL)  # HEIC or AVIF


class JpegStructure(NamedTuple):
    """A JPEG without its metadata and the padding between its segments."""

    data: bytes
    """The remaining segments and scans, without the end marker."""
    metadata: ImageMetadata
    markers: list[int]
    has_end_marker: bool
    has_all_scans: bool
    """Whether the scan headers cover every coefficient at full precision."""
    has_padding: bool


def parse_jpeg(data: bytes) -> JpegStructure:
    """Parse the segments of a JPEG. Raises `PayloadTooLarge` above `MAX_JPEG_SCANS` or `MAX_JPEG_SEGMENTS`."""
    view = memoryview(data)
    parts = [view[:2]]
    markers: list[int] = []
    exif = b""
    xmp = b""
    missing_coefficient_count = 0
    has_padding = False
    offset = _find_marker(data, 2)
    while offset < len(data) and (marker := data[offset + 1]) != EOI_MARKER:
        markers.append(marker)
        _check_count(len(markers), MAX_JPEG_SEGMENTS, "JPEG", "segments")
        segment_end = offset + 2 + max(2, int.from_bytes(data[offset + 2 : offset + 4]))
        payload = data[offset + 4 : segment_end]
        next_offset = _find_marker(data, segment_end)
        if marker == SOS_MARKER:
            _check_count(markers.count(SOS_MARKER), MAX_JPEG_SCANS, "JPEG", "scans")
            missing_coefficient_count -= _count_final_coefficients(payload)
            segment_end = next_offset
        elif marker in FRAME_MARKERS:
            missing_coefficient_count = COEFFICIENTS_PER_BLOCK * int.from_bytes(payload[5:6])
        elif marker == APP1_MARKER and not exif and payload.startswith(EXIF_PREFIX):
            exif = payload
        elif marker == APP1_MARKER and payload.startswith(JPEG_XMP_PREFIX):
            xmp = payload
        if marker not in METADATA_MARKERS:
            parts.append(view[offset:segment_end])
        has_padding |= next_offset > segment_end
        offset = next_offset
    has_end_marker = offset < len(data)
    stripped = b"".join(parts)
    if not has_end_marker and stripped.endswith(MIN_ZERO_PADDING):
        # Zeros are valid scan data, so they would hide a truncation. A complete scan may end with one.
        stripped = stripped.rstrip(b"\0") + b"\0"
    metadata = ImageMetadata(exif, xmp)
    return JpegStructure(stripped, metadata, markers, has_end_marker, missing_coefficient_count <= 0, has_padding)


def strip_png(data: bytes) -> tuple[bytes, ImageMetadata]:
    """Return a PNG without its ancillary chunks, and its metadata. Raises `PayloadTooLarge` above `MAX_PNG_CHUNKS`."""
    view = memoryview(data)
    offset = len(PNG_SIGNATURE)
    parts = [view[:offset]]
    exif = b""
    text_chunks = {PNG_EXIF_KEYWORD: b"", PNG_XMP_KEYWORD: b""}
    chunk_type = b""
    chunk_count = 0
    while offset < len(data) and chunk_type != b"IEND":
        chunk_count += 1
        _check_count(chunk_count, MAX_PNG_CHUNKS, "PNG", "chunks")
        chunk_end = offset + PNG_CHUNK_OVERHEAD_BYTES + int.from_bytes(data[offset : offset + 4])
        chunk_type = data[offset + 4 : offset + 8]
        if chunk_type in PNG_PIXEL_CHUNKS:
            parts.append(view[offset:chunk_end])
        elif chunk_type == b"eXIf":
            exif = data[offset + 8 : chunk_end - 4]
        elif chunk_type in PNG_TEXT_CHUNKS:
            for keyword in text_chunks:
                if data.startswith(keyword, offset + 8):
                    text_chunks[keyword] = data[offset:chunk_end]
        offset = chunk_end
    raw_exif, xmp = (_read_png_text(chunk, keyword) for keyword, chunk in text_chunks.items())
    return b"".join(parts), ImageMetadata(exif or _decode_raw_profile(raw_exif), xmp)


def _read_png_text(chunk: bytes, keyword: bytes) -> bytes:
    """Return up to `MAX_TEXT_METADATA_BYTES` of a text chunk's value, or nothing if the chunk is empty or corrupt."""
    chunk_type = chunk[4:8]
    value = chunk[8 + len(keyword) : -4]
    is_compressed = chunk_type == b"zTXt"
    if is_compressed:
        value = value[1:]
    elif chunk_type == b"iTXt":
        is_compressed = value.startswith(b"\1")
        value = value[2:].split(b"\0", 2)[-1]  # after the language tag and the translated keyword
    try:
        return zlib.decompressobj().decompress(value, MAX_TEXT_METADATA_BYTES) if is_compressed else value
    except zlib.error:
        return b""


def _decode_raw_profile(text: bytes) -> bytes:
    """Return the data of an ImageMagick raw profile: hexadecimal digits after three header lines."""
    try:
        return bytes.fromhex(text.split(b"\n", 3)[-1].decode())
    except ValueError:
        return b""


def _find_marker(data: bytes, start: int) -> int:
    """Return the offset of the first marker from `start`, or `len(data)`."""
    for window_start in range(start, len(data), SEARCH_WINDOW_BYTES):
        if match := MARKER_PATTERN.search(data, window_start, window_start + SEARCH_WINDOW_BYTES + 1):
            return match.start()
    return len(data)


def _count_final_coefficients(scan_header: bytes) -> int:
    """Return how many coefficients, over all of its components, the scan brings to full precision."""
    if len(scan_header) < 4:
        return 0
    first_index, last_index, approximation_bits = scan_header[-3:]
    return 0 if approximation_bits & 0x0F else scan_header[0] * (last_index - first_index + 1)


def _check_count(count: int, max_count: int, format_name: str, unit: str) -> None:
    if count > max_count:
        raise PayloadTooLarge(f"The {format_name} image exceeds the limit of {max_count:,} {unit}. Encode it again.")
