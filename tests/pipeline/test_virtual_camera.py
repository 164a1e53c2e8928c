"""The perspective correction of faces that are off the optical axis."""

from functools import cache

import cv2
import numpy as np
import pytest

from gazeserve.geometry import compute_look_at_rotation
from gazeserve.inference.engine import CropTransform
from gazeserve.media.images import decode_image
from gazeserve.models.manifest import CropInput
from gazeserve.pipeline.head_pose import CameraIntrinsics, estimate_pose
from gazeserve.pipeline.primary_faces import locate_primary_faces
from gazeserve.pipeline.types import Frame
from gazeserve.pipeline.virtual_camera import aim_at_region, aim_virtual_camera, build_homography
from images import load_portrait, render_gaze_jpeg

FOV_DEG = 90
FRAME_SIZE_PX = (1600, 1200)
CAMERA_MATRIX = np.array([[800, 0, 800], [0, 800, 600], [0, 0, 1.0]])
RENDER_TO_FRAME = np.array([[1, 0, 480], [0, 1, 360], [0, 0, 1.0]])  # keeps the center


def get_ray(pan_deg, tilt_deg):
    return np.array([*np.tan(np.radians([pan_deg, tilt_deg])), 1])


def compute_camera_rotation(pan_deg, tilt_deg):
    """Return the homography that moves the frame's center to `get_ray`, as a rotation of the camera does."""
    return CAMERA_MATRIX @ compute_look_at_rotation(get_ray(pan_deg, tilt_deg)).T @ np.linalg.inv(CAMERA_MATRIX)


@pytest.fixture(scope="module")
def measure_rotated_views(pipeline, model):
    """A function that returns four subjects' mean gaze yaw and pitch, head yaw and distance in a rotated view."""

    @cache
    def measure_views(pan_deg, tilt_deg):
        homography = compute_camera_rotation(pan_deg, tilt_deg) @ RENDER_TO_FRAME
        renders = [decode_image(render_gaze_jpeg(0.5, 0.1, seed)) for seed in (1, 2, 3, 4)]
        views = [cv2.warpPerspective(render, homography, FRAME_SIZE_PX) for render in renders]
        faces = [result.faces[0] for result in pipeline.run([Frame(view, model, fov_deg=FOV_DEG) for view in views])]
        rows = [(face.gaze.yaw_deg, face.gaze.pitch_deg, face.head.yaw_deg, face.head.distance_mm) for face in faces]
        return np.mean(rows, 0)

    return measure_views


def transform_points(homography, points):
    return cv2.perspectiveTransform(np.array([points], float), homography)[0]


@pytest.mark.parametrize("direction_deg", [(35, 0), (-30, 20), (7, 0)], ids=["side", "corner", "partial_correction"])
def test_gaze_and_head_pose_are_invariant_to_camera_rotation(measure_rotated_views, direction_deg):
    *expected_deg, expected_distance_mm = measure_rotated_views(0, 0)
    *angles_deg, distance_mm = measure_rotated_views(*direction_deg)
    assert angles_deg == pytest.approx(expected_deg, abs=1.5)
    assert distance_mm == pytest.approx(expected_distance_mm, rel=0.03)


def test_build_homography_equals_camera_rotation():
    ray = get_ray(-30, 20)
    camera = aim_virtual_camera(ray[0], ray[1], 800, 200)
    homography = np.array(build_homography(camera, tuple((CAMERA_MATRIX @ ray)[:2]), (0, 0)))
    offsets_px = np.array([(0, 0), (100, 0), (-80, 100)])
    # The virtual image has the real one's scale at the target's depth, so a longer focal length than the camera.
    expected_px = transform_points(compute_camera_rotation(-30, 20), offsets_px / np.linalg.norm(ray) + (800, 600))
    assert transform_points(homography, offsets_px) == pytest.approx(expected_px)


def test_recenter_preserves_homography():
    camera = aim_virtual_camera(0.6, -0.3, 800, 200)
    homography = np.array(build_homography(camera, (0, 0), (0, 0)))
    [(x_px, y_px)] = transform_points(homography, [(70, 20)])
    recentered = np.array(build_homography(camera.recenter(x_px, y_px), (x_px, y_px), (70, 20)))
    assert recentered / recentered[2, 2] == pytest.approx(homography, abs=1e-9)


def test_correction_is_continuous_and_absent_near_axis(engine):
    image = engine.load(np.zeros((1200, 1600, 3), np.uint8))
    image.focal_px = 800
    corners_px = []
    for x_px in range(800, 1200):
        camera = aim_at_region(image, x_px, 600, 200)
        assert (camera is None) == (x_px <= 869)
        homography = np.array(build_homography(camera, (0, 0), (0, 0)) if camera else np.eye(3))
        corners_px += [*transform_points(homography, [(100, 100)])]
    assert np.abs(np.diff(corners_px, axis=0)).max() < 0.15


def test_eye_crop_is_projective_only_off_axis(engine):
    [face] = locate_primary_faces(engine, [engine.load(load_portrait())])
    crop = CropInput(kind="left_eye", width_px=64, height_px=48, mm_per_px=0.7, colour="grey", mirrored=True)
    for center_x_px, expected_shape in [(320, (2, 3)), (-200, (3, 3))]:
        pose = estimate_pose(face.landmarks, CameraIntrinsics(800, center_x_px, 240))
        matrix = pose.compute_crop_matrix(crop, corrects_perspective=True)
        assert matrix.shape == expected_shape
        assert matrix @ (32, 24, 1) == pytest.approx([*pose.anchors_px["left_eye"], 1][: len(matrix)])
        affine_matrix = pose.compute_crop_matrix(crop, corrects_perspective=False)
        assert affine_matrix[:, :2] == pytest.approx(pose.px_per_mm * (-0.7, 0.7))


@pytest.mark.parametrize("scale", [1, 3], ids=["full_size", "half_size"])
def test_projective_crop_samples_pixel_centers(engine, scale):
    x_ramp = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], (256, 256, 3)).copy()
    camera = aim_virtual_camera(0.7, 0.3, 200, 100).change_axes((scale * 0.8, 0), (0, scale * 0.8))
    homography = np.array(build_homography(camera, (128, 128), (16, 16)))
    [crop] = engine.crop([CropTransform(engine.load(x_ramp), homography)], 32, 32, "black")
    expected = transform_points(homography, np.indices((32, 32)).T.reshape(-1, 2) + 0.5)[:, 0] - 0.5
    assert crop[..., 0].ravel() == pytest.approx(expected, abs=1.01)
    assert crop.mean() == pytest.approx(expected.mean(), abs=0.1 if scale == 1 else 0.6)


def test_extreme_field_of_view_gives_finite_result(analyze_image):
    [face] = analyze_image(np.pad(load_portrait(), ((0, 0), (200, 0), (0, 0))), fov_deg=140).faces
    assert 0 < face.head.distance_mm < 1000
