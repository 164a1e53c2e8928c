"""Selects and creates the inference engine for a device."""

import ctypes
import logging
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from gazeserve.errors import ModelUnavailable
from gazeserve.inference.engine import Engine
from gazeserve.media.images import DEFAULT_MAX_PIXELS
from gazeserve.models.face_models import SERVED_FACE_MODELS
from gazeserve.models.registry import Model, ModelRegistry

CUDA_DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
CUDA_SUCCESS = 0
CUDA_ENGINE_DEPENDENCIES = ("torch", "torchvision", "safetensors")
CUDA_INSTALL_INSTRUCTIONS = "run `pip install '.[cuda]'` in gazeserve's checkout, or use the CUDA image"

logger = logging.getLogger(__name__)


def list_served_models(store: ModelRegistry) -> list[Model]:
    """Return the networks that a server loads: the face models, every gaze model and CCLN, and the newest enhancer."""
    return [*SERVED_FACE_MODELS, *store.models, *store.cclns.values(), *store.enhancers[-1:]]


def open_engine(
    store: ModelRegistry,
    cache_dir: Path,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    max_pixels: int = DEFAULT_MAX_PIXELS,
    gpu_decodes: bool = False,
) -> Engine:
    """Create an engine with the models of `store` loaded.

    `device="auto"` selects CUDA if it is usable, otherwise the CPU. `device="cuda"` raises `ModelUnavailable` instead.
    """
    models = list_served_models(store)
    if should_use_cuda(device):
        from gazeserve.inference.cuda.engine import TorchEngine

        return TorchEngine(models, cache_dir, "cuda", max_pixels, gpu_decodes)
    from gazeserve.inference.cpu.engine import CpuEngine

    return CpuEngine(models, cache_dir, max_pixels)


def should_use_cuda(device: Literal["auto", "cpu", "cuda"]) -> bool:
    """Return whether the `device` setting selects a usable GPU. Raises `ModelUnavailable` for `cuda` without one."""
    if device == "cpu":
        return False
    required = device == "cuda"
    driver = _load_cuda_driver()  # first, so that a machine without a driver never pays for importing torch
    if driver is None:
        cause = f"the NVIDIA driver's {CUDA_DRIVER_LIBRARY} is not installed"
    elif not all(map(find_spec, CUDA_ENGINE_DEPENDENCIES)):
        cause = f"the cuda extra is not installed: {CUDA_INSTALL_INSTRUCTIONS}"
        if not required and driver.cuInit(0) == CUDA_SUCCESS:  # it fails where there is a driver but no GPU
            logger.warning(
                "Running on the CPU, although this machine has an NVIDIA GPU. To use the GPU, %s. "
                "To keep to the CPU without this warning, set GAZESERVE_DEVICE=cpu.",
                CUDA_INSTALL_INSTRUCTIONS,
            )
    else:
        import torch

        if torch.cuda.is_available():
            return True
        cause = "torch.cuda.is_available() is False"
    if required:
        raise ModelUnavailable(f"device is 'cuda', but there is no usable GPU: {cause}")
    return False


def _load_cuda_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(CUDA_DRIVER_LIBRARY)
    except OSError:
        return None
