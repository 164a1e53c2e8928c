"""Frames of which only a crop is sent."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from gazeserve.errors import InvalidInput
from gazeserve.schemas.frame_crop import FrameCrop
from images import load_portrait

FRAME = np.pad(load_portrait(), ((160, 80), (560, 80), (0, 0)), "edge")
FACE_CROP = FrameCrop(x_px=640, y_px=128, width_px=512, height_px=512, frame_width_px=1280, frame_height_px=720)
ROI_COUNT = 24


def extract_crop(pixels, crop):
    box = (crop.x_px, crop.y_px, crop.x_px + crop.width_px, crop.y_px + crop.height_px)
    return np.asarray(Image.fromarray(pixels).reduce(crop.downscale, box))


def assert_same_face(analyze_image, pixels, crop, **options):
    """Compare means over nearby ROIs, since fixed-point networks amplify the rounding of a few sampled pixels."""
    roi = analyze_image(pixels, **options).faces[0].roi
    cropped_pixels = extract_crop(pixels, crop)
    differences = []
    for shift_px in np.linspace(0, 1, ROI_COUNT):
        options["tracked_rois"] = (replace(roi, x_px=roi.x_px + shift_px),)
        actual = analyze_image(cropped_pixels, crop=crop, **options)
        expected = analyze_image(pixels, **options)
        assert (actual.status, actual.width_px, actual.height_px) == ("ok", expected.width_px, expected.height_px)
        assert actual.hints == expected.hints
        gazes = [face.gaze for face in actual.faces + expected.faces]
        actual_values, expected_values = np.array([(*gaze.origin_mm, gaze.yaw_deg, gaze.pitch_deg) for gaze in gazes])
        differences.append(actual_values - expected_values)
    mean_difference = np.mean(differences, axis=0)
    assert mean_difference[:3] == pytest.approx(0, abs=0.1)
    assert mean_difference[3:] == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize(("rotation_deg", "mirrored"), [(0, False), (0, True), (90, False), (180, True), (270, True)])
def test_crop_gives_result_of_whole_frame(analyze_image, rotation_deg, mirrored):
    sent = np.ascontiguousarray(np.rot90(FRAME[:, ::-1] if mirrored else FRAME, rotation_deg // 90))
    crop = FACE_CROP.from_upright(rotation_deg, mirrored)
    assert crop.to_upright(rotation_deg, mirrored) == FACE_CROP
    assert_same_face(analyze_image, sent, crop, rotation_deg=rotation_deg, mirrored=mirrored)


def test_downscaled_crop_gives_result_of_whole_frame(analyze_image):
    frame = FRAME.repeat(4, 0).repeat(4, 1)
    crop = FrameCrop(**{name: 4 * value for name, value in FACE_CROP if name != "downscale"}, downscale=2)
    assert_same_face(analyze_image, frame, crop)


def test_image_of_another_size_is_invalid(analyze_image):
    error = analyze_image(FRAME, crop=FACE_CROP)
    assert isinstance(error, InvalidInput)
    assert "expected an upright image of 512x512 pixels, got 1280x720" in str(error)
