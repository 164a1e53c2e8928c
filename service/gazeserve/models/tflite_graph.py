"""Parses one of MediaPipe's TensorFlow Lite files into a list of layers, for the fused CPU kernels and for torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tflite

_NUMPY_DTYPES = {
    tflite.TensorType.FLOAT32: np.float32,
    tflite.TensorType.FLOAT16: np.float16,
    tflite.TensorType.INT32: np.int32,
}
_OPTIONS_CLASSES = {
    "CONV_2D": tflite.Conv2DOptions,
    "DEPTHWISE_CONV_2D": tflite.DepthwiseConv2DOptions,
    "ADD": tflite.AddOptions,
    "MAX_POOL_2D": tflite.Pool2DOptions,
    "CONCATENATION": tflite.ConcatenationOptions,
    "RESIZE_BILINEAR": tflite.ResizeBilinearOptions,
}
# Any other fused activation is unsupported, and raises KeyError.
_IS_RELU = {tflite.ActivationFunctionType.NONE: False, tflite.ActivationFunctionType.RELU: True}
# These only decode weights, which `_read_constant` has already done.
_WEIGHT_DECODING_OPERATORS = ("DEQUANTIZE", "DENSIFY")


@dataclass(frozen=True)
class Layer:
    """One operator of the graph. Shapes and weights have the file's layout: channels last (NHWC)."""

    kind: str
    """The operator's name, such as `CONV_2D`."""
    inputs: list[int]
    """The tensor indices of the inputs that are not constant."""
    output: int
    constants: list[np.ndarray]
    input_shape: list[int]
    """The shape of the first input."""
    output_shape: list[int]
    options: Any

    @property
    def has_relu(self) -> bool:
        """Whether the operator has a fused ReLU activation."""
        return hasattr(self.options, "FusedActivationFunction") and _IS_RELU[self.options.FusedActivationFunction()]

    @property
    def padding(self) -> tuple[int, int]:
        """A convolution's zero padding in pixels, before and after each row and column."""
        kernel_size = self.constants[0].shape[1]
        padded_width = (self.output_shape[2] - 1) * self.options.StrideW() + kernel_size
        total_padding = max(padded_width - self.input_shape[2], 0)
        return total_padding // 2, total_padding - total_padding // 2


@dataclass(frozen=True)
class Graph:
    """The layers in execution order, and the tensor indices of the graph's input and outputs."""

    input: int
    outputs: list[int]
    layers: list[Layer]


def read_graph(path: Path, height_fraction: float = 1) -> Graph:
    """Parse the `.tflite` file at `path`. Weights are decoded to dense float32 arrays.

    `height_fraction` scales the second dimension of every layer: its rows, or a detector's anchors.
    """
    model = tflite.Model.GetRootAs(path.read_bytes(), 0)
    subgraph = model.Subgraphs(0)
    tensors = [subgraph.Tensors(index) for index in range(subgraph.TensorsLength())]
    constants = {
        index: _read_constant(buffer, tensor)
        for index, tensor in enumerate(tensors)
        if (buffer := model.Buffers(tensor.Buffer())).DataLength()
    }
    layers = []
    for operator in map(subgraph.Operators, range(subgraph.OperatorsLength())):
        kind = tflite.opcode2name(model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode())
        input_indices = operator.InputsAsNumpy().tolist()
        output_index = operator.Outputs(0)
        if kind in _WEIGHT_DECODING_OPERATORS:
            constants[output_index] = constants[input_indices[0]]
            continue
        layer = Layer(
            kind=kind,
            inputs=[index for index in input_indices if index not in constants],
            output=output_index,
            constants=[constants[index] for index in input_indices if index in constants],
            input_shape=_read_shape(tensors[input_indices[0]], height_fraction),
            output_shape=_read_shape(tensors[output_index], height_fraction),
            options=_read_options(kind, operator),
        )
        layers.append(layer)
    return Graph(subgraph.Inputs(0), subgraph.OutputsAsNumpy().tolist(), layers)


def _read_shape(tensor: Any, height_fraction: float) -> list[int]:
    batch_size, height, *other_sizes = tensor.ShapeAsNumpy().tolist()
    return [batch_size, round(height * height_fraction), *other_sizes]


def _read_options(kind: str, operator: Any) -> Any:
    if kind not in _OPTIONS_CLASSES:
        return None
    table = operator.BuiltinOptions()
    options = _OPTIONS_CLASSES[kind]()
    options.Init(table.Bytes, table.Pos)
    return options


def _read_constant(buffer: Any, tensor: Any) -> np.ndarray:
    values: np.ndarray = buffer.DataAsNumpy().view(_NUMPY_DTYPES[tensor.Type()])
    shape = tensor.ShapeAsNumpy()
    if sparsity := tensor.Sparsity():
        values = _densify_weights(values, shape, sparsity)
    return values.reshape(shape).astype(np.int64 if values.dtype == np.int32 else np.float32)


def _densify_weights(values: np.ndarray, shape: np.ndarray, sparsity: Any) -> np.ndarray:
    """Expand sparse weights. MediaPipe's are dense in every dimension but the last, which is in CSR format."""
    last_dimension = sparsity.DimMetadata(len(shape) - 1)
    row_offsets = _read_index_vector(last_dimension.ArraySegmentsType(), last_dimension.ArraySegments())
    column_indices = _read_index_vector(last_dimension.ArrayIndicesType(), last_dimension.ArrayIndices())
    dense = np.zeros((len(row_offsets) - 1, shape[-1]), values.dtype)
    row_indices = np.repeat(np.arange(len(dense)), np.diff(row_offsets))
    dense[row_indices, column_indices] = values
    return dense


def _read_index_vector(vector_type: int, table: Any) -> np.ndarray:
    vector = (tflite.Int32Vector, tflite.Uint16Vector, tflite.Uint8Vector)[vector_type - 1]()
    vector.Init(table.Bytes, table.Pos)
    return np.asarray(vector.ValuesAsNumpy(), np.int64)
