"""The pretraining loss: gaze angles, uncertainty, eye state, and the error that remains after few-shot calibration."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gazeserve.models.networks.binocular2 import Binocular2, EyeEstimates
from gazeserve.training.loop import LossName
from gazeserve.training.pretrain.augmentation import AugmentedBatch
from gazeserve.training.pretrain.patch_format import SEGMENTS_PER_SUBJECT

OPEN_BLINK = 0.35
CLOSED_BLINK = 0.7
SMOOTH_ERROR_DEG = 1.5  # The loss is quadratic below this error, and linear above it.
REMOVED_OFFSET_FRACTION = 0.85  # The rest keeps the personal angles near the generic ones.
RIDGE_STRENGTH = 0.6
GAIN_PRIOR_PER_DEG = 0.05
OFFSET_PRIOR = 30.0

GENERIC_WEIGHT = 0.7
PERSONAL_WEIGHT = 0.6
SAME_SEGMENT_WEIGHT = 0.8
OTHER_SEGMENT_WEIGHT = 0.4
PER_EYE_WEIGHT = 0.6
UNCERTAINTY_WEIGHT = 1.0
EYE_STATE_WEIGHT = 10.0
BIN_WEIGHT = 0.15


def compute_closed_label(blink: Tensor) -> Tensor:
    """Map a blink's progress to a soft label from 0 (open) to 1 (closed)."""
    return ((blink - OPEN_BLINK) / (CLOSED_BLINK - OPEN_BLINK)).clamp(0, 1)


def compute_eye_weights(batch: dict[str, Tensor], augmented: AugmentedBatch) -> Tensor:
    """Return (2, N) weights from 0 to 1, which are 1 for an eye that is open, uncovered and sharp."""
    closed_label = compute_closed_label(batch["blink"].flatten())
    return (1 - augmented.occlusion_label) * (1 - augmented.blur_label) * (1 - closed_label)


def compute_pretraining_loss(
    network: Binocular2, eyes: EyeEstimates, batch: dict[str, Tensor], augmented: AugmentedBatch, loss_name: LossName
) -> Tensor:
    """Return the total loss of one batch of subjects."""
    frame_count = batch["blink"].shape[1]
    target_deg = batch["gaze_deg"].flatten(0, 1)
    closed_label = compute_closed_label(batch["blink"].flatten()).expand(2, -1)
    is_visible = 1 - augmented.occlusion_label
    is_readable = is_visible * (1 - augmented.blur_label)
    eye_weights = compute_eye_weights(batch, augmented)
    face_weights = eye_weights.amax(0)

    state_loss = F.binary_cross_entropy_with_logits(eyes.occlusion_logit, augmented.occlusion_label)
    state_loss = state_loss + F.binary_cross_entropy_with_logits(eyes.blur_logit, augmented.blur_label, is_visible)
    state_loss = state_loss + F.binary_cross_entropy_with_logits(eyes.closed_logit, closed_label, is_readable)
    laplace_nll = (eyes.angles_deg - target_deg).detach().abs() * torch.exp(-eyes.log_error) + eyes.log_error
    total = EYE_STATE_WEIGHT * state_loss + UNCERTAINTY_WEIGHT * laplace_nll.mean()

    total = total + GENERIC_WEIGHT * _average_error(eyes.average_eyes(eyes.angles_deg) - target_deg, face_weights)
    total = total + GENERIC_WEIGHT * PER_EYE_WEIGHT * _average_error(eyes.angles_deg - target_deg, eye_weights)
    personal_deg = eyes.average_eyes(eyes.personal_deg)
    for errors_deg, weights, loss_weight in (
        (personal_deg - target_deg, face_weights, PERSONAL_WEIGHT),
        (eyes.personal_deg - target_deg, eye_weights, PERSONAL_WEIGHT * PER_EYE_WEIGHT),
    ):
        centered_deg = remove_subject_offsets(errors_deg, weights, frame_count)
        total = total + loss_weight * _average_error(centered_deg, weights)

    same_segment_deg, other_segment_deg = compute_calibrated_errors(
        eyes.join_calibration_features(), personal_deg, target_deg, face_weights, frame_count
    )
    total = total + SAME_SEGMENT_WEIGHT * _average_error(same_segment_deg, face_weights)
    total = total + OTHER_SEGMENT_WEIGHT * _average_error(other_segment_deg, face_weights)
    if loss_name == "ensemble":
        mirrored_target_deg = (target_deg * network.mirror_signs).flatten(0, 1)
        bin_loss = network.head.compute_bin_loss(eyes.features.flatten(0, 1), mirrored_target_deg)
        total = total + BIN_WEIGHT * (bin_loss * eye_weights.flatten()).mean()
    return total


def remove_subject_offsets(errors_deg: Tensor, weights: Tensor, frame_count: int) -> Tensor:
    """Subtract most of each subject's weighted mean from `errors_deg` (…, N, 2), with `weights` (…, N)."""
    grouped_deg = errors_deg.reshape(-1, frame_count, 2)
    grouped_weights = weights.reshape(-1, frame_count, 1) + 1e-4
    offsets_deg = (grouped_deg * grouped_weights).sum(1, keepdim=True) / grouped_weights.sum(1, keepdim=True)
    return (grouped_deg - REMOVED_OFFSET_FRACTION * offsets_deg).view(errors_deg.shape)


def compute_calibrated_errors(
    features: Tensor, personal_deg: Tensor, target_deg: Tensor, weights: Tensor, frame_count: int
) -> tuple[Tensor, Tensor]:
    """Calibrate on each segment by differentiable kernel ridge regression, and return two errors (N, 2).

    The first is each frame's leave-one-out error in its own segment. The second is its error with the calibration
    of the subject's other segment. The kernel is linear in an offset, the personal angles and the features.
    """
    shape = (-1, SEGMENTS_PER_SUBJECT, frame_count // SEGMENTS_PER_SUBJECT)
    weights = weights.unflatten(0, shape)[..., None] + 1e-3
    fractions = weights / weights.sum(2, keepdim=True)
    residuals_deg = (target_deg - personal_deg).unflatten(0, shape)
    inputs = torch.cat([features, personal_deg], 1).unflatten(0, shape)
    mean = (inputs * fractions).sum(2, keepdim=True)
    variance = ((inputs - mean)[..., :-2].square() * fractions).sum((2, 3), keepdim=True)

    def normalize_inputs(values: Tensor) -> Tensor:
        centered = values - mean
        return torch.cat([centered[..., :-2] * (variance + 1e-6).rsqrt(), centered[..., -2:] * GAIN_PRIOR_PER_DEG], 3)

    support = normalize_inputs(inputs)
    query = normalize_inputs(inputs.flip(1))
    kernel = support @ support.mT + OFFSET_PRIOR + torch.diag_embed(RIDGE_STRENGTH / weights[..., 0])
    inverse = torch.linalg.inv_ex(kernel).inverse
    coefficients = inverse @ residuals_deg
    same_segment_deg = coefficients / inverse.diagonal(dim1=2, dim2=3)[..., None]
    other_segment_deg = residuals_deg.flip(1) - (query @ support.mT + OFFSET_PRIOR) @ coefficients
    return same_segment_deg.flatten(0, 2), other_segment_deg.flip(1).flatten(0, 2)


def _average_error(errors_deg: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of the pseudo-Huber (Charbonnier) length of `errors_deg` (…, 2)."""
    lengths_deg = (errors_deg.square().sum(-1) + SMOOTH_ERROR_DEG**2).sqrt() - SMOOTH_ERROR_DEG
    return (lengths_deg * weights).mean()
