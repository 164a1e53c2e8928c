"""Crops small grayscale patches of both eyes at fixed positions, which a stream compares across frames."""

import math
from collections.abc import Callable, Sequence
from itertools import batched

import numpy as np

from gazeserve.inference.engine import CropTransform, Engine, ImagePyramid
from gazeserve.pipeline.types import FaceRoi

PATCH_WIDTH_PX = 48
PATCH_HEIGHT_PX = 16
PATCH_WIDTH_FRACTION = 0.42  # of the ROI's size
EYE_HEIGHT_FRACTION = 0.125  # above the ROI's center, as a fraction of its size

EyePatches = dict[FaceRoi, np.ndarray]


def crop_eye_patches(
    engine: Engine, images: Sequence[ImagePyramid], rois_by_image: Sequence[Sequence[FaceRoi]]
) -> Callable[[], list[EyePatches]]:
    """Start cropping, and return a function that returns each image's uint8 (height, width) patches.

    An image's ROIs are divided by its longer side.
    """
    transforms = [
        CropTransform(image, _compute_crop_matrix(roi, max(image.width_px, image.height_px)))
        for image, rois in zip(images, rois_by_image, strict=True)
        for roi in rois
    ]
    downloads = [
        engine.start_download(engine.crop(batch, PATCH_WIDTH_PX, PATCH_HEIGHT_PX, "repeat", grayscale=True))
        for batch in batched(transforms, engine.max_batch_size)
    ]

    def read_patches() -> list[EyePatches]:
        patches = (patch for read_batch in downloads for patch in read_batch())
        return [{roi: next(patches)[..., 0].copy() for roi in rois} for rois in rois_by_image]

    return read_patches


def _compute_crop_matrix(roi: FaceRoi, long_side_px: int) -> np.ndarray:
    step_px = roi.size_px * long_side_px * PATCH_WIDTH_FRACTION / PATCH_WIDTH_PX
    cos = step_px * math.cos(math.radians(roi.roll_deg))
    sin = step_px * math.sin(math.radians(roi.roll_deg))
    # The top left corner relative to the ROI's center, in patch pixels.
    left = -PATCH_WIDTH_PX / 2
    top = -PATCH_HEIGHT_PX / 2 - PATCH_WIDTH_PX * EYE_HEIGHT_FRACTION / PATCH_WIDTH_FRACTION
    return np.array(
        [
            [cos, -sin, roi.x_px * long_side_px + cos * left - sin * top],
            [sin, cos, roi.y_px * long_side_px + sin * left + cos * top],
        ]
    )
