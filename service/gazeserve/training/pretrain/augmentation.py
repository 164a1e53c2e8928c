"""Turns a batch of noise-free patches into network inputs, with occlusion, a camera model and landmark errors."""

from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from gazeserve.models.manifest import CropInput, build_binocular2_inputs
from gazeserve.training.pretrain.camera_simulation import SensorImage, get_coordinates, simulate_camera
from gazeserve.training.pretrain.episode_sampler import EpisodeSampler
from gazeserve.training.pretrain.occlusion import apply_occluders, apply_rims
from gazeserve.training.pretrain.patch_format import HALF_PATCH_MM, MAX_RADIANCE, PATCH_SIZE_PX, SEGMENTS_PER_SUBJECT

EYE_INPUT = cast(CropInput, build_binocular2_inputs()[0])
HALF_CROP_MM = EYE_INPUT.width_px * EYE_INPUT.mm_per_px / 2
NO_EYE_PROBABILITY = 0.015
UPSIDE_DOWN_PROBABILITY = 0.01
DEEP_SOCKET_PROBABILITY = 0.15
MAX_ANCHOR_MM_PER_DEG = 0.1
"""The landmark model lets the eye corners follow the gaze's pitch, by an amount that depends on the face."""


class AugmentedBatch(NamedTuple):
    """N frames, in the order (subject, segment, frame). Labels are (2, N), the right eyes first, in 0 to 1."""

    eyes: Tensor
    """(2N, 1, height, width), in 0 to 255."""
    head_deg: Tensor
    """(N, 2), with the errors of the landmark model."""
    occlusion_label: Tensor
    blur_label: Tensor


