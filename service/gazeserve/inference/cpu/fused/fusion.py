"""Operator fusion: merges padding, residual additions and activations into the adjacent operators of a TFLite graph."""

from collections import Counter

from gazeserve.inference.cpu.fused.kernels import CONV, DEPTHWISE_CONV, MAX_POOL, PRELU, RELU, UINT8_INPUT, UPSAMPLE_2X
from gazeserve.inference.cpu.fused.operators import FusedOp
from gazeserve.models.tflite_graph import Graph, Layer

# These layers only rearrange values, and occur only at the end of a network. NumPy applies them.
LAYOUT_LAYER_KINDS = ("RESHAPE", "CONCATENATION", "DEPTH_TO_SPACE")


def fuse_graph(graph: Graph) -> tuple[list[FusedOp], dict[int, FusedOp]]:
    """Return the fused operators in execution order, and the producer of each tensor, by tensor index."""
    consumer_counts = Counter(tensor for layer in graph.layers for tensor in layer.inputs)
    _, height, width, channels = graph.layers[0].input_shape
    ops = [FusedOp(UINT8_INPUT, height, width, channels)]
    producers = {graph.input: ops[0]}
    explicit_paddings: dict[int, int] = {}

    def select_fusion_target(layer: Layer) -> FusedOp:
        """Return the producer that can absorb `layer`, and move it to the end so that it runs after its residual."""
        for tensor in reversed(layer.inputs):
            op = producers[tensor]
            if consumer_counts[tensor] == 1 and op.kind in (CONV, UPSAMPLE_2X) and not op.activation:
                ops.remove(op)
                ops.append(op)
                return op
        raise ValueError(
            f"Cannot fuse a {layer.kind} layer: expected one of its inputs {layer.inputs} to come from a convolution "
            "or an upsampling with no activation and no other consumer."
        )

    for layer in graph.layers:
        if layer.kind in LAYOUT_LAYER_KINDS:
            continue
        source = producers[layer.inputs[0]]
        if layer.kind == "PAD":  # Channel padding needs no storage, because only residual inputs have it.
            op = source
            explicit_paddings[layer.output] = int(layer.constants[0][1, 0])
        elif layer.kind == "ADD":
            op = select_fusion_target(layer)
            [op.residual] = [producers[tensor] for tensor in layer.inputs if producers[tensor] is not op]
        elif layer.kind in ("RELU", "PRELU"):
            op = select_fusion_target(layer)
            op.activation = PRELU if layer.constants else RELU
            op.slopes = layer.constants[0].ravel() if layer.constants else None
        else:
            op = _create_op(layer, source, explicit_paddings.get(layer.inputs[0], 0))
            ops.append(op)
        if layer.has_relu:
            op.activation = RELU
        producers[layer.output] = op
    return ops, producers


def _create_op(layer: Layer, source: FusedOp, explicit_padding: int) -> FusedOp:
    _, height, width, channels = layer.output_shape
    if layer.kind == "MAX_POOL_2D" and layer.options.FilterWidth() == 2 and source.width == 2 * width:
        return FusedOp(MAX_POOL, height, width, channels, source)
    if layer.kind == "RESIZE_BILINEAR" and layer.options.HalfPixelCenters() and width == 2 * source.width:
        return FusedOp(UPSAMPLE_2X, height, width, channels, source)
    if layer.kind in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        stride = layer.options.StrideW()
        leading_padding, trailing_padding = (explicit_padding + padding for padding in layer.padding)
        if layer.kind == "DEPTHWISE_CONV_2D" and layer.constants[0].shape[1] == 3 and not layer.has_relu:
            return FusedOp(
                DEPTHWISE_CONV,
                height,
                width,
                channels,
                source,
                constants=layer.constants,
                stride=stride,
                padding=leading_padding,
            )
        if layer.kind == "CONV_2D" and (source.kind == UINT8_INPUT or not trailing_padding):
            if source.kind == UINT8_INPUT:  # The CONV kernel cannot pad, so the input kernel pads for it.
                source.height += leading_padding + trailing_padding
                source.width += leading_padding + trailing_padding
                source.padding = leading_padding
            return FusedOp(CONV, height, width, channels, source, constants=layer.constants, stride=stride)
    raise ValueError(
        f"No kernel supports a {layer.kind} layer with input_shape={layer.input_shape} "
        f"and output_shape={layer.output_shape}."
    )
