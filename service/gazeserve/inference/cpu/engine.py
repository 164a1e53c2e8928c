"""The CPU engine: OpenCV for images, fused kernels for convolutions, and ONNX Runtime for the rest."""

from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np

from gazeserve.errors import GazeserveError
from gazeserve.inference.cpu.fused.network import FusedNetwork
from gazeserve.inference.cpu.fused.split_network import SplitNetwork, open_gaze_network
from gazeserve.inference.cpu.onnx_cache import resolve_exports
from gazeserve.inference.cpu.onnx_session import OnnxSession
from gazeserve.inference.cpu.sampler import CropSampler
from gazeserve.inference.engine import (
    DEFAULT_DECODED_SIDE_PX,
    BorderMode,
    CropTransform,
    ImagePyramid,
    ImageSource,
)
from gazeserve.inference.metering import measure_peak_intensities
from gazeserve.inference.orientation import orient_pixels
from gazeserve.limits import DEFAULT_MAX_PIXELS
from gazeserve.media.images import MAX_PYRAMID_LEVEL, decode_downscaled
from gazeserve.models.face_models import FaceModel
from gazeserve.models.registry import Model, ModelEntry

# Just under one 1080p frame. Beyond that, malloc returns a batch's memory to the kernel, and page faults add a tenth.
MAX_DECODED_BATCH_PIXELS = 2_000_000


class CpuEngine:
    """Implements `Engine` on the CPU. Each call runs on a single core."""

    name = "cpu"
    max_batch_size = 16  # Batching does not raise CPU throughput; this value only bounds memory.
    has_failed = False

    def __init__(self, models: Sequence[Model], cache_dir: Path, max_pixels: int = DEFAULT_MAX_PIXELS) -> None:
        cv2.setNumThreads(0)
        self._max_pixels = max_pixels
        self._sampler = CropSampler(cache_dir)
        self._networks = {
            model.name if isinstance(model, FaceModel) else model.id: _open_network(model, cache_dir)
            for model in models
        }

    def load(
        self,
        image: bytes | np.ndarray,
        rotation_deg: int = 0,
        mirrored: bool = False,
        min_decoded_side_px: float = DEFAULT_DECODED_SIDE_PX,
    ) -> ImagePyramid:
        """Load one image. A large JPEG is decoded at a coarse level, and at finer ones only on demand."""

        def decode_upright(max_level: int) -> tuple[np.ndarray, int]:
            if isinstance(image, np.ndarray):
                if image.shape[2:] != (3,) or not image.size:
                    raise ValueError(f"Expected RGB pixels of shape (height, width, 3), got shape {image.shape}.")
                pixels = np.ascontiguousarray(image)
                level = 0
            else:
                pixels, level = decode_downscaled(image, self._max_pixels, max_level, min_decoded_side_px)
            return orient_pixels(pixels, rotation_deg, mirrored), level

        pixels, level = decode_upright(MAX_PYRAMID_LEVEL)
        return ImagePyramid(
            pixels.shape[1] << level,
            pixels.shape[0] << level,
            [*[None] * level, pixels],
            decode_level=lambda finer_level: decode_upright(finer_level)[0],
        )

    def load_batch(self, sources: Sequence[ImageSource]) -> list[ImagePyramid | GazeserveError]:
        """Load `sources` in order, and stop after the one that exceeds the pixel budget."""
        results: list[ImagePyramid | GazeserveError] = []
        remaining_pixels = MAX_DECODED_BATCH_PIXELS
        for source in sources:
            try:
                image = self.load(*source)
            except GazeserveError as error:
                results.append(error)
                continue
            results.append(image)
            remaining_pixels -= image.levels[-1][..., 0].size
            if remaining_pixels < 0:
                break
        return results

    def crop(
        self,
        transforms: Sequence[CropTransform],
        width_px: int,
        height_px: int,
        border: BorderMode,
        grayscale: bool = False,
    ) -> np.ndarray:
        """Return uint8 crops (N, height_px, width_px, 1 or 3), each warped from its own pyramid level."""
        crops = np.empty((len(transforms), height_px, width_px, 3), np.uint8)
        for index, transform in enumerate(transforms):
            self._sampler.sample_crop(transform, border, crops[index])
        if grayscale:
            return cv2.cvtColor(crops.reshape(-1, width_px, 3), cv2.COLOR_RGB2GRAY).reshape(-1, height_px, width_px, 1)
        return crops

    def run_face_model(
        self, model: FaceModel, crops: np.ndarray, tables: np.ndarray, enabled_flags: Sequence[bool]
    ) -> tuple[list[np.ndarray], list[int]]:
        """Tone-map `crops` in place and run `model`. Return its outputs, and the crops' peak intensities."""
        peak_intensities = measure_peak_intensities(crops, not model.is_detector)
        for index, intensity in enumerate(peak_intensities):
            if enabled_flags[index] and intensity < len(tables):
                cv2.LUT(crops[index], tables[intensity], crops[index])
        return self.run(model.name, crops), peak_intensities

    def to_numpy(self, array: np.ndarray) -> np.ndarray:
        """Return `array` without copying, since it is already in host memory."""
        return array

    def start_download(self, array: np.ndarray) -> Callable[[], np.ndarray]:
        """Return a function that returns `array`."""
        return lambda: array

    def run(self, network: str, *inputs: np.ndarray) -> list[np.ndarray]:
        """Run a network on one batch."""
        return list(self._networks[network].run(*inputs))


def _open_network(model: Model, cache_dir: Path) -> FusedNetwork | SplitNetwork | OnnxSession:
    if isinstance(model, FaceModel):
        return FusedNetwork(model, cache_dir)
    [path] = resolve_exports([model], cache_dir).values()
    if isinstance(model, ModelEntry):
        return open_gaze_network(path, model.manifest.inputs, cache_dir)
    return OnnxSession(path)
