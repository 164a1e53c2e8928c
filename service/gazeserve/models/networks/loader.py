"""Builds the torch module of any model and loads its weights, for the CUDA engine, training and the ONNX export."""

from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn

from gazeserve.errors import ModelUnavailable
from gazeserve.models.base import WEIGHTS_FILE
from gazeserve.models.ccln_manifest import CclnEntry
from gazeserve.models.enhancer_manifest import EnhancerEntry
from gazeserve.models.face_models import FaceModel, pull_face_models
from gazeserve.models.networks.binocular import Binocular
from gazeserve.models.networks.binocular2 import Binocular2
from gazeserve.models.networks.ccln import Ccln
from gazeserve.models.networks.enlighten import Enlighten
from gazeserve.models.networks.tflite_network import TfliteNetwork
from gazeserve.models.registry import Model, RegistryEntry

ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {"binocular": Binocular, "binocular2": Binocular2}
"""Each module takes its manifest's inputs. It returns the output (N, 2), the uncertainty in degrees (N,),
the probability that the eyes are closed (N,) and the features (N, F). An optional fifth result is a second output
in degrees, which only calibrations use, and an optional sixth the probabilities (N, 3) that both eyes are occluded,
that both are occluded or blurred, and that either is occluded."""


class FaceNetwork(nn.Module):
    """A MediaPipe face model, preceded by the scaling of its input."""

    def __init__(self, model: FaceModel, directory: Path) -> None:
        super().__init__()
        self.network = TfliteNetwork(directory / model.file_name, model.height_fraction)
        min_value, max_value = model.value_range
        self.input_scale = (max_value - min_value) / 255
        self.input_offset = min_value

    def forward(self, crops: Tensor) -> list[Tensor]:
        """Return the model's outputs for uint8 RGB crops (N, height, width, 3)."""
        # In the NCHW layout, torch runs depthwise convolutions itself, and cuDNN need not plan each of their shapes.
        images = crops.permute(0, 3, 1, 2).contiguous().float()
        outputs: list[Tensor] = self.network(images * self.input_scale + self.input_offset)
        return outputs


def load_module(model: Model, cache_dir: Path) -> nn.Module:
    """Return the module of `model` in evaluation mode. A face model is fetched into `cache_dir` if necessary."""
    if isinstance(model, FaceModel):
        return FaceNetwork(model, pull_face_models(cache_dir)).eval()
    return load_entry_module(model)


def load_entry_module(entry: RegistryEntry) -> nn.Module:
    """Return the module of a model in a store, with its weights loaded and in evaluation mode."""
    module = _build_module(entry)
    module.load_state_dict(load_file(entry.directory / WEIGHTS_FILE))
    return module.eval()


def _build_module(entry: RegistryEntry) -> nn.Module:
    if isinstance(entry, CclnEntry):
        return Ccln(entry.manifest.features)
    if isinstance(entry, EnhancerEntry):
        return Enlighten()
    manifest = entry.manifest
    if manifest.blinks_from:
        # Imported here, since only models from `gazeserve train` need it.
        from gazeserve.models.networks.backbones._network import GazeNetwork

        return GazeNetwork(manifest.architecture, **manifest.options)  # type: ignore[arg-type]
    if manifest.architecture not in ARCHITECTURES:
        raise ModelUnavailable(
            f"{entry.id} has architecture={manifest.architecture!r}, expected one of: {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[manifest.architecture](**manifest.options)
