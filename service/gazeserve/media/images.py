"""Decodes JPEG, PNG, WebP, HEIC and AVIF to upright RGB pixels, and encodes JPEG and PNG, in memory."""

import io
import math
from typing import Literal, NamedTuple

import numpy as np
import simplejpeg
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from gazeserve.errors import GazeserveError, InvalidInput
from gazeserve.limits import DEFAULT_MAX_PIXELS, validate_image_size
from gazeserve.media.containers import is_truncated
from gazeserve.media.image_structure import (
    DHT_MARKER,
    DRI_MARKER,
    END_OF_IMAGE,
    HEIF_SIGNATURE_PATTERN,
    PNG_SIGNATURE,
    SOF0_MARKER,
    SOS_MARKER,
    JpegStructure,
    parse_jpeg,
    strip_png,
)
from gazeserve.media.isolated_decoder import decode_in_child_process, iter_rgb_strips
from gazeserve.media.orientation import ImageMetadata

# EXIF orientation -> (whether to mirror first, counterclockwise quarter turns after that).
_ORIENTATIONS = {2: (True, 0), 3: (False, 2), 4: (True, 2), 5: (True, 1), 6: (False, 3), 7: (True, 3), 8: (False, 1)}
_IDENTITY_ORIENTATION = (False, 0)

BASELINE_COLOR_FORMATS = {("YCbCr", "420"), ("YCbCr", "422"), ("YCbCr", "444"), ("Gray", "Gray")}
MAX_PYRAMID_LEVEL = 3
# Pillow holds the GIL while it allocates a PNG, and for all of decoding a WebP. 4K and 1920x1200 fit.
MAX_IN_PROCESS_PIXELS = {JpegImageFile: math.inf, PngImageFile: 9_000_000, WebPImageFile: 2_400_000}

ImageFormat = Literal["jpeg", "png"]
PillowImageFile = JpegImageFile | PngImageFile | WebPImageFile


class BaselineJpegHeader(NamedTuple):
    """A JPEG's stored size. To make it upright, mirror it if `mirror`, then rotate `quarter_turns` counterclockwise."""

    width_px: int
    height_px: int
    mirror: bool
    quarter_turns: int


def is_image(data: bytes) -> bool:
    """Return whether `data` starts with the signature of a supported image format."""
    return _detect_file_class(data) is not None or is_heif(data)


def is_heif(data: bytes) -> bool:
    """Return whether `data` starts with a HEIC or AVIF signature."""
    return HEIF_SIGNATURE_PATTERN.match(data) is not None


def decode_image(data: bytes, max_pixels: int = DEFAULT_MAX_PIXELS) -> np.ndarray:
    """Decode `data` to uint8 RGB (height, width, 3), with its orientation applied. Alpha is ignored.

    Raises `InvalidInput` for unsupported or corrupt data, and `PayloadTooLarge` above `max_pixels` or the limits
    in `image_structure` and `isolated_decoder`.
    """
    return decode_downscaled(data, max_pixels, max_level=0)[0]


