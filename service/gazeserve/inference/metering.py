"""Measures the peak intensity of RGB crops: about the 90th percentile of their brightest channel."""

import math
from typing import Any

import numpy as np

METERING_STRIDE_PX = 9


def select_metering_samples(crops: Any, is_face: bool) -> tuple[Any, int]:
    """Return the (N, samples) values of an array or tensor of `crops`, and the peak's index among them once sorted.

    With `is_face`, only the center of each square crop is metered, so that a bright background has no effect.
    """
    width_px = crops.shape[2]
    margin_px = width_px * 5 // 16 if is_face else 0
    sample_grid = slice(margin_px, width_px - margin_px, METERING_STRIDE_PX)
    samples = crops[:, sample_grid, sample_grid]
    sample_count = math.prod(samples.shape[1:])
    # The top 1/30 of the values of three channels approximates the top 1/10 of the brightest channel.
    return samples.reshape(-1, sample_count), -(sample_count // 30)


def measure_peak_intensities(crops: np.ndarray, is_face: bool) -> list[int]:
    """Return the peak intensity of each crop in host memory."""
    samples, peak_index = select_metering_samples(crops, is_face)
    peak_intensities: list[int] = np.sort(samples, kind="stable")[:, peak_index].tolist()
    return peak_intensities
