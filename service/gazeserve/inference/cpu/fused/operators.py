"""The operators of a fused network, before their memory is planned and their weights are quantized."""

from dataclasses import dataclass, field

import numpy as np

from gazeserve.inference.cpu.fused.kernels import INT16_INPUT, NO_ACTIVATION, UINT8_INPUT
from gazeserve.inference.cpu.fused.simd import LANES


def round_up(count: int, multiple: int) -> int:
    """Return the least multiple of `multiple` that is at least `count`."""
    return -(-count // multiple) * multiple


@dataclass(eq=False)
class FusedOp:
    """One kernel invocation. Its output has shape (height, width, channels)."""

    kind: int
    height: int
    width: int
    channels: int
    source: "FusedOp | None" = None
    residual: "FusedOp | None" = None
    constants: list[np.ndarray] = field(default_factory=list)
    """A convolution's kernel, of shape (output channels or 1, height, width, input channels), and its bias."""
    activation: int = NO_ACTIVATION
    slopes: np.ndarray | None = None
    """The slopes of a PReLU activation."""
    stride: int = 1
    padding: int = 0
    """The rows of zeros above the input, and the columns of zeros to its left."""

    @property
    def padded_channels(self) -> int:
        """The number of values that each output pixel occupies."""
        return self.channels if self.kind in (UINT8_INPUT, INT16_INPUT) else round_up(self.channels, LANES)

    @property
    def kernel_shape(self) -> tuple[int, int]:
        """The number of kernel rows, and the number of contiguous input values that each covers, which is even."""
        if not (self.constants and self.source):
            return 0, 0
        _, height, width, _ = self.constants[0].shape
        return height, round_up((width - 1) * self.source.padded_channels + self.source.channels, 2)
