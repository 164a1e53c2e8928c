"""Chooses the part of each frame that a stream's client sends, and rejects a crop that omits what the pipeline needed.

Rectangles are in the pipeline's upright, unmirrored coordinates, except those that are exchanged with the client.
"""

import math
from collections.abc import Sequence
from typing import get_args

from gazeserve.inference.engine import MAX_STEP_PX
from gazeserve.pipeline.types import FaceRoi, Frame, FrameResult
from gazeserve.schemas.frame_crop import Downscale, FrameCrop
from gazeserve.schemas.stream_messages import CropRequest

# Margins around each ROI, as fractions of its size. A crop is replaced once a margin is outside the outer two.
MIN_MARGIN = 0.03
MARGIN = 0.07
MAX_MARGIN = 0.12
ALIGNMENT_PX = 16  # A JPEG's blocks then have the same pixels as in the whole frame.
MAX_PIXEL_FRACTION = 0.8  # A larger crop saves too little to be worth a rejection.
DOWNSCALE_STEP_MARGIN = 1.06  # The sampling step varies by less than this between consecutive frames.
WHOLE_FRAME_RETRY_COUNT = 4  # After this many more crops, the requested whole frame was dropped.

Bounds = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""


class CropPlanner:
    """Keeps one client's crop up to date. Call `plan_crop` or `reject_frame` after each frame."""

    def __init__(self) -> None:
        self._upright_crop: FrameCrop | None = None
        self._requested_crop: FrameCrop | None = None
        self._crops_until_retry = 0

    def plan_crop(
        self, frame: Frame, result: FrameResult, rois: Sequence[FaceRoi] | None, needs_whole_frame: bool
    ) -> CropRequest | None:
        """Return the request that follows `frame`, or None if the client's last one still holds.

        `rois` are where faces may be in the next frames: empty in an empty scene, and None if that is unknown.
        `needs_whole_frame` requests a single whole frame, after which the crop applies again.
        """
        if rois and result.always_detects:
            rois = None
        self._upright_crop = None if rois is None else self._select_crop(result, rois)
        crop = self._upright_crop and self._upright_crop.from_upright(frame.rotation_deg, frame.mirrored)
        # Crops that were already in flight must not each cause another whole frame.
        self._crops_until_retry = max(self._crops_until_retry - 1, 0) if frame.crop else 0
        requests_whole_frame = needs_whole_frame and crop is not None and not self._crops_until_retry
        if requests_whole_frame:
            self._crops_until_retry = WHOLE_FRAME_RETRY_COUNT
        elif crop == self._requested_crop:
            return None
        self._requested_crop = crop
        return CropRequest(crop=crop, whole_frame=requests_whole_frame)

    def reject_frame(self, frame_index: int) -> CropRequest:
        """Return the request that rejects a cropped frame, and asks for whole frames until the next request."""
        self._upright_crop = None
        self._requested_crop = None
        return CropRequest(crop=None, rejected_frame=frame_index)

    def _select_crop(self, result: FrameResult, rois: Sequence[FaceRoi]) -> FrameCrop | None:
        """Keep the current crop while it fits, since frozen-camera detection compares only equal crops."""
        downscale = _select_downscale(result.min_step_px / DOWNSCALE_STEP_MARGIN)
        crop = self._upright_crop
        if crop and crop.downscale == downscale and crop.frame_size_px == (result.width_px, result.height_px):
            is_too_small = not _contains(_get_bounds(crop), _enclose_rois(result, rois, MIN_MARGIN), downscale)
            is_too_large = not _contains(_enclose_rois(result, rois, MAX_MARGIN), _get_bounds(crop), ALIGNMENT_PX)
            if not (is_too_small or is_too_large):
                return crop
        return _build_crop(result, _enclose_rois(result, rois, MARGIN), downscale)


def is_crop_sufficient(frame: Frame, result: FrameResult) -> bool:
    """Return whether every face was tracked within the crop, with its entire ROI, at the sampled resolution."""
    if frame.crop is None:
        return True
    if frame.crop.downscale > _select_downscale(result.min_step_px):
        return False
    if not frame.crop.is_partial:
        return True
    # A detection depends on the background, and biases the landmarks: calibrated errors rose by up to 1 cm without it.
    if len(result.faces) < len(frame.tracked_rois) or any(face.detected for face in result.faces):
        return False
    crop = frame.crop.to_upright(frame.rotation_deg, frame.mirrored)
    return _contains(_get_bounds(crop), _enclose_rois(result, [face.roi for face in result.faces], 0), crop.downscale)


def _select_downscale(step_px: float) -> Downscale:
    """Return the scale of the pyramid level that `CropTransform.select_level` samples at `step_px`."""
    downscales: tuple[Downscale, ...] = get_args(Downscale)
    return next((downscale for downscale in downscales if step_px <= MAX_STEP_PX * downscale), downscales[-1])


def _enclose_rois(result: FrameResult, rois: Sequence[FaceRoi], margin: float) -> Bounds:
    """Return the bounding box of `rois` and their margins within the frame, or the frame if there are none."""
    if not rois:
        return 0, 0, result.width_px, result.height_px
    radius = 0.5 + margin
    return (
        max(min(roi.x_px - radius * roi.size_px for roi in rois), 0),
        max(min(roi.y_px - radius * roi.size_px for roi in rois), 0),
        min(max(roi.x_px + radius * roi.size_px for roi in rois), result.width_px),
        min(max(roi.y_px + radius * roi.size_px for roi in rois), result.height_px),
    )


def _get_bounds(crop: FrameCrop) -> Bounds:
    return crop.x_px, crop.y_px, crop.x_px + crop.width_px, crop.y_px + crop.height_px


def _contains(outer: Bounds, inner: Bounds, tolerance_px: float) -> bool:
    return max(outer[0] - inner[0], outer[1] - inner[1], inner[2] - outer[2], inner[3] - outer[3]) <= tolerance_px


def _build_crop(result: FrameResult, bounds: Bounds, downscale: Downscale) -> FrameCrop | None:
    """Return the aligned crop that contains `bounds`, or None if it is empty or saves too little."""
    left, top, right, bottom = bounds
    x_px, width_px = _align_interval(left, right, result.width_px, downscale)
    y_px, height_px = _align_interval(top, bottom, result.height_px, downscale)
    pixel_fraction = width_px * height_px / downscale**2 / (result.width_px * result.height_px)
    if min(width_px, height_px) <= 0 or pixel_fraction > MAX_PIXEL_FRACTION:
        return None
    return FrameCrop(
        x_px=x_px,
        y_px=y_px,
        width_px=width_px,
        height_px=height_px,
        frame_width_px=result.width_px,
        frame_height_px=result.height_px,
        downscale=downscale,
    )


def _align_interval(start_px: float, end_px: float, side_px: int, downscale: int) -> tuple[int, int]:
    """Return the start and length of the enclosing interval on the block grid. The length divides by `downscale`."""
    aligned_start_px = math.floor(start_px / ALIGNMENT_PX) * ALIGNMENT_PX
    aligned_end_px = min(math.ceil(end_px / ALIGNMENT_PX) * ALIGNMENT_PX, side_px - side_px % downscale)
    return aligned_start_px, aligned_end_px - aligned_start_px
