"""Runs one of MediaPipe's face networks on the fused kernels."""

from pathlib import Path

import numpy as np

from gazeserve.inference.cpu.fused.fusion import LAYOUT_LAYER_KINDS, fuse_graph
from gazeserve.inference.cpu.fused.kernels import DEPTHWISE_CONV
from gazeserve.inference.cpu.fused.program import FusedProgram
from gazeserve.models.face_models import (
    FULL_RANGE_DETECTOR,
    IRIS_MODEL,
    LANDMARK_MODEL,
    SHORT_RANGE_DETECTOR,
    FaceModel,
    pull_face_models,
)
from gazeserve.models.tflite_graph import Layer, read_graph

# The magnitudes at which hidden activations and outputs saturate. A lower limit gives a finer resolution. Each is at
# least 1.3 times the largest value on photographs, except in a few outliers of the full-range detector's last layers.
VALUE_LIMITS = {
    SHORT_RANGE_DETECTOR.stem: (32, 512),
    FULL_RANGE_DETECTOR.stem: (128, 2048),
    LANDMARK_MODEL.stem: (48, 384),
    IRIS_MODEL.stem: (64, 256),
}
PIXEL_MULTIPLIER = 2  # makes the middle of the intensity range, 127.5, an integer


class FusedNetwork:
    """A face network that runs on the fused kernels. It is thread-safe, and a crop's result is batch-invariant."""

    def __init__(self, model: FaceModel, cache_dir: Path) -> None:
        graph = read_graph(pull_face_models(cache_dir) / model.file_name, model.height_fraction)
        ops, producers = fuse_graph(graph)
        self._input_shape = (model.height_px, model.size_px, 3)

        layout_layers = [layer for layer in graph.layers if layer.kind in LAYOUT_LAYER_KINDS]
        result_tensors = [*graph.outputs, *(tensor for layer in layout_layers for tensor in layer.inputs)]
        result_ops = {tensor: producers[tensor] for tensor in result_tensors if tensor in producers}
        output_convs = [op.source if op.source and op.kind == DEPTHWISE_CONV else op for op in result_ops.values()]
        hidden_limit, output_limit = VALUE_LIMITS[model.stem]
        min_value, max_value = model.value_range
        input_scale = (max_value - min_value) / (255 * PIXEL_MULTIPLIER)
        self._program = FusedProgram(
            ops,
            list(result_ops.values()),
            {op: output_limit if op in output_convs else hidden_limit for op in ops},
            self._input_shape[:2],
            (PIXEL_MULTIPLIER, round(min_value / input_scale)),
            input_scale,
            cache_dir,
            # Black pixels drive some of a detector's logits to many times its output limit.
            unbounded_ops=output_convs if model.is_detector else (),
        )

        # Layout layers only rearrange values, so they are applied once, to the indices by which outputs are gathered.
        indices = {tensor: self._program.get_indices(op) for tensor, op in result_ops.items()}
        for layer in layout_layers:
            indices[layer.output] = _apply_layout_layer(layer, [indices[tensor] for tensor in layer.inputs])
        self._program.select_outputs([indices[tensor][0] for tensor in graph.outputs])

    def run(self, crops: np.ndarray) -> list[np.ndarray]:
        """Return the network's float32 outputs for uint8 `crops` of shape (N, height_px, size_px, 3)."""
        if crops.shape[1:] != self._input_shape or crops.dtype != np.uint8:
            raise ValueError(f"Expected uint8 crops of shape {self._input_shape}, got {crops.dtype} {crops.shape[1:]}.")
        return self._program.run(np.ascontiguousarray(crops))


def _apply_layout_layer(layer: Layer, inputs: list[np.ndarray]) -> np.ndarray:
    if layer.kind == "CONCATENATION":
        return np.concatenate(inputs, layer.options.Axis())
    [values] = inputs
    if layer.kind == "DEPTH_TO_SPACE":
        block_size = layer.output_shape[1] // layer.input_shape[1]
        values = values.reshape(*values.shape[:3], block_size, -1).swapaxes(2, 3)
    return values.reshape(-1, *layer.output_shape[1:])
