"""Plans the memory of a list of fused operators, quantizes their weights, and runs them."""

import threading
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from gazeserve.inference.cpu.fused.kernels import (
    CONV,
    DEPTHWISE_CONV,
    OP_DTYPE,
    TILE,
    OpDescriptor,
    compile_kernels,
)
from gazeserve.inference.cpu.fused.operators import FusedOp, round_up
from gazeserve.inference.cpu.fused.quantization import INT16_MAX, Encoding, quantize_conv, quantize_depthwise_conv

ALIGNMENT = 32  # Values per cache line.


class FusedProgram:
    """Runs fused operators. It is thread-safe, and a sample's result depends on neither its batch nor the CPU model.

    The first operator stores each input value as `value * input_transform[0] + input_transform[1]`, in units of
    `input_scale`. A convolution's output saturates at its value in `limits`, which must equal that of its residual.
    Beyond four times that value, it may change its sign, unless the convolution is in `unbounded_ops`.
    """

    def __init__(
        self,
        ops: Sequence[FusedOp],
        result_ops: Sequence[FusedOp],
        limits: Mapping[FusedOp, float],
        input_shape: tuple[int, int],
        input_transform: tuple[int, int],
        input_scale: float,
        cache_dir: Path,
        unbounded_ops: Collection[FusedOp] = (),
    ) -> None:
        self._run_network = compile_kernels(cache_dir)
        self._thread_local = threading.local()
        self._offsets = _plan_memory(ops, result_ops)
        self._arena_length = max(self._offsets[op] + _get_buffer_length(op) for op in ops)

        encodings = {ops[0]: Encoding(input_scale)}
        weight_blocks = [np.resize(input_transform, ALIGNMENT)]
        for op in ops[1:]:
            assert op.source
            encoding = encodings[op.source]
            weights = np.resize([1, 0], ALIGNMENT)  # The identity transform, which a PAD operator reads.
            if op.kind == CONV:
                weights = quantize_conv(op, encoding, limits[op] / INT16_MAX, op in unbounded_ops)
                encoding = Encoding(limits[op] / INT16_MAX)
            elif op.kind == DEPTHWISE_CONV:
                weights, encoding = quantize_depthwise_conv(op, encoding.scale)
            encodings[op] = encoding
            weight_blocks.append(np.resize(weights, round_up(len(weights), ALIGNMENT)))
        *weight_offsets, weight_count = accumulate(map(len, weight_blocks), initial=0)
        self._weights = _allocate_aligned(weight_count)
        self._weights[:] = np.concatenate(weight_blocks)

        patch_blocks = list(map(_compute_patch_offsets, ops))
        *patches_offsets, _ = accumulate(map(len, patch_blocks), initial=0)
        self._patch_offsets = np.concatenate(patch_blocks).astype(np.uint32)
        self._input_shape = input_shape
        self._ops = np.array(list(map(self._build_descriptor, ops, weight_offsets, patches_offsets)), OP_DTYPE)
        self._encodings = {op: encodings[op] for op in result_ops}

    def get_indices(self, op: FusedOp) -> np.ndarray:
        """Return the index of each output value of a result operator, with shape (1, height, width, channels)."""
        indices = self._offsets[op] + np.arange(op.height * op.width * op.padded_channels)
        return indices.reshape(1, op.height, op.width, -1)[..., : op.channels]

    def select_outputs(self, outputs: Sequence[np.ndarray]) -> None:
        """Set the outputs of `run` for one sample. Each is any arrangement of indices from `get_indices`."""
        ends = accumulate(output.size for output in outputs)
        self._output_layouts = [
            (slice(end - output.size, end), (-1, *output.shape)) for output, end in zip(outputs, ends, strict=True)
        ]
        indices = np.concatenate(outputs, axis=None)
        scales = np.zeros(self._arena_length, np.float32)
        biases = np.zeros(self._arena_length, np.float32)
        for op, encoding in self._encodings.items():
            scales[self.get_indices(op)], biases[self.get_indices(op)] = encoding
        self._gather = (indices.astype(np.uint32), scales[indices], biases[indices])

    def run(self, inputs: np.ndarray) -> list[np.ndarray]:
        """Return the float32 outputs for a batch of contiguous `inputs`, whose shape and type are not checked."""
        try:
            arena = self._thread_local.arena
        except AttributeError:
            arena = self._thread_local.arena = _allocate_aligned(self._arena_length)
        input_bytes = inputs.reshape(len(inputs), -1).view(np.uint8)
        outputs = np.empty((len(inputs), len(self._gather[0])), np.float32)
        self._run_network(self._ops, self._weights, self._patch_offsets, self._gather, arena, input_bytes, outputs)
        return [outputs[:, columns].reshape(shape) for columns, shape in self._output_layouts]

    def _build_descriptor(self, op: FusedOp, weights_offset: int, patches_offset: int) -> OpDescriptor:
        source = op.source
        input_height, input_width = (source.height, source.width) if source else self._input_shape
        kernel_height, kernel_row_length = op.kernel_shape
        return OpDescriptor(
            kind=op.kind,
            input_offset=self._offsets[source] if source else 0,
            output_offset=self._offsets[op],
            weights_offset=weights_offset,
            patches_offset=patches_offset,
            residual_offset=self._offsets[op.residual] if op.residual else 0,
            residual_channels=op.residual.padded_channels if op.residual else 0,
            input_height=input_height,
            input_width=input_width,
            input_channels=(source or op).padded_channels,
            output_height=op.height,
            output_width=op.width,
            output_channels=op.padded_channels,
            kernel_height=kernel_height,
            kernel_row_length=kernel_row_length,
            stride=op.stride,
            padding=op.padding,
            activation=op.activation,
        )


