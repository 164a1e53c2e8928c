"""Compiles Numba functions, with their machine code cached in gazeserve's cache directory."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba


@cache
def compile_function(
    function: Callable[..., None], argument_types: tuple[Any, ...], cache_dir: Path
) -> Callable[..., None]:
    """Return `function` compiled for `argument_types`. It runs without the GIL.

    Numba requires a writable cache even for reading, so a read-only `cache_dir` disables caching.
    """
    config: Any = numba.config
    previous_cache_dir = config.CACHE_DIR
    config.CACHE_DIR = str(cache_dir / "kernels")
    try:
        is_cached = os.access(cache_dir, os.W_OK)
        return numba.njit(argument_types, nogil=True, cache=is_cached, error_model="numpy")(function)
    finally:
        config.CACHE_DIR = previous_cache_dir
