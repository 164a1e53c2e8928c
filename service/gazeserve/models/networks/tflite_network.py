"""Converts one of MediaPipe's TensorFlow Lite files to a batched torch module."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazeserve.models.tflite_graph import Layer, read_graph


class _FunctionModule(nn.Module):
    """Wraps a function without parameters as a module."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class TfliteNetwork(nn.Module):
    """The graph of a `.tflite` file, with a dynamic batch size."""

    def __init__(self, path: Path, height_fraction: float = 1) -> None:
        super().__init__()
        graph = read_graph(path, height_fraction)
        self.input_index = graph.input
        self.output_indices = graph.outputs
        self.layers = nn.ModuleList(map(_build_layer, graph.layers))
        self.layer_edges = [(layer.inputs, layer.output) for layer in graph.layers]
        self.last_consumers = {index: layer.output for layer in graph.layers for index in layer.inputs}

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the graph's outputs for float images (N, 3, H, W), in the value range that the file expects."""
        tensors = {self.input_index: images}
        for layer, (input_indices, output_index) in zip(self.layers, self.layer_edges, strict=True):
            tensors[output_index] = layer(*(tensors[index] for index in input_indices))
            for index in {*input_indices} - {*self.output_indices}:
                if self.last_consumers[index] == output_index:
                    del tensors[index]  # otherwise every layer's activations would stay in memory
        return [tensors[index] for index in self.output_indices]


def _append_activation(layer: Layer, *modules: nn.Module) -> nn.Module:
    activations = [nn.ReLU()] if layer.has_relu else []
    return nn.Sequential(*modules, *activations)


def _build_convolution(layer: Layer, weight: Tensor, bias: Tensor) -> nn.Module:
    in_channels = layer.input_shape[3]
    padding_before, padding_after = layer.padding
    is_symmetric = padding_before == padding_after
    convolution = nn.Conv2d(
        in_channels,
        layer.output_shape[3],
        kernel_size=weight.shape[-1],
        stride=layer.options.StrideW(),
        padding=padding_before if is_symmetric else 0,
        groups=in_channels // weight.shape[1],
    )
    convolution.load_state_dict({"weight": weight, "bias": bias})
    if is_symmetric:
        return _append_activation(layer, convolution)
    padding = nn.ZeroPad2d((padding_before, padding_after, padding_before, padding_after))
    return _append_activation(layer, padding, convolution)


def _depth_to_space(images: Tensor, block_size: int) -> Tensor:
    """Apply TensorFlow's DepthToSpace, whose channel order differs from that of torch's `pixel_shuffle`."""
    _, in_channels, height, width = images.shape
    out_channels = in_channels // block_size**2
    blocks = images.reshape(-1, block_size, block_size, out_channels, height, width).permute(0, 3, 4, 1, 5, 2)
    return blocks.reshape(-1, out_channels, height * block_size, width * block_size)


def _build_layer(layer: Layer) -> nn.Module:
    """Return the module for one operator. The file's layout is NHWC, and the modules' is NCHW."""
    constants = [torch.tensor(constant) for constant in layer.constants]
    output_shape = layer.output_shape
    match layer.kind:
        case "CONV_2D":
            return _build_convolution(layer, constants[0].permute(0, 3, 1, 2), constants[1])
        case "DEPTHWISE_CONV_2D":
            return _build_convolution(layer, constants[0].permute(3, 0, 1, 2), constants[1])
        case "ADD":
            activation = _append_activation(layer)
            return _FunctionModule(lambda left, right: activation(left + right))
        case "RELU":
            return nn.ReLU()
        case "PRELU":
            module = nn.PReLU(output_shape[3])
            module.load_state_dict({"weight": constants[0].flatten()})
            return module
        case "MAX_POOL_2D":
            return nn.MaxPool2d(layer.options.FilterWidth(), layer.options.StrideW())
        case "PAD":
            _, row_padding, column_padding, channel_padding = constants[0].tolist()
            return _FunctionModule(partial(F.pad, pad=column_padding + row_padding + channel_padding))
        case "RESHAPE":
            return _FunctionModule(lambda images: images.permute(0, 2, 3, 1).reshape(-1, *output_shape[1:]))
        case "CONCATENATION":
            axis = layer.options.Axis()
            return _FunctionModule(lambda *tensors: torch.cat(tensors, axis))
        case "RESIZE_BILINEAR":
            size = (output_shape[1], output_shape[2])
            return nn.Upsample(size, mode="bilinear", align_corners=layer.options.AlignCorners())
        case "DEPTH_TO_SPACE":
            return _FunctionModule(partial(_depth_to_space, block_size=output_shape[1] // layer.input_shape[1]))
    raise ValueError(f"TensorFlow Lite operator {layer.kind} is not supported")