def _get_buffer_length(op: FusedOp) -> int:
    """Return the number of values to reserve for the output of `op`, including the overrun of its last tile."""
    return round_up((op.height * op.width + TILE) * op.padded_channels, ALIGNMENT)


def _allocate_aligned(length: int) -> np.ndarray:
    """Return a zeroed int16 array that starts at a cache line boundary."""
    buffer = np.zeros(length + ALIGNMENT, np.int16)
    start = -buffer.ctypes.data // buffer.itemsize % ALIGNMENT
    return buffer[start : start + length]


def _plan_memory(ops: Sequence[FusedOp], result_ops: Sequence[FusedOp]) -> dict[FusedOp, int]:
    """Assign each output its arena offset by first fit. The lowest free offset is the most likely to be cached.

    An operator overwrites its residual if that has the same layout and no later use.
    """
    last_uses = {operand: index for index, op in enumerate(ops) for operand in (op.source, op.residual)}
    last_uses |= dict.fromkeys(result_ops, len(ops))
    offsets: dict[FusedOp, int] = {}
    for index, op in enumerate(ops):
        residual = op.residual
        has_disposable_residual = residual and residual is not op.source and last_uses[residual] == index
        if residual and has_disposable_residual and residual.padded_channels == op.padded_channels:
            offsets[op] = offsets[residual]
            continue
        offset = 0
        for other in sorted((other for other in offsets if last_uses[other] >= index), key=offsets.__getitem__):
            if offsets[other] < offset + _get_buffer_length(op):
                offset = max(offset, offsets[other] + _get_buffer_length(other))
        offsets[op] = offset
    return offsets


def _compute_patch_offsets(op: FusedOp) -> np.ndarray:
    """Return the offset in a convolution's input of each output pixel's patch, padded to whole tiles."""
    if op.kind != CONV or not op.source:
        return np.zeros(0, int)
    rows, columns = np.indices((op.height, op.width)) * op.stride
    offsets = (rows * op.source.width + columns).ravel() * op.source.padded_channels
    return np.pad(offsets, (0, -len(offsets) % TILE))
