"""The torch engine, which serves on CUDA. It also runs on the CPU, where tests compare it with `CpuEngine`."""

from collections.abc import Callable, Sequence
from itertools import batched, groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gazeserve.errors import GazeserveError
from gazeserve.inference.cuda.batch_buckets import BucketedFunction
from gazeserve.inference.cuda.device import Device, Download
from gazeserve.inference.cuda.frame_loading import decode_jpegs, load_batch
from gazeserve.inference.cuda.network_stages import FaceStage, build_gaze_stage
from gazeserve.inference.cuda.packed_pyramids import PackedPyramids
from gazeserve.inference.cuda.sampler import CropFormat, CropSampler
from gazeserve.inference.engine import AFFINE_LAST_ROW, BorderMode, CropTransform, ImagePyramid, ImageSource
from gazeserve.limits import DEFAULT_MAX_PIXELS
from gazeserve.media.images import encode_image
from gazeserve.models.enhancer_manifest import EnhancerEntry
from gazeserve.models.face_models import FaceModel
from gazeserve.models.networks.loader import load_module
from gazeserve.models.registry import Model, ModelEntry, get_network_name


class TorchEngine:
    """Implements `Engine` with torch. Kernel launches and synchronizations per call do not grow with batch size."""

    def __init__(
        self,
        models: Sequence[Model],
        cache_dir: Path,
        device: str,
        max_pixels: int = DEFAULT_MAX_PIXELS,
        device_decodes: bool = False,
    ) -> None:
        """Load `models` onto `device`, and warm them up.

        With `device_decodes`, nvJPEG decodes JPEGs. That saves CPU time, but its pixels differ from `CpuEngine`'s.
        """
        self.name = device
        self.device = Device(device)
        self.device_decodes = device_decodes
        self._max_pixels = max_pixels
        self._half_precision_networks = {model.id for model in models if isinstance(model, EnhancerEntry)}
        self._modules = {get_network_name(model): load_module(model, cache_dir).to(device) for model in models}
        self._face_stages: dict[str, FaceStage] = {}
        self._gaze_stages: dict[str, BucketedFunction] = {}
        self._samplers: dict[CropFormat, CropSampler] = {}
        with self.device.lock():
            for model in models:
                if isinstance(model, FaceModel):
                    self._face_stages[model.name] = FaceStage(self.device, self._modules[model.name], model)
                elif isinstance(model, ModelEntry):
                    self._gaze_stages[model.id] = build_gaze_stage(self.device, self._modules[model.id], model)
            if device_decodes:
                # Fail now if the decoder cannot initialize. Later, its errors are attributed to corrupt frames.
                decode_jpegs(self.device, [encode_image(np.zeros((480, 640, 3), np.uint8), "jpeg")])

    @property
    def max_batch_size(self) -> int:
        """The device's current maximum batch size."""
        return self.device.max_batch_size

    @property
    def has_failed(self) -> bool:
        """Whether the device had a fatal error."""
        return self.device.has_failed

    def load(self, image: bytes | np.ndarray, rotation_deg: int = 0, mirrored: bool = False) -> ImagePyramid:
        """Load one image onto the device. Raise a `GazeserveError` if it is invalid."""
        [result] = self.load_batch([ImageSource(image, rotation_deg, mirrored)])
        if isinstance(result, GazeserveError):
            raise result
        return result

    def load_batch(self, sources: Sequence[ImageSource]) -> list[ImagePyramid | GazeserveError]:
        """Load a non-empty prefix of `sources`, up to the pixel budget, into one `PackedPyramids`."""
        return load_batch(self.device, sources, self._max_pixels, self.device_decodes)

    def crop(
        self,
        transforms: Sequence[CropTransform],
        width_px: int,
        height_px: int,
        border: BorderMode,
        grayscale: bool = False,
    ) -> Tensor:
        """Return uint8 crops (N, height_px, width_px, 1 or 3) on the device. A new format is warmed up first."""
        crop_format = CropFormat(width_px, height_px, border, grayscale)
        batches = [
            self._crop_packed(pyramids, batch, crop_format)
            for pyramids, group in groupby(transforms, lambda transform: transform.image.packed_location.pyramids)
            for batch in batched(group, self.max_batch_size)
        ]
        if len(batches) == 1:
            return batches[0]
        with self.device.lock():
            return torch.cat(batches)

    def run_face_model(
        self, model: FaceModel, crops: Tensor, tables: np.ndarray, enabled_flags: Sequence[bool]
    ) -> tuple[list[np.ndarray], list[int]]:
        """Tone-map `crops` and run `model`, in one graph. Return its outputs, and the crops' peak intensities."""
        stage = self._face_stages[model.name]
        with self.device.lock():
            stage.set_tables(tables)
            downloads = self._queue_batches(stage.function, (crops, np.array(enabled_flags)))
        *outputs, peak_intensities = _finish_downloads(downloads)
        return outputs, peak_intensities.tolist()

    def to_numpy(self, array: Tensor) -> np.ndarray:
        """Copy `array` to host memory."""
        return self.start_download(array)()

    def start_download(self, array: Tensor) -> Callable[[], np.ndarray]:
        """Queue the copy of `array` to host memory, and return a function that waits for it and returns it."""
        with self.device.lock():
            download = self.device.start_download([array])
        return lambda: download()[0]

    def run(self, network: str, *inputs: Tensor | np.ndarray) -> list[np.ndarray]:
        """Run a network on one batch, and return its outputs in host memory."""
        with self.device.lock():
            if stage := self._gaze_stages.get(network):
                downloads = self._queue_batches(stage, inputs)
            else:
                use_half_precision = network in self._half_precision_networks
                with torch.autocast(self.device.torch_device.type, torch.float16, use_half_precision):
                    downloads = [self.device.start_download(self._modules[network](*map(self.device.upload, inputs)))]
        return _finish_downloads(downloads)

    def _queue_batches(self, function: BucketedFunction, inputs: Sequence[Tensor | np.ndarray]) -> list[Download]:
        batch_size = self.max_batch_size
        return [
            self.device.start_download(function(*(values[start : start + batch_size] for values in inputs)))
            for start in range(0, len(inputs[0]), batch_size)
        ]

    def _crop_packed(
        self, pyramids: PackedPyramids, transforms: Sequence[CropTransform], crop_format: CropFormat
    ) -> Tensor:
        """Sample crops whose images are all in `pyramids`."""
        levels, coefficients = zip(*map(CropTransform.select_level, transforms), strict=True)
        sources = []
        for (image, _), level in zip(transforms, levels, strict=True):
            _, image_offset, image_width_px, image_height_px = image.packed_location
            level_offset, row_stride, _ = image.levels[level]
            sources.append((image_offset + level_offset, row_stride, image_width_px >> level, image_height_px >> level))
        matrices = np.array([[*matrix, *AFFINE_LAST_ROW][:9] for matrix in coefficients], np.float32).reshape(-1, 3, 3)
        with self.device.lock():
            if crop_format not in self._samplers:
                self._samplers[crop_format] = CropSampler(self.device, crop_format)
            pyramids.build_levels(max(levels))
            return self._samplers[crop_format].sample_crops(pyramids, matrices, np.array(sources, np.int32))


def _finish_downloads(downloads: Sequence[Download]) -> list[np.ndarray]:
    batch_outputs = [download() for download in downloads]
    if len(batch_outputs) == 1:
        return batch_outputs[0]
    return [np.concatenate(arrays) for arrays in zip(*batch_outputs, strict=True)]
