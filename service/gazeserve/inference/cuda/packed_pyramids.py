"""Stores the image pyramids of a batch in one tensor, so that any set of crops takes a constant number of kernels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

BLACK_PIXEL_ADDRESS = 0


class PyramidLevel(NamedTuple):
    """The location and size of one level in a packed pyramid."""

    offset: int
    """In pixels, from the start of level 0 of the same image."""
    width_px: int
    height_px: int


@lru_cache(maxsize=64)
def compute_pyramid_levels(width_px: int, height_px: int) -> list[PyramidLevel]:
    """Return the levels of an image, from full size until the shorter side is 1 px."""
    levels = []
    offset = 0
    for index in range(min(width_px, height_px).bit_length()):
        level = PyramidLevel(offset, width_px >> index, height_px >> index)
        levels.append(level)
        offset += level.width_px * level.height_px
    return levels


class PackedPyramids:
    """The pyramids of a batch. Each pixel is packed into an int32, so that one gather reads all its channels."""

    def __init__(self, stacks: Sequence[Tensor]) -> None:
        """Copy `stacks`, each uint8 (N, height, width, 3), into level 0 of their pyramids.

        For stack `i`, `levels[i]` lists the pyramid levels, and `offsets[i]` has the pixel offset of each image.
        """
        self.levels = [compute_pyramid_levels(stack.shape[2], stack.shape[1]) for stack in stacks]
        self.offsets = []
        stack_lengths = []
        total_length = BLACK_PIXEL_ADDRESS + 1
        for stack, (*_, coarsest) in zip(stacks, self.levels, strict=True):
            pyramid_length = coarsest.offset + coarsest.width_px * coarsest.height_px
            stack_length = len(stack) * pyramid_length
            self.offsets.append(range(total_length, total_length + stack_length, pyramid_length))
            stack_lengths.append(stack_length)
            total_length += stack_length
        self._pixels = torch.empty(total_length, dtype=torch.int32, device=stacks[0].device)
        black_pixel, *buffers = self._pixels.split([1, *stack_lengths])
        black_pixel.zero_()
        self._stack_buffers = [
            buffer.view(torch.uint8).view(len(stack), -1, 4) for buffer, stack in zip(buffers, stacks, strict=True)
        ]
        self._max_built_level = 0
        for buffer, levels, stack in zip(self._stack_buffers, self.levels, stacks, strict=True):
            _get_level_view(buffer, levels[0])[..., :3] = stack

    def build_levels(self, level: int) -> None:
        """Compute the missing levels of all pyramids, up to and including `level`."""
        for index in range(self._max_built_level + 1, level + 1):
            for buffer, levels in zip(self._stack_buffers, self.levels, strict=True):
                if index < len(levels):
                    _downsample_2x(_get_level_view(buffer, levels[index - 1]), _get_level_view(buffer, levels[index]))
            self._max_built_level = index

    def read_pixels(self, addresses: Tensor) -> Tensor:
        """Return the int32 pixel at each of `addresses`. Its first three bytes are red, green and blue."""
        return self._pixels.index_select(0, addresses.flatten()).view(addresses.shape)


class PackedLocation(NamedTuple):
    """Where an image is in a `PackedPyramids`. It may fill only the top left part of its pyramid."""

    pyramids: PackedPyramids
    offset: int
    width_px: int
    height_px: int


def _get_level_view(stack_buffer: Tensor, level: PyramidLevel) -> Tensor:
    pixels = stack_buffer[:, level.offset : level.offset + level.width_px * level.height_px]
    return pixels.view(len(stack_buffer), level.height_px, level.width_px, 4)


def _downsample_2x(source: Tensor, destination: Tensor) -> None:
    """Write the mean of each 2x2 block of `source` to `destination`, rounded as in the CPU engine."""
    _, height_px, width_px, _ = destination.shape
    source = source[:, : 2 * height_px, : 2 * width_px]
    row_sums = source[:, ::2].short().add_(source[:, 1::2])
    destination.copy_((row_sums[:, :, ::2] + row_sums[:, :, 1::2]).add_(2).bitwise_right_shift_(2))
