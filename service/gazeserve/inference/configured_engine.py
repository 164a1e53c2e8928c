"""Opens the inference engine that the settings select, for the server and the commands."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gazeserve.settings import Settings

if TYPE_CHECKING:
    from gazeserve.inference.engine import Engine
    from gazeserve.models.registry import ModelRegistry


def open_configured_engine(registry: ModelRegistry, settings: Settings, *, auto_selects_gpu: bool = False) -> Engine:
    """Open an engine for the models of `registry`, with every setting that applies to an engine.

    `device="auto"` is the CPU unless `auto_selects_gpu`, because a GPU starts slowly and gains only on large batches.
    """
    from gazeserve.inference.factory import open_engine  # lazily, so that `--help` starts quickly

    device = "cpu" if settings.device == "auto" and not auto_selects_gpu else settings.device
    return open_engine(registry, settings.cache_dir, device, settings.max_pixels, settings.gpu_decodes)
