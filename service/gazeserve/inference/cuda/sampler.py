"""Samples crops from packed pyramids: one graph computes the addresses, one kernel reads them, and one graph blends.

Rounding matches OpenCV's in the CPU engine, because the landmark network amplifies any difference.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gazeserve.inference.cuda.batch_buckets import BucketedFunction
from gazeserve.inference.cuda.device import Device
from gazeserve.inference.cuda.packed_pyramids import BLACK_PIXEL_ADDRESS, PackedPyramids
from gazeserve.inference.engine import BorderMode

MAX_BUCKETED_PIXELS = 192 * 192  # The buffers of a larger format would take too much memory.
# OpenCV's fixed-point BT.601 luma weights for red, green and blue.
GRAYSCALE_WEIGHTS = (9798, 19235, 3735)
GRAYSCALE_FRACTION_BITS = 15


class CropFormat(NamedTuple):
    """The arguments of `Engine.crop` that all its crops share."""

    width_px: int
    height_px: int
    border: BorderMode
    grayscale: bool


class CropSampler:
    """Samples crops of one format bilinearly. The caller must hold the device lock."""

    def __init__(self, device: Device, crop_format: CropFormat) -> None:
        width_px, height_px, *_ = crop_format
        self._locate_taps: Callable[..., Sequence[Tensor]] = partial(_locate_taps, crop_format)
        self._blend_taps: Callable[..., Sequence[Tensor]] = partial(_blend_taps, crop_format)
        if width_px * height_px <= MAX_BUCKETED_PIXELS:
            location_formats = [((3, 3), torch.float32), ((4,), torch.int32)]
            tap_formats = [((2, 2, height_px, width_px), torch.int32), ((2, height_px, width_px), torch.float32)]
            self._locate_taps = BucketedFunction(device, self._locate_taps, location_formats)
            self._blend_taps = BucketedFunction(device, self._blend_taps, tap_formats)
        else:
            self._locate_taps = lambda *arrays: _locate_taps(crop_format, *map(device.upload, arrays))

    def sample_crops(self, pyramids: PackedPyramids, matrices: np.ndarray, sources: np.ndarray) -> Tensor:
        """Return uint8 crops (N, height_px, width_px, 1 or 3), for N up to the device's `full_batch_size`.

        `matrices` is float32 (N, 3, 3), from crop pixel indices to level pixel indices. `sources` is int32 (N, 4):
        the offset, row stride, width and height of the level to sample.
        """
        addresses, fractions = self._locate_taps(matrices, sources)
        [crops] = self._blend_taps(pyramids.read_pixels(addresses), fractions)
        return crops.clone()


def _locate_taps(crop_format: CropFormat, matrices: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
    """Return the addresses (N, upper or lower, left or right, H, W), and the fractions (N, x or y, H, W)."""
    width_px, height_px, border, _ = crop_format
    indices = torch.arange(max(width_px, height_px, 2), dtype=torch.int32, device=matrices.device)
    column_step, row_step, origin = matrices[..., None, None].unbind(2)
    row_origins = torch.addcmul(origin, row_step, indices[:height_px, None])
    points = torch.addcmul(row_origins, column_step, indices[:width_px])
    points = points[:, :2] / points[:, 2:]
    floors = points.floor()
    taps = floors.int()[:, :, None] + indices[:2, None, None]  # (N, x or y, first or second, H, W)
    offsets, row_strides = sources[:, :2, None, None, None].unbind(1)
    # Clamping is the last step, so that no matrix can cause a read outside its own image.
    clamped_taps = taps.clamp(min=0).minimum(sources[:, 2:, None, None, None] - 1)
    columns, rows = clamped_taps.unbind(1)
    addresses = torch.addcmul(offsets, rows, row_strides)[:, :, None] + columns[:, None]
    if border == "black":
        is_outside_column, is_outside_row = (taps != clamped_taps).unbind(1)
        addresses.masked_fill_(is_outside_row[:, :, None] | is_outside_column[:, None], BLACK_PIXEL_ADDRESS)
    return addresses, points - floors


def _blend_taps(crop_format: CropFormat, pixels: Tensor, fractions: Tensor) -> tuple[Tensor]:
    colors = pixels[..., None].view(torch.uint8)[..., :3].float()
    fraction_x, fraction_y = fractions[..., None].unbind(1)
    upper, lower = torch.lerp(colors[:, :, 0], colors[:, :, 1], fraction_x[:, None]).unbind(1)
    crops = torch.lerp(upper, lower, fraction_y).round_().to(torch.uint8)
    return (_convert_to_grayscale(crops) if crop_format.grayscale else crops,)


def _convert_to_grayscale(crops: Tensor) -> Tensor:
    channels = crops.int().split(1, 3)
    red, green, blue = (channel * weight for channel, weight in zip(channels, GRAYSCALE_WEIGHTS, strict=True))
    rounding_offset = 2 ** (GRAYSCALE_FRACTION_BITS - 1)
    gray: Tensor = (red + green + blue + rounding_offset) >> GRAYSCALE_FRACTION_BITS
    return gray.to(torch.uint8)