def decode_downscaled(data: bytes, max_pixels: int, max_level: int, min_side_px: float = 0) -> tuple[np.ndarray, int]:
    """Decode like `decode_image`, but downscale a large JPEG in the DCT domain, which is faster.

    Returns the pixels and their pyramid level in [0, max_level]: each side is divided by `2**level`. The shorter side
    is not reduced below `min_side_px`.
    """
    file_class = _detect_file_class(data)
    if file_class is None and is_heif(data):
        if is_truncated(data):  # libheif would leave the missing tiles blank
            raise InvalidInput("The HEIC or AVIF image is truncated: its last box extends past the end of the data.")
        return _decode_isolated(data, max_pixels), 0
    if file_class is None:
        raise InvalidInput(_explain_unsupported_data(data))
    try:
        level = 0
        if file_class is JpegImageFile:
            jpeg = parse_jpeg(data)
            metadata = jpeg.metadata
            pixels, level = _decode_jpeg(jpeg, max_pixels, max_level, min_side_px)
        elif file_class is PngImageFile:
            png, metadata = strip_png(data)
            pixels, _ = _decode_with_pillow(file_class, png, max_pixels)
        else:
            pixels, metadata = _decode_with_pillow(file_class, data, max_pixels)
        return _apply_orientation(pixels, metadata.read_orientation()), level
    except (GazeserveError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many exception types.
        raise InvalidInput(f"The {file_class.format} image is truncated or corrupt: {error}") from error


def read_baseline_jpeg_header(data: bytes, max_pixels: int) -> BaselineJpegHeader | None:
    """Return the header of a complete baseline JPEG within the size limits, which any decoder supports, or None."""
    if _detect_file_class(data) is not JpegImageFile or not data.rstrip(b"\0").endswith(b"\xff\xd9"):
        return None
    try:
        jpeg = parse_jpeg(data)
        height_px, width_px, color_space, subsampling = simplejpeg.decode_jpeg_header(data)
        validate_image_size(width_px, height_px, max_pixels)
    except Exception:  # The caller falls back to `decode_image`, which reports the cause.
        return None
    is_baseline = SOF0_MARKER in jpeg.markers and DHT_MARKER in jpeg.markers and jpeg.markers.count(SOS_MARKER) == 1
    if not is_baseline or jpeg.has_padding or (color_space, subsampling) not in BASELINE_COLOR_FORMATS:
        return None
    orientation = jpeg.metadata.read_orientation()
    return BaselineJpegHeader(width_px, height_px, *_ORIENTATIONS.get(orientation, _IDENTITY_ORIENTATION))


def encode_image(pixels: np.ndarray, image_format: ImageFormat) -> bytes:
    """Encode uint8 RGB `pixels` (height, width, 3) as JPEG or PNG."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, quality=92, compress_level=1)
    return buffer.getvalue()


def _detect_file_class(data: bytes) -> type[PillowImageFile] | None:
    if data.startswith(b"\xff\xd8\xff"):
        return JpegImageFile
    if data.startswith(PNG_SIGNATURE):
        return PngImageFile
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return WebPImageFile
    return None


def _explain_unsupported_data(data: bytes) -> str:
    if not data:
        return "The image is empty. In a browser, wait until the video has a frame before you capture one."
    if data[4:8] == b"ftyp":
        return "Expected an image, got a video. Send it to /v1/gaze/clip."
    return f"Not an image: expected JPEG, PNG, WebP, HEIC or AVIF, got data that starts with {data[:12]!r}."


def _decode_jpeg(jpeg: JpegStructure, max_pixels: int, max_level: int, min_side_px: float) -> tuple[np.ndarray, int]:
    """Return the pixels and their pyramid level. The end marker is optional if all scans are complete."""
    if not (jpeg.has_end_marker or jpeg.has_all_scans):
        raise ValueError("the data ends before its last scan")
    data = jpeg.data + END_OF_IMAGE
    try:
        height_px, width_px, _, _ = simplejpeg.decode_jpeg_header(data)
        validate_image_size(width_px, height_px, max_pixels)
        level = _select_downscale_level(width_px, height_px, max_level, min_side_px)
        return simplejpeg.decode_jpeg(data, min_width=width_px >> level, min_height=height_px >> level), level
    except ValueError as error:
        # With restart markers, libjpeg gives the same warning for a truncation at the end of an interval.
        is_padded_at_end = "extraneous bytes before marker 0xd9" in str(error) and DRI_MARKER not in jpeg.markers
        if "premature end" in str(error).lower() or not (jpeg.has_end_marker or is_padded_at_end):
            raise
    # Webcams pad their scans, which only Pillow accepts.
    return _decode_with_pillow(JpegImageFile, data, max_pixels)[0], 0


def _select_downscale_level(width_px: int, height_px: int, max_level: int, min_side_px: float) -> int:
    """Return the highest level that divides both sides exactly and keeps `min_side_px`."""
    short_side_px = min(width_px, height_px)
    level = max_level
    while level and (short_side_px >> level < min_side_px or (width_px | height_px) % 2**level):
        level -= 1
    return level


def _decode_with_pillow(
    file_class: type[PillowImageFile], data: bytes, max_pixels: int
) -> tuple[np.ndarray, ImageMetadata]:
    with file_class(io.BytesIO(data)) as image:  # This reads only the header.
        validate_image_size(*image.size, max_pixels)
        if image.width * image.height > MAX_IN_PROCESS_PIXELS[file_class]:
            return _decode_isolated(data, max_pixels), ImageMetadata()  # The child applies the orientation in `data`.
        image.decodermaxblock = len(data)  # libjpeg rereads a run of fill bytes for each block, in quadratic time.
        return _convert_to_rgb(image), ImageMetadata(image.info.get("exif", b""), image.info.get("xmp", b""))


def _convert_to_rgb(image: Image.Image) -> np.ndarray:
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    top_px = 0
    for strip in iter_rgb_strips(image):
        pixels[top_px : top_px + strip.height] = np.asarray(strip)
        top_px += strip.height
    return pixels


def _decode_isolated(data: bytes, max_pixels: int) -> np.ndarray:
    buffer, width_px, height_px = decode_in_child_process(data, max_pixels)
    return np.array(buffer).reshape(height_px, width_px, 3)


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    mirror, quarter_turns = _ORIENTATIONS.get(orientation, _IDENTITY_ORIENTATION)
    if not (mirror or quarter_turns):
        return pixels
    return np.ascontiguousarray(np.rot90(pixels[:, ::-1] if mirror else pixels, quarter_turns))
