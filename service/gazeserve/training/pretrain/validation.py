"""Measures a gaze network on held-out synthetic subjects, seen through the training augmentation."""

from itertools import batched

import numpy as np
import torch
from pydantic import JsonValue

from gazeserve.models.networks.binocular2 import Binocular2
from gazeserve.training.pretrain.augmentation import augment_batch
from gazeserve.training.pretrain.losses import compute_calibrated_errors, compute_closed_label
from gazeserve.training.pretrain.patch_format import FRAMES_PER_SUBJECT

SKIN_REFLECTANCE_RANGES = {"dark": (0.0, 0.12), "medium": (0.12, 0.28), "light": (0.28, 1.0)}
SUBJECTS_PER_BATCH = 4
DECISION_THRESHOLD = 0.5


def compute_holdout_metrics(network: Binocular2, subjects: dict[str, torch.Tensor]) -> dict[str, JsonValue]:
    """Return errors overall and by group, and the recall of closed, occluded and blurred eyes.

    `subjects` has the fields of `SUBJECT_DTYPE`. Errors are mean angles over the readable frames that got a gaze.
    """
    torch.manual_seed(0)
    batches = [
        _evaluate_batch(network, {name: values[list(indices)] for name, values in subjects.items()})
        for indices in batched(range(len(subjects["eyes"])), SUBJECTS_PER_BATCH)
    ]
    frames = {name: torch.cat([batch[name] for batch in batches]).cpu().numpy() for name in batches[0]}
    is_answered = frames["is_readable"] & frames["has_gaze"]

    def summarize_group(is_member: np.ndarray) -> JsonValue:
        if not (selection := is_member & is_answered).any():
            return None
        return {
            "people": int(is_member.sum() // FRAMES_PER_SUBJECT),
            "answered": round(float(selection.sum() / (is_member & frames["is_readable"]).sum()), 3),
            "error_deg": round(float(frames["error_deg"][selection].mean()), 2),
            "calibrated_error_deg": round(float(frames["calibrated_error_deg"][selection].mean()), 2),
        }

    def compute_recall(name: str) -> JsonValue:
        return round(float((~frames["has_gaze"])[frames[name]].mean()), 3) if frames[name].any() else None

    reflectance = frames["skin_reflectance"]
    sorted_errors_deg = frames["error_deg"][is_answered][frames["uncertainty_deg"][is_answered].argsort()]
    return {
        "everyone": summarize_group(np.ones_like(is_answered)),
        "skin": {
            name: summarize_group((low <= reflectance) & (reflectance < high))
            for name, (low, high) in SKIN_REFLECTANCE_RANGES.items()
        },
        "spectacles": {
            "with": summarize_group(frames["spectacles"]),
            "without": summarize_group(~frames["spectacles"]),
        },
        "error_deg_by_fifth_of_uncertainty": [
            round(float(errors_deg.mean()), 2) for errors_deg in np.array_split(sorted_errors_deg, 5) if len(errors_deg)
        ],
        "rejected": {name: compute_recall(f"is_{name}") for name in ("closed", "occluded", "blurred")},
    }


@torch.no_grad()
def _evaluate_batch(network: Binocular2, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return one value for each frame of `batch`, under each key."""
    augmented = augment_batch(batch)
    right_eye, left_eye = augmented.eyes.permute(0, 2, 3, 1).chunk(2)
    outputs = network(right_eye, left_eye, augmented.head_deg)
    angles_deg, uncertainty_deg, closed_probability, features, personal_deg, hidden_probabilities = outputs
    has_gaze = torch.maximum(closed_probability, hidden_probabilities[:, :2].amax(1)) < DECISION_THRESHOLD
    target_deg = batch["gaze_deg"].flatten(0, 1)
    closed_label = compute_closed_label(batch["blink"].flatten())
    occlusion_label = augmented.occlusion_label.amin(0)
    blur_label = augmented.blur_label.amin(0)
    calibrated_errors_deg, _ = compute_calibrated_errors(
        features, personal_deg, target_deg, has_gaze.float(), FRAMES_PER_SUBJECT
    )
    return {
        "has_gaze": has_gaze,
        "is_readable": closed_label + occlusion_label + blur_label == 0,
        "is_closed": closed_label == 1,
        "is_occluded": occlusion_label == 1,
        "is_blurred": blur_label == 1,
        "error_deg": (angles_deg - target_deg).norm(dim=1),
        "calibrated_error_deg": calibrated_errors_deg.norm(dim=1),
        "uncertainty_deg": uncertainty_deg,
        **{name: batch[name].repeat_interleave(FRAMES_PER_SUBJECT) for name in ("spectacles", "skin_reflectance")},
    }
