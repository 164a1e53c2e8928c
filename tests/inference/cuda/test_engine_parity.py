"""Compares the results of the torch engine with those of the CPU engine."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gazeserve.files import get_default_cache_dir
from gazeserve.inference.engine import CropTransform, ImageSource
from gazeserve.models.ccln_manifest import SIGNAL_COLUMN_COUNT, WINDOW_FRAMES
from gazeserve.models.face_models import LANDMARK_MODEL, SERVED_FACE_MODELS
from gazeserve.models.networks.loader import load_module
from gazeserve.pipeline.enhancement import enhance_crops
from gazeserve.pipeline.types import Frame
from gazeserve.pipeline.virtual_camera import aim_virtual_camera, build_homography
from images import encode_test_image, load_portrait, render_gaze_jpeg

NOISE = np.random.default_rng(0).integers(0, 256, (131, 203, 3), np.uint8)
INVERTING_TABLES = np.tile(255 - np.arange(256, dtype=np.uint8), (256, 1))


def get_gaze_angles_deg(results):
    gazes = [result.faces[0].gaze for result in results]
    return np.array([(gaze.yaw_deg, gaze.pitch_deg) for gaze in gazes])


@pytest.mark.parametrize("face_model", SERVED_FACE_MODELS, ids=lambda face_model: face_model.name)
def test_face_network_matches_float32_module(engine, torch_engine, face_model):
    size_px = face_model.size_px
    image = engine.load(load_portrait())
    scales = [side_px / size_px for side_px in (320, 400, 450)]
    transforms = [CropTransform(image, np.array([[scale, 0, 150], [0, scale, 20]])) for scale in scales]
    crops = engine.crop(transforms, size_px, face_model.height_px, "black")
    with torch.inference_mode():  # The CPU engine computes in fixed point, so it is too coarse a reference.
        expected_outputs = load_module(face_model, get_default_cache_dir())(torch.tensor(crops))
    torch_outputs, _ = torch_engine.run_face_model(face_model, crops, INVERTING_TABLES, [False] * len(crops))
    for expected, torch_output in zip(expected_outputs, torch_outputs, strict=True):
        np.testing.assert_allclose(expected.numpy().ravel(), torch_output.ravel(), rtol=1e-3, atol=5e-3)


@settings(max_examples=40)
@given(
    border=st.sampled_from(["black", "repeat"]),
    grayscale=st.booleans(),
    rotation_deg=st.sampled_from([0, 90, 180, 270]),
    mirrored=st.booleans(),
    seed=st.integers(0, 999),
)
def test_crop_matches_cpu_engine(engine, torch_engine, border, grayscale, rotation_deg, mirrored, seed):
    sources = [ImageSource(NOISE, rotation_deg, mirrored), ImageSource(NOISE[:40, :7]), ImageSource(NOISE[:1, :1])]
    sources.append(ImageSource(NOISE[:129, :150]))  # padded to the size of the first
    rng = np.random.default_rng(seed)
    matrices = [np.c_[rng.normal(0, step_px, (2, 2)), rng.uniform(0, 99, 2)] for step_px in (0.5, 2, 9, 99)]
    if seed % 2:
        camera = aim_virtual_camera(*rng.normal(0, 0.5, 2), 40, 24)
        matrices.append(np.array(build_homography(camera, rng.uniform(0, 99, 2), (12, 8))))

    def compute_crops(engine):
        images = [*engine.load_batch(sources), engine.load(NOISE[::-1])]
        transforms = [CropTransform(image, matrix) for image in images for matrix in matrices]
        return engine.to_numpy(engine.crop(transforms, 24, 16, border, grayscale)).astype(int)

    expected = compute_crops(engine)
    differences = np.abs(compute_crops(torch_engine) - expected)
    assert expected.std() > 5
    assert differences.max() <= 1
    assert differences.mean() < 0.005


@pytest.mark.parametrize("engine_name", ["cpu_engine", "torch_engine"])
def test_run_face_model_tone_maps_only_enabled_crops_with_a_table(engine, torch_engine, engine_name):
    engine = engine if engine_name == "cpu_engine" else torch_engine
    size_px = LANDMARK_MODEL.size_px
    face = load_portrait()[40:424:2, 130:514:2]

    def run_model(images, tables, enabled_flags):
        transforms = [CropTransform(engine.load(pixels), np.eye(2, 3)) for pixels in images]
        crops = engine.crop(transforms, size_px, size_px, "repeat")
        (landmarks, _), peak_intensities = engine.run_face_model(LANDMARK_MODEL, crops, tables, enabled_flags)
        return landmarks, peak_intensities

    dark_face = face // 8
    tables = np.array([np.minimum(np.arange(256) * 255 // max(peak, 1), 255) for peak in range(40)], np.uint8)
    actual, peak_intensities = run_model([dark_face, dark_face, face], tables, [True, False, True])
    dark_peak, _, bright_peak = peak_intensities
    assert peak_intensities == [bright_peak // 8, bright_peak // 8, bright_peak]
    expected, _ = run_model([tables[dark_peak][dark_face], dark_face, face], INVERTING_TABLES, [False] * 3)
    assert np.abs(expected[0] - expected[1]).max() > 1
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("device_decodes", [False, True], ids=["host_decoding", "device_decoding"])
def test_gaze_matches_cpu_engine(pipeline, torch_pipeline, torch_engine, model, device_decodes, monkeypatch):
    monkeypatch.setattr(torch_engine, "device_decodes", device_decodes)
    rendered_jpegs = [render_gaze_jpeg(x, y) for x in (0.1, 0.5, 0.9) for y in (0.1, 0.9)]
    jpegs = [encode_test_image(load_portrait()), *rendered_jpegs]
    frames = [Frame(jpeg, model, mirrored=index % 2 == 1) for index, jpeg in enumerate(jpegs)]
    torch_pipeline.warm_up()
    differences_deg = get_gaze_angles_deg(pipeline.run(frames)) - get_gaze_angles_deg(torch_pipeline.run(frames))
    # nvJPEG and libjpeg decode to slightly different pixels: see docs/gpu.md.
    tolerance_deg = 1 if device_decodes and torch_engine.name == "cuda" else 0.2
    assert np.hypot(*differences_deg.T).mean() < tolerance_deg


def test_half_precision_enhancer_matches_cpu_engine(engine, torch_engine, store):
    face = load_portrait()[150:203, 260:330]
    crops = np.array([face // 8, face | 128, face // 4])
    expected = enhance_crops(engine, store, crops).astype(int)
    actual = enhance_crops(torch_engine, store, crops).astype(int)
    assert expected[0].mean() > 2 * crops[0].mean()
    assert np.array_equal(actual[1], crops[1])
    assert np.abs(actual - expected).max() <= 1


def test_ccln_matches_cpu_engine(engine, torch_engine, store, model):
    ccln = store.cclns[model]
    rng = np.random.default_rng(0)
    signals = rng.random((3, WINDOW_FRAMES, SIGNAL_COLUMN_COUNT), np.float32)
    signals[..., 2:] = 1
    features = rng.random((3, WINDOW_FRAMES, ccln.manifest.features), np.float32)
    cpu_outputs = engine.run(ccln.id, signals, features)
    torch_outputs = torch_engine.run(ccln.id, signals, features)
    for cpu_output, torch_output in zip(cpu_outputs, torch_outputs, strict=True):
        np.testing.assert_allclose(cpu_output, torch_output, atol=2e-3)
