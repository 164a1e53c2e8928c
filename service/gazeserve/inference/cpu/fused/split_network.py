"""Runs a gaze model's convolutions on the fused kernels, and the layers before and after them with ONNX Runtime."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import onnx
from onnx.utils import Extractor

from gazeserve.inference.cpu.fused.kernels import CONV, INT16_INPUT, PAD, RELU, RELU_BEFORE_RESIDUAL
from gazeserve.inference.cpu.fused.operators import FusedOp
from gazeserve.inference.cpu.fused.program import FusedProgram
from gazeserve.inference.cpu.fused.quantization import INT16_MAX
from gazeserve.inference.cpu.onnx_session import OnnxSession
from gazeserve.models.manifest import CropInput, InputSpec

# Values saturate at this multiple of the largest that the probe images cause. Real eyes reach 3 times that.
HEADROOM = 8
PROBE_BLOCK_SIZES_PX = (1, 2, 4, 8, 16)


class Trunk(NamedTuple):
    """All the convolutions of a graph, with their activations and residual additions."""

    ops: list[FusedOp]
    input_name: str
    input_shape: tuple[int, int]
    producers: dict[str, FusedOp]
    """By tensor name."""
    output_names: list[str]
    """The tensors that the rest of the graph reads."""


class SplitNetwork:
    """An ONNX graph in three parts: its preprocessing, its trunk and its head. It is thread-safe."""

    def __init__(self, model: onnx.ModelProto, trunk: Trunk, specs: Sequence[InputSpec], cache_dir: Path) -> None:
        extractor = Extractor(model)

        def open_subgraph(input_names: list[str], output_names: list[str]) -> OnnxSession:
            return OnnxSession(extractor.extract_model(input_names, output_names).SerializeToString())

        input_names = [node.name for node in model.graph.input]
        self._preprocessing = open_subgraph(input_names, [trunk.input_name])
        self._head = open_subgraph(input_names + trunk.output_names, [node.name for node in model.graph.output])

        [probes] = self._preprocessing.run(*map(_generate_probes, specs))
        activations = open_subgraph([trunk.input_name], list(trunk.producers)).run(probes)
        limit = HEADROOM * max(float(abs(values).max()) for values in (probes, *activations))
        self._input_multiplier = INT16_MAX / limit
        result_ops = [trunk.producers[name] for name in trunk.output_names]
        limits = dict.fromkeys(trunk.ops, limit)
        self._program = FusedProgram(
            trunk.ops, result_ops, limits, trunk.input_shape, (1, 0), limit / INT16_MAX, cache_dir
        )
        self._program.select_outputs([self._program.get_indices(op)[0].transpose(2, 0, 1) for op in result_ops])

    def run(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        """Return the graph's outputs."""
        [images] = self._preprocessing.run(*inputs)
        rows = images.transpose(0, 2, 3, 1).reshape(len(images), -1)
        quantized = cv2.multiply(rows, (self._input_multiplier,), dtype=cv2.CV_16S)  # rounds and saturates
        return self._head.run(*inputs, *self._program.run(quantized))


def open_gaze_network(path: Path, specs: Sequence[InputSpec], cache_dir: Path) -> SplitNetwork | OnnxSession:
    """Open a gaze model's export. One with convolutions that the kernels do not cover runs wholly in ONNX Runtime."""
    model = onnx.load(path)
    trunk = find_trunk(model.graph)
    return SplitNetwork(model, trunk, specs, cache_dir) if trunk else OnnxSession(path)


def find_trunk(graph: onnx.GraphProto) -> Trunk | None:
    """Return the trunk of `graph`, or None unless its convolutions are dense and joined only by ReLU and addition."""
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    shapes = {info.name: [size.dim_value for size in info.type.tensor_type.shape.dim] for info in graph.value_info}
    if not convolutions or len(shapes.get(input_name := convolutions[0].input[0], ())) != 4:
        return None
    constants = {tensor.name: tensor for tensor in graph.initializer}
    reader_counts = Counter(name for node in graph.node for name in node.input)
    _, channels, height, width = shapes[input_name]
    ops = [FusedOp(INT16_INPUT, height, width, channels)]
    producers: dict[str, FusedOp] = {}
    output_names = []
    for node in graph.node:
        operands = [producers.get(name) for name in node.input]
        last_op = ops[-1]
        can_fuse = last_op in operands and reader_counts[node.input[operands.index(last_op)]] == 1
        if node.op_type == "Conv":
            source = ops[0] if len(ops) == 1 else operands[0]
            if not (source and _is_dense_convolution(node)):
                return None
            weights = [onnx.numpy_helper.to_array(constants[name]) for name in node.input[1:]]
            ops += _create_conv_ops(node, source, weights, shapes[node.output[0]])
        elif node.op_type == "Relu" and can_fuse and not last_op.activation:
            last_op.activation = RELU
        elif node.op_type == "Add" and can_fuse and all(operands) and not last_op.residual:
            [last_op.residual] = [operand for operand in operands if operand is not last_op]
            last_op.activation = last_op.activation and RELU_BEFORE_RESIDUAL
        else:
            output_names += [name for name in node.input if name in producers and name not in output_names]
            continue
        producers[node.output[0]] = ops[-1]
    return Trunk(ops, input_name, (height, width), producers, output_names)


def _get_attributes(node: onnx.NodeProto) -> dict[str, list[int]]:
    return {attribute.name: list(attribute.ints) or [attribute.i] for attribute in node.attribute}


def _is_dense_convolution(node: onnx.NodeProto) -> bool:
    """Return whether `node` has a bias, no groups and no dilation, and the same stride and padding on every side."""
    attributes = _get_attributes(node)
    is_uniform = all(len(set(attributes.get(name, ()))) == 1 for name in ("strides", "pads"))
    return (
        len(node.input) == 3 and is_uniform and {*attributes.get("group", ()), *attributes.get("dilations", ())} <= {1}
    )


def _create_conv_ops(
    node: onnx.NodeProto, source: FusedOp, weights: list[np.ndarray], output_shape: list[int]
) -> list[FusedOp]:
    """Return a convolution, after the operator that pads its input. The input operator pads its own output."""
    attributes = _get_attributes(node)
    ops = []
    if source.kind != INT16_INPUT:
        source = FusedOp(PAD, source.height, source.width, source.channels, source)
        ops.append(source)
    source.padding = attributes["pads"][0]
    source.height += 2 * source.padding
    source.width += 2 * source.padding
    kernel, bias = weights
    _, channels, height, width = output_shape
    constants = [kernel.transpose(0, 2, 3, 1), bias]
    return [*ops, FusedOp(CONV, height, width, channels, source, constants=constants, stride=attributes["strides"][0])]


def _generate_probes(spec: InputSpec) -> np.ndarray:
    """Return a batch for one input: blocks of random intensities for a crop, and zeros for any other."""
    if not isinstance(spec, CropInput):
        return np.zeros((len(PROBE_BLOCK_SIZES_PX), *spec.shape), np.float32)
    noise = np.random.default_rng(0).integers(0, 256, spec.shape, np.uint8)
    rows, columns = np.indices(spec.shape[:2])
    return np.stack([noise[rows // size_px, columns // size_px] for size_px in PROBE_BLOCK_SIZES_PX])
