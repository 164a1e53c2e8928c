"""Converts the weights of fused operators to 16-bit fixed point, in the layouts that the kernels read.

For each vector of output channels, a convolution has its int32 biases, the int32 right shifts from its accumulators to
its outputs, its halved PReLU slopes, and then a pair of weights per channel for each pair of input values. A depthwise
convolution has its nine taps.
"""

from typing import NamedTuple

import numpy as np

from gazeserve.inference.cpu.fused.kernels import CONV_HEADER_LENGTH
from gazeserve.inference.cpu.fused.operators import FusedOp
from gazeserve.inference.cpu.fused.simd import FRACTION_BITS, LANES

INT16_MAX = 2**15 - 1
INT32_MAX = 2**31 - 1
MAX_SHIFT = 14  # An accumulator overflows only at four times the value at which its output saturates.
MAX_DEPTHWISE_GAIN = 3  # A larger sum of fractions saturates more often, and a smaller one rounds more coarsely.


class Encoding(NamedTuple):
    """A stored integer `q` of a tensor represents `q * scale + bias`. Each is a scalar or has a value per channel."""

    scale: np.ndarray | float
    bias: np.ndarray | float = 0.0


def quantize_conv(op: FusedOp, input_encoding: Encoding, output_scale: float, is_unbounded: bool) -> np.ndarray:
    """Return the packed weights of a convolution. If `is_unbounded`, coarser ones rule out accumulator overflow."""
    assert op.source
    kernel, bias = (constant.astype(np.float64) for constant in op.constants)
    bias = (bias + (kernel * input_encoding.bias).sum((1, 2, 3))) / output_scale
    kernel = kernel * (input_encoding.scale / output_scale)

    kernel_height, row_length = op.kernel_shape
    output_padding = (0, op.padded_channels - op.channels)
    # One more column of zeros, from which a row of odd length takes its last weight.
    kernel = np.pad(kernel, [output_padding, (0, 0), (0, 1), (0, op.source.padded_channels - op.source.channels)])
    rows = kernel.reshape(op.padded_channels, kernel_height, -1)[..., :row_length]
    shifts = np.log2(INT16_MAX / abs(rows).max((1, 2), initial=INT16_MAX / 2**MAX_SHIFT)).astype(np.int32)
    if is_unbounded:
        max_outputs = abs(rows).sum((1, 2)) * INT16_MAX + np.pad(abs(bias), output_padding) + INT16_MAX
        shifts = np.minimum(shifts, np.log2(INT32_MAX / max_outputs).astype(np.int32))
    rows = _round_to_int16(rows * 2.0 ** shifts[:, None, None])
    block_count = op.padded_channels // LANES
    pairs = rows.reshape(block_count, LANES, -1, 2).transpose(0, 2, 1, 3).reshape(block_count, -1)

    headers = np.zeros((block_count, CONV_HEADER_LENGTH), np.int16)
    rounding_biases = np.rint(np.pad(bias + 0.5, output_padding) * 2.0**shifts).astype(np.int32)
    headers[:, : 2 * LANES] = rounding_biases.view(np.int16).reshape(block_count, -1)
    headers[:, 2 * LANES : 4 * LANES] = shifts.view(np.int16).reshape(block_count, -1)
    if op.slopes is not None:
        slopes = _round_to_int16(np.pad(op.slopes, output_padding) * 2 ** (FRACTION_BITS - 1))
        headers[:, 4 * LANES : 5 * LANES] = slopes.reshape(block_count, -1)
    return np.hstack([headers, pairs]).ravel()


def quantize_depthwise_conv(op: FusedOp, input_scale: np.ndarray | float) -> tuple[np.ndarray, Encoding]:
    """Return the packed weights of a depthwise convolution, and its output's encoding.

    The kernel multiplies only by fractions, so the encoding carries the remaining gain, and the bias.
    """
    kernel, bias = op.constants
    taps = kernel.reshape(9, -1).astype(np.float64)
    largest_taps = abs(taps).max(0, initial=np.finfo(np.float32).tiny)
    gains = np.maximum(largest_taps * 2**FRACTION_BITS / INT16_MAX, abs(taps).sum(0) / MAX_DEPTHWISE_GAIN)
    fractions = np.pad(
        _round_to_int16(taps / gains * 2**FRACTION_BITS), [(0, 0), (0, op.padded_channels - op.channels)]
    )
    return fractions.reshape(9, -1, LANES).transpose(1, 0, 2).ravel(), Encoding(input_scale * gains, bias)


def _round_to_int16(values: np.ndarray) -> np.ndarray:
    rounded = np.rint(values)
    if abs(rounded).max() > INT16_MAX:
        raise ValueError(f"Expected fixed-point weights within ±{INT16_MAX}, got {abs(rounded).max():g}.")
    result: np.ndarray = rounded.astype(np.int16)
    return result
