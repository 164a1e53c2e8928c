"""Numba SIMD kernels for the fused operators, in 16-bit fixed point, which has twice the throughput of float32.

All tensors are in one int16 array, `arena`, in channels-last order, with channels padded to a multiple of `LANES`.
`quantization` documents the layout of the weights.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np

from gazeserve.inference.cpu.compilation import compile_function
from gazeserve.inference.cpu.fused.simd import (
    FRACTION_BITS,
    LANES,
    accumulate_pair,
    add,
    broadcast,
    load,
    load_wide,
    maximum,
    minimum,
    multiply_fraction,
    narrow,
    store,
)

UINT8_INPUT, INT16_INPUT, PAD, CONV, DEPTHWISE_CONV, MAX_POOL, UPSAMPLE_2X = range(7)
NO_ACTIVATION, RELU, PRELU, RELU_BEFORE_RESIDUAL = range(4)
TILE = 6  # Pixels accumulated at once, which fills AVX2's registers. A convolution may write this many past its output.
CONV_HEADER_LENGTH = 6 * LANES  # The int32 biases and shifts, the PReLU slopes, and padding to a cache line.


class OpDescriptor(NamedTuple):
    """The parameters of one kernel invocation. Offsets count array elements, and channel counts include padding."""

    kind: int
    input_offset: int
    output_offset: int
    weights_offset: int
    patches_offset: int
    residual_offset: int
    residual_channels: int
    input_height: int
    input_width: int
    input_channels: int
    output_height: int
    output_width: int
    output_channels: int
    kernel_height: int
    kernel_row_length: int
    stride: int
    padding: int
    activation: int


OP_DTYPE = np.dtype([(name, np.int64) for name in OpDescriptor._fields])

_njit: Any = numba.njit  # Its annotations lack these options, which reduce compilation time.
_compile = _njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy", _nrt=False)
_inline = _njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, _nrt=False)


@_compile
def _run_input(arena: Any, op: Any, weights: Any, values: Any) -> None:
    """Write `values * weights[0] + weights[1]` inside a border of zeros."""
    scale = weights[op.weights_offset]
    bias = weights[op.weights_offset + 1]
    row_length = op.input_width * op.input_channels
    output_row_length = op.output_width * op.input_channels
    margin = op.padding * op.input_channels
    for y in range(op.output_height):
        output_row = arena[op.output_offset + y * output_row_length :]
        if not 0 <= y - op.padding < op.input_height:
            output_row[:output_row_length] = 0
            continue
        input_row = values[op.input_offset + (y - op.padding) * row_length :]
        output_row[:margin] = 0
        output_row[margin + row_length : output_row_length] = 0
        output_row = output_row[margin:]
        for index in range(row_length):
            output_row[index] = input_row[index] * scale + bias


@_inline
def _add_residuals(tile: Any, arena: Any, start: int, step: int) -> Any:
    return (
        add(tile[0], load(arena, start)),
        add(tile[1], load(arena, start + step)),
        add(tile[2], load(arena, start + 2 * step)),
        add(tile[3], load(arena, start + 3 * step)),
        add(tile[4], load(arena, start + 4 * step)),
        add(tile[5], load(arena, start + 5 * step)),
    )


@_inline
def _store_tile(tile: Any, arena: Any, start: int, step: int, activation: int, slopes: Any) -> None:
    """Apply the activation, and store one channel vector for each of `TILE` consecutive pixels."""
    zero = broadcast(0)
    if activation == PRELU:
        for index in range(TILE):
            negative = minimum(tile[index], zero)
            scaled = multiply_fraction(add(negative, negative), slopes)  # The slopes are halved, as some exceed 1.
            store(arena, start + index * step, add(maximum(tile[index], zero), scaled))
    else:
        lower_bound = broadcast(0 if activation == RELU else -(2**15))
        for index in range(TILE):
            store(arena, start + index * step, maximum(tile[index], lower_bound))


@_compile
def _run_conv(arena: Any, op: Any, weights: Any, patch_offsets: Any) -> None:
    """Convolve without padding. Each kernel row covers `kernel_row_length` contiguous input values."""
    kernel_height = op.kernel_height
    kernel_row_length = op.kernel_row_length
    row_length = op.input_width * op.input_channels
    channels = op.output_channels
    residual_channels = op.residual_channels
    activation = op.activation
    inputs = arena[op.input_offset :]
    outputs = arena[op.output_offset :]
    residuals = arena[op.residual_offset :]
    weights = weights[op.weights_offset :]
    patch_offsets = patch_offsets[op.patches_offset :]
    for pixel in range(0, op.output_height * op.output_width, TILE):
        start_0 = patch_offsets[numba.uint64(pixel)]
        start_1 = patch_offsets[numba.uint64(pixel + 1)]
        start_2 = patch_offsets[numba.uint64(pixel + 2)]
        start_3 = patch_offsets[numba.uint64(pixel + 3)]
        start_4 = patch_offsets[numba.uint64(pixel + 4)]
        start_5 = patch_offsets[numba.uint64(pixel + 5)]
        cursor = 0
        channel = 0
        while channel < channels:
            sum_0 = sum_1 = sum_2 = sum_3 = sum_4 = sum_5 = load_wide(weights, cursor)
            header = cursor
            cursor += CONV_HEADER_LENGTH
            for kernel_row in range(kernel_height):
                index = kernel_row * row_length
                row_end = index + kernel_row_length
                while index < row_end:
                    weight_pairs = load_wide(weights, cursor)
                    sum_0 = accumulate_pair(inputs, start_0 + index, weight_pairs, sum_0)
                    sum_1 = accumulate_pair(inputs, start_1 + index, weight_pairs, sum_1)
                    sum_2 = accumulate_pair(inputs, start_2 + index, weight_pairs, sum_2)
                    sum_3 = accumulate_pair(inputs, start_3 + index, weight_pairs, sum_3)
                    sum_4 = accumulate_pair(inputs, start_4 + index, weight_pairs, sum_4)
                    sum_5 = accumulate_pair(inputs, start_5 + index, weight_pairs, sum_5)
                    index += 2
                    cursor += 2 * LANES
            shifts = load_wide(weights, header + 2 * LANES)
            tile = (
                narrow(sum_0, shifts),
                narrow(sum_1, shifts),
                narrow(sum_2, shifts),
                narrow(sum_3, shifts),
                narrow(sum_4, shifts),
                narrow(sum_5, shifts),
            )
            if activation == RELU_BEFORE_RESIDUAL:
                zero = broadcast(0)
                tile = (
                    maximum(tile[0], zero),
                    maximum(tile[1], zero),
                    maximum(tile[2], zero),
                    maximum(tile[3], zero),
                    maximum(tile[4], zero),
                    maximum(tile[5], zero),
                )
            if channel < residual_channels:
                tile = _add_residuals(tile, residuals, pixel * residual_channels + channel, residual_channels)
            slopes = load(weights, header + 4 * LANES)
            _store_tile(tile, outputs, pixel * channels + channel, channels, activation, slopes)
            channel += LANES


@_inline
def _convolve_column(arena: Any, offset: int, row_starts: Any, kernel_column: Any) -> Any:
    top = multiply_fraction(load(arena, row_starts[0] + offset), kernel_column[0])
    center = multiply_fraction(load(arena, row_starts[1] + offset), kernel_column[1])
    bottom = multiply_fraction(load(arena, row_starts[2] + offset), kernel_column[2])
    return add(add(top, center), bottom)


@_inline
def _load_kernel_column(weights: Any, offset: int, has_top_row: bool, has_bottom_row: bool) -> Any:
    top = load(weights, offset)
    bottom = load(weights, offset + 6 * LANES)
    return (
        top if has_top_row else broadcast(0),
        load(weights, offset + 3 * LANES),
        bottom if has_bottom_row else broadcast(0),
    )


@_compile
def _run_depthwise_conv(arena: Any, op: Any, weights: Any) -> None:
    """Convolve each channel with a 3x3 kernel. A row outside the input reads the center row, with zero weights."""
    input_width = op.input_width
    output_width = op.output_width
    channels = op.input_channels
    stride = op.stride
    padding = op.padding
    row_length = input_width * channels
    for y in range(op.output_height):
        center_row = y * stride - padding + 1
        has_top_row = center_row > 0
        has_bottom_row = center_row + 1 < op.input_height
        center_start = op.input_offset + center_row * row_length
        row_starts = (center_start - has_top_row * row_length, center_start, center_start + has_bottom_row * row_length)
        for channel in range(0, channels, LANES):
            kernel_start = op.weights_offset + 9 * channel
            output_start = op.output_offset + y * output_width * channels + channel
            left = _load_kernel_column(weights, kernel_start, has_top_row, has_bottom_row)
            center = _load_kernel_column(weights, kernel_start + LANES, has_top_row, has_bottom_row)
            right = _load_kernel_column(weights, kernel_start + 2 * LANES, has_top_row, has_bottom_row)
            if stride == 1 and padding == 1:  # Sliding window: each column is loaded once for its three outputs.
                total = _convolve_column(arena, channel, row_starts, center)
                next_total = _convolve_column(arena, channel, row_starts, left)
                for x in range(1, input_width):
                    offset = x * channels + channel
                    previous_total = add(total, _convolve_column(arena, offset, row_starts, right))
                    total = add(next_total, _convolve_column(arena, offset, row_starts, center))
                    next_total = _convolve_column(arena, offset, row_starts, left)
                    store(arena, output_start + (x - 1) * channels, previous_total)
                store(arena, output_start + (input_width - 1) * channels, total)
                continue
            for x in range(output_width):
                column = x * stride - padding + 1
                offset = column * channels + channel
                total = _convolve_column(arena, offset, row_starts, center)
                if column > 0:
                    total = add(total, _convolve_column(arena, offset - channels, row_starts, left))
                if column + 1 < input_width:
                    total = add(total, _convolve_column(arena, offset + channels, row_starts, right))
                store(arena, output_start + x * channels, total)


@_compile
def _run_max_pool(arena: Any, op: Any) -> None:
    """Take the maximum of each 2x2 block."""
    channels = op.input_channels
    row_length = op.input_width * channels
    output_index = op.output_offset
    for y in range(op.output_height):
        for x in range(op.output_width):
            index = op.input_offset + 2 * (y * row_length + x * channels)
            end = index + channels
            while index < end:
                upper = maximum(load(arena, index), load(arena, index + channels))
                lower = maximum(load(arena, index + row_length), load(arena, index + row_length + channels))
                store(arena, output_index, maximum(upper, lower))
                index += LANES
                output_index += LANES


@_inline
def _interpolate(near: Any, far: Any) -> Any:
    quarter = 1 << (FRACTION_BITS - 2)
    return add(multiply_fraction(near, broadcast(3 * quarter)), multiply_fraction(far, broadcast(quarter)))


@_compile
def _run_upsample_2x(arena: Any, op: Any) -> None:
    """Upsample bilinearly with half-pixel centers, and add the residual."""
    channels = op.input_channels
    output_index = 0
    for y in range(op.output_height):
        far_y = min(max(y // 2 + 2 * (y % 2) - 1, 0), op.input_height - 1)
        near_row = op.input_offset + y // 2 * op.input_width * channels
        far_row = op.input_offset + far_y * op.input_width * channels
        for x in range(op.output_width):
            far_x = min(max(x // 2 + 2 * (x % 2) - 1, 0), op.input_width - 1)
            for channel in range(0, channels, LANES):
                near = x // 2 * channels + channel
                far = far_x * channels + channel
                total = _interpolate(
                    _interpolate(load(arena, near_row + near), load(arena, near_row + far)),
                    _interpolate(load(arena, far_row + near), load(arena, far_row + far)),
                )
                total = add(total, load(arena, op.residual_offset + output_index))
                store(arena, op.output_offset + output_index, total)
                output_index += LANES


def _run_network(
    ops: Any, weights: Any, patch_offsets: Any, gather: Any, arena: Any, inputs: Any, outputs: Any
) -> None:
    indices, scales, biases = gather
    for sample in range(len(inputs)):
        for op in ops:
            if op.kind == CONV:
                _run_conv(arena, op, weights, patch_offsets)
            elif op.kind == DEPTHWISE_CONV:
                _run_depthwise_conv(arena, op, weights)
            elif op.kind == MAX_POOL:
                _run_max_pool(arena, op)
            elif op.kind == UPSAMPLE_2X:
                _run_upsample_2x(arena, op)
            elif op.kind == PAD:
                _run_input(arena, op, weights, arena)
            elif op.kind == INT16_INPUT:
                _run_input(arena, op, weights, inputs[sample].view(np.int16))
            else:
                _run_input(arena, op, weights, inputs[sample])
        for index in range(len(indices)):
            outputs[sample, index] = arena[indices[index]] * scales[index] + biases[index]


def compile_kernels(cache_dir: Path) -> Callable[..., None]:
    """Return the compiled function that runs a network on each row of `inputs`, and fills that row of `outputs`."""
    argument_types = (
        numba.from_dtype(OP_DTYPE)[::1],
        numba.int16[::1],
        numba.uint32[::1],
        numba.types.Tuple([numba.uint32[::1], numba.float32[::1], numba.float32[::1]]),
        numba.int16[::1],
        numba.uint8[:, ::1],
        numba.float32[:, ::1],
    )
    return compile_function(_run_network, argument_types, cache_dir)
