"""Wraps each face and gaze network, with its preprocessing, as one bucketed function."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from gazeserve.inference.cuda.batch_buckets import BucketedFunction, InputFormat
from gazeserve.inference.cuda.device import Device
from gazeserve.inference.metering import select_metering_samples
from gazeserve.models.face_models import FaceModel
from gazeserve.models.manifest import CropInput
from gazeserve.models.registry import ModelEntry

# Other architectures copy constants from the host, which a CUDA graph forbids.
CAPTURABLE_ARCHITECTURES = ("binocular2",)
INTENSITY_COUNT = 256


class FaceStage:
    """Meters crops, tone-maps the dark ones and runs a face network. The caller must hold the device lock."""

    def __init__(self, device: Device, module: nn.Module, model: FaceModel) -> None:
        self._device = device
        self._module = module
        self._model = model
        self._host_tables: np.ndarray | None = None
        # A table for each peak intensity, and a last one that is always the identity.
        self._tables = torch.zeros(INTENSITY_COUNT + 1, INTENSITY_COUNT, dtype=torch.uint8, device=device.torch_device)
        input_formats = [((model.height_px, model.size_px, 3), torch.uint8), ((), torch.bool)]
        self.function = BucketedFunction(device, self._tone_map_and_run, input_formats)
        """Maps crops and their enabled flags to the network's outputs, followed by the peak intensities."""

    def set_tables(self, tables: np.ndarray) -> None:
        """Upload the lookup tables of `Engine.run_face_model`, unless they are those of the previous call."""
        if tables is not self._host_tables:
            all_tables = np.tile(np.arange(INTENSITY_COUNT, dtype=np.uint8), (len(self._tables), 1))
            all_tables[: len(tables)] = tables
            self._tables.copy_(self._device.stage(all_tables), non_blocking=True)
            self._host_tables = tables

    def _tone_map_and_run(self, crops: Tensor, enabled_flags: Tensor) -> Sequence[Tensor]:
        samples, peak_index = select_metering_samples(crops, not self._model.is_detector)
        peak_intensities = samples.sort(1).values[:, peak_index]
        table_indices = peak_intensities.int().masked_fill(~enabled_flags, INTENSITY_COUNT)
        addresses = crops + table_indices[:, None, None, None] * INTENSITY_COUNT
        mapped_crops = self._tables.flatten().index_select(0, addresses.flatten()).view(crops.shape)
        return [*self._module(mapped_crops), peak_intensities]


def build_gaze_stage(device: Device, module: nn.Module, model: ModelEntry) -> BucketedFunction:
    """Return the function from the inputs of `model` to its outputs. The caller must hold the device lock."""
    manifest = model.manifest
    input_formats: list[InputFormat] = [
        (spec.shape, torch.uint8 if isinstance(spec, CropInput) else torch.float32) for spec in manifest.inputs
    ]
    capturable = manifest.architecture in CAPTURABLE_ARCHITECTURES and not manifest.blinks_from
    return BucketedFunction(device, module, input_formats, capturable)
