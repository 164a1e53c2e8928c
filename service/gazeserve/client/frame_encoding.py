"""Encodes a stream's frame as the service requests it: whole, or cropped and downscaled."""

import io
from contextlib import suppress

import numpy as np
import simplejpeg
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from gazeserve.client.transport import ImageInput, read_image
from gazeserve.limits import MAX_SIDE_PX
from gazeserve.schemas.frame_crop import FrameCrop

JPEG_QUALITY = 92
MAX_TRANSCODED_FRACTION = 0.25  # Of a JPEG's pixels. A larger crop does not repay decoding the JPEG.
UPRIGHT_ORIENTATION = 1

FrameInput = ImageInput | np.ndarray
"""An `ImageInput`, or RGB pixels: uint8 of shape (height, width, 3)."""


def read_frame(image: FrameInput, copy: bool) -> bytes | np.ndarray:
    """Return the encoded image, or the validated pixels. With `copy`, the caller may overwrite them afterwards."""
    if not isinstance(image, np.ndarray) or image.ndim == 1 or image.shape[1:] == (1,):  # as `cv2.imencode` returns
        return read_image(image)  # type: ignore[arg-type]
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size or max(image.shape) > MAX_SIDE_PX:
        raise ValueError(
            f"image: expected uint8 RGB pixels of shape (height, width, 3), with 1 to {MAX_SIDE_PX} per side, "
            f"got {image.dtype} of shape {image.shape}."
        )
    return image.copy() if copy else image


def encode_jpeg(pixels: np.ndarray) -> bytes:
    """Encode RGB pixels, uint8 of shape (height, width, 3), as a JPEG."""
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), JPEG_QUALITY, colorsubsampling="420"))


def encode_frame(image: bytes | np.ndarray, crop: FrameCrop | None) -> tuple[bytes, FrameCrop | None]:
    """Return the bytes to send, and `crop` if it was applied. It is not applied to a frame of another size."""
    if isinstance(image, bytes):
        cropped_jpeg = _transcode_jpeg(image, crop) if crop else None
        return (cropped_jpeg, crop) if cropped_jpeg else (image, None)
    if crop is None or image.shape[1::-1] != crop.frame_size_px:
        return encode_jpeg(image), None
    pixels = image[crop.y_px : crop.y_px + crop.height_px, crop.x_px : crop.x_px + crop.width_px]
    if crop.downscale > 1:
        pixels = np.asarray(Image.fromarray(np.ascontiguousarray(pixels)).reduce(crop.downscale))
    return encode_jpeg(pixels), crop


def _transcode_jpeg(data: bytes, crop: FrameCrop) -> bytes | None:
    """Return the cropped JPEG, or None if `data` is better sent as it is.

    At full scale, the same block grid and quantization tables reproduce the original's pixels almost exactly.
    """
    width_px = crop.width_px // crop.downscale
    height_px = crop.height_px // crop.downscale
    if width_px * height_px > MAX_TRANSCODED_FRACTION * crop.frame_width_px * crop.frame_height_px:
        return None
    # Pillow raises many exception types for another format or corrupt data, which the service accepts or explains.
    with suppress(Exception), JpegImageFile(io.BytesIO(data)) as jpeg:
        is_upright = jpeg.getexif().get(ExifTags.Base.Orientation, UPRIGHT_ORIENTATION) == UPRIGHT_ORIENTATION
        if jpeg.size != crop.frame_size_px or not is_upright:
            return None
        pixels = _decode_jpeg(data, jpeg, crop.downscale)
        x_px = crop.x_px // crop.downscale
        y_px = crop.y_px // crop.downscale
        pixels = pixels[y_px : y_px + height_px, x_px : x_px + width_px]
        if crop.downscale > 1:
            return encode_jpeg(pixels)
        buffer = io.BytesIO()
        Image.fromarray(np.ascontiguousarray(pixels)).save(buffer, "jpeg", qtables=jpeg.quantization)
        return buffer.getvalue()
    return None


def _decode_jpeg(data: bytes, jpeg: JpegImageFile, downscale: int) -> np.ndarray:
    """Decode `data`, which `jpeg` has opened. Raise if part of it is missing, which a crop would hide."""
    width_px = jpeg.width // downscale
    height_px = jpeg.height // downscale
    try:
        pixels: np.ndarray = simplejpeg.decode_jpeg(data, min_width=width_px, min_height=height_px)
        return pixels
    except ValueError as error:
        if "premature end" in str(error).lower():
            raise
    jpeg.draft("RGB", (width_px, height_px))  # Webcams add padding, which only Pillow accepts.
    return np.asarray(jpeg.convert("RGB"))
