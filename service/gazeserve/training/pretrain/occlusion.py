"""Covers eye patches with random occluders, and labels how much of each iris they hide.

An occluder is a superellipse of any size, softness and opacity. Filled with a level, a gradient or a texture, it
stands for a lens, a reflection, a brim, hair, a hand, or the frame's edge.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gazeserve.training.pretrain.camera_simulation import get_coordinates
from gazeserve.training.pretrain.episode_sampler import EpisodeSampler
from gazeserve.training.pretrain.patch_format import HALF_PATCH_MM, PATCH_SIZE_PX

BOTH_EYES_PROBABILITY = 0.07
ONE_EYE_PROBABILITY = 0.04
REFLECTION_PROBABILITY = 0.35
"""Of occluders. A reflection on a lens is small, bright and near the eye."""
MAX_COVERED_FRACTION = 0.13
IRIS_WINDOW_MM = (5.5, 3.0)
"""The standard deviations of the window, around the iris, in which visibility is measured."""
HIDDEN_VISIBILITY = 0.5
CLEAR_VISIBILITY = 0.82
RIM_PROBABILITY = 0.18  # per subject


def apply_occluders(
    radiance: Tensor, iris_mm: Tensor, textures: Tensor, sampler: EpisodeSampler
) -> tuple[Tensor, Tensor]:
    """Return the occluded `radiance` (N, 1, size, size), and labels (N,) from 0 (visible) to 1 (hidden).

    `iris_mm` (N, 2) is measured from each patch's center. `textures` has the shape of `radiance`, and shows no eye.
    """
    position_mm = get_coordinates(PATCH_SIZE_PX, radiance.device) * HALF_PATCH_MM
    covers_both = sampler.bernoulli("frame", BOTH_EYES_PROBABILITY)
    is_covered = torch.maximum(covers_both, sampler.bernoulli("eye", ONE_EYE_PROBABILITY))
    # A subset of fixed size saves most of the work, and needs no synchronization with a GPU.
    is_covered, indices = is_covered.topk(math.ceil(MAX_COVERED_FRACTION * len(radiance)))
    sampler = sampler.select(indices)
    is_reflection = sampler.bernoulli("frame", REFLECTION_PROBABILITY)
    opacity = _draw_shape(position_mm, is_reflection, sampler) * is_covered.view(-1, 1, 1, 1)
    occluded = torch.lerp(radiance[indices], _draw_fill(textures[indices], is_reflection, sampler), opacity)

    x_mm, y_mm = (position_mm - iris_mm[indices, None, None]).unbind(3)
    window = torch.exp(-0.5 * ((x_mm / IRIS_WINDOW_MM[0]).square() + (y_mm / IRIS_WINDOW_MM[1]).square()))[:, None]
    # An eye is still readable through a tinted lens that transmits a quarter of its light.
    transmission = ((1 - opacity) * 4).clamp(max=1)
    visibility = (transmission * window).sum((1, 2, 3)) / window.sum((1, 2, 3))
    hidden_label = (CLEAR_VISIBILITY - visibility) / (CLEAR_VISIBILITY - HIDDEN_VISIBILITY)
    labels = radiance.new_zeros(len(radiance)).index_copy(0, indices, hidden_label.clamp(0, 1))
    return radiance.index_copy(0, indices, occluded), labels


def apply_rims(radiance: Tensor, subject_count: int) -> Tensor:
    """Draw the outline of a lens around both eyes of some subjects, so that rims are not taken for lids or brows."""
    sampler = EpisodeSampler(subject_count, 1, radiance.device)
    position_mm = get_coordinates(PATCH_SIZE_PX, radiance.device) * HALF_PATCH_MM
    half_height_mm = sampler.uniform("subject", 12, 23)
    radius_mm = torch.stack([sampler.uniform("subject", 22, 29), half_height_mm], 1)
    center_mm = sampler.normal("subject", 0, 1.5, 2) + sampler.normal("segment", 0, 0.7, 2)
    center_mm[:, 1] += sampler.uniform("subject", -0.1, 0.35) * half_height_mm
    offsets = ((position_mm - center_mm[:, None, None]) / radius_mm[:, None, None]).abs()
    squareness = sampler.uniform("subject", 0, 0.6)[:, None, None]
    distance_mm = (torch.lerp(offsets.norm(dim=3), offsets.amax(3), squareness) - 1) * half_height_mm[:, None, None]
    opacity = ((sampler.uniform("subject", 0.6, 2.4)[:, None, None] - distance_mm.abs()) * 1.5).clamp(0, 1)
    opacity = opacity * sampler.bernoulli("subject", RIM_PROBABILITY)[:, None, None]
    level = sampler.uniform("subject", -5.5, -1).exp()
    segments = radiance.unflatten(0, (len(level), -1))
    return torch.lerp(segments, level.view(-1, 1, 1, 1, 1), opacity[:, None, None]).flatten(0, 1)


def _draw_shape(position_mm: Tensor, is_reflection: Tensor, sampler: EpisodeSampler) -> Tensor:
    """Return the opacity (N, 1, size, size) of one superellipse in each patch."""
    log_radius = torch.lerp(sampler.uniform("frame", 1.5, 3.9), sampler.uniform("frame", 1.1, 2.5), is_reflection)
    radius_mm = (log_radius[:, None] + sampler.normal("frame", 0, 0.35, 2)).exp()
    center_mm = (sampler.normal("frame", 0, 0.45, 2) + sampler.normal("eye", 0, 0.12, 2)) * (radius_mm + 6)
    # Left eyes are mirrored. A random sign covers the same side of both eyes as often as opposite sides.
    center_mm[:, 0] *= 2 * sampler.bernoulli("eye", 0.5) - 1
    angle_rad = sampler.normal("frame", 0, 0.6)
    cos = angle_rad.cos()[:, None, None]
    sin = angle_rad.sin()[:, None, None]
    x_mm, y_mm = (position_mm - center_mm[:, None, None]).unbind(3)
    across = (x_mm * cos + y_mm * sin).abs() / radius_mm[:, 0, None, None]
    down = (y_mm * cos - x_mm * sin).abs() / radius_mm[:, 1, None, None]
    squareness = sampler.uniform("frame", -0.5, 1).clamp(min=0)[:, None, None]
    distance = torch.lerp(torch.hypot(across, down), torch.maximum(across, down), squareness)
    sharpness = radius_mm.amin(1) / sampler.uniform("frame", -1.2, 1.4).exp()
    max_opacity = sampler.uniform("frame", 0.4, 2.4).clamp(max=1)
    return (((1 - distance) * sharpness[:, None, None] + 0.5).clamp(0, 1) * max_opacity[:, None, None])[:, None]


def _draw_fill(textures: Tensor, is_reflection: Tensor, sampler: EpisodeSampler) -> Tensor:
    """Return an occluder's radiance: from black to a highlight, flat or shaded, plain or textured."""
    log_level = torch.lerp(sampler.uniform("frame", -6.5, 0.5), sampler.uniform("frame", -0.9, 1.3), is_reflection)
    shading_std = sampler.uniform("frame", -0.6, 0.9).clamp(min=0).view(-1, 1, 1, 1)
    shading = F.interpolate(sampler.normal("eye", 0, 1, 1, 5, 5) * shading_std, PATCH_SIZE_PX, mode="bilinear")
    texture_contrast = sampler.uniform("frame", -1, 1.5).clamp(min=0).view(-1, 1, 1, 1)
    log_texture = (textures + 0.01).log()
    log_texture = log_texture - log_texture.mean((2, 3), keepdim=True)
    return torch.exp(log_level.view(-1, 1, 1, 1) + shading + texture_contrast * log_texture)
