"""The base class of the backbones, and the input specifications and layers that several of them use."""

from itertools import pairwise
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from gazeserve.models.manifest import CropInput, InputSpec, OutputKind
from gazeserve.models.networks.binocular import MAX_ANGLE_DEG, EyePredictions
from gazeserve.models.networks.binocular2 import EyeEstimates
from gazeserve.models.networks.ensemble import EnsembleHead

EYE_CROP_WIDTH_MM = 45.0
FACE_CROP_WIDTH_MM = 170.0
MAX_POINT_MM = 400.0
MAX_OUTPUTS = {"angles": MAX_ANGLE_DEG, "point": MAX_POINT_MM}
BOX_INPUT_SCALE = 10  # scales the values of `BoxesInput` to about the unit range


class BackboneOutput(NamedTuple):
    """A backbone's prediction (N, 2) and the features (N, F) that it was regressed from."""

    output: Tensor
    features: Tensor
    eyes: EyePredictions | EyeEstimates | None = None
    """Only the `binocular` and `binocular2` backbones have predictions for each eye."""


class Backbone(nn.Module):
    """A feature extractor followed by an ensemble head.

    A subclass takes `size_px`, passes its inputs and feature count to this class, and defines `extract_features`.
    """

    output: ClassVar[OutputKind]
    default_size_px: ClassVar[int] = 64
    learning_rate: ClassVar[float] = 1e-3
    feeds_lstm: ClassVar[bool] = False
    """Whether clips are smoothed by an LSTM that is trained on this backbone's own features."""
    crop_invariant: ClassVar[bool] = False
    """As in the manifest, for training and for serving."""

    def __init__(self, inputs: list[InputSpec], feature_count: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.feature_count = feature_count
        self.head = EnsembleHead(feature_count, MAX_OUTPUTS[self.output])

    def extract_features(self, *inputs: Tensor) -> Tensor:
        """Map the declared inputs to features (N, F)."""
        raise NotImplementedError

    def load_pretrained(self) -> list[nn.Module]:
        """Download and load pretrained weights, if there are any. Returns the submodules that received them."""
        return []

    def forward(self, *inputs: Tensor) -> BackboneOutput:
        """Predict the gaze from the declared inputs. The head runs in float32 under autocast too."""
        features = self.extract_features(*inputs).float()
        with torch.autocast(features.device.type, enabled=False):
            return BackboneOutput(self.head(features), features)


def build_face_input(size_px: int, upright: bool) -> CropInput:
    """Return the specification of a square RGB face crop."""
    mm_per_px = FACE_CROP_WIDTH_MM / size_px
    return CropInput(
        kind="face", width_px=size_px, height_px=size_px, mm_per_px=mm_per_px, colour="rgb", upright=upright
    )


def build_eye_inputs(
    width_px: int, height_px: int, upright: bool, mirrored: bool, color: Literal["grey", "rgb"] = "rgb"
) -> list[InputSpec]:
    """Return the specifications of the right and the left eye's crops. `mirrored` applies to the left one only."""
    right_eye = CropInput(
        kind="right_eye",
        width_px=width_px,
        height_px=height_px,
        mm_per_px=EYE_CROP_WIDTH_MM / width_px,
        colour=color,
        upright=upright,
    )
    return [right_eye, right_eye.model_copy(update={"kind": "left_eye", "mirrored": mirrored})]


def standardize_crops(*crops: Tensor) -> Tensor:
    """Concatenate k uint8 batches (N, H, W, C) to one float batch (kN, C, H, W) of zero-mean, unit-variance images."""
    images = torch.cat(crops).float()
    centered = images - images.mean((1, 2, 3), keepdim=True)
    variance = centered.square().mean((1, 2, 3), keepdim=True)
    return (centered * torch.rsqrt(variance + 1)).permute(0, 3, 1, 2)


def concatenate_eye_channels(eye_features: Tensor) -> Tensor:
    """Rearrange (2N, C, …), with the right eyes first, to (N, 2C, …)."""
    pairs = eye_features.unflatten(0, (2, -1))
    return torch.cat([pairs[0], pairs[1]], 1)


def build_mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """Return linear layers between consecutive `widths`, each followed by `activation`."""
    layers = nn.Sequential()
    for in_features, out_features in pairwise(widths):
        layers.append(nn.Linear(in_features, out_features))
        layers.append(activation())
    return layers


def initialize_weights(network: nn.Module) -> None:
    """Apply He initialization to every layer but the head.

    With torch's smaller default weights, a deep network without normalization hardly starts to learn.
    """
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and not name.startswith("head"):
            nn.init.kaiming_normal_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


@torch.no_grad()
def count_output_features(tower: nn.Module, size_px: int) -> int:
    """Return the number of values that `tower` outputs for one RGB image of `size_px` by `size_px`."""
    feature_count: int = tower.eval()(torch.zeros(1, 3, size_px, size_px)).numel()
    tower.train()
    return feature_count
