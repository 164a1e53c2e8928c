"""Classifies the lighting of eye crops, and derives the hints that help a viewer improve the image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gazeserve.inference.engine import ImagePyramid
from gazeserve.schemas.face import BoundingBox, Hint

MAX_MM_PER_PX = 3.0  # At a lower resolution, an eye is less than 10 px wide.
FAR_HINT_MM_PER_PX = 2.2
EDGE_FRACTION = 0.2  # Of the frame size, at each edge.
# Compared with the maximum intensity, such as the sclera's, so that dark skin is not classified as low light.
DIM_INTENSITY = 45
GLARE_INTENSITY = 245
GLARE_FRACTION = 0.04
BLACK_CROP_INTENSITY = 2.5
HIDDEN_THRESHOLD = 0.5


class EyeLighting(NamedTuple):
    """The lighting conditions in the eye crops of one face."""

    dim: bool = False
    glare: bool = False
    black: bool = False
    """The center of every crop, which contains the eye, is clipped to black."""
    glare_on_both_eyes: bool = False


class EyeVisibility(NamedTuple):
    """A gaze model's probabilities that the eyes of a face cannot be read."""

    occluded_probability: float = 0
    """That both eyes are covered, upside down, or not eyes at all."""
    hidden_probability: float = 0
    """That both are occluded or too blurred."""
    either_occluded_probability: float = 0
    """That of the eye that is more likely to be covered."""

    @property
    def is_hidden(self) -> bool:
        """Whether the eyes cannot be read, for either reason."""
        return self.hidden_probability > HIDDEN_THRESHOLD

    @property
    def is_blurred(self) -> bool:
        """Whether the eyes are hidden by blur alone."""
        return self.is_hidden and self.occluded_probability <= HIDDEN_THRESHOLD


def classify_eye_lighting(eye_crops: Sequence[np.ndarray], face_count: int) -> list[EyeLighting]:
    """Return the lighting of each face.

    `eye_crops` has one uint8 array (face_count, height, width, channels) per eye input of the gaze model.
    """
    if not eye_crops:
        return [EyeLighting()] * face_count
    max_intensities = [0] * face_count
    glare_counts = [0] * face_count
    black_flags = [True] * face_count
    for crops in eye_crops:
        _, height_px, width_px, _ = crops.shape
        for index, intensity in enumerate(crops.reshape(face_count, -1).max(1).tolist()):
            max_intensities[index] = max(max_intensities[index], intensity)
            glare_counts[index] += intensity >= GLARE_INTENSITY and _has_glare(crops[index])
        if any(black_flags):
            row_margin = height_px * 3 // 8
            column_margin = width_px // 4
            centers = crops[:, row_margin:-row_margin, column_margin:-column_margin]
            min_sum = BLACK_CROP_INTENSITY * centers.size / face_count
            sums = centers.sum((1, 2, 3)).tolist()
            black_flags = [is_black and total < min_sum for is_black, total in zip(black_flags, sums, strict=True)]
    dim_flags = (intensity < DIM_INTENSITY for intensity in max_intensities)
    return [
        EyeLighting(is_dim, glare_count > 0, is_black, glare_count == len(eye_crops))
        for is_dim, glare_count, is_black in zip(dim_flags, glare_counts, black_flags, strict=True)
    ]


def get_face_hints(image: ImagePyramid, box: BoundingBox, mm_per_px: float, lighting: EyeLighting) -> list[Hint]:
    """Return the hints for one face, from its resolution, its position in `image` and its eye lighting."""
    hints: list[Hint] = []
    if mm_per_px > FAR_HINT_MM_PER_PX:
        hints.append("too_far")
    if lighting.dim:
        hints.append("too_dark")
    center_x = (box.x_px + box.width_px / 2) / image.width_px
    center_y = (box.y_px + box.height_px / 2) / image.height_px
    if min(center_x, center_y, 1 - center_x, 1 - center_y) < EDGE_FRACTION:
        hints.append("off_centre")
    if lighting.glare:
        hints.append("glare")
    if lighting.black and not lighting.dim:
        hints.append("too_dark")
    return hints


def _has_glare(crop: np.ndarray) -> bool:
    center_rows = crop[len(crop) // 4 : -len(crop) // 4]
    return bool(np.count_nonzero(center_rows >= GLARE_INTENSITY) > GLARE_FRACTION * center_rows.size)
