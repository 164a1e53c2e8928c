"""The part of a camera frame that a stream's client sends in place of the whole frame."""

from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from gazeserve.limits import MAX_SIDE_PX
from gazeserve.schemas.face import Rotation
from gazeserve.schemas.requests import JsonBody

Downscale = Literal[1, 2, 4]


class FrameCrop(JsonBody):
    """A rectangle in the pixels of a whole frame, and the factor by which its image is downscaled."""

    model_config = ConfigDict(frozen=True)

    x_px: int = Field(ge=0)
    y_px: int = Field(ge=0)
    width_px: int = Field(ge=1)
    height_px: int = Field(ge=1)
    frame_width_px: int = Field(le=MAX_SIDE_PX)
    frame_height_px: int = Field(le=MAX_SIDE_PX)
    downscale: Downscale = Field(1, description="The image has `width_px / downscale` by `height_px / downscale` px.")

    @model_validator(mode="after")
    def _validate_rectangle(self) -> Self:
        if self.x_px + self.width_px > self.frame_width_px or self.y_px + self.height_px > self.frame_height_px:
            raise ValueError(
                f"expected a rectangle inside the {self.frame_width_px}x{self.frame_height_px} frame, "
                f"got {self.width_px}x{self.height_px} at ({self.x_px}, {self.y_px})"
            )
        if self.width_px % self.downscale or self.height_px % self.downscale:
            raise ValueError(
                f"expected a size divisible by downscale={self.downscale}, got {self.width_px}x{self.height_px}"
            )
        return self

    @property
    def frame_size_px(self) -> tuple[int, int]:
        """The whole frame's width and height."""
        return self.frame_width_px, self.frame_height_px

    @property
    def is_partial(self) -> bool:
        """Whether the rectangle omits more of the frame than the remainder of a division by `downscale`."""
        return max(self.frame_width_px - self.width_px, self.frame_height_px - self.height_px) >= self.downscale

    def to_upright(self, rotation_deg: Rotation, mirrored: bool) -> Self:
        """Return the same rectangle in the frame that is rotated clockwise by `rotation_deg`, and then mirrored."""
        crop = self._rotate(rotation_deg)
        return crop._mirror() if mirrored else crop

    def from_upright(self, rotation_deg: Rotation, mirrored: bool) -> Self:
        """Invert `to_upright`."""
        crop = self._mirror() if mirrored else self
        return crop._rotate(-rotation_deg % 360)

    def _mirror(self) -> Self:
        return self.model_copy(update={"x_px": self.frame_width_px - self.x_px - self.width_px})

    def _rotate(self, rotation_deg: int) -> Self:
        if not rotation_deg:
            return self
        quarter_turn = {
            "x_px": self.frame_height_px - self.y_px - self.height_px,
            "y_px": self.x_px,
            "width_px": self.height_px,
            "height_px": self.width_px,
            "frame_width_px": self.frame_height_px,
            "frame_height_px": self.frame_width_px,
        }
        return self.model_copy(update=quarter_turn)._rotate(rotation_deg - 90)
