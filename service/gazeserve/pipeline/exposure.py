"""Exposure metering, and tone mapping of dark crops for the face networks.

Intensities are in [0, 255]. Every gain is a continuous function of intensity, so results do not jump as light fades.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from gazeserve.inference.engine import CropTransform, Engine, ImagePyramid
from gazeserve.models.face_models import FaceModel

# Thresholds for the peak intensity that `gazeserve.inference.metering` measures. The gain is 1 above
# BRIGHT_INTENSITY, and reaches TARGET_INTENSITY below DARK_INTENSITY. Well-lit dark skin is above BRIGHT_INTENSITY.
BRIGHT_INTENSITY = 60.0
DARK_INTENSITY = 35.0
TARGET_INTENSITY = 150.0
MAX_INTENSITY = 200.0

# The corresponding thresholds for the mean intensity.
BRIGHT_MEAN = 90.0
DARK_MEAN = 60.0
TARGET_MEAN = 105.0

BLACK_INTENSITY = 20
SHADOW_INTENSITY = 30
THUMBNAIL_PX = 32
MAX_GAIN = 24.0
GAIN_STEPS_PER_OCTAVE = 64

_NORMALIZED_INTENSITIES = np.arange(256) / 255


def compute_gain_from_mean(mean_intensity: float) -> float:
    """Return the gain in [1, MAX_GAIN] that brightens an image for display. It is 1 for a well-exposed image."""
    return _compute_gain(mean_intensity, BRIGHT_MEAN, DARK_MEAN, TARGET_MEAN)


def compute_image_gain(mean_intensity: float, peak_intensity: float, has_face: bool) -> float:
    """Return `compute_gain_from_mean`, clamped so that the peak is not overexposed and a face is not underexposed.

    `peak_intensity` is that of the face if `has_face`, and otherwise that of the full image.
    """
    max_gain = _compute_gain(peak_intensity, MAX_INTENSITY, MAX_INTENSITY - 1, MAX_INTENSITY)
    min_gain = _compute_gain(peak_intensity, BRIGHT_INTENSITY, DARK_INTENSITY, TARGET_INTENSITY) if has_face else 1
    return max(min(compute_gain_from_mean(mean_intensity), max_gain), min_gain)


def build_gamma_table(gamma: float, intensities: np.ndarray = _NORMALIZED_INTENSITIES) -> np.ndarray:
    """Return the uint8 lookup table that gamma-corrects `intensities` in [0, 1]. A `gamma` above 1 brightens."""
    table: np.ndarray = np.rint(255 * intensities ** (1 / gamma)).astype(np.uint8)
    return table


def sample_intensities(engine: Engine, images: Sequence[ImagePyramid]) -> None:
    """Set each image's `sorted_intensities` from a grayscale thumbnail, as `is_black` and `has_shadows` require."""
    pending = [image for image in images if not image.sorted_intensities]
    if not pending:
        return
    transforms = [
        CropTransform(image, np.array([[image.width_px / THUMBNAIL_PX, 0, 0], [0, image.height_px / THUMBNAIL_PX, 0]]))
        for image in pending
    ]
    thumbnails = engine.to_numpy(engine.crop(transforms, THUMBNAIL_PX, THUMBNAIL_PX, "repeat", grayscale=True))
    sorted_rows = np.sort(thumbnails.reshape(len(pending), -1), kind="stable")
    for image, intensities in zip(pending, sorted_rows, strict=True):
        image.sorted_intensities = intensities.tobytes()


def is_black(image: ImagePyramid) -> bool:
    """Return whether `image` is so dark that the detectors may have missed a face."""
    intensities = image.sorted_intensities
    percentile_5 = intensities[len(intensities) // 20]
    percentile_95 = intensities[-len(intensities) // 20]
    black_level = min(percentile_5, BLACK_INTENSITY)  # Many cameras have a black level above 0.
    return percentile_95 - black_level < BLACK_INTENSITY


def has_shadows(image: ImagePyramid) -> bool:
    """Return whether at least 1% of `image` is dark enough to hide a face."""
    return image.sorted_intensities[len(image.sorted_intensities) // 100] < SHADOW_INTENSITY


def run_face_network(
    engine: Engine, model: FaceModel, transforms: Sequence[CropTransform], gamma: float = 1.0
) -> list[np.ndarray]:
    """Crop the inputs of `model`, and return its outputs after a single wait for the device.

    Dark crops of images with `may_brighten` are tone-mapped first, and a `gamma` also applies to bright ones.
    """
    crops = engine.crop(transforms, model.size_px, model.height_px, "black" if model.is_detector else "repeat")
    tables = _build_tone_tables(gamma)
    enabled_flags = [transform.image.may_brighten for transform in transforms]
    outputs, peak_intensities = engine.run_face_model(model, crops, tables, enabled_flags)
    if not model.is_detector:
        for (image, _), intensity in zip(transforms, peak_intensities, strict=True):
            image.brightened |= image.may_brighten and intensity < len(tables)
    return outputs


def _compute_gain(intensity: float, bright_threshold: float, dark_threshold: float, target: float) -> float:
    """Return the gain of the tone curve that maps `intensity` to `target`, faded in between the two thresholds."""
    clamped_intensity = min(max(intensity, 1), target)
    full_gain = math.log1p(-target / 255) / math.log1p(-clamped_intensity / 255)
    strength = min(max((bright_threshold - intensity) / (bright_threshold - dark_threshold), 0), 1)
    return float(min(full_gain, MAX_GAIN) ** strength)


@cache
def _build_tone_tables(gamma: float) -> np.ndarray:
    """Return a lookup table for each peak intensity that needs one.

    The curve `1 - (1 - x) ** gain` multiplies shadows by the gain and preserves white.
    """
    intensities = range(math.ceil(BRIGHT_INTENSITY) if gamma == 1 else 256)
    gains = [_compute_gain(intensity, BRIGHT_INTENSITY, DARK_INTENSITY, TARGET_INTENSITY) for intensity in intensities]
    rounded_gains = 2 ** (np.rint(GAIN_STEPS_PER_OCTAVE * np.log2(gains)) / GAIN_STEPS_PER_OCTAVE)
    return build_gamma_table(gamma, 1 - (1 - _NORMALIZED_INTENSITIES) ** rounded_gains[:, None])
