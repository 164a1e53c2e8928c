"""Samples crops from image pyramids on the CPU. It computes only the part of a pyramid level that a crop covers."""

import math
from pathlib import Path

import cv2
import numpy as np

from gazeserve.inference.cpu.halving import compile_halving
from gazeserve.inference.engine import AFFINE_LAST_ROW, BorderMode, CropTransform, ImagePyramid

MAX_REGION_FRACTION = 0.7  # For a crop that covers more of its image, the whole level is computed and kept.
_BORDER_FLAGS = {"black": cv2.BORDER_CONSTANT, "repeat": cv2.BORDER_REPLICATE}
_WARP_FLAGS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP


class CropSampler:
    """Samples crops bilinearly, from levels that are each the 2x2 means of the previous one. It is thread-safe."""

    def __init__(self, cache_dir: Path) -> None:
        self._halve_region = compile_halving(cache_dir)

    def sample_crop(self, transform: CropTransform, border: BorderMode, output: np.ndarray) -> None:
        """Fill `output`, a uint8 array of shape (height, width, 3)."""
        image = transform.image
        level, coefficients = transform.select_level()
        warp = cv2.warpAffine if len(coefficients) == 6 else cv2.warpPerspective
        if level < len(image.levels):
            if image.levels[level] is None and image.decode_level:
                image.levels[level] = image.decode_level(level)
            pixels = image.levels[level]
        else:
            pixels, coefficients = self._downsample(image, level, coefficients, output.shape)
        matrix = np.array(coefficients).reshape(-1, 3)
        warp(pixels, matrix, (output.shape[1], output.shape[0]), output, _WARP_FLAGS, _BORDER_FLAGS[border])

    def _downsample(
        self, image: ImagePyramid, level: int, coefficients: list[float], crop_shape: tuple[int, ...]
    ) -> tuple[np.ndarray, list[float]]:
        """Return the part of `level` that a crop reads, and the crop's matrix relative to that part."""
        pixels = image.levels[-1]
        halving_count = level + 1 - len(image.levels)
        level_height = pixels.shape[0] >> halving_count
        level_width = pixels.shape[1] >> halving_count
        matrix = (*coefficients, *AFFINE_LAST_ROW)[:9]
        left, top, width, height = _find_sampled_region(matrix, crop_shape, level_width, level_height)
        if width * height > MAX_REGION_FRACTION * level_width * level_height:
            for _ in range(halving_count):
                pixels = self._halve(pixels, 0, 0, pixels.shape[1] // 2, pixels.shape[0] // 2)
                image.levels.append(pixels)
            return pixels, coefficients
        matrix = _translate_matrix(matrix, left, top)
        for shift in reversed(range(halving_count)):
            pixels = self._halve(pixels, left << (shift + 1), top << (shift + 1), width << shift, height << shift)
            left = top = 0
        return pixels, list(matrix[: len(coefficients)])

    def _halve(self, pixels: np.ndarray, left: int, top: int, output_width: int, output_height: int) -> np.ndarray:
        output = np.empty((output_height, output_width, 3), np.uint8)
        self._halve_region(pixels, left, top, output)
        return output


def _find_sampled_region(
    matrix: tuple[float, ...], crop_shape: tuple[int, ...], level_width: int, level_height: int
) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of a non-empty part of a level, with every pixel that a crop reads."""
    m00, m01, m02, m10, m11, m12, m20, m21, m22 = matrix
    xs = []
    ys = []
    for y in (0, crop_shape[0]):
        for x in (0, crop_shape[1]):
            divisor = m20 * x + m21 * y + m22
            if not divisor > 0:
                return 0, 0, level_width, level_height
            xs.append((m00 * x + m01 * y + m02) / divisor)
            ys.append((m10 * x + m11 * y + m12) / divisor)
    left, right = _clamp_interval(min(xs), max(xs), level_width)
    top, bottom = _clamp_interval(min(ys), max(ys), level_height)
    return left, top, right - left, bottom - top


def _clamp_interval(first: float, last: float, size: int) -> tuple[int, int]:
    return math.floor(min(size - 1, max(0, first))), math.floor(min(size, max(1, last + 2)))


def _translate_matrix(matrix: tuple[float, ...], left: int, top: int) -> tuple[float, ...]:
    """Return the homography whose results are relative to (`left`, `top`)."""
    m00, m01, m02, m10, m11, m12, m20, m21, m22 = matrix
    first_row = (m00 - left * m20, m01 - left * m21, m02 - left * m22)
    return *first_row, m10 - top * m20, m11 - top * m21, m12 - top * m22, m20, m21, m22
