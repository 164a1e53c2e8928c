"""The inference engine protocol, and the image and crop types that its implementations share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from gazeserve.errors import GazeserveError, ServiceUnavailable
from gazeserve.models.face_models import FaceModel
from gazeserve.schemas.frame_crop import FrameCrop

MAX_STEP_PX = 1.6  # Bilinear sampling with a larger step skips pixels, which causes aliasing.
BATCH_PIXELS_PER_FRAME = 1_000_000  # The pixel budget per batch slot. Larger frames are loaded in smaller batches.
DEFAULT_DECODED_SIDE_PX = 720  # At this shorter side, a near face still has the resolution that eye crops need.
AFFINE_LAST_ROW = (0.0, 0.0, 1.0)

BorderMode = Literal["black", "repeat"]


class DeviceOutOfMemory(ServiceUnavailable):
    """The device ran out of memory. A smaller batch may succeed."""


class ImageSource(NamedTuple):
    """An encoded image or RGB pixels, with the clockwise rotation and the mirroring that normalize it."""

    image: bytes | np.ndarray
    rotation_deg: int = 0
    mirrored: bool = False
    min_decoded_side_px: float = DEFAULT_DECODED_SIDE_PX
    """An engine may decode a JPEG downscaled to this shorter side, and decode finer levels on demand."""


@dataclass(slots=True)
class ImagePyramid:
    """An upright, unmirrored frame on the engine's device. Each level has half the size of the previous one."""

    width_px: int
    height_px: int
    levels: list[Any]
    may_brighten: bool = False
    """Whether dark crops are tone-mapped before the face networks run."""
    brightened: bool = False
    """Whether a face crop was dark enough to be tone-mapped."""
    decode_level: Callable[[int], Any] | None = None
    """Decodes a level that is None. The finest levels of a large JPEG are None until a crop needs them."""
    packed_location: Any = None
    """A `PackedLocation`, on an engine that stores a batch's images in one tensor."""
    sorted_intensities: bytes = b""
    """The intensities of a grayscale thumbnail, in ascending order. Empty until `sample_intensities` sets it."""
    focal_px: float = math.inf
    """The camera's focal length, with which face crops are corrected for perspective. Infinity disables that."""
    crop: FrameCrop | None = None
    """The upright part of the frame that `levels` hold, if not all. The size and transforms are the whole frame's."""
    min_step_px: float = math.inf
    """The smallest sampling step of any crop so far, in pixels of the whole frame."""


class CropTransform(NamedTuple):
    """An affine or projective crop of an image."""

    image: ImagePyramid
    matrix: np.ndarray
    """From crop coordinates to image coordinates. In both, the first pixel spans [0, 1].

    It is (2, 3) for an affine crop, or a (3, 3) homography whose divisor is 1 at the crop's center.
    """

    def select_level(self) -> tuple[int, list[float]]:
        """Return the pyramid level to sample, and the row-major matrix from crop to level pixel indices.

        It also updates the image's `min_step_px`.
        """
        (m00, m01, left), (m10, m11, top), *last_rows = self.matrix.tolist()
        m20, m21, m22 = last_rows[0] if last_rows else AFFINE_LAST_ROW
        determinant = m22 * (m00 * m11 - m01 * m10) + m20 * (m01 * top - m11 * left) + m21 * (m10 * left - m00 * top)
        step_px = abs(determinant) ** 0.5
        image = self.image
        image.min_step_px = min(image.min_step_px, step_px)
        short_side_px = min(image.width_px, image.height_px)
        downscale = 1
        if crop := image.crop:
            short_side_px = min(crop.width_px, crop.height_px)
            downscale = crop.downscale
            m00, m01, left = m00 - crop.x_px * m20, m01 - crop.x_px * m21, left - crop.x_px * m22
            m10, m11, top = m10 - crop.y_px * m20, m11 - crop.y_px * m21, top - crop.y_px * m22
        level = 0
        while step_px > MAX_STEP_PX * downscale and short_side_px >= 2 * downscale:
            level += 1
            downscale *= 2
        scale = 1 / downscale
        # Pixel indices refer to pixel centers, hence the half-pixel shifts.
        m22 += (m20 + m21) / 2
        offset_x = scale * (left + (m00 + m01) / 2) - m22 / 2
        offset_y = scale * (top + (m10 + m11) / 2) - m22 / 2
        coefficients = [scale * m00 - m20 / 2, scale * m01 - m21 / 2, offset_x]
        coefficients += (scale * m10 - m20 / 2, scale * m11 - m21 / 2, offset_y)
        return level, [*coefficients, m20, m21, m22] if last_rows else coefficients


class Engine(Protocol):
    """Decodes frames, crops them and runs networks on one device. Implementations are thread-safe."""

    name: str

    @property
    def max_batch_size(self) -> int:
        """The maximum number of frames per batch and crops per call. `DeviceOutOfMemory` reduces it temporarily."""

    @property
    def has_failed(self) -> bool:
        """Whether the device had a fatal error. Only a new process can use it again."""

    def load(self, image: bytes | np.ndarray, rotation_deg: int = 0, mirrored: bool = False) -> ImagePyramid:
        """Load one image onto the device. Raise a `GazeserveError` if it is invalid."""

    def load_batch(self, sources: Sequence[ImageSource]) -> list[ImagePyramid | GazeserveError]:
        """Load a non-empty prefix of `sources`, up to the pixel budget. An invalid source yields its error."""

    def crop(
        self,
        transforms: Sequence[CropTransform],
        width_px: int,
        height_px: int,
        border: BorderMode,
        grayscale: bool = False,
    ) -> Any:
        """Return bilinearly sampled crops on the device: uint8 (N, height_px, width_px, 1 or 3)."""

    def run_face_model(
        self, model: FaceModel, crops: Any, tables: np.ndarray, enabled_flags: Sequence[bool]
    ) -> tuple[list[np.ndarray], list[int]]:
        """Tone-map `crops` and run `model` on them. Return its outputs, and the crops' peak intensities before that.

        `tables` is uint8 (T, 256), and must not change. An enabled crop whose peak intensity is below T is mapped
        through the table at that index, possibly in place.
        """

    def to_numpy(self, array: Any) -> np.ndarray:
        """Return a device's `array` in host memory."""

    def start_download(self, array: Any) -> Callable[[], np.ndarray]:
        """Return a function that completes `to_numpy(array)`. After a later `run`, it need not wait for the device."""

    def run(self, network: str, *inputs: Any) -> list[np.ndarray]:
        """Run a network on one batch. `network` is the name of a face model, or the id of any other model."""
