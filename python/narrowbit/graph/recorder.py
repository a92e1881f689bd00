"""Records work as CUDA graphs."""

import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from narrowbit import private

Result = TypeVar("Result")
recording_lock = threading.Lock()
# PyTorch's allocators may still point to a graph whose recording could not be ended.
_abandoned: list[torch.cuda.CUDAGraph] = []


class Recorder:
    """Its graphs share their working memory, so no two of them may run at once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._latest: torch.cuda.CUDAGraph | None = None

    def record(self, work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """Runs nothing on the device. Each replay overwrites the tensors in the result.

        `work` must have run before, and must neither wait for the device nor draw random numbers.
        """
        graph, earlier, self._latest = torch.cuda.CUDAGraph(), self._latest, None
        pool = earlier.pool() if earlier else torch.cuda.graph_pool_handle()
        # Unlike torch.cuda.graph, this neither waits for the device nor empties the allocator's cache.
        with recording_lock, torch.cuda.stream(self._stream):
            with private.spare_generator(self.device):
                # Other threads carry on, and the garbage collector may free an earlier graph.
                graph.capture_begin(pool, capture_error_mode="relaxed")
            try:
                result = work()
            except BaseException:
                try:
                    graph.capture_end()
                except RuntimeError:  # the work waited for the device
                    _abandoned.append(graph)
                    private.abandon_pool(self.device, pool)
                raise
            graph.capture_end()
        self._latest = graph
        return graph, result
