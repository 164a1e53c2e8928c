"""The Muon optimizer (Jordan et al., 2024), which reaches a given loss in fewer steps than AdamW does.

`torch.optim.Muon` accepts no convolution kernels, and computes in bfloat16, which most CPUs emulate slowly.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

MOMENTUM = 0.9
SQUARE_MOMENTUM = 0.98
MIN_MATRIX_SIZE = 16384  # Smaller dense layers are output heads, whose rows have unrelated scales.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEP_COUNT = 5
UPDATE_RMS = 0.2  # That of AdamW's updates, so that both take one learning rate.


class Muon(Optimizer):
    """Orthogonalizes the updates of convolutions and hidden dense layers. Other parameters get AdamW's update."""

    def __init__(self, network: nn.Module, weight_decay: float) -> None:
        super().__init__(network.parameters(), {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update each parameter that has a gradient."""
        [group] = self.param_groups
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            state = self.state[parameter]
            if not state:
                state.update(count=0, mean=torch.zeros_like(gradient), square_mean=torch.zeros_like(gradient))
            state["count"] += 1
            mean = state["mean"].lerp_(gradient, 1 - MOMENTUM)
            if parameter.ndim == 4 or parameter.numel() >= MIN_MATRIX_SIZE:
                update = _orthogonalize(gradient.lerp(mean, MOMENTUM).flatten(1)).view(parameter.shape)
            else:
                square_mean = state["square_mean"].lerp_(gradient.square(), 1 - SQUARE_MOMENTUM)
                rms = (square_mean / (1 - SQUARE_MOMENTUM ** state["count"])).sqrt_().add_(1e-8)
                update = mean / rms.mul_(1 - MOMENTUM ** state["count"])
            parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Return `matrix` with nearly equal singular values, scaled to an RMS of about `UPDATE_RMS`."""
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    scale: float = UPDATE_RMS * max(matrix.shape) ** 0.5
    return matrix * scale
