"""Input and output types of the pipeline. `gazeserve.schemas.face` defines the coordinate conventions."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gazeserve.schemas.face import BoundingBox, EnhanceMode, FrameStatus, Gaze, HeadPose, Hint, Rotation
from gazeserve.schemas.frame_crop import FrameCrop

SIZE_WEIGHT = 2


class DetectionLevel(IntEnum):
    """The last stage of the detection cascade that may run. Up to `TILED`, each multiplies the cost."""

    NEAR = 1
    FAR = 2
    TILED = 3
    ALL = 4


class RoiOffset(NamedTuple):
    """One ROI relative to another: a translation in units of the other's size, a scale and a rotation."""

    x: float = 0
    y: float = 0
    scale: float = 1
    roll_deg: float = 0


@dataclass(frozen=True, slots=True)
class FaceRoi:
    """A rotated square region of interest, centered on a face. Passing it with the next frame skips detection.

    The size and the roll are those that a virtual camera aimed at the center sees.
    """

    x_px: float
    y_px: float
    size_px: float
    roll_deg: float
    input_offset: RoiOffset = field(default=RoiOffset(), compare=False, repr=False)
    """Where the landmark network's input was when the face was last detected. Tracking keeps the input there."""

    def scale_by(self, factor: float) -> "FaceRoi":
        """Return this ROI with its position and size multiplied by `factor`."""
        return FaceRoi(self.x_px * factor, self.y_px * factor, self.size_px * factor, self.roll_deg, self.input_offset)

    def compute_offset(self, other: "FaceRoi") -> RoiOffset:
        """Return the position of `other` relative to this ROI."""
        x = (other.x_px - self.x_px) / self.size_px
        y = (other.y_px - self.y_px) / self.size_px
        return RoiOffset(x, y, other.size_px / self.size_px, math.remainder(other.roll_deg - self.roll_deg, 360))

    def apply_input_offset(self) -> "FaceRoi":
        """Return the ROI at `input_offset` from this one."""
        x, y, scale, roll_deg = self.input_offset
        size_px = self.size_px
        return FaceRoi(self.x_px + x * size_px, self.y_px + y * size_px, size_px * scale, self.roll_deg + roll_deg)

    def compute_center_distance(self, other: "FaceRoi") -> float:
        """Return the distance between the two centers, as a fraction of this ROI's size."""
        return math.hypot(self.x_px - other.x_px, self.y_px - other.y_px) / self.size_px

    def compute_distance(self, other: "FaceRoi") -> float:
        """Return a distance over position and log size. An occluding face has the same position, but is larger."""
        return math.hypot(self.compute_center_distance(other), SIZE_WEIGHT * math.log(other.size_px / self.size_px))


class LandmarkKeyframe(NamedTuple):
    """A face's landmarks, with the eye patch of the frame in which they were predicted. See `landmark_reuse`."""

    landmarks: np.ndarray
    bounds_px: tuple[float, float, float, float]
    roi: FaceRoi
    frame_size_px: tuple[int, int]
    patch_roi: FaceRoi
    patch: np.ndarray
    max_squared_difference: float
    reuse_count: int = 0


@dataclass(frozen=True, slots=True)
class Frame:
    """An input image and its processing options."""

    image: bytes | np.ndarray
    """An encoded image, or RGB pixels: (height, width, 3) uint8."""
    model: str
    """The gaze model, as `name@version`."""
    max_faces: int = 1
    mirrored: bool = False
    rotation_deg: Rotation = 0
    fov_deg: float | None = None
    """The field of view of the longer side. None selects a typical webcam's."""
    tracked_rois: tuple[FaceRoi, ...] = ()
    """ROIs from the previous frame, in which landmarks are predicted before any detector runs.

    With a model that is not `crop_invariant`, they imply `full_detection`.
    """
    enhance: EnhanceMode = "auto"
    """`auto` brightens dark crops for the face networks. `on` also passes dark eye crops through the GAN."""
    full_detection: bool = False
    """Run the detector first, as for a still image. `tracked_rois` add faces that it misses, and all are kept."""
    detection_level: DetectionLevel = DetectionLevel.ALL
    eye_patch_rois: tuple[FaceRoi, ...] = ()
    """ROIs, divided by the frame's longer side, at which to crop `FrameResult.eye_patches`."""
    is_retry: bool = False
    """Whether the image has been analyzed, and so counted in the metrics, before."""
    for_calibration: bool = False
    """Whether a calibration will be applied to the result or fitted on it, which needs precise landmarks."""
    crop: FrameCrop | None = None
    """The part of the camera's frame that `image` shows, before rotation and mirroring. Results are for the whole."""
    keyframes: tuple[LandmarkKeyframe, ...] = field(default=(), compare=False, repr=False)
    """The `FrameResult.keyframes` of the latest analyzed frame of a stream or clip."""


@dataclass(frozen=True, slots=True)
class Face:
    """The result for one face. `gaze` is None unless `status` is `ok`."""

    status: FrameStatus
    box: BoundingBox
    head: HeadPose
    roi: FaceRoi
    gaze: Gaze | None = None
    hints: tuple[Hint, ...] = ()
    features: np.ndarray | None = field(default=None, compare=False, repr=False)
    """The gaze model's feature vector."""
    detected: bool = True
    """Whether a detector found the face. False if it came from `Frame.tracked_rois`."""


@dataclass(frozen=True, slots=True)
class FrameResult:
    """The result for one frame. The first of `faces` is the primary face, which is the largest."""

    status: FrameStatus
    faces: tuple[Face, ...]
    width_px: int
    height_px: int
    hints: tuple[Hint, ...] = ()
    enhanced: bool = False
    eye_patches: dict[FaceRoi, np.ndarray] = field(default_factory=dict, compare=False, repr=False)
    min_step_px: float = field(default=0, compare=False)
    """The smallest step at which the frame was sampled. Finer detail did not affect the result."""
    always_detects: bool = False
    """Whether the model needs the detector, and so the whole frame, even for tracked faces."""
    keyframes: tuple[LandmarkKeyframe, ...] = field(default=(), compare=False, repr=False)
