"""Test images: a public-domain portrait, and synthetic subjects who look at a given screen point."""

import io
import struct
import zlib
from copy import deepcopy
from functools import cache

import numpy as np
from matplotlib import cbook
from PIL import Image

from gazeserve.schemas.screen import Screen

SCREEN = {"width_mm": 530.0, "height_mm": 300.0}
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def encode_test_image(image, image_format="JPEG", **options):
    """Encode an array or a Pillow image. `options` are passed to `Image.save`."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    if image_format == "JPEG":
        options.setdefault("quality", 92)
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


@cache
def load_portrait():
    """Return the portrait of Grace Hopper as a 640x480 RGB frame."""
    with Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as photograph:
        return np.pad(np.asarray(photograph)[:480], ((0, 0), (64, 64), (0, 0)), "edge")


@cache
def _create_subject(seed):
    from gazeserve.training.synthetic.subject import SyntheticSubject

    subject = SyntheticSubject(seed, Screen(**SCREEN).geometry)
    subject.render_frame(0.5, 0.5)  # Renders and caches the background.
    return subject


@cache
def render_gaze_jpeg(x, y, seed=1, eyes_closed=False):
    """Return a JPEG of the synthetic subject `seed` looking at the normalized point `(x, y)` of `SCREEN`."""
    subject = deepcopy(_create_subject(seed))  # Copied, so that its sensor noise does not depend on test order.
    return encode_test_image(subject.render_frame(x, y, eyes_closed=eyes_closed))


def build_png_chunk(chunk_type, data):
    """Return a PNG chunk with its length and CRC."""
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


def build_png_with_declared_size(width_px, height_px):
    """Return a PNG of a few bytes whose header declares the given size."""
    header = build_png_chunk(b"IHDR", struct.pack(">IIBBBBB", width_px, height_px, 8, 2, 0, 0, 0))
    data = build_png_chunk(b"IDAT", zlib.compress(bytes(64)))
    return PNG_SIGNATURE + header + data + build_png_chunk(b"IEND", b"")
