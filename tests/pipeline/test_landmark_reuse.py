"""When a stream's frame reuses the landmarks of an earlier one."""

import asyncio

import cv2
import numpy as np
import pytest

from gazeserve.media.images import decode_image
from gazeserve.pipeline.types import Frame
from gazeserve.serving.clip_analysis import track_clip
from gazeserve.tracking.detection_scheduler import DetectionScheduler
from gazeserve.tracking.stream_tracker import StreamTracker
from images import render_gaze_jpeg


def render_pixels(x=0.5, **options):
    return decode_image(render_gaze_jpeg(x, 0.5, **options))


def add_noise(pixels, seed):
    return (pixels + np.random.default_rng(seed).normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8)


def stream_images(pipeline, model_id, images, max_faces=1):
    tracker = StreamTracker(max_faces)
    scheduler = DetectionScheduler(tracker)
    results = []
    for index, pixels in enumerate(images):
        time_ms = 33 * index
        [result] = pipeline.run([scheduler.prepare_frame(Frame(add_noise(pixels, index), model_id), time_ms)])
        tracker.update(result, time_ms)
        scheduler.update(result, time_ms)
        results.append(result)
    return results


def count_reused_faces(result):
    return sum(keyframe.reuse_count > 0 for keyframe in result.keyframes)


def test_motionless_face_reuses_landmarks_but_not_gaze(pipeline, model):
    results = stream_images(pipeline, model, [render_pixels()] * 7)
    assert list(map(count_reused_faces, results)) == [0, 0, 1, 1, 1, 0, 1]
    first, second = (result.faces[0] for result in results[2:4])
    assert first.head == second.head
    assert 0 < abs(first.gaze.yaw_deg - second.gaze.yaw_deg) < 2


@pytest.mark.parametrize(
    "render_changed_pixels",
    [
        pytest.param(lambda: np.roll(render_pixels(), 2, axis=1), id="shift_right"),
        pytest.param(lambda: np.roll(render_pixels(), 2, axis=0), id="shift_down"),
        pytest.param(lambda: render_pixels(x=0.95), id="saccade"),
        pytest.param(lambda: render_pixels(eyes_closed=True), id="blink"),
        pytest.param(lambda: np.full_like(render_pixels(), 128), id="no_face"),
        pytest.param(lambda: cv2.resize(render_pixels(), (800, 600)), id="resolution"),
    ],
)
def test_changed_frame_gets_new_landmarks(pipeline, model, render_changed_pixels):
    results = stream_images(pipeline, model, [render_pixels()] * 3 + [render_changed_pixels()])
    assert list(map(count_reused_faces, results[2:])) == [1, 0]


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("x", [pytest.param(0.4, id="5_deg_left"), pytest.param(0.6, id="5_deg_right")])
def test_small_saccade_gets_new_landmarks(pipeline, model, x, seed):
    results = stream_images(pipeline, model, [render_pixels(seed=seed)] * 3 + [render_pixels(x, seed=seed)])
    assert list(map(count_reused_faces, results[2:])) == [1, 0]


def test_moving_face_does_not_affect_motionless_one(pipeline, model):
    pixels = render_pixels()[:, 120:520]
    images = [np.hstack([pixels, np.roll(pixels, 4 * index, axis=0)]) for index in range(4)]
    *_, result = stream_images(pipeline, model, images, max_faces=2)
    assert [face.status for face in result.faces] == ["ok", "ok"]
    [reused] = [keyframe for keyframe in result.keyframes if keyframe.reuse_count]
    assert reused.roi.x_px < pixels.shape[1]


def test_model_that_is_not_crop_invariant_reuses_nothing(pipeline):
    assert not any(map(count_reused_faces, stream_images(pipeline, "binocular@1", [render_pixels()] * 4)))


def test_track_clip_reuses_landmarks_and_retains_no_keyframes(pipeline, model):
    frame = Frame(render_pixels(), model)
    reuse_counts = []

    async def analyze_frame(tracked_frame):
        [result] = pipeline.run([tracked_frame])
        reuse_counts.extend(keyframe.reuse_count for keyframe in result.keyframes)
        return result

    async def iter_frames():
        for index in range(20):
            yield 33 * index, frame

    clip = asyncio.run(track_clip(iter_frames(), analyze_frame))
    assert max(reuse_counts) == 2
    assert not any(result.keyframes or result.eye_patches for result in clip.frame_results)
