"""Fits the projection from a trained network's feature maps to the appearance features that calibrations use.

Training makes the last layers discard whatever does not predict everyone's gaze. One subject's gaze also shows in
details that vary between subjects, such as a lid's position behind spectacles. The feature maps still hold those.
"""

import torch
from torch import Tensor

from gazeserve.models.networks.binocular2 import Binocular2
from gazeserve.training.pretrain.augmentation import augment_batch
from gazeserve.training.pretrain.losses import compute_eye_weights
from gazeserve.training.pretrain.patch_format import FRAMES_PER_SEGMENT

MAX_SUBJECT_COUNT = 400
SUBJECTS_PER_BATCH = 4
RMS_RATIO = 1.5
"""Of the appearance features to the trained calibration features, within one segment."""


@torch.no_grad()
def fit_appearance_basis(network: Binocular2, subjects: dict[str, Tensor]) -> None:
    """Set `network.appearance` to the principal directions in which the feature maps follow a subject's gaze."""
    torch.manual_seed(0)
    directions = []
    centered_maps = []
    calibration_rms = []
    for indices in torch.randperm(len(subjects["eyes"]))[:MAX_SUBJECT_COUNT].split(SUBJECTS_PER_BATCH):
        batch = {name: values[indices] for name, values in subjects.items()}
        augmented = augment_batch(batch)
        eyes = network.predict_per_eye(augmented.eyes, augmented.head_deg)
        weights = compute_eye_weights(batch, augmented)
        maps = _center_segments(eyes.feature_maps, weights)
        gaze_basis = torch.linalg.qr(_center_segments(batch["gaze_deg"].flatten(0, 1).expand(2, -1, -1), weights)).Q
        directions.append((gaze_basis.mT @ maps / (maps.norm(dim=(1, 2), keepdim=True) + 1e-6)).flatten(0, 1))
        centered_maps.append(maps[:, 0].clone())
        face_weights = weights.amin(0, keepdim=True)
        calibration_rms.append(_center_segments(eyes.join_calibration_features()[None], face_weights)[:, 0].norm(dim=1))

    feature_count = network.appearance.out_features
    # Rows of zeros keep the rank of the decomposition up when there are few subjects.
    rows = torch.cat([*directions, torch.zeros_like(directions[0][:1]).expand(2 * feature_count, -1)])
    basis = torch.svd_lowrank(rows, 2 * feature_count, niter=4)[2][:, :feature_count]
    binocular_rms = 2**0.5 * (torch.cat(centered_maps) @ basis).norm(dim=1).mean()
    network.appearance.weight.copy_(basis.T * RMS_RATIO * torch.cat(calibration_rms).mean() / binocular_rms)


def _center_segments(values: Tensor, weights: Tensor) -> Tensor:
    """Regroup (eyes, N, D) `values` as (segments, frames, D): their weighted deviations from each segment's mean."""
    values = values.reshape(-1, FRAMES_PER_SEGMENT, values.shape[2])
    weights = weights.reshape(-1, FRAMES_PER_SEGMENT, 1)
    return weights * (values - (values * weights).sum(1, keepdim=True) / (weights.sum(1, keepdim=True) + 1e-6))
