"""Extracts well-exposed training patches from photographs, videos and synthetic subjects."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from gazeserve.recordings.reader import iter_frames
from gazeserve.schemas.screen import Screen
from gazeserve.training.synthetic.head_model import HeadModel
from gazeserve.training.synthetic.subject import SyntheticSubject

PATCH_PX = 64
PATCHES_PER_IMAGE = 40
VIDEO_STRIDE = 20
FRAMES_PER_VIDEO = 12
RENDER_SIZE_PX = (400, 400)
MEAN_INTENSITY_RANGE = (50, 200)  # excludes shadows and blank walls


def extract_patches(
    files: Sequence[Path], head_models: Sequence[HeadModel], subject_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return uint8 RGB patches, (N, PATCH_PX, PATCH_PX, 3), of the image or video `files` and of rendered subjects."""
    images = [
        frame for path in files for frame in islice(iter_frames(path), 0, VIDEO_STRIDE * FRAMES_PER_VIDEO, VIDEO_STRIDE)
    ]
    for seed in rng.integers(2**31, size=subject_count).tolist():
        subject = SyntheticSubject(seed, Screen().geometry, RENDER_SIZE_PX, head_models)
        images.append(subject.render_frame(*rng.random(2).tolist()))
    return np.array([patch for image in images for patch in _sample_image_patches(image, rng)])


def _sample_image_patches(image: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield patches of random scale, concentrated near the image's center, where the face is."""
    image_size_px = np.array(image.shape[:2])
    min_intensity, max_intensity = MEAN_INTENSITY_RANGE
    for _ in range(PATCHES_PER_IMAGE):
        size_px = int(min(PATCH_PX * np.exp(rng.uniform(0, 1.5)), *image_size_px))
        top, left = (rng.beta(4, 4, 2) * (image_size_px - size_px)).astype(int)
        patch = image[top : top + size_px, left : left + size_px]
        if min_intensity < patch.mean() < max_intensity:
            yield cv2.resize(patch, (PATCH_PX, PATCH_PX), interpolation=cv2.INTER_AREA)
