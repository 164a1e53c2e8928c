"""How many times the landmark network runs."""

from dataclasses import replace

import numpy as np
import pytest

from gazeserve.media.images import decode_image
from gazeserve.models.face_models import LANDMARK_MODEL
from gazeserve.pipeline.types import Frame
from images import load_portrait, render_gaze_jpeg


@pytest.fixture
def networks_run(engine, monkeypatch):
    """The names of the networks that `engine` has run, in order."""
    names = []
    run_network = engine.run

    def record_and_run(name, *inputs):
        names.append(name)
        return run_network(name, *inputs)

    monkeypatch.setattr(engine, "run", record_and_run)
    return names


@pytest.mark.parametrize(("model_id", "expected_count"), [("binocular@1", 2), ("binocular@2", 1)])
def test_pass_count_follows_manifest(pipeline, networks_run, model_id, expected_count):
    [result] = pipeline.run([Frame(load_portrait(), model_id)])
    assert networks_run.count(LANDMARK_MODEL.name) == expected_count
    networks_run.clear()
    pipeline.run([Frame(load_portrait(), model_id, tracked_rois=(result.faces[0].roi,))])
    assert networks_run.count(LANDMARK_MODEL.name) == expected_count


@pytest.mark.parametrize(
    ("scale", "shift", "is_repeated"),
    [
        pytest.param(1.02, 0.02, False, id="near"),
        pytest.param(1.25, 0, True, id="too_large"),
        pytest.param(1, 0.18, True, id="shifted"),
    ],
)
def test_pass_is_repeated_only_for_distant_roi(analyze_image, networks_run, scale, shift, is_repeated):
    roi = analyze_image(load_portrait()).faces[0].roi
    tracked_roi = replace(roi, x_px=roi.x_px + shift * roi.size_px, size_px=scale * roi.size_px)
    networks_run.clear()
    [face] = analyze_image(load_portrait(), tracked_rois=(tracked_roi,)).faces
    assert (networks_run.count(LANDMARK_MODEL.name) > 1) == is_repeated
    assert roi.compute_distance(face.roi) < 0.06


@pytest.mark.parametrize(("gain", "for_calibration"), [(1, True), (0.15, False)], ids=["calibrated", "dim"])
def test_detection_gets_second_pass_where_precision_matters(analyze_image, networks_run, gain, for_calibration):
    analyze_image((load_portrait() * gain).astype(np.uint8), for_calibration=for_calibration)
    assert networks_run.count(LANDMARK_MODEL.name) == 2


def test_tracked_result_equals_detected_result_for_crop_sensitive_model(pipeline):
    frame = Frame(load_portrait(), "binocular@1")
    [detected] = pipeline.run([frame])
    [tracked] = pipeline.run([replace(frame, tracked_rois=(detected.faces[0].roi,))])
    assert tracked == detected


@pytest.mark.parametrize("for_calibration", [False, True])
def test_tracked_gaze_does_not_drift_from_detected_gaze(analyze_image, for_calibration):
    drifts_deg = []
    for seed in (1, 2, 3):
        pixels = decode_image(render_gaze_jpeg(0.5, 0.1, seed))
        [detected] = [face] = analyze_image(pixels, for_calibration=for_calibration).faces
        for _ in range(6):
            [face] = analyze_image(pixels, tracked_rois=(face.roi,)).faces
        drifts_deg.append((face.gaze.yaw_deg - detected.gaze.yaw_deg, face.gaze.pitch_deg - detected.gaze.pitch_deg))
    assert np.abs(drifts_deg).max() < 0.1
