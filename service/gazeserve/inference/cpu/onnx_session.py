"""Runs ONNX graphs with ONNX Runtime, on one thread and with its telemetry off."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads this once, at import.
import onnxruntime


class OnnxSession:
    """An ONNX graph, from a file or serialized. It is thread-safe."""

    def __init__(self, model: Path | bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._input_names = [node.name for node in self._session.get_inputs()]
        self._output_names = [node.name for node in self._session.get_outputs()]

    def run(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        """Return the graph's outputs. Inputs and outputs are in the graph's order."""
        input_feed = dict(zip(self._input_names, inputs, strict=True))
        outputs: list[np.ndarray] = self._session.run(self._output_names, input_feed)
        return outputs
