"""The network of `binocular@2` as a backbone."""

from gazeserve.models.manifest import build_binocular2_inputs
from gazeserve.models.networks.backbones._binocular import BinocularBackbone
from gazeserve.models.networks.binocular2 import Binocular2


class Network(BinocularBackbone):
    """Predicts gaze angles from both eyes and the head pose."""

    crop_invariant = True

    def __init__(self, size_px: int) -> None:
        super().__init__(Binocular2, build_binocular2_inputs(size_px))
