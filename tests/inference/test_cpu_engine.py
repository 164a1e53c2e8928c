"""How the CPU engine loads frames, and its crops from partly computed pyramid levels."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gazeserve.inference.engine import CropTransform, ImageSource
from gazeserve.pipeline.virtual_camera import aim_virtual_camera, build_homography
from images import encode_test_image

NOISE = np.random.default_rng(0).integers(0, 256, (331, 403, 3), np.uint8)


def load_with_all_levels(engine, pixels):
    image = engine.load(pixels)
    while min(pixels.shape[:2]) > 1:
        height_px = pixels.shape[0] // 2
        width_px = pixels.shape[1] // 2
        even_sized = pixels[: 2 * height_px, : 2 * width_px]
        pixels = cv2.resize(even_sized, (width_px, height_px), interpolation=cv2.INTER_AREA)
        image.levels.append(pixels)
    return image


@settings(max_examples=150)
@given(
    border=st.sampled_from(["black", "repeat"]),
    step_px=st.sampled_from([2, 4, 9, 30, 500]),
    width_px=st.sampled_from([2, 13, 403]),
    is_projective=st.booleans(),
    seed=st.integers(0, 9999),
)
def test_crop_matches_whole_level(engine, border, step_px, width_px, is_projective, seed):
    rng = np.random.default_rng(seed)
    pixels = NOISE[:, :width_px]
    position_px = rng.uniform(-100, (width_px + 100, 430))
    camera = aim_virtual_camera(*rng.normal(0, 0.5, 2), 40 * step_px, 24 * step_px)
    camera = camera.change_axes(*rng.normal(0, step_px, (2, 2)))
    matrix = np.array(build_homography(camera, position_px, (12, 8)))[: 3 if is_projective else 2]

    actual, expected = (
        engine.crop([CropTransform(image, matrix)], 24, 16, border).astype(int)
        for image in (engine.load(pixels), load_with_all_levels(engine, pixels))
    )

    assert np.abs(actual - expected).max() <= 1


def test_only_a_large_crop_keeps_its_level(engine):
    image = engine.load(NOISE)
    engine.crop([CropTransform(image, 2 * np.eye(2, 3))], 24, 16, "black")
    assert len(image.levels) == 1
    engine.crop([CropTransform(image, 2 * np.eye(2, 3))], 200, 200, "black")
    assert np.array_equal(image.levels[1], load_with_all_levels(engine, NOISE).levels[1])


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 1), (0, 8, 3)])
def test_load_rejects_pixels_that_are_not_rgb(engine, shape):
    with pytest.raises(ValueError, match="height, width, 3"):
        engine.load(np.zeros(shape, np.uint8))


def test_load_batch_decodes_1080p_frames_one_at_a_time(engine):
    pixels = np.zeros((1080, 1920, 3), np.uint8)
    assert len(engine.load_batch([ImageSource(encode_test_image(pixels))] * 3)) == 1
