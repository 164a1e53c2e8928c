"""The network of `binocular@1` as a backbone."""

from gazeserve.models.manifest import build_binocular_inputs
from gazeserve.models.networks.backbones._binocular import BinocularBackbone
from gazeserve.models.networks.binocular import Binocular


class Network(BinocularBackbone):
    """Predicts gaze angles from both eyes, the head pose and the lid heights."""

    def __init__(self, size_px: int) -> None:
        super().__init__(Binocular, build_binocular_inputs(size_px))