def augment_batch(batch: dict[str, Tensor]) -> AugmentedBatch:
    """Augment the `SUBJECT_DTYPE` fields in `batch`, on their device, with torch's global random generator."""
    subject_count, frame_count = batch["blink"].shape
    sampler = EpisodeSampler(subject_count, frame_count // SEGMENTS_PER_SUBJECT, batch["eyes"].device)
    radiance = _decode_patches(_to_eye_major(batch["eyes"]))
    backgrounds = batch["backgrounds"].flatten(0, 1)
    textures = _decode_patches(backgrounds[torch.randint(len(backgrounds), (len(radiance),), device=sampler.device)])

    has_no_eye = sampler.bernoulli("frame", NO_EYE_PROBABILITY)
    is_upside_down = sampler.bernoulli("frame", UPSIDE_DOWN_PROBABILITY)
    radiance = torch.where(is_upside_down.bool().view(-1, 1, 1, 1), radiance.flip(2), radiance)
    radiance = torch.where(has_no_eye.bool().view(-1, 1, 1, 1), textures, radiance)
    radiance = _vary_illumination(apply_rims(radiance, subject_count), sampler)
    radiance, occlusion_label = apply_occluders(radiance, _to_eye_major(batch["iris_mm"]), textures, sampler)
    occlusion_label = (occlusion_label + has_no_eye + is_upside_down).clamp(max=1)

    sensor_image = simulate_camera(radiance, sampler)
    head_deg = batch["head_deg"].flatten(0, 1)
    eye_pitch_deg = (batch["gaze_deg"].flatten(0, 1) - head_deg)[:, 1].repeat(2)
    return AugmentedBatch(
        eyes=_crop_with_landmark_errors(sensor_image, eye_pitch_deg, sampler),
        head_deg=_add_head_pose_errors(head_deg, eye_pitch_deg, sampler),
        occlusion_label=occlusion_label.view(2, -1),
        blur_label=sensor_image.blur_label.view(2, -1),
    )


def _to_eye_major(values: Tensor) -> Tensor:
    """Reorder (subjects, frames, 2, …) as (2 * subjects * frames, …)."""
    return values.movedim(2, 0).flatten(0, 2)


def _decode_patches(levels: Tensor) -> Tensor:
    return levels[:, None].float().square() * (MAX_RADIANCE / 255**2)


def _vary_illumination(radiance: Tensor, sampler: EpisodeSampler) -> Tensor:
    """Multiply by smooth random gains, and shade some subjects' eye sockets as overhead light does."""
    coarse = sampler.normal("subject_eye", 0, 0.22, 1, 5, 5) + sampler.normal("segment", 0, 0.12, 1, 5, 5)
    fine = sampler.normal("subject_eye", 0, 0.08, 1, 17, 17) + sampler.normal("eye", 0, 0.04, 1, 17, 17)
    socket_depth = sampler.bernoulli("subject", DEEP_SOCKET_PROBABILITY) * sampler.uniform("subject", 0.5, 2.2)
    socket = torch.exp(-2.5 * get_coordinates(17, radiance.device).square().sum(2))
    log_gain = F.interpolate(coarse, 17, mode="bilinear", align_corners=True) + fine
    log_gain = log_gain - socket_depth.view(-1, 1, 1, 1) * socket
    return radiance * F.interpolate(log_gain.exp(), PATCH_SIZE_PX, mode="bilinear", align_corners=True)


def _crop_with_landmark_errors(sensor_image: SensorImage, eye_pitch_deg: Tensor, sampler: EpisodeSampler) -> Tensor:
    """Sample the network's crops around a misplaced anchor, so that the network learns to ignore its position."""
    anchor_std_mm = sampler.normal("subject", -0.35, 0.45).exp()
    anchor_mm = sampler.normal("subject_eye", 0, 0.9, 2) + sampler.normal("eye", 0, 1, 2) * anchor_std_mm[:, None]
    anchor_mm[:, 1] -= eye_pitch_deg * sampler.uniform("subject", 0, MAX_ANCHOR_MM_PER_DEG)
    scale = 1 + sampler.normal("subject", 0, 0.05) + sampler.normal("frame", 0, 0.02)
    distortion = sampler.normal("subject_eye", 0, 0.025, 2, 2) + sampler.normal("eye", 0, 0.01, 2, 2)
    matrices = distortion + scale[:, None, None] * torch.eye(2, device=sampler.device)
    # An elastic deformation for each subject varies the eye shapes beyond those of the photographs.
    deformation_mm = sampler.normal("subject", 0, 0.3, 2, 4, 5)
    deformation_mm = F.interpolate(deformation_mm, EYE_INPUT.shape[:2], mode="bilinear", align_corners=True)
    margin_px = (EYE_INPUT.width_px - EYE_INPUT.height_px) // 2
    coordinates = get_coordinates(EYE_INPUT.width_px, sampler.device)[margin_px : margin_px + EYE_INPUT.height_px]
    x_mm, y_mm = (coordinates * HALF_CROP_MM).unbind(2)
    grid_mm = deformation_mm + anchor_mm[..., None, None]
    grid_mm = grid_mm + matrices[..., 0, None, None] * x_mm + matrices[..., 1, None, None] * y_mm
    grid = grid_mm.permute(0, 2, 3, 1) / (HALF_PATCH_MM * sensor_image.pixel_pitch.view(-1, 1, 1, 1))
    return F.grid_sample(sensor_image.pixels, grid, padding_mode="reflection", align_corners=False).round()


def _add_head_pose_errors(head_deg: Tensor, eye_pitch_deg: Tensor, sampler: EpisodeSampler) -> Tensor:
    """Add a gain and an offset for each subject, noise for each frame, and a leak of the gaze into the pitch."""
    noisy_deg = head_deg.repeat(2, 1) * sampler.normal("subject", 1, 0.08, 2)
    noisy_deg = noisy_deg + sampler.normal("subject", 0, 1.8, 2) + sampler.normal("frame", 0, 0.9, 2)
    noisy_deg[:, 1] -= eye_pitch_deg * sampler.uniform("subject", -0.03, 0.1)
    return noisy_deg[: len(head_deg)]
