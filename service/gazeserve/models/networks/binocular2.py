"""The network of `binocular@2`: a CNN reads each eye and its visibility, and the eyes are fused by inverse variance.

Unlike `Binocular`, it takes no eyelid landmarks and is trained to ignore its crops' exact position.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gazeserve.models.networks.binocular import (
    HEAD_POSE_WEIGHT,
    MAX_ANGLE_DEG,
    MIRROR_SIGNS,
    build_tower,
    normalize_exposure,
)
from gazeserve.models.networks.ensemble import EnsembleHead

HEAD_POSE_UNIT_DEG = 15.0
# A missed blur or blink gives a wrong point, whereas a false alarm only loses a frame, so both logits are raised.
BLUR_LOGIT_SHIFT = 1.5
CLOSED_LOGIT_SHIFT = 2.5
# That of closed eyes fades out as the head pitches down: from above, the upper lid also hides an eye that looks down.
CLOSED_SHIFT_PITCH_RANGE_DEG = (-22.0, -14.0)
APPEARANCE_LAYER_COUNT = 5  # The tower's layers up to the end of its third stage.


class EyeEstimates(NamedTuple):
    """Per-eye outputs. Each has shape (2, N, …), the right eyes first."""

    feature_maps: Tensor
    """The flattened output of the tower's third stage."""
    features: Tensor
    calibration_features: Tensor
    """Trained so that a calibration's ridge regression on them has a low error."""
    angles_deg: Tensor
    personal_deg: Tensor
    """Angles that may have a constant offset for each subject, and follow that subject's changes more closely."""
    log_error: Tensor
    """The log of the expected absolute error of yaw and pitch, in degrees."""
    closed_logit: Tensor
    occlusion_logit: Tensor
    blur_logit: Tensor

    def compute_weights(self) -> Tensor:
        """Return (2, N, 2) inverse-variance weights that sum to 1 over the eyes. A hidden or closed eye has none."""
        log_usable = F.logsigmoid(-self.closed_logit) + 2 * F.logsigmoid(-self.occlusion_logit)
        return (log_usable[..., None] - 2 * self.log_error).softmax(0).detach()

    def average_eyes(self, values: Tensor) -> Tensor:
        """Fuse per-eye (yaw, pitch) values, (2, N, 2), into (N, 2)."""
        return (self.compute_weights() * values).sum(0)

    def join_calibration_features(self) -> Tensor:
        """Return both eyes' calibration features as (N, F), each scaled by its eye's weight."""
        weighted = self.calibration_features * self.compute_weights().sum(2, keepdim=True)
        return torch.cat([weighted[0], weighted[1]], 1)


class Binocular2(nn.Module):
    """Swapping the eyes and negating the head's yaw negates the gaze's yaw, exactly."""

    mirror_signs: Tensor

    def __init__(
        self,
        channels: Sequence[int] = (16, 48, 96, 128),
        features: int = 128,
        cells: int = 12,
        calibration_features: int = 32,
        appearance_features: int = 64,
    ) -> None:
        super().__init__()
        self.tower = build_tower(channels, features, cells)
        self.pose = nn.Linear(2, features)
        self.mix = nn.Sequential(nn.SiLU(), nn.Linear(features, features), nn.SiLU())
        self.head = EnsembleHead(features, MAX_ANGLE_DEG)
        self.personal = nn.Linear(features, 2)
        self.calibration = nn.Linear(features, calibration_features, bias=False)
        # Fitted after training. The third stage has four times the cells of the fourth.
        self.appearance = nn.Linear(channels[2] * 4 * cells, appearance_features, bias=False).requires_grad_(False)
        self.quality = nn.Sequential(nn.SiLU(), nn.Linear(features, 64), nn.SiLU(), nn.Linear(64, 5))
        self.register_buffer("mirror_signs", torch.tensor(MIRROR_SIGNS), persistent=False)

    def predict_per_eye(self, eyes: Tensor, head_deg: Tensor) -> EyeEstimates:
        """Read grayscale `eyes` (2N, 1, H, W), the right ones and then the mirrored left, with `head_deg` (N, 2)."""
        feature_maps = self.tower[:APPEARANCE_LAYER_COUNT](normalize_exposure(eyes))
        image_features = self.tower[APPEARANCE_LAYER_COUNT:](feature_maps)
        with torch.autocast(eyes.device.type, enabled=False):
            mirrored_head_deg = head_deg * self.mirror_signs
            combined = image_features.float().unflatten(0, (2, -1)) + self.pose(mirrored_head_deg / HEAD_POSE_UNIT_DEG)
            features = self.mix(combined)
            quality = self.quality(combined)
            angles_deg = self.head(features) + HEAD_POSE_WEIGHT * mirrored_head_deg
            personal_deg = angles_deg.detach() + self.personal(features) * MAX_ANGLE_DEG / 4
            return EyeEstimates(
                feature_maps=feature_maps.permute(0, 2, 3, 1).flatten(1).unflatten(0, (2, -1)),
                features=features,
                calibration_features=self.calibration(features),
                angles_deg=angles_deg * self.mirror_signs,
                personal_deg=personal_deg * self.mirror_signs,
                log_error=quality[..., :2],
                closed_logit=quality[..., 2],
                occlusion_logit=quality[..., 3],
                blur_logit=quality[..., 4],
            )

    def forward(self, right_eye: Tensor, left_eye: Tensor, head_deg: Tensor) -> tuple[Tensor, ...]:
        """Map uint8 crops (N, H, W, 1), the left one mirrored, to a gaze model's outputs.

        They are the angles (N, 2), the uncertainty in degrees (N,), the probability of closed eyes (N,), the
        features (N, F), the personal angles (N, 2), and the fields of `EyeVisibility` (N, 3).
        """
        eyes = self.predict_per_eye(torch.cat([right_eye, left_eye]).permute(0, 3, 1, 2).float(), head_deg)
        # The face is usable if its better eye is.
        occlusion = eyes.occlusion_logit.sigmoid()
        min_pitch_deg, max_pitch_deg = CLOSED_SHIFT_PITCH_RANGE_DEG
        shift_fraction = ((head_deg[:, 1] - min_pitch_deg) / (max_pitch_deg - min_pitch_deg)).clamp(0, 1)
        closed = torch.maximum((eyes.closed_logit + CLOSED_LOGIT_SHIFT * shift_fraction).sigmoid(), occlusion)
        blur = torch.maximum((eyes.blur_logit + BLUR_LOGIT_SHIFT).sigmoid(), occlusion)
        appearance = self.appearance(eyes.feature_maps)
        return (
            eyes.average_eyes(eyes.angles_deg),
            eyes.average_eyes(eyes.log_error.exp()).square().sum(1).sqrt(),
            closed.amin(0),
            torch.cat([eyes.join_calibration_features(), appearance[0], appearance[1]], 1),
            eyes.average_eyes(eyes.personal_deg),
            torch.stack([occlusion.amin(0), blur.amin(0), occlusion.amax(0)], 1),
        )
