"""Batch decoding in the torch engine, for the image encodings that clients send."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from gazeserve.errors import GazeserveError
from gazeserve.inference.cuda import frame_loading
from gazeserve.inference.engine import CropTransform, ImageSource
from gazeserve.limits import DEFAULT_MAX_PIXELS
from gazeserve.media.images import decode_image, read_baseline_jpeg_header
from gazeserve.pipeline.types import Frame
from images import build_png_with_declared_size, encode_test_image, load_portrait

FACE = load_portrait()[100:220, 240:400]
JPEG = encode_test_image(FACE)
SOF0_SIZE_OFFSET = JPEG.index(b"\xff\xc0") + 5


def encode_with_orientation(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode_test_image(FACE, exif=exif)


BASELINE_JPEGS = [
    JPEG,
    JPEG + bytes(99),
    encode_test_image(FACE, subsampling=0),
    encode_test_image(FACE[..., 0]),
    *map(encode_with_orientation, range(1, 9)),
]
HOST_DECODED_IMAGES = [
    encode_test_image(FACE, progressive=True),
    encode_test_image(Image.fromarray(FACE).convert("CMYK")),
    encode_test_image(FACE, "PNG"),
    encode_test_image(FACE, "WEBP"),
    JPEG[:20] + bytes(2) + JPEG[20:],
]
INVALID_IMAGES = [
    b"",
    b"invalid",
    JPEG[:300],
    JPEG[: len(JPEG) // 2],
    JPEG[:SOF0_SIZE_OFFSET] + (9000).to_bytes(2) * 2 + JPEG[SOF0_SIZE_OFFSET + 4 :],
    build_png_with_declared_size(60_000, 60_000),
]


@pytest.fixture(autouse=True)
def enable_device_decoding(torch_engine, monkeypatch):
    monkeypatch.setattr(torch_engine, "device_decodes", True)


def load_all_sources(engine, sources):
    results = []
    while len(results) < len(sources):
        results += engine.load_batch(sources[len(results) :])
    return results


def read_pixels(engine, image):
    crops = engine.crop([CropTransform(image, np.eye(2, 3))], image.width_px, image.height_px, "black")
    return engine.to_numpy(crops)[0].astype(int)


def test_read_baseline_jpeg_header_accepts_only_baseline_jpegs():
    assert all(read_baseline_jpeg_header(data, DEFAULT_MAX_PIXELS) for data in BASELINE_JPEGS)
    assert not any(read_baseline_jpeg_header(data, DEFAULT_MAX_PIXELS) for data in HOST_DECODED_IMAGES + INVALID_IMAGES)


@pytest.mark.parametrize(
    ("rotation_deg", "mirrored"),
    [
        pytest.param(0, False, id="upright"),
        pytest.param(90, True, id="rotated_90_and_mirrored"),
        pytest.param(270, False, id="rotated_270"),
    ],
)
def test_load_batch_matches_cpu_engine_on_mixed_batch(engine, torch_engine, rotation_deg, mirrored):
    images = [*INVALID_IMAGES[:3], *BASELINE_JPEGS, *INVALID_IMAGES[3:], *HOST_DECODED_IMAGES, FACE]
    sources = [ImageSource(image, rotation_deg, mirrored) for image in images]
    expected_results = load_all_sources(engine, sources)
    for expected, actual in zip(expected_results, load_all_sources(torch_engine, sources), strict=True):
        if isinstance(expected, GazeserveError):
            assert repr(actual) == repr(expected)
        else:
            assert np.abs(read_pixels(engine, expected) - read_pixels(torch_engine, actual)).mean() < 2


def test_load_batch_isolates_jpeg_that_device_decoder_rejects(engine, torch_engine, monkeypatch):
    # Replace the marker of a quantization table with that of a comment.
    corrupt_jpeg = JPEG.replace(b"\xff\xdb", b"\xff\xfe", 1)
    assert read_baseline_jpeg_header(corrupt_jpeg, DEFAULT_MAX_PIXELS)
    host_decoder_inputs = []

    def record_and_decode(data, max_pixels):
        host_decoder_inputs.append(data)
        return decode_image(data, max_pixels)

    monkeypatch.setattr(frame_loading, "decode_image", record_and_decode)
    results = torch_engine.load_batch([ImageSource(data) for data in (JPEG, JPEG, JPEG, corrupt_jpeg, JPEG)])
    error = results.pop(3)
    [expected_error] = engine.load_batch([ImageSource(corrupt_jpeg)])
    assert repr(error) == repr(expected_error)
    assert host_decoder_inputs == [corrupt_jpeg]
    assert len(results) == 4
    assert all(np.abs(read_pixels(torch_engine, image) - FACE).mean() < 4 for image in results)


def test_jpeg_without_scan_data_does_not_expose_previous_frame(torch_pipeline, model):
    jpeg = encode_test_image(load_portrait())
    assert torch_pipeline.run([Frame(jpeg, model)])[0].faces
    truncated_jpeg = jpeg[: jpeg.index(b"\xff\xda") + 100] + b"\xff\xd9"
    [result] = torch_pipeline.run([Frame(truncated_jpeg, model)])
    assert isinstance(result, GazeserveError) or not result.faces


def test_load_batch_stops_at_pixel_budget(engine, torch_engine, monkeypatch):
    pixel_budget = 2.5 * FACE[..., 0].size
    monkeypatch.setattr(frame_loading, "BATCH_PIXELS_PER_FRAME", pixel_budget / torch_engine.max_batch_size)
    assert len(torch_engine.load_batch([ImageSource(JPEG)] * 9)) == 3
    assert len(engine.load_batch([ImageSource(np.zeros((720, 1280, 3), np.uint8))] * 9)) == 3
