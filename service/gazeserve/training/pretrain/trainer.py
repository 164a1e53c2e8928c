"""Trains the built-in gaze network on episodes: each batch holds frames from both segments of a few subjects."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gazeserve.models.networks.binocular2 import Binocular2
from gazeserve.training.loop import EpochCallback, TrainingSchedule, autocast_bfloat16, run_epochs, to_tensors
from gazeserve.training.muon import Muon
from gazeserve.training.pretrain.appearance_basis import fit_appearance_basis
from gazeserve.training.pretrain.augmentation import augment_batch
from gazeserve.training.pretrain.losses import compute_pretraining_loss
from gazeserve.training.pretrain.patch_format import FRAMES_PER_SEGMENT, SEGMENTS_PER_SUBJECT

BATCH_FRAMES_PER_SEGMENT = 6
PHOTOGRAPH_FRACTION = 1 / 3
"""The fraction of a batch's subjects that are warped photographs."""
FRAME_FIELDS = ("eyes", "iris_mm", "head_deg", "gaze_deg", "blink")


def load_subjects(shards: Sequence[np.ndarray], device: str) -> dict[str, Tensor]:
    """Copy `SUBJECT_DTYPE` shards to `device`, as one tensor for each field."""
    subject_count = sum(map(len, shards))
    subjects = {
        name: values.new_empty((subject_count, *values.shape[1:]))
        for name, values in to_tensors(shards[0][:1], device).items()
    }
    start = 0
    for shard in shards:
        for name, values in to_tensors(shard).items():
            subjects[name][start : start + len(shard)] = values
        start += len(shard)
    return subjects


def train_gaze_network(
    network: Binocular2,
    subjects: dict[str, Tensor],
    schedule: TrainingSchedule,
    subjects_per_batch: int,
    checkpoint_path: Path | None,
    on_epoch_end: EpochCallback,
) -> None:
    """Train `network` in place, on the device of `subjects`. An epoch shows each rendered subject once."""
    device = subjects["eyes"].device
    is_photograph = subjects["is_photograph"].cpu().numpy()
    rendered_indices = np.flatnonzero(~is_photograph)
    photograph_indices = np.flatnonzero(is_photograph)
    batch_size = min(subjects_per_batch, len(rendered_indices))
    photograph_count = round(PHOTOGRAPH_FRACTION * batch_size) if len(photograph_indices) else 0
    rendered_count = batch_size - photograph_count
    step_count = len(rendered_indices) // rendered_count
    segment_starts = torch.arange(SEGMENTS_PER_SUBJECT, device=device)[:, None] * FRAMES_PER_SEGMENT

    def iterate_losses(rng: np.random.Generator) -> Iterator[Tensor]:
        rendered = rng.permutation(rendered_indices)[: step_count * rendered_count].reshape(step_count, -1)
        photographs = rng.choice(photograph_indices, (step_count, photograph_count))
        for indices in torch.from_numpy(np.hstack([rendered, photographs])).to(device):
            frames = torch.rand(SEGMENTS_PER_SUBJECT, FRAMES_PER_SEGMENT, device=device).argsort(1)
            frames = (frames[:, :BATCH_FRAMES_PER_SEGMENT] + segment_starts).flatten()
            batch = {name: subjects[name][indices[:, None], frames] for name in FRAME_FIELDS}
            batch["backgrounds"] = subjects["backgrounds"][indices]
            augmented = augment_batch(batch)
            with autocast_bfloat16(device.type):
                eyes = network.predict_per_eye(augmented.eyes, augmented.head_deg)
            yield compute_pretraining_loss(network, eyes, batch, augmented, schedule.loss)

    run_epochs(network.to(device), schedule, step_count, iterate_losses, checkpoint_path, on_epoch_end, Muon)
    fit_appearance_basis(network, subjects)
