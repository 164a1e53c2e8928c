"""Loads a batch of frames onto the device, and makes them upright. The device may decode baseline JPEGs, in one call.

All other inputs go to the host decoder, which is therefore the only one that rejects a frame.
"""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.io import ImageReadMode, decode_jpeg

from gazeserve.errors import GazeserveError
from gazeserve.inference.cuda.device import Device
from gazeserve.inference.cuda.packed_pyramids import PackedLocation, PackedPyramids
from gazeserve.inference.engine import BATCH_PIXELS_PER_FRAME, ImagePyramid, ImageSource
from gazeserve.inference.orientation import orient_pixels
from gazeserve.media.images import decode_image, read_baseline_jpeg_header

MAX_PADDED_SIDE_PX = 1024


class _JpegFormat(NamedTuple):
    """The grouping key of a JPEG that the device decodes. Equal formats are stacked and reoriented together."""

    shape: tuple[int, ...]
    """(height, width), before rotation."""
    mirror_before_rotation: bool
    quarter_turns: int
    """Counterclockwise."""
    mirror_after_rotation: bool


def load_batch(
    device: Device, sources: Sequence[ImageSource], max_pixels: int, device_decodes: bool
) -> list[ImagePyramid | GazeserveError]:
    """Load `sources` in order, and stop after the one that exceeds the pixel budget. An invalid one gives its error."""
    results: dict[int, ImagePyramid | GazeserveError] = {}
    formats: dict[int, _JpegFormat] = {}
    host_pixels: dict[int, np.ndarray] = {}
    jpegs: dict[int, bytes] = {}

    def decode_on_host(index: int) -> None:
        image, rotation_deg, mirrored, _ = sources[index]
        try:
            pixels = image if isinstance(image, np.ndarray) else decode_image(image, max_pixels)
        except GazeserveError as error:
            results[index] = error
            return
        host_pixels[index] = orient_pixels(pixels, rotation_deg, mirrored)

    remaining_pixels = device.max_batch_size * BATCH_PIXELS_PER_FRAME
    for index, (image, rotation_deg, mirrored, _) in enumerate(sources):
        if device_decodes and isinstance(image, bytes) and (header := read_baseline_jpeg_header(image, max_pixels)):
            jpegs[index] = image
            shape = (header.height_px, header.width_px)
            quarter_turns = (header.quarter_turns - rotation_deg // 90) % 4
            formats[index] = _JpegFormat(shape, header.mirror, quarter_turns, mirrored)
            remaining_pixels -= header.height_px * header.width_px
        else:
            decode_on_host(index)
            remaining_pixels -= host_pixels[index][..., 0].size if index in host_pixels else 0
        if remaining_pixels < 0:
            break

    with device.lock():
        device_pixels = _decode_valid_jpegs(device, jpegs)
    for index in jpegs.keys() - device_pixels.keys():
        decode_on_host(index)
    if device_pixels or host_pixels:
        results.update(_pack_frames(device, formats, device_pixels, host_pixels))
    return [results[index] for index in range(len(results))]


def decode_jpegs(device: Device, jpegs: Sequence[bytes]) -> list[Tensor]:
    """Decode each JPEG to a uint8 tensor (3, height, width). One corrupt JPEG makes the call raise `RuntimeError`."""
    buffers = torch.frombuffer(bytearray().join(jpegs), dtype=torch.uint8).split([len(jpeg) for jpeg in jpegs])
    device.synchronize()  # nvJPEG writes on its own stream, into memory that queued kernels may still be reading.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # The torchvision version is pinned.
        images: list[Tensor] = decode_jpeg(list(buffers), ImageReadMode.RGB, device.torch_device)
    return images


def _decode_valid_jpegs(device: Device, jpegs: dict[int, bytes]) -> dict[int, Tensor]:
    """Decode `jpegs`, omitting the corrupt ones.

    A failing batch is bisected, so that the decoder used for a frame does not depend on the other frames.
    """
    if not jpegs:
        return {}
    try:
        return dict(zip(jpegs, decode_jpegs(device, list(jpegs.values())), strict=True))
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or not device.is_healthy():
            raise
    if len(jpegs) == 1:
        return {}
    items = list(jpegs.items())
    midpoint = len(items) // 2
    return _decode_valid_jpegs(device, dict(items[:midpoint])) | _decode_valid_jpegs(device, dict(items[midpoint:]))


def _pack_frames(
    device: Device,
    formats: dict[int, _JpegFormat],
    device_pixels: dict[int, Tensor],
    host_pixels: dict[int, np.ndarray],
) -> dict[int, ImagePyramid]:
    """Copy the frames, upright, into one `PackedPyramids`. Empties `device_pixels`, to free memory early."""
    host_groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, pixels in host_pixels.items():
        host_groups[tuple(map(_get_size_class, pixels.shape[:2]))].append(index)
    device_groups: dict[_JpegFormat, list[int]] = defaultdict(list)
    for index in device_pixels:
        device_groups[formats[index]].append(index)
    staged = [_stage_frames(device, [host_pixels[index] for index in indices]) for indices in host_groups.values()]
    with device.lock():
        stacks = list(map(device.upload, staged))
        for jpeg_format, indices in device_groups.items():
            stack = torch.stack([device_pixels.pop(index) for index in indices]).permute(0, 2, 3, 1)
            stacks.append(_reorient_stack(stack, jpeg_format))
        pyramids = PackedPyramids(stacks)
    images = {}
    groups = [*host_groups.values(), *device_groups.values()]
    for indices, stack, levels, offsets in zip(groups, stacks, pyramids.levels, pyramids.offsets, strict=True):
        for index, offset in zip(indices, offsets, strict=True):
            height_px, width_px, _ = host_pixels[index].shape if index in host_pixels else stack.shape[1:]
            location = PackedLocation(pyramids, offset, width_px, height_px)
            images[index] = ImagePyramid(width_px, height_px, levels, packed_location=location)
    return images


def _get_size_class(side_px: int) -> int:
    """Return a key that sides within a factor of two share, since each stream's crops have a size of their own."""
    return 1 << (side_px - 1).bit_length() if side_px <= MAX_PADDED_SIDE_PX else side_px


def _stage_frames(device: Device, frames: Sequence[np.ndarray]) -> Tensor:
    """Copy `frames` into one host tensor. The padding to the right of and below smaller ones is never sampled."""
    height_px = max(pixels.shape[0] for pixels in frames)
    width_px = max(pixels.shape[1] for pixels in frames)
    staging = device.allocate_staging((len(frames), height_px, width_px, 3), torch.uint8)
    for destination, pixels in zip(staging.numpy(), frames, strict=True):
        destination[: pixels.shape[0], : pixels.shape[1]] = pixels
    return staging


def _reorient_stack(stack: Tensor, frame_format: _JpegFormat) -> Tensor:
    if frame_format.mirror_before_rotation:
        stack = stack.flip(2)
    if frame_format.quarter_turns:
        stack = stack.rot90(frame_format.quarter_turns, (1, 2))
    return stack.flip(2) if frame_format.mirror_after_rotation else stack
