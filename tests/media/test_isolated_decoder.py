"""HEIC, AVIF, and large PNG and WebP images, which a child process decodes."""

from functools import cache

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from gazeserve.errors import InvalidInput, PayloadTooLarge
from gazeserve.media import images, isolated_decoder
from gazeserve.media.images import decode_image
from images import encode_test_image, load_portrait

UPRIGHT_PIXELS = load_portrait()[40:340, 200:440]
# Phones store a HEIC as a grid of tiles.
ENCODER_OPTIONS = {"HEIF": {"tile_size": 128, "enc_params": {"preset": "ultrafast"}}, "AVIF": {"speed": 10}}

pillow_heif.register_heif_opener()


@cache
def encode_rotated_image(image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    options = ENCODER_OPTIONS[image_format]
    return encode_test_image(np.rot90(UPRIGHT_PIXELS), image_format, quality=80, exif=exif.tobytes(), **options)


@pytest.mark.parametrize("image_format", ENCODER_OPTIONS)
def test_decode_image_applies_rotation_once(image_format):
    pixels = decode_image(encode_rotated_image(image_format))
    assert np.abs(pixels.astype(int) - UPRIGHT_PIXELS).mean() < 4
    assert pixels.flags.writeable


@pytest.mark.parametrize("image_format", ENCODER_OPTIONS)
def test_decode_image_rejects_truncated_file(image_format):
    data = encode_rotated_image(image_format)
    with pytest.raises(InvalidInput, match="truncated"):
        decode_image(data[: len(data) * 9 // 10])


@pytest.mark.parametrize(
    ("image_format", "pixels"),
    [
        pytest.param("WEBP", UPRIGHT_PIXELS, id="webp"),
        pytest.param("PNG", np.arange(1200 * 1000, dtype=np.uint16).reshape(1200, 1000), id="16_bit_png_in_two_strips"),
    ],
)
def test_child_process_gives_same_pixels_as_parent(monkeypatch, image_format, pixels):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = encode_test_image(pixels, image_format, exif=exif)
    expected = decode_image(data)
    if image_format == "PNG":
        assert np.array_equal(expected[..., 0], np.rot90(pixels >> 8, 3))
    monkeypatch.setattr(images, "MAX_IN_PROCESS_PIXELS", dict.fromkeys(images.MAX_IN_PROCESS_PIXELS, 0))
    assert np.array_equal(decode_image(data), expected)


def test_decode_image_rejects_corrupt_header():
    with pytest.raises(InvalidInput, match="header cannot be read"):
        decode_image(encode_rotated_image("HEIF").replace(b"meta", b"free"))


def test_decode_image_enforces_pixel_limit():
    with pytest.raises(PayloadTooLarge, match="240x300"):
        decode_image(encode_rotated_image("HEIF"), max_pixels=240 * 300 - 1)


def test_decode_image_kills_decoder_at_cpu_limit(monkeypatch):
    monkeypatch.setattr(isolated_decoder, "MAX_CPU_TIME_S", 0)
    with pytest.raises(PayloadTooLarge, match="CPU time"):
        decode_image(encode_rotated_image("HEIF"))
