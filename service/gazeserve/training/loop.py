"""The shared training loop: seeded, resumable epochs, with the optimizer, learning rate schedule and checkpoints."""

import io
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gazeserve.errors import InvalidInput
from gazeserve.files import write_atomically
from gazeserve.training.progress import print_status, track_progress

WARMUP_FRACTION = 0.04
DECAY_FRACTION = 0.7
MAX_GRADIENT_NORM = 5
ADAM_BETAS = (0.9, 0.98)

LossName = Literal["ensemble", "plain"]
EpochCallback = Callable[[int, float], None]
"""Receives each epoch's number, from 1, and its mean loss."""


@dataclass(frozen=True)
class TrainingSchedule:
    """The hyperparameters of a training run. The field names are keys in manifests and checkpoints."""

    epochs: int
    seed: int = 0
    loss: LossName = "ensemble"
    bias_share: float = 0.15
    """The `bias_fraction` of `compute_gaze_loss`."""
    learning_rate: float = 3e-3
    weight_decay: float = 0.05

    def log_epoch(self, epoch: int, loss: float) -> None:
        """Print an epoch's mean loss. Usable as an `EpochCallback`."""
        print_status(f"Epoch {epoch} of {self.epochs}: loss {loss:.3f}")


def to_tensors(records: np.ndarray, device: str = "cpu") -> dict[str, Tensor]:
    """Copy each field of the structured array `records` to a tensor on `device`."""
    return {name: torch.from_numpy(records[name].copy()).to(device) for name in records.dtype.names or ()}


def autocast_bfloat16(device: str = "cpu") -> torch.autocast:
    """Return a bfloat16 autocast context, enabled only with hardware support: emulation is slower than float32."""
    is_supported = torch.cpu._is_avx512_bf16_supported() if device == "cpu" else torch.cuda.is_bf16_supported(False)
    return torch.autocast(device, torch.bfloat16, enabled=is_supported)


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """Write `state` to `path` atomically, in the format of `torch.save`."""
    buffer = io.BytesIO()
    torch.save(state, buffer)
    write_atomically(path, buffer.getvalue())


def create_adamw(network: nn.Module, weight_decay: float) -> Optimizer:
    """Create an AdamW optimizer of the trainable parameters. `step_optimizer` sets its learning rate."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(parameters, betas=ADAM_BETAS, weight_decay=weight_decay, fused=True)


def compute_lr_multiplier(step: int, step_count: int, warmup_fraction: float) -> float:
    """Return the learning rate multiplier in (0, 1]: linear warmup, constant, then linear decay."""
    progress = (step + 0.5) / step_count
    warmup_multiplier = progress / warmup_fraction
    decay_multiplier = (1 - progress) / DECAY_FRACTION
    return min(warmup_multiplier, 1, decay_multiplier)


def step_optimizer(optimizer: Optimizer, loss: Tensor, learning_rate: float, max_norm: float | None = None) -> None:
    """Backpropagate `loss`, clip the gradient norm to `max_norm` if given, and take one step at `learning_rate`."""
    [parameter_group] = optimizer.param_groups
    parameter_group["lr"] = learning_rate
    optimizer.zero_grad()
    loss.backward()
    if max_norm:
        nn.utils.clip_grad_norm_(parameter_group["params"], max_norm)
    optimizer.step()


def run_epochs(
    network: nn.Module,
    schedule: TrainingSchedule,
    steps_per_epoch: int,
    iterate_losses: Callable[[np.random.Generator], Iterable[Tensor]],
    checkpoint_path: Path | None,
    on_epoch_end: EpochCallback,
    create_optimizer: Callable[[nn.Module, float], Optimizer] = create_adamw,
) -> None:
    """Train `network` in place, and leave it in evaluation mode. `iterate_losses` yields one epoch's batch losses.

    Each epoch is seeded separately, so a run that resumes from `checkpoint_path` ends with the same weights as an
    uninterrupted one. A checkpoint with another `schedule` or `steps_per_epoch` is ignored and overwritten.
    """
    network.to(memory_format=torch.channels_last)
    optimizer = create_optimizer(network, schedule.weight_decay)
    run_config = asdict(schedule) | {"steps": steps_per_epoch}
    start_epoch = _restore_checkpoint(checkpoint_path, run_config, network, optimizer) if checkpoint_path else 0
    step_count = schedule.epochs * steps_per_epoch
    for epoch in range(start_epoch, schedule.epochs):
        rng = np.random.default_rng([schedule.seed, epoch])
        torch.manual_seed(int(rng.integers(2**31)))
        network.train()
        loss_sum: Tensor | float = 0.0
        losses = track_progress(iterate_losses(rng), f"Epoch {epoch + 1} of {schedule.epochs}", steps_per_epoch)
        for step, loss in enumerate(losses, epoch * steps_per_epoch):
            learning_rate = schedule.learning_rate * compute_lr_multiplier(step, step_count, WARMUP_FRACTION)
            step_optimizer(optimizer, loss, learning_rate, MAX_GRADIENT_NORM)
            loss_sum = loss_sum + loss.detach()  # Reading the value in every step would stall a GPU.
        total_loss = float(loss_sum)
        if not np.isfinite(total_loss):
            raise InvalidInput(
                f"training diverged in epoch {epoch + 1}: expected a finite loss, got {total_loss}. "
                "Check the screen's width_mm and height_mm, and the labels"
            )
        if checkpoint_path:
            state = {"network": network.state_dict(), "optimiser": optimizer.state_dict()}
            save_checkpoint(checkpoint_path, state | {"run": run_config, "epochs": epoch + 1})
        network.eval()
        on_epoch_end(epoch + 1, total_loss / steps_per_epoch)
    network.eval()


def _restore_checkpoint(path: Path, run_config: dict[str, Any], network: nn.Module, optimizer: Optimizer) -> int:
    """Load the checkpoint if it exists and matches `run_config`, and return its number of completed epochs."""
    if not path.exists():
        return 0
    checkpoint = torch.load(path, "cpu")
    if checkpoint.get("run") != run_config:
        return 0
    network.load_state_dict(checkpoint["network"])
    optimizer.load_state_dict(checkpoint["optimiser"])
    epoch_count: int = checkpoint["epochs"]
    print_status(f"Resuming after epoch {epoch_count}")
    return epoch_count
