"""The manifest of a gaze model: its architecture, input specifications and output kind."""

import re
from typing import Annotated, ClassVar, Literal

from pydantic import Field, JsonValue

from gazeserve.errors import InvalidInput
from gazeserve.models.base import StrictModel, VersionedManifest
from gazeserve.models.enhancer_manifest import ENHANCER_NAME

NAME_PATTERN = r"^[a-z0-9][a-z0-9_-]*$"


def validate_model_name(name: str) -> str:
    """Return `name` if a gaze model may have it. Raises `InvalidInput` otherwise."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidInput(
            f"a model name must consist of lowercase letters, digits, - and _, and not start with - or _, got {name!r}"
        )
    if name == ENHANCER_NAME:
        raise InvalidInput(f"the model name {name!r} is reserved for the low-light enhancer")
    return name


class CropInput(StrictModel):
    """uint8 (N, height, width, channels), seen by a normalized camera: aimed between the eyes and level with them."""

    kind: Literal["left_eye", "right_eye", "face"]
    width_px: int = Field(gt=0)
    height_px: int = Field(gt=0)
    mm_per_px: float = Field(gt=0)
    colour: Literal["grey", "rgb"]
    mirrored: bool = False
    upright: bool = False
    """Whether the head's roll stays in the crop, which a network that outputs a screen point needs."""

    @property
    def channels(self) -> int:
        """The number of color channels: 1 or 3."""
        return 1 if self.colour == "grey" else 3

    @property
    def shape(self) -> tuple[int, ...]:
        """One crop's (height, width, channels)."""
        return self.height_px, self.width_px, self.channels


class HeadInput(StrictModel):
    """float32 (N, 2): the head's yaw and pitch in degrees, relative to the normalized camera."""

    kind: Literal["head"] = "head"
    shape: ClassVar[tuple[int, ...]] = (2,)


class LidsInput(StrictModel):
    """float32 (N, 2, 5): per eye, the mm from the nose bridge down to upper lid, lower lid, corners, fold and brow."""

    kind: Literal["lids"] = "lids"
    shape: ClassVar[tuple[int, ...]] = (2, 5)


class BoxesInput(StrictModel):
    """float32 (N, 3, 4): center x, center y, width and height of the face's, right eye's and left eye's bounding box.

    The unit is the focal length and the origin is the image's center, so the values do not depend on the resolution.
    """

    kind: Literal["boxes"] = "boxes"
    shape: ClassVar[tuple[int, ...]] = (3, 4)


InputSpec = CropInput | HeadInput | LidsInput | BoxesInput
OutputKind = Literal["angles", "point"]


def build_binocular_inputs(size_px: int = 64) -> list[InputSpec]:
    """Return the inputs of the `binocular` architecture, for eye crops that are `size_px` wide."""
    return [*_build_eye_inputs(size_px, 0.7 * (64 / size_px)), HeadInput(), LidsInput()]


def build_binocular2_inputs(size_px: int = 64) -> list[InputSpec]:
    """Return the inputs of the `binocular2` architecture, for eye crops that are `size_px` wide."""
    return [*_build_eye_inputs(size_px, 0.75 * (64 / size_px)), HeadInput()]


def _build_eye_inputs(size_px: int, mm_per_px: float) -> list[CropInput]:
    height_px = 3 * size_px // 4
    right_eye = CropInput(kind="right_eye", width_px=size_px, height_px=height_px, mm_per_px=mm_per_px, colour="grey")
    return [right_eye, right_eye.model_copy(update={"kind": "left_eye", "mirrored": True})]


class GazeManifest(VersionedManifest):
    """The manifest of a gaze model."""

    name: str = Field(pattern=NAME_PATTERN)
    architecture: str
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for the architecture's torch module."""
    inputs: list[Annotated[InputSpec, Field(discriminator="kind")]] = Field(min_length=1)
    output: OutputKind
    """`angles`: yaw and pitch in degrees, in the crops' axes. `point`: mm from the camera in its own plane,
    to the viewer's right and down."""
    crop_invariant: bool = False
    """Whether it was trained to ignore its crops' exact position. If so, it gets perspective-corrected crops, from
    tracked landmarks or a single landmark pass."""
    blinks_from: str | None = None
    """The id of the built-in model that a network from `gazeserve train` embeds to judge the eyes' state."""
