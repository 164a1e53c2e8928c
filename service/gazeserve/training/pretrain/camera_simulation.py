"""Simulates a webcam on batches of eye patches: optics, sampling, noise, tone curve, sharpening and JPEG.

Rendered and photographed patches pass through the same model, so image quality does not reveal a patch's source.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gazeserve.training.pretrain.episode_sampler import EpisodeSampler
from gazeserve.training.pretrain.patch_format import PATCH_MM_PER_PX, PATCH_SIZE_PX

JPEG_BLOCK_PX = 8
READ_NOISE_ELECTRONS = 1.5
DIM_PROBABILITY = 0.25
MOTION_BLUR_PROBABILITY = 0.045
DEFOCUS_PROBABILITY = 0.012
PIXELATION_PROBABILITY = 0.015
MAX_PIXELATED_FRACTION = 0.06
READABLE_BLUR_MM = 2.3
"""The standard deviation of the point spread function up to which an eye counts as readable."""
UNREADABLE_BLUR_MM = 3.1


class SensorImage(NamedTuple):
    pixels: Tensor
    """(N, 1, size, size) in 0 to 255. The patch fills the central 1 / `pixel_pitch` of each side."""
    pixel_pitch: Tensor
    """(N,): the width of a sensor pixel, in patch pixels."""
    blur_label: Tensor
    """(N,): 0 for a readable eye, rising to 1 for one that blur or pixelation makes unreadable."""


def simulate_camera(radiance: Tensor, sampler: EpisodeSampler) -> SensorImage:
    """Return what a random webcam records of linear `radiance` (N, 1, size, size)."""
    mm_per_px = sampler.normal("subject", 0, 0.4).exp() * sampler.normal("segment", 1, 0.06)
    mm_per_px = mm_per_px.clamp(PATCH_MM_PER_PX, 2.9)
    sigma_mm = mm_per_px * sampler.uniform("subject", 0.2, 1.0).square().mul(0.9).add(0.25)
    sigma_mm = sigma_mm + sampler.bernoulli("frame", DEFOCUS_PROBABILITY) * sampler.uniform("frame", 0, 6)
    motion_mm = sampler.bernoulli("frame", MOTION_BLUR_PROBABILITY) * sampler.uniform("frame", 1, 6).square()
    blurred = _apply_blur(radiance, sigma_mm, motion_mm, sampler.normal("frame", 0, 0.8))

    pixel_pitch = mm_per_px / PATCH_MM_PER_PX
    signal = scale_about_center(blurred, pixel_pitch).clamp(min=0)
    pixels = _expose(signal, sampler)
    pixels = _denoise_and_sharpen(pixels, sampler)
    block_mm = sampler.bernoulli("frame", PIXELATION_PROBABILITY) * sampler.uniform("frame", 2, 12)
    block_px, indices = (block_mm / mm_per_px).topk(math.ceil(MAX_PIXELATED_FRACTION * len(pixels)))
    pixels[indices] = _pixelate(pixels[indices], block_px, sampler.select(indices).uniform("frame", 0, 1))
    pixels = _compress(pixels, sampler.uniform("subject", 0.25, 1.1).square())

    # A box of width w has a variance of w^2 / 12. Pixelation counts more, because it also moves edges.
    total_blur_mm = (sigma_mm.square() + motion_mm.square() / 12 + block_mm.square() / 3).sqrt()
    blur_label = (total_blur_mm - READABLE_BLUR_MM) / (UNREADABLE_BLUR_MM - READABLE_BLUR_MM)
    return SensorImage(pixels, pixel_pitch, blur_label.clamp(0, 1))


@cache
def get_coordinates(size_px: int, device: torch.device) -> Tensor:
    """Return the pixel centers of a square image as (size, size, 2): x and y in -1 to 1."""
    steps = (torch.arange(size_px, device=device) + 0.5) * (2 / size_px) - 1
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), 2)


def scale_about_center(images: Tensor, step: Tensor) -> Tensor:
    """Resample `images` bilinearly, with `step` (N,) source pixels to each output pixel."""
    grid = get_coordinates(images.shape[-1], images.device) * _per_image(step)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def _apply_blur(images: Tensor, sigma_mm: Tensor, motion_mm: Tensor, motion_angle_rad: Tensor) -> Tensor:
    """Apply Gaussian and linear motion blur in the frequency domain."""
    frequency_y = torch.fft.fftfreq(PATCH_SIZE_PX, PATCH_MM_PER_PX, device=images.device)[:, None]
    frequency_x = torch.fft.rfftfreq(PATCH_SIZE_PX, PATCH_MM_PER_PX, device=images.device)
    gaussian = torch.exp(_per_image(-2 * (math.pi * sigma_mm).square()) * (frequency_x.square() + frequency_y.square()))
    motion_x = _per_image(motion_mm * motion_angle_rad.cos())
    motion_y = _per_image(motion_mm * motion_angle_rad.sin())
    transfer = gaussian * torch.sinc(motion_x * frequency_x + motion_y * frequency_y)
    blurred: Tensor = torch.fft.irfft2(torch.fft.rfft2(images) * transfer)
    return blurred


def _expose(signal: Tensor, sampler: EpisodeSampler) -> Tensor:
    """Add shot and read noise, and apply the exposure and the tone curve. Returns levels in 0 to 255."""
    is_dim = sampler.bernoulli("subject", DIM_PROBABILITY)
    exposure = (sampler.normal("subject", -0.3, 0.75) + sampler.normal("segment", 0, 0.25)).exp()
    exposure = exposure * torch.exp(-is_dim * sampler.uniform("subject", 1.2, 3.6))
    full_well = torch.lerp(sampler.uniform("subject", 7.2, 11), sampler.uniform("subject", 7, 9.2), is_dim).exp()
    signal = signal * _per_image(exposure)
    variance = signal / _per_image(full_well) + _per_image(READ_NOISE_ELECTRONS / full_well).square()
    signal = (signal + torch.randn_like(signal) * variance.sqrt()).clamp(1e-6, 1)
    levels = signal ** _per_image(1 / sampler.uniform("subject", 1.5, 2.7))
    # A positive black level crushes shadows, and a negative one veils them.
    black_fraction = sampler.normal("subject", 0, 0.12) + sampler.bernoulli("subject", 0.06) * 0.5
    black = _per_image(black_fraction.clamp(max=0.7)) * levels.mean((2, 3), keepdim=True)
    return ((levels - black) * (255 / (1 - black))).clamp(0, 255)


def _denoise_and_sharpen(pixels: Tensor, sampler: EpisodeSampler) -> Tensor:
    """Apply an unsharp mask, whose amount is negative for a camera that smooths."""
    low_pass = (pixels + pixels.roll(1, 2) + pixels.roll(-1, 2)) / 9
    low_pass = low_pass + low_pass.roll(1, 3) + low_pass.roll(-1, 3)
    amount = sampler.uniform("subject", -0.8, 1.4) * sampler.bernoulli("subject", 0.75)
    return torch.lerp(pixels, low_pass, _per_image(-amount)).clamp(0, 255)


def _pixelate(pixels: Tensor, block_px: Tensor, phase: Tensor) -> Tensor:
    """Replace blocks of `block_px` (N,) by their means. Blocks of up to one pixel change nothing."""
    positions = torch.arange(pixels.shape[-1], device=pixels.device)
    block_index = (positions / block_px.clamp(min=1)[:, None] + phase[:, None]).floor()
    averaging = (block_index[:, None, :, None] == block_index[:, None, None, :]).float()
    averaging = averaging / averaging.sum(3, keepdim=True)
    return averaging @ pixels @ averaging


@cache
def _get_jpeg_tables(size_px: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the block-diagonal DCT matrix, and quantization steps that approximate JPEG's at quality 50."""
    index = torch.arange(JPEG_BLOCK_PX, device=device)
    dct = torch.cos(math.pi / JPEG_BLOCK_PX * index[:, None] * (index + 0.5))
    dct = dct / dct.norm(dim=1, keepdim=True)
    steps = (11 + 1.35 * (index[:, None].square() + index.square())).clamp(max=110)
    block_count = size_px // JPEG_BLOCK_PX
    return torch.block_diag(*[dct] * block_count), steps.repeat(block_count, block_count)


def _compress(pixels: Tensor, step_scale: Tensor) -> Tensor:
    """Quantize the 8x8 DCT as JPEG does. A `step_scale` of 1 is quality 50, and 0.2 is quality 90."""
    dct, steps = _get_jpeg_tables(pixels.shape[-1], pixels.device)
    steps = (steps * _per_image(step_scale)).clamp(min=1)
    coefficients = (dct @ pixels @ dct.T / steps).round() * steps
    return (dct.T @ coefficients @ dct).round().clamp(0, 255)
