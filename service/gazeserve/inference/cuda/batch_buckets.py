"""Batch size bucketing: a function runs only at sizes that were warmed up, so no request pays for a new shape."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gazeserve.inference.cuda.device import Device

InputFormat = tuple[tuple[int, ...], torch.dtype]
"""The shape, without the batch dimension, and the dtype."""


class BucketedFunction:
    """Pads each batch to a power of two with stale rows of its input buffers, and discards their outputs.

    The caller must hold the device lock. A function that is `capturable` uses no host memory, so that a CUDA graph
    can replay it in a single launch.
    """

    def __init__(
        self,
        device: Device,
        function: Callable[..., Sequence[Tensor]],
        input_formats: Sequence[InputFormat],
        capturable: bool = True,
    ) -> None:
        self._device = device
        self._input_buffers = [
            torch.zeros(device.full_batch_size, *shape, dtype=dtype, device=device.torch_device)
            for shape, dtype in input_formats
        ]
        self._forward_passes = {}
        # The largest bucket is first, so that the graphs of the others fit in its memory pool.
        for exponent in reversed(range(device.full_batch_size.bit_length())):
            bucket_size = 2**exponent
            forward = partial(function, *(buffer[:bucket_size] for buffer in self._input_buffers))
            self._forward_passes[bucket_size] = device.warm_up(forward, capturable)

    def __call__(self, *inputs: Tensor | np.ndarray) -> list[Tensor]:
        """Queue at most `full_batch_size` rows. The outputs are valid until the next call of any such function."""
        row_count = len(inputs[0])
        for buffer, values in zip(self._input_buffers, inputs, strict=True):
            buffer[:row_count].copy_(self._device.stage(values), non_blocking=True)
        bucket_size = 1 << (row_count - 1).bit_length()
        return [output[:row_count] for output in self._forward_passes[bucket_size]()]
