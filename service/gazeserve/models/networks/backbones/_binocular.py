"""The base class that makes a built-in gaze network a backbone, to fine-tune or to train from scratch."""

import torch
from torch import Tensor

from gazeserve.models.manifest import InputSpec
from gazeserve.models.networks.backbones._backbone import Backbone, BackboneOutput
from gazeserve.models.networks.binocular import MIRROR_SIGNS, Binocular, count_tower_cells
from gazeserve.models.networks.binocular2 import Binocular2


class BinocularBackbone(Backbone):
    """Predicts gaze angles from both eyes, and from the other inputs of `network_class`."""

    output = "angles"
    learning_rate = 2e-3

    def __init__(self, network_class: type[Binocular | Binocular2], inputs: list[InputSpec]) -> None:
        network = network_class(cells=count_tower_cells(inputs[0].shape))
        super().__init__(inputs, 2 * network.personal.in_features)
        self._network_class = network_class
        # The submodules keep their names, so that the built-in weights load unchanged.
        for name, submodule in network.named_children():
            self.add_module(name, submodule)
        self.register_buffer("mirror_signs", torch.tensor(MIRROR_SIGNS), persistent=False)

    def forward(self, *inputs: Tensor) -> BackboneOutput:
        """Predict the gaze angles, and keep each eye's own predictions."""
        right_eye, left_eye, *pose_inputs = inputs
        crops = torch.cat([right_eye, left_eye]).permute(0, 3, 1, 2).float()
        eyes = self._network_class.predict_per_eye(self, crops, *pose_inputs)  # type: ignore[arg-type]
        features = torch.cat([eyes.features[0], eyes.features[1]], 1)
        return BackboneOutput(eyes.average_eyes(eyes.angles_deg), features, eyes)
