"""A session joined with its installation: the configuration that applies to the session's next frame."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from gazeserve.calibration.projection import project_gaze_to_screen
from gazeserve.pipeline.types import Face, Frame
from gazeserve.schemas.calibration import Calibration, Correction, Profile
from gazeserve.schemas.face import EnhanceMode
from gazeserve.schemas.records import DEFAULT_SCREEN, Installation, ScreenRegion, Session
from gazeserve.schemas.screen import Screen, ScreenGeometry


@dataclass(frozen=True)
class SessionContext:
    """An immutable snapshot of a session and its installation, if it has one."""

    session: Session
    installation: Installation | None = None

    @classmethod
    def create_transient(cls, model: str, screen: Screen = DEFAULT_SCREEN) -> Self:
        """Create a context for frames that arrive without a session. Its session id is empty and it is never stored."""
        return cls(Session(id="", created_s=0, model=model, screen=screen))

    @property
    def screen(self) -> Screen:
        """The installation's screen, or else the session's."""
        return (self.installation or self.session).screen

    @cached_property
    def geometry(self) -> ScreenGeometry:
        """The geometry adopted from a restored calibration, or else the screen's."""
        return self.session.adopted_geometry or self.screen.geometry

    @cached_property
    def calibration(self) -> Calibration | None:
        """The session's calibration, or None if it was fitted for a different geometry or camera id."""
        calibration = self.session.calibration
        if calibration and calibration.layout == self.geometry:
            return calibration if calibration.matches_camera(None, self.session.camera_id) else None
        return None

    @property
    def is_screen_assumed(self) -> bool:
        """Whether the screen's size is a default, because neither the screen nor a restored calibration gives one."""
        return self.screen.is_size_assumed and self.geometry.has_default_size

    def is_calibrated_for(self, width_px: int, height_px: int) -> bool:
        """Return whether the calibration holds for upright frames of this size.

        Another aspect ratio changes the field of view by an unknown amount. The calibration still applies to such
        frames, because it remains the best estimate.
        """
        return self.calibration is not None and self.calibration.matches_camera(width_px / height_px, None)

    @property
    def restored_correction(self) -> Correction | None:
        """The last restored calibration, or None if it was fitted for a different geometry."""
        correction = self.session.restored_correction
        return correction if correction and correction.layout == self.geometry else None

    @cached_property
    def profile(self) -> Profile | None:
        """The installation's profile, or None if it was fitted for a different geometry or model version."""
        profile = self.installation.valid_profile if self.installation else None
        return profile if profile and profile.model == self.session.model else None

    @cached_property
    def slide(self) -> str | None:
        """The id of the slide that is showing: the session's, or else the first. None without slides."""
        slide_ids = [slide.id for slide in self.installation.slides] if self.installation else []
        return self.session.slide if self.session.slide in slide_ids else next(iter(slide_ids), None)

    @cached_property
    def regions(self) -> list[ScreenRegion]:
        """The installation's regions that are present during the current slide; empty without an installation."""
        regions = self.installation.regions if self.installation else []
        return [region for region in regions if region.slide in (None, self.slide)]

    def get_correction(self, is_primary: bool = True) -> Correction | None:
        """Return the calibration for the primary viewer if there is one, and otherwise the profile."""
        if is_primary and self.calibration:
            return self.calibration
        return self.profile

    def compute_gaze_point(self, face: Face, is_primary: bool = True) -> tuple[float, float] | None:
        """Return the face's corrected gaze point in normalized screen coordinates, or None if it has no gaze."""
        if face.gaze is None:
            return None
        return project_gaze_to_screen(
            face.gaze, face.head, self.geometry, self.get_correction(is_primary), face.features
        )

    def build_frame(
        self,
        image: bytes | np.ndarray,
        max_faces: int = 1,
        mirrored: bool | None = None,
        enhance: EnhanceMode = "auto",
        is_sample: bool = False,
    ) -> Frame:
        """Build the pipeline input for `image`. If `mirrored` is None, the session's setting applies.

        `is_sample` tells that a calibration will be fitted on the result.
        """
        geometry = self.geometry
        return Frame(
            image,
            self.session.model,
            max_faces,
            self.session.mirrored if mirrored is None else mirrored,
            geometry.camera_rotation_deg,
            geometry.camera_fov_deg,
            enhance=enhance,
            for_calibration=is_sample or self.calibration is not None,
        )
