"""Low-light enhancement of full images for display, and of eye crops for the gaze model."""

import math
from itertools import batched

import cv2
import numpy as np

from gazeserve.inference.engine import Engine
from gazeserve.inference.metering import measure_peak_intensities
from gazeserve.models.enhancer_manifest import RECEPTIVE_RADIUS_PX, SIZE_MULTIPLE_PX
from gazeserve.models.face_models import SHORT_RANGE_DETECTOR
from gazeserve.models.registry import ModelRegistry
from gazeserve.pipeline.exposure import build_gamma_table, compute_gain_from_mean, compute_image_gain
from gazeserve.pipeline.face_detection import get_full_frame_transforms
from gazeserve.pipeline.face_search import FaceSearch, find_faces
from gazeserve.pipeline.landmarks import get_roi_transform
from gazeserve.schemas.face import EnhanceMethod

TILE_PX = 640  # Bounds the GAN's memory for any image size.
CLAHE_CLIP_LIMIT = 6.0
MAX_GAMMA = 2.2  # A higher gamma desaturates the image.


def enhance_image(engine: Engine, registry: ModelRegistry, pixels: np.ndarray, method: EnhanceMethod) -> np.ndarray:
    """Brighten a (height, width, 3) uint8 RGB image. A well-exposed image is returned unchanged.

    Exposure is metered on the largest face, or on the full frame if there is no face.
    """
    image = engine.load(pixels)
    image.may_brighten = True
    search = FaceSearch(image)
    find_faces(engine, [search])
    has_face = bool(search.faces)
    size_px = SHORT_RANGE_DETECTOR.size_px
    if has_face:
        transforms = [get_roi_transform(image, search.faces[0].roi, size_px)]
    else:
        transforms = get_full_frame_transforms(image, SHORT_RANGE_DETECTOR)
    crops = engine.crop(transforms, size_px, size_px, "repeat")
    [peak_intensity] = measure_peak_intensities(engine.to_numpy(crops), has_face)
    mean_intensity = max(sum(cv2.mean(pixels)) / 3, 1.0)
    gain = compute_image_gain(mean_intensity, peak_intensity, has_face)
    return apply_gain(engine, registry, pixels, method, gain)


def apply_gain(
    engine: Engine, registry: ModelRegistry, pixels: np.ndarray, method: EnhanceMethod, gain: float
) -> np.ndarray:
    """Brighten a (height, width, 3) uint8 RGB image by `gain` (at least 1) with gamma correction, CLAHE or the GAN."""
    if gain == 1:
        return pixels
    if method == "gamma":
        return cv2.LUT(pixels, build_gamma_table(min(math.sqrt(gain), MAX_GAMMA)))
    if method == "clahe":
        hue, saturation, value = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV_FULL))
        value = cv2.createCLAHE(CLAHE_CLIP_LIMIT).apply(value)
        equalized = cv2.cvtColor(cv2.merge([hue, saturation, value]), cv2.COLOR_HSV2RGB_FULL)
        original_weight = 1 / gain**2
        return cv2.addWeighted(pixels, original_weight, equalized, 1 - original_weight, 0)
    return _run_gan_tiled(engine, registry.require_enhancer().id, pixels, gain)


def enhance_crops(engine: Engine, registry: ModelRegistry, crops: np.ndarray) -> np.ndarray:
    """Return a copy of uint8 `crops` (N, height, width, 1 or 3) in which the GAN has enhanced the dark ones."""
    channel_count = crops.shape[3]
    gains = [compute_gain_from_mean(mean) for mean in crops.mean((1, 2, 3)).tolist()]
    dark_indices = [index for index, gain in enumerate(gains) if gain != 1]
    rgb_crops = np.repeat(crops, 3 // channel_count, 3)
    for batch in batched(dark_indices, engine.max_batch_size):
        batch_images = [rgb_crops[index] for index in batch]
        batch_gains = [gains[index] for index in batch]
        rgb_crops[list(batch)] = _run_gan(engine, registry.require_enhancer().id, batch_images, batch_gains)
    if channel_count == 3:
        return rgb_crops
    return cv2.cvtColor(np.concatenate(rgb_crops), cv2.COLOR_RGB2GRAY).reshape(crops.shape)


def _run_gan_tiled(engine: Engine, network: str, pixels: np.ndarray, gain: float) -> np.ndarray:
    """Enhance an image tile by tile. Each tile is extended by the receptive radius, which prevents seams."""
    height_px, width_px, _ = pixels.shape
    enhanced = np.empty_like(pixels)
    for top in range(0, height_px, TILE_PX):
        for left in range(0, width_px, TILE_PX):
            bottom = top + TILE_PX
            right = left + TILE_PX
            top_margin_px = min(top, RECEPTIVE_RADIUS_PX)
            left_margin_px = min(left, RECEPTIVE_RADIUS_PX)
            rows = slice(top - top_margin_px, bottom + RECEPTIVE_RADIUS_PX)
            columns = slice(left - left_margin_px, right + RECEPTIVE_RADIUS_PX)
            [tile] = _run_gan(engine, network, [pixels[rows, columns]], [gain])
            enhanced[top:bottom, left:right] = tile[top_margin_px:, left_margin_px:][:TILE_PX, :TILE_PX]
    return enhanced


def _run_gan(engine: Engine, network: str, images: list[np.ndarray], gains: list[float]) -> np.ndarray:
    """Enhance `images`, which all have the same size, in one batch."""
    height_px, width_px, _ = images[0].shape
    bottom_px = _compute_padding_px(height_px)
    right_px = _compute_padding_px(width_px)
    padded = [cv2.copyMakeBorder(image, 0, bottom_px, 0, right_px, cv2.BORDER_REPLICATE) for image in images]
    [enhanced] = engine.run(network, np.array(padded), np.array(gains, np.float32))
    return enhanced[:, :height_px, :width_px]


def _compute_padding_px(side_px: int) -> int:
    """Return the padding that makes `side_px` a multiple of `SIZE_MULTIPLE_PX`, and at least twice that value."""
    return max(-side_px % SIZE_MULTIPLE_PX, 2 * SIZE_MULTIPLE_PX - side_px)
