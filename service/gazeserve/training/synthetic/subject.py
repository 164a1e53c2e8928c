"""Renders full webcam frames of a synthetic subject in front of a screen."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import cv2
import numpy as np

from gazeserve.geometry import compute_focal_length_px, compute_look_at_rotation, direction_to_angles
from gazeserve.pipeline.head_pose import CameraIntrinsics
from gazeserve.schemas.screen import ScreenGeometry
from gazeserve.training.synthetic.head_model import HeadModel
from gazeserve.training.synthetic.lighting import Lighting
from gazeserve.training.synthetic.person import sample_person
from gazeserve.training.synthetic.scene import Expression, Scene, sample_environment
from gazeserve.training.synthetic.webcam import Webcam, sample_webcam

HEAD_FOLLOW_GAIN = 0.25  # the head faces the point at this fraction of the way from the screen's center to the target

_SOFT_LIGHTING = Lighting(
    directions=np.array([[0, -0.7, -0.71], [0.6, 0, -0.8], [0, 0, -1.0]]),
    colors=np.full((3, 3), 0.25),
    softness=np.full(3, 0.6),
    ambient=np.full(3, 0.4),
    specular_strength=0.03,
    occlusion=0.03,
)


class SyntheticSubject:
    """A seeded person, environment and webcam in front of a screen.

    Without `randomize_conditions`, the lighting is soft, the webcam has its defaults, and there are no spectacles.
    """

    def __init__(
        self,
        seed: int,
        layout: ScreenGeometry,
        size_px: tuple[int, int] = (640, 480),
        head_models: Sequence[HeadModel] = (),
        randomize_conditions: bool = False,
    ) -> None:
        self._rng = np.random.default_rng([seed, 7])
        self.layout = layout
        self.size_px = size_px
        self.person = sample_person(self._rng, head_models)
        self.environment = sample_environment(self._rng)
        self.webcam = sample_webcam(self._rng, self.person.skin_reflectance)
        if not randomize_conditions:
            self.person = replace(self.person, spectacles=self.person.spectacles._replace(rim_mm=0.0))
            self.environment = replace(self.environment, lighting=_SOFT_LIGHTING)
            self.webcam = Webcam(exposure=(0.3 / self.person.skin_reflectance) ** 0.6)
        self.position_mm = np.array([layout.camera_x_mm, layout.camera_y_mm + 40, 550.0])
        """The midpoint between the eyes: right of, below and in front of the screen's top left corner."""
        self.head_rotation_deg = (0.0, 0.0, 0.0)
        """Yaw, pitch and roll, added to the head's rotation toward the target."""

    def render_frame(self, x: float, y: float, eyes_closed: bool = False) -> np.ndarray:
        """Render a uint8 RGB frame in which the subject fixates (`x`, `y`), in normalized screen coordinates."""
        scene = self._build_scene(x, y, eyes_closed)
        width_px, height_px = self.size_px
        focal_px = compute_focal_length_px(width_px, height_px, self.layout.camera_fov_deg)
        intrinsics = CameraIntrinsics(focal_px, width_px / 2, height_px / 2)
        # Rendering only the head's bounding box over a cached frame is ten times faster at 1080p.
        left, top, right, bottom = scene.compute_bounding_box_px(intrinsics, width_px, height_px)
        frame = self._background_frame.copy()
        if right > left and bottom > top:
            window_intrinsics = CameraIntrinsics(focal_px, intrinsics.center_x_px - left, intrinsics.center_y_px - top)
            window = scene.render_over(self._background_radiance[top:bottom, left:right].copy(), window_intrinsics)
            frame[top:bottom, left:right] = self.webcam.capture(window, self._rng)
        return frame

    def _build_scene(self, x: float, y: float, eyes_closed: bool) -> Scene:
        layout = self.layout
        position_mm = layout.transform_to_camera(self.position_mm)
        head_target_mm = layout.compute_point_mm(0.5 + HEAD_FOLLOW_GAIN * (x - 0.5), 0.5 + HEAD_FOLLOW_GAIN * (y - 0.5))
        yaw_deg, pitch_deg = direction_to_angles(compute_look_at_rotation(position_mm) @ (head_target_mm - position_mm))
        yaw_offset_deg, pitch_offset_deg, roll_deg = self.head_rotation_deg
        return Scene(
            person=self.person,
            environment=self.environment,
            position_mm=position_mm,
            head_deg=(yaw_deg + yaw_offset_deg, pitch_deg + pitch_offset_deg, roll_deg),
            target_mm=layout.compute_point_mm(x, y),
            expression=Expression(blink=float(eyes_closed)),
        )

    @cached_property
    def _background_radiance(self) -> np.ndarray:
        return cv2.resize(self.environment.background, self.size_px)

    @cached_property
    def _background_frame(self) -> np.ndarray:
        return self.webcam.capture(self._background_radiance, self._rng)
