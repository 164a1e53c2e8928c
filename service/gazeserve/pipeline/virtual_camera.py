"""A virtual camera that is aimed at a face, and so sees it without the stretch that perspective adds off the axis.

A point at offset `d` from the virtual image's center is at offset `jacobian @ d / (1 + perspective @ d)` from the
target's position in the real image. Both images have the same scale perpendicular to the stretch.
"""

import math
from typing import NamedTuple

from gazeserve.geometry import Vector, compute_focal_length_px, compute_look_at_axes
from gazeserve.inference.engine import ImagePyramid

# Tangents of the angle from the optical axis. Below the first, the stretch is under 0.4% and crops stay affine, which
# is faster. The correction fades in linearly up to the second, so that results do not jump as a face moves.
MIN_CORRECTED_TANGENT = math.tan(math.radians(5))
FULL_CORRECTION_TANGENT = math.tan(math.radians(10))
# Bounds `|perspective| * size_px`, so that a crop never contains the horizon, whatever field of view is stated.
MAX_PERSPECTIVE = 0.7

Homography = tuple[Vector, Vector, Vector]
"""The rows of a (3, 3) matrix."""


class VirtualCamera(NamedTuple):
    """The homography from the virtual image to the real one, relative to the target in both."""

    jacobian: tuple[float, float, float, float]
    """Row-major (2, 2)."""
    perspective: tuple[float, float]
    """Per unit of the virtual image."""

    @property
    def determinant(self) -> float:
        """The area in the real image of a unit square at the virtual image's center."""
        j00, j01, j10, j11 = self.jacobian
        return j00 * j11 - j01 * j10

    def change_axes(self, x_axis: tuple[float, float], y_axis: tuple[float, float]) -> "VirtualCamera":
        """Return the camera whose virtual image has the given axes, which are expressed in the current ones."""
        (j00, j01, j10, j11), (perspective_x, perspective_y) = self
        a00, a10 = x_axis
        a01, a11 = y_axis
        jacobian = (j00 * a00 + j01 * a10, j00 * a01 + j01 * a11, j10 * a00 + j11 * a10, j10 * a01 + j11 * a11)
        perspective = (perspective_x * a00 + perspective_y * a10, perspective_x * a01 + perspective_y * a11)
        return VirtualCamera(jacobian, perspective)

    def unproject_vector(self, x_px: float, y_px: float) -> tuple[float, float]:
        """Map a short vector at the target from the real image to the virtual one."""
        j00, j01, j10, j11 = self.jacobian
        determinant = self.determinant
        return (j11 * x_px - j01 * y_px) / determinant, (j00 * y_px - j10 * x_px) / determinant

    def recenter(self, x_px: float, y_px: float) -> "VirtualCamera":
        """Return the same homography, relative to the point at offset `(x_px, y_px)` in the real image."""
        (j00, j01, j10, j11), (perspective_x, perspective_y) = self
        virtual_x, virtual_y = self.unproject_vector(x_px, y_px)
        scale = 1 - perspective_x * virtual_x - perspective_y * virtual_y
        jacobian = (
            scale * (j00 - x_px * perspective_x),
            scale * (j01 - x_px * perspective_y),
            scale * (j10 - y_px * perspective_x),
            scale * (j11 - y_px * perspective_y),
        )
        return VirtualCamera(jacobian, (scale * perspective_x, scale * perspective_y))


def configure_perspective_correction(image: ImagePyramid, fov_deg: float | None, crop_invariant: bool) -> None:
    """Enable the correction of the crops of `image`, if the gaze model is `crop_invariant`.

    The weights and calibrations of any other model were fitted on uncorrected crops, and are sensitive to a change.
    """
    image.focal_px = compute_focal_length_px(image.width_px, image.height_px, fov_deg) if crop_invariant else math.inf


def compute_correction_weight(ray_x: float, ray_y: float) -> float:
    """Return the weight in [0, 1] of the perspective correction for the ray `(ray_x, ray_y, 1)`."""
    weight = (math.hypot(ray_x, ray_y) - MIN_CORRECTED_TANGENT) / (FULL_CORRECTION_TANGENT - MIN_CORRECTED_TANGENT)
    return min(max(weight, 0), 1)


def aim_virtual_camera(ray_x: float, ray_y: float, focal_px: float, size_px: float) -> VirtualCamera:
    """Return the camera that looks along `(ray_x, ray_y, 1)`, for crops of at most `size_px` around that ray."""
    (right_x, _, right_z), (down_x, down_y, down_z), _ = compute_look_at_axes(ray_x, ray_y, 1)
    jacobian = (right_x - ray_x * right_z, down_x - ray_x * down_z, -ray_y * right_z, down_y - ray_y * down_z)
    focal_px = max(focal_px, math.hypot(right_z, down_z) * size_px / MAX_PERSPECTIVE)
    return VirtualCamera(jacobian, (right_z / focal_px, down_z / focal_px))


def aim_at_region(image: ImagePyramid, x_px: float, y_px: float, size_px: float) -> VirtualCamera | None:
    """Return the camera for a square region of `image`, or None if the region is too near the axis to need one."""
    ray_x = (x_px - image.width_px / 2) / image.focal_px
    ray_y = (y_px - image.height_px / 2) / image.focal_px
    weight = compute_correction_weight(ray_x, ray_y)
    return aim_virtual_camera(weight * ray_x, weight * ray_y, image.focal_px, size_px) if weight else None


def build_homography(
    camera: VirtualCamera, image_px: tuple[float, float], virtual_px: tuple[float, float]
) -> Homography:
    """Return the map from virtual to real pixels, for a target at `virtual_px` and `image_px` in the two."""
    (j00, j01, j10, j11), (perspective_x, perspective_y) = camera
    image_x, image_y = image_px
    virtual_x, virtual_y = virtual_px
    m00, m01 = j00 + image_x * perspective_x, j01 + image_x * perspective_y
    m10, m11 = j10 + image_y * perspective_x, j11 + image_y * perspective_y
    return (
        (m00, m01, image_x - m00 * virtual_x - m01 * virtual_y),
        (m10, m11, image_y - m10 * virtual_x - m11 * virtual_y),
        (perspective_x, perspective_y, 1 - perspective_x * virtual_x - perspective_y * virtual_y),
    )
