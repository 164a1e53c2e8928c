"""A torch device that the threads of a process share: locking, transfers, CUDA graphs and error handling."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import structlog
import torch
from torch import Tensor

from gazeserve.errors import ServiceUnavailable
from gazeserve.inference.engine import DeviceOutOfMemory

log = structlog.get_logger(__name__)

CUDA_BATCH_SIZE = 64
CPU_BATCH_SIZE = 16
REDUCED_BATCH_DURATION_S = 60.0  # Memory may become available again, for example when another process exits.

ForwardPass = Callable[[], Sequence[Tensor]]
Download = Callable[[], list[np.ndarray]]
"""Waits for a copy to the host, and returns its arrays."""


class Device:
    """Serializes access to one torch device, and tracks whether it is out of memory or has failed."""

    def __init__(self, name: str) -> None:
        self.torch_device = torch.device(name)
        self.is_cuda = self.torch_device.type == "cuda"
        self.full_batch_size = CUDA_BATCH_SIZE if self.is_cuda else CPU_BATCH_SIZE
        self.has_failed = False
        self._reduced_batch_size = self.full_batch_size
        self._reduced_at_s = -math.inf
        self._mutex = threading.Lock()
        self._started_download_count = 0
        self._finished_download_count = 0
        self._health_probe = torch.zeros(1, device=self.torch_device)
        if self.is_cuda:
            torch.backends.cudnn.allow_tf32 = False  # TF32, cuDNN's default, has 11 significant bits and shifts gaze.
            self._graph_pool = torch.cuda.graph_pool_handle()
            self._capture_stream = torch.cuda.Stream()

    @property
    def max_batch_size(self) -> int:
        """`full_batch_size`, or a smaller size for `REDUCED_BATCH_DURATION_S` after an out-of-memory error."""
        is_reduced = time.monotonic() - self._reduced_at_s < REDUCED_BATCH_DURATION_S
        return self._reduced_batch_size if is_reduced else self.full_batch_size

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the device exclusively, in inference mode. All device work must be queued in this context.

        Threads use one CUDA stream, one at a time, so they can share CUDA graphs and their memory pool.
        """
        with self._mutex, torch.inference_mode(), self._translate_errors():
            yield

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise `DeviceOutOfMemory` on running out of memory, and `ServiceUnavailable` on a fatal device error."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            self._reduced_batch_size = max(self.max_batch_size // 2, 1)
            self._reduced_at_s = time.monotonic()
            log.warning("device_full", max_batch=self._reduced_batch_size)
            raise DeviceOutOfMemory("The GPU is out of memory.") from error
        except RuntimeError as error:
            if self.is_healthy():
                raise
            if not self.has_failed:
                log.error("device_broken", detail=str(error))
            self.has_failed = True
            raise ServiceUnavailable("The GPU has failed. See device_broken in the server log.") from error

    def is_healthy(self) -> bool:
        """Return whether a trivial call succeeds. All CUDA calls fail after a fatal error, but not after bad input."""
        try:
            self._health_probe.item()
        except RuntimeError:
            return False
        return True

    def synchronize(self, event: torch.cuda.Event | None = None) -> None:
        """Block until the kernels and copies before `event`, or else all, have finished."""
        if self.is_cuda:
            (event or torch.cuda.current_stream()).synchronize()

    def allocate_staging(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return an uninitialized host tensor, which is pinned so that its upload is asynchronous. Needs no lock."""
        with self._translate_errors():
            return torch.empty(shape, dtype=dtype, pin_memory=self.is_cuda)

    def stage(self, source: np.ndarray | Tensor) -> Tensor:
        """Copy an array into a tensor from `allocate_staging`. A tensor is returned as it is."""
        if isinstance(source, Tensor):
            return source
        staging = self.allocate_staging(source.shape, getattr(torch, source.dtype.name))
        staging.numpy()[...] = source
        return staging

    def upload(self, source: np.ndarray | Tensor) -> Tensor:
        """Queue the copy of an array, or of a tensor from `allocate_staging`, to the device."""
        return self.stage(source).to(self.torch_device, non_blocking=True)

    def start_download(self, tensors: Sequence[Tensor]) -> Download:
        """Queue the copy of `tensors` to the host. Call the result without the lock, which other threads may need."""
        host_tensors = [
            self.allocate_staging(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True) for tensor in tensors
        ]
        self._started_download_count += 1
        download_number = self._started_download_count
        event = None
        if self.is_cuda:
            event = torch.cuda.Event(blocking=True)  # otherwise a waiting thread spins, and takes a core from decoding
            event.record()

        def finish_download() -> list[np.ndarray]:
            if download_number > self._finished_download_count:  # the stream finishes downloads in order
                with self._translate_errors():
                    self.synchronize(event)
                self._finished_download_count = download_number
            # Copy out of pinned memory, which is scarce, because callers may retain the arrays.
            return [tensor.numpy().copy() for tensor in host_tensors]

        return finish_download

    def warm_up(self, forward: ForwardPass, capture_graph: bool) -> ForwardPass:
        """Run `forward` once on CUDA, so that cuDNN plans its shapes, and return the callable to use from then on.

        With `capture_graph`, that callable replays a CUDA graph in a single launch. Its outputs are valid only until
        the next replay of any graph.
        """
        if not self.is_cuda:
            return forward
        if not capture_graph:
            forward()
            return forward
        # cuBLAS allocates a workspace for each stream, so the warm-up runs on the stream that is captured.
        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capture_stream):
            forward()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graph_pool, self._capture_stream, capture_error_mode="thread_local"):
            outputs = forward()

        def replay_graph() -> Sequence[Tensor]:
            graph.replay()
            return outputs

        return replay_graph
